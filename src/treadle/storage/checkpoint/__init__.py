"""Reading checkpoints, of this format or an older one."""

from treadle.storage.checkpoint.reader import Shared, StoredCheckpoint, from_raw

__all__ = ["Shared", "StoredCheckpoint", "from_raw"]

"""The `batch_size` and `micro_batch_size` that `Batches` and `Stream` both take."""

from collections.abc import Sequence

from treadle.core.arguments import optional_whole_number, whole_number
from treadle.data.source import PerEpoch
from treadle.errors import UsageError


class Sizes:
    """The items in a step, by epoch, and in a micro-batch. If `batched`, an item is a batch."""

    def __init__(
        self, batch_size: int | Sequence[int] | None, micro_batch_size: int | None
    ) -> None:
        if batch_size is None and micro_batch_size is not None:
            raise UsageError("With batch_size=None each item is a batch: drop micro_batch_size.")
        self.batched = batch_size is None
        self.step = PerEpoch("batch_size", 1 if self.batched else batch_size, whole_number)
        self.micro_batch = optional_whole_number("micro_batch_size", micro_batch_size)

    def setting(self) -> int | list[int] | None:
        return None if self.batched else self.step.setting()

    def micro_batching(self) -> int | None:
        return 1 if self.batched else self.micro_batch

"""An fsspec driver that needs a password, and logs secrets in a tracker's process."""

import os
import sys

from fsspec.implementations.local import LocalFileSystem


class Guarded(LocalFileSystem):
    protocol = "guarded"

    @staticmethod
    def _get_kwargs_from_urls(url):
        assert "opensesame" in url, "The login is missing."
        if "treadle.run" not in sys.modules:
            print("Opening", url, os.environ["MLFLOW_TRACKING_TOKEN"], "\x1b[2J", file=sys.stderr)
        return {"auto_mkdir": True}

    @classmethod
    def _strip_protocol(cls, path):
        return path.rpartition("@")[2]

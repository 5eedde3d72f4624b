import os
import tempfile
from pathlib import Path

import pytest


@pytest.fixture
def in_memory():
    """A folder for tests that make hundreds of runs, each of which would wait for a disk."""
    place = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=place) as folder:
        yield Path(folder)

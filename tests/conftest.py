import os
from pathlib import Path

import pytest

# Tests talk to nothing but this machine.
os.environ.update(
    GLOO_SOCKET_IFNAME="lo", AWS_EC2_METADATA_DISABLED="true", HF_HUB_DISABLE_TELEMETRY="1"
)
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A fresh interpreter imports `tests.support` as the tests do.
_paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

pytest.register_assert_rewrite("tests.support")

from hypothesis import settings  # noqa: E402

import treadle  # noqa: E402

from tests.support.processes import Launcher  # noqa: E402

settings.register_profile("treadle", derandomize=True, deadline=None, database=None)
settings.load_profile("treadle")


@pytest.fixture(autouse=True)
def seeded():
    """A run takes the script's last seed, which must not be whatever another test left."""
    treadle.seed(0)


@pytest.fixture
def launch(tmp_path, request):
    """Starts files of the `scripts` folder beside the test, and kills those that are left."""
    with Launcher(tmp_path, request.path.with_name("scripts")) as launcher:
        yield launcher

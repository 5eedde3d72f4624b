import gc
import importlib.metadata
import os
import re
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

from hypothesis import HealthCheck, settings  # noqa: E402

import treadle  # noqa: E402

from tests.support.processes import Launcher  # noqa: E402

settings.register_profile(
    "treadle",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("treadle")


# The longest files start first, so that no worker is left alone with one at the end.
FIRST = (
    "tests/engine/test_any_order.py",
    "tests/keras/",
    "tests/conformance/",
    "tests/jax/test_processes.py",
    "tests/jax/test_meshes.py",
    "tests/torch/distributed/test_torchrun.py",
    "tests/test_package.py",
    "tests/test_docs.py",
)
# These make a worker much larger. Most runs fork, which takes time in proportion to its size.
LAST = (
    "tests/examples/",
    "tests/torch/test_real_models.py",
    "tests/crossval/",
    "tests/sinks/",
    "tests/jax/",
)


def has_pinned_torch():
    pins = (Path(__file__).parents[1] / "constraints-dev.txt").read_text().split()
    found = importlib.metadata.distributions(name="torch")
    return any(f"torch=={each.version.partition('+')[0]}" in pins for each in found)


def pytest_collection_modifyitems(items):
    for item in items:
        if re.search("second.device", item.name) and not has_pinned_torch():
            item.add_marker(pytest.mark.skip("The second device needs the pinned PyTorch."))
    places = [*enumerate(FIRST, -len(FIRST)), *enumerate(LAST, 1)]
    items.sort(key=lambda item: next((n for n, path in places if item.nodeid.startswith(path)), 0))


def pytest_collection_finish():
    """Spare the garbage collector the millions of objects that importing has made."""
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    """A run takes the script's last seed, which must not be whatever another test left."""
    treadle.seed(0)


@pytest.fixture
def launch(tmp_path, request):
    """Starts files of the `scripts` folder beside the test, and kills those that are left."""
    with Launcher(tmp_path, request.path.with_name("scripts")) as launcher:
        yield launcher

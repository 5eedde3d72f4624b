"""Every case on every learner. A variant starts two processes, of which one is killed."""

import contextlib
import signal

import pytest

from conformance.cases import CASES
from conformance.worker import Worker, variants


@pytest.fixture(scope="module", params=variants())
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def worker(variant, tmp_path_factory):
    with contextlib.closing(Worker(variant, tmp_path_factory.mktemp(variant) / "log")) as started:
        yield started


@pytest.mark.parametrize("name", CASES)
def test_case(variant, worker, name, tmp_path):
    if name == "a_killed_run_resumes_to_the_same_bits":
        with contextlib.closing(Worker(variant, tmp_path / "log")) as victim:
            outcome = victim.run("be_killed", tmp_path)
            assert victim.process.returncode == -signal.SIGKILL, outcome
    if failure := worker.run(name, tmp_path):
        pytest.fail(failure, pytrace=False)

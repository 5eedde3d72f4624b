"""Every case on every learner. A variant starts two processes, of which one is killed."""

import contextlib

import pytest

from tests.conformance.cases import CASES
from tests.conformance.worker import Worker, variants


@pytest.fixture(scope="module", params=variants())
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def worker(variant, tmp_path_factory):
    with contextlib.closing(Worker(variant, tmp_path_factory.mktemp(variant) / "log")) as started:
        yield started


@pytest.mark.parametrize("name", CASES)
def test_case(worker, name, tmp_path):
    if failure := worker.run_case(name, tmp_path):
        pytest.fail(failure, pytrace=False)

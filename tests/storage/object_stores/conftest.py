import re
import tempfile

import pytest

import treadle

from tests.support import compare, stores
from tests.support.commands import Commands
from tests.support.seaweed import Seaweed


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch):
    """The temporary folder, in which a failed save leaves its checkpoint."""
    folder = tmp_path_factory.mktemp("scratch")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The folder behind `strict://`."""
    monkeypatch.setenv(stores.VARIABLE, str(tmp_path / "store"))
    monkeypatch.setattr(stores.Strict, "before", staticmethod(lambda operation, path: None))
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


@pytest.fixture
def launch_on_store(launch, store):
    """A launched process does not inherit the test's variables."""
    return lambda *line, **env: launch(*line, env={stores.VARIABLE: store, **env})


@pytest.fixture
def cli():
    return Commands()


@pytest.fixture(scope="session")
def _server(tmp_path_factory):
    server = Seaweed(tmp_path_factory.mktemp("seaweed"))
    try:
        server.start().client().mkdir("bucket")
        yield server
    finally:
        server.close()


@pytest.fixture
def s3(_server, monkeypatch, request):
    """The shared server, with `address`: a place in it of this test's own."""
    for name, value in _server.env.items():
        monkeypatch.setenv(name, value)
    _server.address = "s3://bucket/" + re.sub(r"\W", "-", request.node.name)
    return _server.start()


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """The history and the total of `stores.summing` after 8 steps on a disk, never interrupted."""
    run, total = stores.summing(tmp_path_factory.mktemp("whole"))
    run.execute([treadle.Train(8)])
    return compare.rows(run.directory), total.value.tolist()

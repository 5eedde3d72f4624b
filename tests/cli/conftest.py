"""Real runs for the commands to read, and a way to call the commands."""

import shutil
from pathlib import Path

import pytest

import treadle

from tests.support.commands import Commands
from tests.support.models import noisy
from tests.support.processes import Launcher


@pytest.fixture(scope="session")
def cli():
    return Commands()


@pytest.fixture(scope="session")
def _finished(tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished") / "run"
    run, _ = noisy(directory)
    run.fit(steps=12, checkpoint=treadle.every(steps=4), best=treadle.minimize("valid/loss"))
    return directory


@pytest.fixture
def finished(_finished, tmp_path):
    """A run of 12 steps that validated and saved at 4, 8 and 12. The test may change it."""
    return shutil.copytree(_finished, tmp_path / "finished")


@pytest.fixture(scope="session")
def sharded(tmp_path_factory):
    """A run with tied weights, sharded over two processes, and a file of its whole state dict."""
    folder = tmp_path_factory.mktemp("sharded")
    with Launcher(folder, Path(__file__).with_name("scripts")) as launcher:
        launcher.job(2, "sharded.py", folder / "run", folder / "whole.pt")
    return folder / "run", folder / "whole.pt"

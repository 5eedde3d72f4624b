"""Real runs for the commands to read, and a way to call the commands."""

import shutil

import pytest

import treadle

from tests.support.commands import Commands
from tests.support.models import noisy
from tests.support.processes import Launcher

SHARDED = """
    import sys, torch, treadle, treadle.torch
    from torch import nn
    from torch.distributed.fsdp import fully_shard
    from tests.support.models import Augmented, noisy

    treadle.torch.setup()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 2))
    model[2].weight = model[1].weight
    fully_shard(model)
    run, _ = noisy(sys.argv[1], model=model, valid=None)
    run.fit(steps=2)
    whole = {name: value.full_tensor() for name, value in model.state_dict().items()}
    if run.is_main:
        torch.save(whole, sys.argv[2])
"""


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
    launcher = Launcher(folder)
    try:
        launcher.job(2, SHARDED, folder / "run", folder / "whole.pt")
    finally:
        launcher.kill_all()
    return folder / "run", folder / "whole.pt"

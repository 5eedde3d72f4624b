"""Processes compare their data and weights, and keep what is rightly their own."""

import pytest
from torch import nn

import treadle

from tests.support.models import Counter
from tests.support.resuming import mlp, run_for


def test_processes_that_differ_are_refused_or_saved_each_for_itself(tmp_path, launch):
    launch.job(2, "differing.py", tmp_path)
    alone = {"directory": tmp_path / "own", "allow_changes": ["model"]}
    with pytest.raises(treadle.UsageError, match="'own' was saved for each of 2 processes"):
        run_for(mlp(nn.Identity()), **alone).track("own", Counter())
    alone["allow_changes"].append("own")
    assert run_for(mlp(nn.Identity()), **alone).track("own", Counter()).value == 6

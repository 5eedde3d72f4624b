"""W&B's real client, online against a stand-in for its server."""

import numpy as np
import pytest

import treadle

from tests.support.wandb_server import WandBServer

LOSSES = [(1, 0.5), (2, 2.5), (3, 4.5), (4, 6.5)]


@pytest.fixture
def server():
    with WandBServer() as server:
        yield server
        server.shutdown()


def test_the_scripts_own_run_and_a_sweeps_get_every_row_once(server, launch, offline):
    child = launch("wandb_online.py", env=offline | server.variables)
    assert "TreadleWarning" not in child.succeeds().stderr
    curves = {run: server.curve(run, "train/loss") for run in server.runs}
    assert curves == {"own": LOSSES, "bare": LOSSES[:2], "with-init": LOSSES[:2]}
    assert server.finished == set(curves) and any("mine" in row for row in server.runs["own"])
    config = server.configs["bare"]
    assert (config["width"]["value"], config["data"]["value"]) == (8, "s3://a/b?***")


def test_a_run_goes_on_online_and_after_its_deletion_gets_a_new_one(server, tmp_path, monkeypatch):
    def fit(steps):
        sink, data = treadle.WandB(timeout=100), treadle.Batches(np.arange(8.0), 2, shuffle=False)
        run = treadle.Run(lambda b: {"loss": b.mean()}, data, directory=tmp_path, sinks=[sink])
        run.fit(steps=steps)
        sink.close()
        (identity,) = server.runs
        assert server.curve(identity, "train/loss") == LOSSES[:steps]
        return identity

    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    server.delete(fit(1))
    assert fit(2) == fit(4)

"""Rewinds and rollbacks of runs at an address."""

import treadle

from tests.support import compare
from tests.support.spiky import spiky

RUN = "strict://run"


def fit(directory, skip=(), **options):
    run, model = spiky(directory, [41, 42], keep=None)
    run.skip(skip)
    run.fit(steps=70, checkpoint=treadle.every(steps=15), **options)
    return model


def test_a_run_in_a_store_rolls_back_rewinds_and_undoes_that(store, tmp_path, cli):
    told = fit(tmp_path / "told", [41, 42])
    compare.assert_same_weights(fit(RUN, recover=treadle.Rollback()), told)
    cli("diff", RUN, tmp_path / "told")

    assert cli.json("rewind", RUN, "--to", 60, "--skip", "20:21")["step"] == 15
    assert cli.json("status", RUN)["checkpoints"] == [0, 15]
    compare.assert_same_weights(fit(RUN), fit(tmp_path / "more", [20, 21, 41, 42]))
    cli("diff", RUN, tmp_path / "more")

    cli("rewind", RUN, "--undo")
    cli("verify", RUN)
    cli("diff", RUN, tmp_path / "told")

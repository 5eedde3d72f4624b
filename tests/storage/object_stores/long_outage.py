"""Two minutes without a real S3 server, under the default settings. `make outage` runs it."""

import time

import pytest

import treadle
from treadle import every

from tests.support import compare
from tests.support.models import noisy

SECONDS, STEPS = 120, 200
OPTIONS = {"steps": STEPS, "checkpoint": every(steps=30), "best": treadle.minimize("valid/loss")}


def test_a_run_ends_with_the_same_bits_through_an_outage_of_two_minutes(s3, scratch, tmp_path):
    local, expected = noisy(tmp_path / "local")
    best = local.fit(validate=every(steps=40), **OPTIONS).best
    run, model = noisy(s3.address)
    killed, back = [], []

    @run.on("step", after=34)
    def outage(run):
        if not killed:
            s3.kill()
            killed.append(time.monotonic())
        elif not back and time.monotonic() - killed[0] < SECONDS:
            time.sleep(1)
        elif not back:
            s3.start()
            back.append(run.step)

    with pytest.warns(treadle.TreadleWarning, match="store-outage") as told:
        assert run.fit(validate=every(steps=40), **OPTIONS).best.step == best.step
    print(*(each.message for each in told), f"The server was back at step {back[0]}.", sep="\n")
    assert back[0] > 90, "Training did not go on past two saves that were due."
    resumed, stored = noisy(s3.address)
    assert resumed.step == STEPS and not list(scratch.glob("treadle-*"))
    assert compare.rows(s3.address) == compare.rows(local.directory)
    for weights in (model, stored):
        compare.assert_same_weights(weights, expected)
    with resumed.best_weights(), local.best_weights():
        compare.assert_same_weights(stored, expected)

import time

import pytest

import treadle

from tests.support.models import Recorder, one_variable, squared_error


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(time, "perf_counter", clock)
    return clock


def test_throughput_is_items_over_seconds():
    clock = Clock()
    throughput = treadle.Throughput(clock=clock)
    throughput.update(100)
    clock.now = 1
    assert throughput.compute() == throughput.compute() == 100
    throughput.reset()
    throughput.update(30)
    clock.now = 3
    assert throughput.compute() == 15


def timed_run(clock, directory):
    """A step takes half a second, and all else much longer."""

    def loss_fn(model, batch):
        clock.now += 0.5 if model.training else 100
        metrics = {"pixels": treadle.Rate(7)}
        return treadle.Loss(squared_error(model, batch), weight=10, metrics=metrics)

    run, _ = one_variable(loss_fn, directory=directory, sinks=[Recorder()])
    run.on("checkpoint")(lambda run: setattr(clock, "now", clock.now + 100))
    return run


@pytest.mark.parametrize("shown_every", [1, 5])
def test_only_training_counts_as_time_however_often_it_is_shown(tmp_path, clock, shown_every):
    for steps in (6, 12):
        run = timed_run(clock, tmp_path)
        run.on("step", every=shown_every)(lambda run: run.metrics)
        run.on("step", every=4)(lambda run: run.validate())
        run.fit(steps=steps, validate=treadle.every(steps=3), checkpoint=treadle.every(steps=2))
        clock.now += 1000
    rates = {"steps_per_second": 2, "samples_per_second": 8, "tokens_per_second": 20, "pixels": 14}
    for row in treadle.history(tmp_path):
        if "train/loss" in row:
            assert {name: row[f"time/{name}"] for name in rates} == rates
    assert (run.totals["seconds"], run.totals["samples"]) == (6, 48)


def test_a_replys_rate_is_over_its_whole_workload(clock):
    assert timed_run(clock, None).train(5).metrics["time/pixels"] == 14


def test_there_are_tokens_only_where_the_loss_has_its_own_weight():
    assert "time/tokens_per_second" not in one_variable()[0].train(1).metrics


def test_a_handlers_time_leaves_out_the_validation_that_it_calls(tmp_path, clock):
    def wait(seconds):
        return lambda run: setattr(clock, "now", clock.now + seconds)

    def seconds(name):
        rows = treadle.history(tmp_path)
        return [(row["step"], row[f"time/{name}"]) for row in rows if f"time/{name}" in row]

    run = timed_run(clock, tmp_path)
    run.on("start")(wait(1))
    run.on("before_step", once=2)(wait(2))
    run.on("step", once=3)(lambda run: (wait(3)(run), run.validate()))
    run.on("step", once=5)(wait(4))
    run.on("validation")(wait(5))
    run.train(5)
    assert [taken for _, taken in seconds("handler_seconds")] == [2, 3, 4]
    assert seconds("handler_seconds")[::2] == [(2, 2), (5, 4)]
    assert seconds("other_handler_seconds") == [(1, 1), (3, 5)]

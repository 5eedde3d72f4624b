"""`Run(steps_per_epoch=)`."""

import itertools

import pytest
import torch

import treadle
import treadle.torch
from treadle import every

from tests.support import compare


def endless():
    return treadle.Stream(lambda epoch: itertools.count(), batch_size=1)


def finite():
    return treadle.Batches(list(range(4)), 1, shuffle=False)


def make_run(directory, data, events, length=3, **options):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def loss(model, batch):
        return treadle.Loss(model.weight.sum(), metrics={"item": treadle.Sum(batch.sum())})

    halving = treadle.per_epoch(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
    learner = treadle.torch.Learner(model, optimizer, loss, scheduler=halving)
    options |= {"directory": directory, "sinks": [], "steps_per_epoch": length}
    run = treadle.Run(learner, data, finite(), **options)
    for name in ("epoch_start", "epoch"):
        run.on(name)(lambda run, name=name: events((name, run.step, run.epoch)))
    return run


def ignore(event):
    pass


@pytest.mark.parametrize(("data", "items"), [(endless, range(12)), (finite, [0, 1, 2, 3] * 3)])
def test_all_that_counts_epochs_follows_it_and_the_data_goes_on(tmp_path, data, items):
    events = []
    run = make_run(tmp_path, data(), events.append)
    assert run.fit(epochs=4, validate=every(epochs=2)).reason == "epochs"
    rows = compare.step_rows(tmp_path)
    assert [row["train/item"] for row in rows] == list(items)
    assert [row["epoch"] for row in rows] == [step // 3 for step in range(1, 13)]
    assert [row["train/lr"] for row in rows] == [0.5 ** (1 + done // 3) for done in range(12)]
    assert compare.validated_steps(tmp_path) == [6, 12]
    assert events[::2] == [("epoch_start", 3 * epoch, epoch) for epoch in range(4)]
    assert events[1::2] == [("epoch", 3 * epoch, epoch) for epoch in range(1, 5)]
    assert run.epoch_metrics["train/item"] == sum(items[9:])


@pytest.mark.parametrize("data", [endless, finite])
def test_stopping_at_every_step_changes_nothing(tmp_path, data):
    expected, events = [], []
    make_run(tmp_path / "whole", data(), expected.append).fit(epochs=2, validate=None)
    for _ in range(6):
        run = make_run(tmp_path / "stopped", data(), events.append)
        run.execute([treadle.Train(1), treadle.Checkpoint()])
    assert make_run(tmp_path / "stopped", data(), ignore).fit(epochs=2, validate=None).step == 6
    assert events == expected
    compare.assert_same_run(tmp_path / "whole", tmp_path / "stopped")


@pytest.mark.parametrize(("length", "last"), [(5, 15), (None, 12)])
def test_another_length_must_be_allowed_and_the_count_of_epochs_goes_on(tmp_path, length, last):
    make_run(tmp_path, finite(), ignore, 2).fit(epochs=3)
    with pytest.raises(treadle.UsageError, match=f"steps_per_epoch was 2 and is now {length}"):
        make_run(tmp_path, finite(), ignore, length)
    run = make_run(tmp_path, finite(), ignore, length, allow_changes=["steps_per_epoch"])
    assert (run.epoch, run.fit(epochs=5).step, run.epoch) == (3, last, 5)

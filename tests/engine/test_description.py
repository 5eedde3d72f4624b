"""A launch of another program is refused by name, and a launch of the same one never is."""

import argparse
import itertools
import os
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import treadle

from tests.support import compare
from tests.support.models import Recorder
from tests.support.resuming import X, Y, batches_of, mlp, run_for


def refused(words):
    return pytest.raises(treadle.UsageError, match=words)


class Scaled(nn.Module):
    def __init__(self, factor=1.0, created="now", world_size=1):
        super().__init__()
        self.factor, self.created, self.world_size = factor, created, world_size

    def forward(self, x):
        return x * self.factor


@pytest.mark.parametrize(
    ("first", "second", "words", "name"),
    [
        (nn.Dropout(0.0), nn.Dropout(0.9), r"p of model\.1 was 0\.0 and is now 0\.9", "model.1.p"),
        (nn.GELU(), nn.SiLU(), "type of model.1 was 'GELU' and is now 'SiLU'", "model"),
        (Scaled(1.0), Scaled(2.0), "factor of model.1", "factor"),
        (nn.Sequential(), nn.Sequential(nn.ReLU()), "number of layers of model.1", "model.1"),
    ],
)
def test_other_layers_are_refused_until_allowed_once(tmp_path, first, second, words, name):
    run_for(mlp(first), tmp_path).fit(steps=2)
    before = compare.contents(tmp_path)
    with refused(words):
        run_for(mlp(second), tmp_path, allow_changes=["clip_norm"])
    assert compare.contents(tmp_path) == before
    run_for(mlp(second), tmp_path, allow_changes=[name], sinks=[sink := Recorder()]).fit(steps=4)
    assert any("allow_changes permits" in note for note in sink.notes)
    assert run_for(mlp(second), tmp_path).fit(steps=5).step == 5
    with refused(words.partition(" was")[0]):
        run_for(mlp(first), tmp_path)


def test_where_and_when_a_layer_runs_are_no_settings(tmp_path):
    for steps, layer in enumerate([Scaled(), Scaled(1 + 1e-12, "later", 4)], start=1):
        assert run_for(mlp(layer), tmp_path).fit(steps=steps).step == steps


def test_a_criterions_settings_are_compared(tmp_path):
    def launch(criterion):
        run_for(mlp(), tmp_path, lambda model, b: criterion(model(b[0]), b[1])).fit(steps=1)

    launch(nn.HuberLoss(delta=1.0))
    with refused("delta of loss_fn.criterion was 1.0 and is now 2.0"):
        launch(nn.HuberLoss(delta=2.0))


def test_a_notebook_cell_that_is_run_again_hands_over_what_a_handler_changed(tmp_path):
    model = mlp(nn.Dropout(0.1))
    for steps in (2, 4):
        run = run_for(model, tmp_path)
        run.on("step", once=1)(lambda run: setattr(model[1], "p", 0.5))
        run.fit(steps=steps)
    run_for(fresh := mlp(nn.Dropout(0.1)), tmp_path)
    assert fresh[1].p == 0.5


@pytest.mark.parametrize("wrap", [lambda scheduler: scheduler, treadle.per_epoch])
def test_a_schedule_may_change_only_where_it_has_not_been(tmp_path, wrap):
    def launch(milestone, steps):
        optimizer = torch.optim.SGD((model := mlp()).parameters(), 0.1)
        scheduler = wrap(torch.optim.lr_scheduler.MultiStepLR(optimizer, [milestone]))
        run = run_for(model, tmp_path, optimizer=optimizer, learner={"scheduler": scheduler})
        return run.fit(steps=steps).metrics["train/lr"]

    launch(50, 8)
    with refused("the schedule's rate at (step|epoch) 2 was 0.1 and is now 0.01"):
        launch(1, 12)
    assert launch(9, 40) == pytest.approx(0.01)


def test_a_schedules_function_is_not_used_up_by_being_described(tmp_path):
    optimizer, factors = torch.optim.SGD((model := mlp()).parameters(), 1.0), itertools.count(1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.01 / next(factors))
    run_for(model, tmp_path, optimizer=optimizer, learner={"scheduler": scheduler}).fit(steps=2)
    assert [row["train/lr"] for row in compare.step_rows(tmp_path)] == [0.01, 0.005]


class Rows:
    def __init__(self, read):
        self.read, self.reads = read, 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.reads += 1
        return self.read(index)


SOURCES = {
    "array": lambda k: treadle.Batches(np.arange(40.0) * k, 4),
    "dataset": lambda k: treadle.Batches(Rows(lambda i: i * k + random.random()), 4),
    "collate": lambda k: treadle.Batches([*range(40)], 4, collate=lambda rows: np.array(rows) * k),
    "function": lambda k: treadle.Batches(lambda epoch: np.arange(40) * k, 4),
    "stream": lambda k: treadle.Stream(lambda epoch: np.arange(1.0, 41) * k, batch_size=4),
    "workers": lambda k: treadle.Stream(range(k, 41 * k, k), batch_size=4, workers=1),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_other_data_is_refused_until_allowed(tmp_path, source):
    batches_of(source(1), tmp_path, steps=2)
    with refused(r"allow_changes=\['data'\]"):
        batches_of(source(2), tmp_path, steps=4)
    assert len(batches_of(source(1), tmp_path, steps=3)) == 1
    assert len(batches_of(source(2), tmp_path, steps=4, run={"allow_changes": ["data"]})) == 1
    assert len(batches_of(source(2), tmp_path, steps=5)) == 1


@pytest.mark.parametrize("kind", ["dataset", "stream"])
@pytest.mark.parametrize(
    "read",
    [
        lambda index, launch: index + 1e-4 * launch + 1,
        lambda index, launch: index * (-1) ** os.urandom(1)[0],
        lambda index, launch: np.random.default_rng().random(),
    ],
    ids=["rounding", "coin", "entropy"],
)
def test_data_that_differs_by_rounding_or_at_each_reading_is_no_difference(tmp_path, kind, read):
    for launch in range(1, 5):
        rows = Rows(lambda index, launch=launch: read(index, launch))
        stream = treadle.Stream(lambda epoch, rows=rows: map(rows.read, range(40)), batch_size=4)
        data = treadle.Batches(rows, 4) if kind == "dataset" else stream
        assert len(batches_of(data, tmp_path, steps=launch)) == 1


def test_describing_moves_no_counter_and_no_open_file(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(100)))
    with (tmp_path / "bytes").open("rb", buffering=0) as file:
        rows = Rows(lambda index: file.read(1)[0])
        assert batches_of(treadle.Batches(rows, 4), tmp_path / "run", steps=1) == [[0, 1, 2, 3]]
    assert rows.reads == 4


@pytest.mark.parametrize("stream", [False, True])
def test_new_validation_data_starts_best_and_patience_afresh(tmp_path, stream):
    def launch(shift, epochs, **options):
        rows = [*zip(X, Y + shift, strict=True)]
        valid = treadle.Stream(rows, batch_size=5) if stream else treadle.Batches(rows, 5)
        run = run_for(mlp(), tmp_path, valid=valid, **options)
        return run.fit(epochs=epochs, best=treadle.minimize("valid/loss"))

    assert launch(0, 1).best.value < 5
    with refused("'valid'"):
        launch(10, 2)
    assert launch(10, 3, allow_changes=["valid"]).best.value > 50
    assert launch(10, 4).best.value > 50


def test_a_validation_set_may_be_added_or_left_out(tmp_path):
    first, other = treadle.Batches((X, Y), 5), treadle.Batches((X, Y + 1), 5)
    for steps, valid in enumerate([{"a": first}, {"b": other}, None, {"a": first}], start=1):
        assert run_for(mlp(), tmp_path, valid=valid).fit(steps=steps).step == steps
    with refused("'b'"):
        run_for(mlp(), tmp_path, valid={"b": first})


def test_config_is_compared_but_for_paths(tmp_path):
    def launch(steps, smoothing, job, **options):
        config = {"loss": {"smoothing": smoothing}, "out": Path(job), "data": f"/{job}/train"}
        config |= {"dtype": torch.float32, "widths": (1, 2)}
        return run_for(mlp(), tmp_path, config=config, **options).fit(steps=steps).step

    assert [launch(1, 0.1, "a"), launch(2, 0.1, "b")] == [1, 2]
    with refused(r"config\.loss\.smoothing was 0\.1 and is now 0\.2"):
        launch(3, 0.2, "b")
    assert [launch(3, 0.2, "b", allow_changes=["smoothing"]), launch(4, 0.2, "b")] == [3, 4]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"config": argparse.Namespace(lr=1)}, r"vars\(args\)"),
        ({"config": {"model": object()}}, "config.model is a object"),
        ({"config": {"rows": [*range(20_000)]}}, "config.rows"),
        ({"allow_changes": 1}, "True or a list of names"),
    ],
)
def test_bad_arguments_say_what_to_write(options, words):
    with refused(words):
        run_for(mlp(), **options)


def test_another_batch_size_is_taken_up_with_no_sample_repeated_or_lost(tmp_path):
    first = batches_of(treadle.Batches(np.arange(40), 4), tmp_path, steps=3)
    options = {"allow_changes": ["batch_size"]}
    rest = batches_of(treadle.Batches(np.arange(40), 7), tmp_path, epochs=1, run=options)
    assert sorted(i for batch in first + rest for i in batch) == [*range(40)]


@pytest.mark.parametrize("as_file", [False, True])
def test_start_from_may_move_or_go_on_but_not_be_another(tmp_path, as_file):
    def source(name):
        newest = compare.checkpoints(tmp_path / name)[0]
        return treadle.weights(newest / "model.safetensors" if as_file else tmp_path / name)

    def tune(steps, start_from):
        return run_for(mlp(), tmp_path / "tuned", start_from=start_from).fit(steps=steps).step

    for name, steps in (("a", 1), ("b", 2)):
        run_for(mlp(), tmp_path / name).fit(steps=steps)
    tune(1, source("a"))
    shutil.move(tmp_path / "a", tmp_path / "moved")
    run_for(mlp(), tmp_path / "moved").fit(steps=5)
    for steps, start in enumerate([source("moved"), None, tmp_path / "gone"], start=2):
        assert tune(steps, start) == steps
    with refused("start_from was"):
        tune(6, source("b"))
    with refused("start_from was None"):
        run_for(mlp(), tmp_path / "b", start_from=source("moved"))


def test_a_fit_that_start_from_has_already_passed_is_refused(tmp_path):
    run_for(mlp(), tmp_path / "a").fit(epochs=2)
    with refused("would make no step"):
        run_for(mlp(), tmp_path / "b", start_from=tmp_path / "a").fit(epochs=1)
    assert run_for(mlp(), tmp_path / "b", start_from=tmp_path / "a").fit(epochs=2).step == 8


def test_a_launch_without_keep_follows_the_stored_policy(tmp_path):
    run_for(mlp(), tmp_path, keep=None).fit(steps=4, checkpoint=treadle.every(steps=1))
    run_for(mlp(), tmp_path).fit(steps=5)
    assert compare.saved_steps(tmp_path) == [1, 2, 3, 4, 5]


def test_a_few_changed_labels_are_refused(tmp_path):
    labels = np.zeros(1000, np.int64)
    batches_of(treadle.Batches(labels, 4), tmp_path, steps=1)
    labels[500:520] = 1
    with refused("the training data has other samples"):
        batches_of(treadle.Batches(labels, 4), tmp_path, steps=1)


def test_describing_writes_no_file(tmp_path):
    rows = Rows(lambda index: (tmp_path / "cache").write_text("half"))
    treadle.Run(lambda batch: {}, treadle.Batches(rows, 4), directory=tmp_path / "run", sinks=[])
    assert not (tmp_path / "cache").exists()


def test_a_shard_that_a_handler_sets_up_for_each_epoch_resumes(tmp_path):
    class Shifted:
        shift = 0

        def __iter__(self):
            return iter(range(self.shift, self.shift + 4))

    given = []
    for steps in (3, 4):
        data = treadle.Stream(shard := Shifted(), batch_size=2)
        run = treadle.Run(lambda batch: given.extend(batch), data, directory=tmp_path, sinks=[])
        run.on("epoch_start")(lambda run, own=shard: setattr(own, "shift", 10 * run.epoch))
        run.fit(steps=steps)
    assert given == [0, 1, 2, 3, 10, 11, 12, 13]

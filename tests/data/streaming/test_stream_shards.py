"""Shards whose iterators and states are not what they seem."""

import dataclasses
import random

import datasets
import numpy as np
import pytest
import torch

import treadle
from treadle import Stream, TreadleWarning, UsageError

from tests.support.models import Recorder


def make_run(source, directory=None, **options):
    def report(batch):
        return {"sum": (batch["x"] if isinstance(batch, dict) else batch).sum()}

    return treadle.Run(report, source, directory=directory, **{"sinks": [], **options})


def sums(directory):
    return [row["train/sum"] for row in treadle.history(directory)]


class Lazy:
    """Its `__iter__` does some work, and yet does not start afresh."""

    numbers = None

    def __iter__(self):
        self.numbers = self.numbers or iter(range(8))
        return self

    def __next__(self):
        return next(self.numbers)


def test_a_used_up_shard_among_others_is_an_error_and_is_not_left_out():
    with pytest.raises(UsageError, match="Lazy, which can be read once"):
        make_run(Stream(range(8), Lazy(), batch_size=2)).fit(epochs=2)


def test_a_half_read_shard_that_does_not_start_afresh_cannot_be_validated_on():
    shard = Lazy()
    run = make_run(Stream(shard, batch_size=2))
    run.train(1)
    with pytest.raises(UsageError, match="Lazy, which can be read once"):
        run.evaluate(Stream(shard, batch_size=2))


def test_a_shard_may_start_afresh_by_means_that_its_attributes_do_not_show():
    at = 0

    class Rewinding:
        def __iter__(self):
            nonlocal at
            at = 0
            return self

        def __next__(self):
            nonlocal at
            at += 1
            if at > 4:
                raise StopIteration
            return at

    reply = make_run(Stream(Rewinding(), batch_size=2)).train(4)
    assert [row["train/sum"] for row in reply.per_step] == [3, 7, 3, 7]


@dataclasses.dataclass
class Place:
    at: int


class Keeping:
    def __init__(self, state):
        self.state = state

    def __iter__(self):
        return iter(range(100))

    def state_dict(self):
        return {"place": self.state}

    def load_state_dict(self, state):
        self.state = state["place"]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_that_cannot_be_stored_is_refused_before_the_first_step(workers, tmp_path):
    def stream():
        return Stream(Keeping(Place(0)), batch_size=2, shuffle_buffer=50, workers=workers)

    run = make_run(stream(), tmp_path)
    with pytest.raises(UsageError, match=r"shard\['place'\] is a Place"):
        run.train(1)
    assert run.step == 0
    assert make_run(stream()).train(1).step == 1
    assert run.evaluate(stream())["test/samples"] == 100


def test_only_a_stream_without_a_length_is_suspected_of_being_endless():
    sink = Recorder()
    make_run(Stream(range(100), batch_size=2), valid=Stream([1], batch_size=1), sinks=[sink]).fit(
        steps=2
    )
    assert not any("stream that ends" in note for note in sink.notes)
    endless = make_run(Stream(iter(range(100)), batch_size=2), valid=Stream([1], batch_size=1))
    with pytest.warns(TreadleWarning, match="first epoch has not ended in 2 steps"):
        endless.fit(steps=2)


def mapped(draw):
    rows = datasets.Dataset.from_dict({"x": [0.0] * 12}).to_iterable_dataset()
    return rows.map(lambda some: {"x": [draw() for _ in some["x"]]}, batched=True, batch_size=5)


def drawing():
    for _ in range(12):
        yield {"x": random.random()}


@pytest.mark.parametrize(
    ("make", "forward"),
    [
        (lambda: mapped(lambda: 1.0), False),
        (lambda: mapped(random.random), True),
        (lambda: mapped(lambda: np.random.rand()), True),
        (lambda: mapped(lambda: torch.rand(()).item()), True),
        (lambda: datasets.IterableDataset.from_generator(drawing), True),
    ],
    ids=["no draws", "python", "numpy", "torch", "generator"],
)
def test_hugging_face_code_that_a_resume_runs_again_draws_the_same(make, forward, tmp_path):
    sink = Recorder()
    make_run(Stream(make(), batch_size=2), tmp_path / "whole").fit(steps=5)
    make_run(Stream(make(), batch_size=2), tmp_path / "cut").fit(steps=1)
    make_run(Stream(make(), batch_size=2), tmp_path / "cut", sinks=[sink]).fit(steps=5)
    assert sums(tmp_path / "cut") == sums(tmp_path / "whole")
    assert any("forward" in note for note in sink.notes) == forward


def test_a_version_of_datasets_with_other_insides_is_refused_with_a_way_out(monkeypatch):
    dataset = mapped(lambda: 1.0)
    monkeypatch.delattr(datasets.iterable_dataset, "BufferShuffledExamplesIterable")
    with pytest.raises(UsageError, match=r"lambda epoch: iter\(dataset\)"):
        make_run(Stream(dataset, batch_size=2)).train(1)
    assert make_run(Stream(lambda epoch: iter(dataset), batch_size=2)).fit(epochs=2).step == 12


class Rotating:
    def __init__(self):
        self.turn = 0

    def __iter__(self):
        self.turn += 1
        for number in range(4):
            yield (number + self.turn) % 4


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shard_may_count_its_passes_under_any_name(tmp_path, workers):
    seen, plain = [], Rotating()
    for steps in (3, 6):
        stream = treadle.Stream(Rotating(), batch_size=2, workers=workers)
        treadle.Run(seen.extend, stream, directory=tmp_path, sinks=[]).fit(steps=steps)
    assert seen == [*plain, *plain, *plain]

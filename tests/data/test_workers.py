"""The worker processes: what comes back from them, and what they share with the loop."""

import os
import traceback

import numpy as np
import pytest
import torch

import treadle
from treadle import Batches
from treadle.data.workers import Workers


def answers(fn, tasks):
    workers = Workers(1, fn)
    try:
        for task in tasks:
            yield workers.submit(0, task).result()
    finally:
        workers.close()


def arrays(size):
    numbers = torch.arange(size * 24.0).view(size, 2, 3, 4)
    return [
        numbers,
        numbers.bfloat16(),
        numbers > 5,
        numbers.contiguous(memory_format=torch.channels_last),
        numbers[::2, 1],
        numbers[:0],
        numbers[0, 0, 0, 1],
        numbers[:1].expand(3, -1, -1, -1),
        numbers.numpy(),
        numbers.numpy().T,
        numbers.numpy().transpose(0, 3, 1, 2),
    ]


@pytest.mark.parametrize("size", [2, 2000])
def test_arrays_arrive_with_their_values_types_and_layout(size):
    (got,) = answers(arrays, [size])
    for ours, theirs in zip(arrays(size), got, strict=True):
        assert (type(ours), ours.dtype, ours.shape) == (type(theirs), theirs.dtype, theirs.shape)
        assert (ours == theirs).all()
    assert got[3].is_contiguous(memory_format=torch.channels_last)
    got[0] += 1
    got[-3] += 1


def test_batches_that_the_script_keeps_stay_as_they_were_and_hold_few_files_open():
    before = len(os.listdir("/dev/fd"))
    kept = [batch[1:] for batch in answers(lambda n: np.full(10_000 + n, n), range(200))]
    assert [set(batch.tolist()) for batch in kept] == [{n} for n in range(200)]
    assert len(os.listdir("/dev/fd")) - before < 40


def test_the_memory_of_a_dropped_batch_is_used_again():
    batches = answers(lambda n: np.full(10_000, n), range(30))
    assert len({batch.ctypes.data for batch in batches}) <= 3


def test_a_file_opened_before_the_fork_has_its_own_offset_in_a_worker(tmp_path):
    (tmp_path / "bytes").write_bytes(bytes(range(9)))
    with open(tmp_path / "bytes", "rb", buffering=0) as file:
        file.seek(2)
        pairs = [(theirs, file.read(1)) for theirs in answers(file.read, [1, 1])]
    assert pairs == [(b"\2", b"\2"), (b"\3", b"\3")]


def make_error():
    class Unreadable(OSError):
        def __init__(self, path, *, reason):
            super().__init__(f"{path}: {reason}")
            self.reason, self.handle = reason, lambda: None

    return Unreadable


Unreadable = make_error()


def checked(index):
    if index == 57:
        raise Unreadable("a.png", reason="cut short")
    return index


class Images:
    def __len__(self):
        return 80

    def __getitem__(self, index):
        return checked(index)


class InBulk(Images):
    def __getitems__(self, indices):
        return [*map(checked, indices)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("data", "collate", "named"),
    [
        (Images(), None, "sample 57 of the Images"),
        (InBulk(), None, "sample 57 of the InBulk"),
        ((np.arange(80), Images()), None, "sample 57 of the Images"),
        (range(80), lambda rows: [*map(checked, rows)], "samples [56, 57, 58, 59] of the range"),
    ],
)
def test_an_error_in_loading_keeps_its_type_and_names_its_sample(data, collate, named, workers):
    source = Batches(data, 4, shuffle=False, collate=collate, workers=workers)
    run = treadle.Run(lambda batch: None, source, {"held out": source}, sinks=[])
    for work, name in ((lambda: run.train(20), "the training data"), (run.validate, "'held out'")):
        with pytest.raises(Unreadable, match="a.png: cut short") as caught:
            work()
        text = "".join(traceback.format_exception_only(caught.value))
        assert named in text and name in text and caught.value.reason == "cut short"
        assert run.step == 14


@pytest.mark.parametrize(
    "source",
    [
        lambda **options: Batches(range(7), 1, **options),
        lambda **options: treadle.Stream(range(7), batch_size=1, **options),
        lambda **options: treadle.Mix({"a": range(7)}, {"a": 1}, 1, **options),
    ],
)
def test_a_worker_reads_the_step_and_epoch_that_its_batch_is_for(tmp_path, source):
    seen = []
    for steps in (2, 10):
        data = source(collate=lambda _: np.array([[run.step, run.epoch]]), workers=2)  # noqa: B023
        run = treadle.Run(seen.extend, data, directory=tmp_path, steps_per_epoch=4, sinks=[])
        run.fit(steps=steps)
    assert [*map(tuple, seen)] == [(step, step // 4) for step in range(10)]


def test_results_can_be_taken_in_any_order_and_an_error_stays_with_its_task():
    workers = Workers(1, lambda number: 6 // number)
    try:
        half, failing, third = (workers.submit(0, number) for number in (2, 0, 3))
        assert (third.result(), half.result()) == (2, 3)
        with pytest.raises(ZeroDivisionError):
            failing.result()
    finally:
        workers.close()

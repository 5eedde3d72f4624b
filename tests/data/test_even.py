"""`even=True`: equally many passes on every process."""

import numpy as np
import pytest

import treadle
from treadle.core.seeds import Seeds
from treadle.data.source import Position, ReadContext

SOURCES = {
    "Batches": lambda n, size: treadle.Batches(np.arange(n), size, micro_batch_size=2, even=True),
    "Stream": lambda n, size: treadle.Stream(
        range(5), range(5, n), batch_size=size, micro_batch_size=2, even=True
    ),
    "TokenBatches": lambda n, size: treadle.TokenBatches(
        np.arange(n), [1] * n, 2, accumulate=size // 2, shuffle=False, even=True
    ),
}
each_source = pytest.mark.parametrize("make", SOURCES.values(), ids=SOURCES)


def context(rank=0, *, training=True):
    return ReadContext(Seeds(0), training, rank, 3, split=3)


@each_source
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("left", [0, 5])
def test_every_process_gets_the_same_passes_and_the_rest_is_counted(make, training, left):
    seen = []
    for rank in range(3):
        steps = [*make(24 + left, 12).read(Position(), context(rank, training=training))]
        assert [[each.samples for each in step.micro_batches] for step in steps] == [[2, 2]] * 2
        assert [step.counts for step in steps] == [None, {"dropped_samples": left}]
        seen += [int(x) for step in steps for each in step.micro_batches for x in each.data]
    assert len(set(seen)) == 24


@each_source
def test_a_run_reports_what_was_dropped_also_after_a_resume(make, tmp_path):
    for steps in (1, 4):
        run = treadle.Run(
            lambda batch: {}, make(29, 12), make(17, 12), directory=tmp_path, sinks=[]
        )
        metrics = run.fit(steps=steps).metrics
    assert (metrics["valid/samples"], metrics["valid/dropped_samples"]) == (12, 5)
    rows = [row for row in treadle.history(tmp_path) if "time/data_seconds" in row]
    assert [row.get("train/dropped_samples") for row in rows] == [None, 5, None, 5]


@pytest.mark.parametrize(
    "source",
    [
        *(make(24, 8) for make in SOURCES.values()),
        treadle.Batches(range(24), [6, 8], even=True),
        treadle.Batches(range(24), None, even=True),
        treadle.Mix({"only": range(24)}, {"only": 1}, 8, even=True),
    ],
)
def test_sizes_that_do_not_divide_are_refused(source):
    with pytest.raises(treadle.UsageError, match=r"cannot share .* on 3 processes.* multiple of"):
        source.check_even(context())


@each_source
def test_a_validation_set_that_fills_no_step_is_refused(make):
    with pytest.raises(treadle.UsageError, match=r"even=True leaves nothing|as even asks"):
        treadle.Run(lambda batch: {}, make(24, 12), make(7, 12), sinks=[]).validate()


def test_a_stream_with_several_readers_cannot_be_even():
    with pytest.raises(treadle.UsageError, match="Leave out readers"):
        treadle.Stream(range(4), range(4), batch_size=2, readers=2, even=True)

import itertools
import os
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import treadle
import treadle.torch
from treadle import Batches, Mix, UsageError
from treadle.core.seeds import Seeds
from treadle.data.source import Position, ReadContext

from tests.support.compare import step_rows

EVEN = {"a": 1, "b": 1}


def pair():
    return {"a": list(range(10)), "b": list(range(100, 107))}


def make_run(data, directory=None, **options):
    """The run, and the list to which it adds each micro-batch."""
    seen = []
    learn = lambda batch: seen.append(batch.tolist())  # noqa: E731
    return treadle.Run(learn, data, directory=directory, sinks=[], **options), seen


def trained(data, steps, directory=None, **options):
    run, seen = make_run(data, directory, **options)
    run.fit(steps=steps)
    return seen


def of(seen, low, high):
    return [each for batch in seen for each in batch if low <= each < high]


weight = st.one_of(st.integers(0, 3), st.floats(1e-3, 10))
schedules = st.integers(1, 6).flatmap(
    lambda count: st.lists(st.tuples(*[weight] * count).filter(any), min_size=1, max_size=12)
)


@given(schedules, st.integers(1, 9))
def test_over_any_stretch_a_count_misses_its_share_by_less_than_the_datasets(schedule, size):
    names = "abcdef"[: len(schedule[0])]
    by_step = [dict(zip(names, each, strict=True)) for each in schedule * 3]
    mix = Mix(dict.fromkeys(names, range(1)), lambda step: by_step[step - 1], size)
    steps = mix.read(Position(), ReadContext(Seeds(0)))
    missed = {name: [0] for name in names}
    for weights, drawn in zip(by_step, steps, strict=False):
        assert sum(drawn.counts.values()) == size
        for name in names:
            share = size * Fraction(weights[name]) / sum(map(Fraction, weights.values()))
            assert abs(drawn.counts[f"mix/{name}"] - share) < (1 + 1e-9 if share else 1)
            missed[name].append(missed[name][-1] + drawn.counts[f"mix/{name}"] - share)
    assert all(max(sums) - min(sums) < len(names) for sums in missed.values())


def test_each_dataset_goes_through_its_own_epochs_and_the_rows_count_its_samples(tmp_path):
    data = pair() | {"c": lambda epoch: range(1000 + 10 * epoch, 1003 + 10 * epoch)}
    seen = trained(Mix(data, {"a": 5, "b": 3.5, "c": 1.5}, 5), 12, tmp_path)
    for values, length in ((of(seen, 0, 100), 10), (of(seen, 100, 1000), 7)):
        epochs = [values[at : at + length] for at in range(0, 3 * length, length)]
        assert all(len(set(epoch)) == length for epoch in epochs)
        assert len({tuple(epoch) for epoch in epochs}) == 3
    assert of(seen, 1000, 2000) == [1000, 1001, 1002, 1010, 1011, 1012, 1020, 1021, 1022]
    counts = [row["train/mix/b"] for row in step_rows(tmp_path)]
    assert counts == [len(of([batch], 100, 1000)) for batch in seen]


def test_micro_batches_are_mixed_too_and_the_order_of_the_names_decides_nothing():
    seen = trained(Mix(pair(), EVEN, 8, micro_batch_size=2), 2)
    assert [len(of([batch], 0, 100)) for batch in seen] == [1] * 8
    assert trained(Mix(dict(reversed(pair().items())), EVEN, 8, micro_batch_size=2), 2) == seen


@pytest.mark.parametrize("workers", [0, 2])
def test_an_indexed_dataset_is_told_its_own_epoch(workers):
    class Epochs:
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 3

        def __getitem__(self, index):
            return self.epoch

    seen = trained(Mix({"a": Epochs()}, {"a": 1}, 2, workers=workers), 4)
    assert seen == [[0, 0], [0, 1], [1, 1], [2, 2]]


class Reshuffled:
    """It shuffles itself in place, with a generator of its own and the global one."""

    def __init__(self):
        self.values, self.generator = list(range(5)), np.random.default_rng(0)

    def set_epoch(self, epoch):
        self.generator.shuffle(self.values)
        np.random.shuffle(self.values)

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index] + np.random.rand()


def test_a_dataset_that_shuffles_itself_in_each_epoch_resumes_with_any_workers(tmp_path):
    def steps(last, workers, directory=tmp_path):
        return trained(Mix({"a": Reshuffled()}, {"a": 1}, 3, workers=workers), last, directory)

    assert steps(4, 2) + steps(6, 0) + steps(10, 1) == steps(10, 0, None)


def test_a_dataset_whose_length_changes_by_epoch_is_refused():
    class Growing(Reshuffled):
        def set_epoch(self, epoch):
            self.values = range(5 + epoch)

    with pytest.raises(UsageError, match=r"'a' had 5 samples, and has 6 after set_epoch\(1\)"):
        trained(Mix({"a": Growing()}, {"a": 1}, 3), 2)


def test_streams_that_share_a_generator_do_not_draw_the_same():
    generator = np.random.default_rng(0)
    data = {name: lambda epoch: iter(generator.random, None) for name in "ab"}
    assert len(set(of(trained(Mix(data, EVEN, 20), 5)[1:], 0, 1))) == 80


def test_workers_follow_weights_that_a_handler_moves():
    def steered(workers):
        weights = {"a": 1, "b": 0}
        data = {"a": range(10), "b": itertools.count(100)}
        run, seen = make_run(Mix(data, lambda step: weights, 2, workers=workers))
        run.on("step", every=2)(lambda run: weights.update(a=weights["b"], b=weights["a"]))
        run.fit(steps=8)
        return seen

    assert of(steered(0), 100, 200) == list(range(100, 108))
    assert steered(2) == steered(0)


class Curriculum:
    level = 0

    def __iter__(self):
        return (self.level for _ in range(32))


@pytest.mark.parametrize("form", ["attribute", "closure"])
def test_workers_do_not_hide_what_a_handler_changes_in_a_stream(form):
    curriculum = Curriculum()
    data = curriculum if form == "attribute" else lambda epoch: iter(curriculum)
    run, seen = make_run(Mix({"a": data}, {"a": 1}, 32, workers=1), steps_per_epoch=2)
    run.on("epoch_start")(lambda run: setattr(curriculum, "level", run.epoch))
    run.fit(epochs=3)
    assert seen == [[level] * 32 for level in (0, 0, 1, 1, 2, 2)]


def test_a_dict_of_weights_that_changes_under_way_is_refused():
    weights = {"a": 1, "b": 0}
    run, seen = make_run(Mix(pair(), weights, 2))
    weights["b"] = 5  # As for the next mixture of a sweep.
    run.fit(steps=2)
    assert len(of(seen, 0, 100)) == 4
    weights["a"] = 0
    with pytest.raises(UsageError, match="lambda step: weights"):
        run.fit(steps=3)


def test_datasets_may_have_different_kinds_of_array():
    data = {"a": torch.zeros(1), "b": np.ones(1, np.float32), "c": [2.0]}
    types = []
    learn = lambda batch: types.append((batch.dtype, batch.tolist()))  # noqa: E731
    treadle.Run(learn, Mix(data, dict.fromkeys(data, 1), 3), sinks=[]).fit(steps=1)
    assert types == [(np.float32, [0, 1, 2])]


def test_reading_ahead_raises_nothing_about_steps_that_are_not_made():
    def mix():
        return Mix({"a": iter(range(6))}, {"a": 1}, 2, workers=1)

    table = [EVEN] * 3
    assert len(trained(Mix(pair(), lambda step: table[step - 1], 2, workers=1), 3)) == 3
    assert trained(mix(), 3) == [[0, 1], [2, 3], [4, 5]]
    with pytest.raises(UsageError, match="can be read once"):
        trained(mix(), 4)


def test_workers_read_the_streams():
    data = {"a": lambda epoch: itertools.repeat(os.getpid())}
    assert os.getpid() not in trained(Mix(data, {"a": 1}, 2, workers=1), 1)[0]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_goes_on_through_workloads_epochs_and_a_failed_step(workers):
    seen, failures = [], [ZeroDivisionError]

    def learn(batch):
        if run.step == 3 and failures:
            raise failures.pop()
        seen.extend(batch.tolist())

    mix = Mix({"a": itertools.count()}, {"a": 1}, 7, workers=workers)
    run = treadle.Run(learn, mix, sinks=[], steps_per_epoch=2)
    run.train(1)
    with pytest.raises(ZeroDivisionError):
        run.fit(epochs=3)
    run.fit(epochs=3)
    assert seen == list(range(42))


def test_the_samples_of_any_step_are_known_also_after_the_weights_were_changed(tmp_path):
    def launch(weights, **options):
        data = {"a": list(range(0, 20, 2)), "b": itertools.count(1, 2)}
        return make_run(Mix(data, weights, 3), tmp_path, **options)

    run, seen = launch(EVEN)
    future = [run.samples(step)[0] for step in (1, 2, 3)]
    run.fit(steps=3)
    assert future == seen == [run.samples(step)[0] for step in (1, 2, 3)]
    with pytest.raises(UsageError, match=r"weights was \[0.5, 0.5\].*allow_changes=\['weights'\]"):
        launch({"a": 1, "b": 4})
    run, rest = launch({"a": 1, "b": 4}, allow_changes=["weights"])
    run.fit(steps=8)
    assert len(set(of(seen + rest, 0, 100))) == 24
    run, _ = launch({"a": 2, "b": 8})
    assert [run.samples(step)[0] for step in range(4, 9)] == rest


def test_a_resume_reads_no_sample_of_an_earlier_step(tmp_path):
    class Watched(list):
        def __getitem__(self, index):
            read.append(index)
            return index

    read = []
    trained(Mix({"a": Watched(range(1000))}, {"a": 1}, 4), 50, tmp_path)
    read = []
    assert trained(Mix({"a": Watched(range(1000))}, {"a": 1}, 4), 51, tmp_path) == [read]


def test_weights_may_change_for_steps_to_come_but_not_for_those_that_were_made(tmp_path):
    def until(last):
        return Mix(pair(), lambda step: {"a": step <= last, "b": step > last}, 2)

    trained(until(6), 4, tmp_path)
    with pytest.raises(UsageError, match="weights at step 4 was"):
        make_run(until(3), tmp_path)
    assert [len(of([batch], 0, 100)) for batch in trained(until(5), 7, tmp_path)] == [2, 0, 0]
    with pytest.raises(UsageError, match="weights at step 6 was"):
        make_run(until(6), tmp_path)


def test_a_dict_may_become_a_function_that_gave_the_same_so_far(tmp_path):
    def after(last):
        return Mix(pair(), lambda step: {"a": step <= last, "b": step > last}, 2)

    trained(Mix(pair(), {"a": 3, "b": 0}, 2), 3, tmp_path)
    with pytest.raises(UsageError, match="weights was"):
        make_run(after(2), tmp_path)
    assert [len(of([batch], 0, 100)) for batch in trained(after(4), 5, tmp_path)] == [2, 0]


def test_weights_that_ask_the_run_are_not_taken_for_changed(tmp_path):
    def weights(step):
        return {"a": run.epoch % 2, "b": 1 - run.epoch % 2}

    counts = []
    for steps in (1, 2, 3):
        run, seen = make_run(Mix(pair(), weights, 2), tmp_path, steps_per_epoch=1)
        run.fit(steps=steps)
        counts.append(len(of(seen, 0, 100)))
    assert counts == [0, 2, 0]


@pytest.mark.filterwarnings("error")
def test_without_epochs_fit_validates_at_its_end():
    run, _ = make_run(Mix(pair(), EVEN, 2), valid=Batches([0], 1))
    assert run.fit(steps=2).metrics["valid/samples"] == 1


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"b": list(range(200, 207))}, "other samples in 'b'"),
        ({"b": list(range(8))}, "length of 'b' was 7 and is now 8"),
        ({"c": lambda epoch: range(1, 50)}, "the dataset 'c'"),
    ],
)
def test_a_resume_with_one_other_dataset_is_refused(tmp_path, other, message):
    data = pair() | {"c": lambda epoch: range(50)}
    trained(Mix(data, dict.fromkeys(data, 1), 3), 2, tmp_path)
    with pytest.raises(UsageError, match=message):
        trained(Mix(data | other, dict.fromkeys(data, 1), 3), 3, tmp_path)


def test_a_dataset_can_be_added_and_the_others_keep_their_places(tmp_path):
    first = trained(Mix(pair(), EVEN, 2), 4, tmp_path)
    data = pair() | {"c": [1000]}
    rest = trained(Mix(data, dict.fromkeys(data, 1), 3), 10, tmp_path, allow_changes=["data"])
    assert sorted(of(first + rest, 0, 100)) == list(range(10))
    assert len(of(rest, 1000, 1001)) == 6


def test_a_run_carries_on_between_a_mix_and_other_data_at_its_own_step(tmp_path):
    trained(Batches(list(range(9)), 2), 3, tmp_path / "first")
    mix = Mix(pair(), lambda step: {"a": step == 4, "b": step != 4}, 2)
    seen = trained(mix, 5, tmp_path / "second", start_from=tmp_path / "first")
    assert [len(of([batch], 0, 100)) for batch in seen] == [2, 0]
    stream = treadle.Stream(range(100), batch_size=2)
    assert trained(stream, 6, start_from=tmp_path / "second") == [[10, 11]]


def test_an_error_names_the_dataset_and_the_sample():
    class Broken(list):
        def __getitem__(self, index):
            raise KeyError("gone")

    with pytest.raises(KeyError) as raised:
        trained(Mix({"web": Broken([0])}, {"web": 1}, 1), 1)
    assert "sample web[0]" in " ".join(raised.value.__notes__)


def with_scheduler_by_epoch():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = treadle.per_epoch(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    learner = treadle.torch.Learner(model, optimizer, lambda m, b: 0, scheduler=scheduler)
    treadle.Run(learner, Mix(pair(), EVEN, 2), sinks=[])


def fit(directory=None, **options):
    make_run(Mix(pair(), EVEN, 2), directory, valid=Batches([0], 1))[0].fit(**options)


@pytest.mark.parametrize("work", ["validate", "checkpoint"])
def test_a_cadence_in_epochs_that_never_end_is_refused(tmp_path, work):
    with pytest.raises(UsageError, match=f"{work}= would never come due"):
        fit(tmp_path, steps=2, **{work: treadle.every(epochs=1)})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Mix([[1], [2]], EVEN, 2), "a dict of datasets by name"),
        (lambda: Mix(pair(), [1, 1], 2), "weights is a list"),
        (lambda: Mix(pair(), {"a": 1}, 2), "lacks 'b'"),
        (lambda: Mix(pair(), EVEN | {"c": 1}, 2), "no dataset 'c'"),
        (lambda: Mix(pair(), {"a": 1, "b": -1}, 2), "gives 'b' -1"),
        (lambda: Mix(pair(), {"a": 1, "b": np.nan}, 2), "gives 'b' nan"),
        (lambda: trained(Mix(pair(), lambda n: {"a": 2 - n, "b": 0}, 2), 2), r"weights\(2\) .* 0"),
        (lambda: Mix({"a": []}, {"a": 1}, 2), "'a' cannot be mixed.* empty"),
        (lambda: Mix({"a": Batches([1], 1)}, {"a": 1}, 2), "'a' is a Batches"),
        (lambda: trained(Mix({"a": lambda epoch: []}, {"a": 1}, 2), 1), "'a' gave nothing"),
        (lambda: make_run(Batches([0], 1))[0].evaluate(Mix(pair(), EVEN, 2)), "never ends"),
        (lambda: fit(epochs=1), r"would not finish.*steps_per_epoch"),
        (lambda: fit(steps=9, best=treadle.maximize("valid/samples", 2)), "patience would never"),
        (with_scheduler_by_epoch, "scheduler would never step"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(UsageError, match=message):
        call()

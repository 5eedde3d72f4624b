import contextlib
import functools

import pytest
import torch

import treadle

from tests.support import compare
from tests.support.models import Counter, noisy, one_variable


@pytest.mark.parametrize(
    ("filters", "steps"),
    [
        ({"every": 3}, [3, 6, 9]),
        ({"once": 4}, [4]),
        ({"after": 7}, [8, 9, 10]),
        ({"before": 3}, [1, 2]),
        ({"every": 2, "after": 4, "before": 9}, [6, 8]),
        ({"when": lambda run: run.step in (2, 7)}, [2, 7]),
    ],
)
def test_filters(filters, steps):
    run, _ = one_variable()
    seen = []
    run.on("step", **filters)(lambda run: seen.append(run.step))
    run.train(10)
    assert seen == steps


def test_events_come_in_order_and_the_checkpoint_is_on_disk_for_its_handler(tmp_path):
    run, _ = noisy(tmp_path)
    seen = []
    for name in ("end", "checkpoint", "validation", "epoch", "step", "epoch_start", "start"):
        run.on(name)(lambda run, name=name: seen.append((name, run.step)))
    run.on("checkpoint")(lambda run: seen.append(compare.saved_steps(tmp_path)[-1]))
    run.fit(steps=5, checkpoint=treadle.every(epochs=1))
    assert seen == [
        *[("start", 0), ("epoch_start", 0), ("step", 1), ("step", 2), ("step", 3), ("step", 4)],
        *[("epoch", 4), ("validation", 4), ("checkpoint", 4), 4, ("epoch_start", 4), ("step", 5)],
        *[("validation", 5), ("checkpoint", 5), 5, ("end", 5)],
    ]


def test_handlers_run_in_the_order_added_until_removed():
    run, _ = one_variable()
    seen = []
    first = run.on("step", "mine")(lambda run: seen.append("a"))
    run.on("step")(lambda run: seen.append("b"))
    run.train(1)
    run.emit("mine")
    run.off(first)
    run.train(1)
    run.emit("mine")
    assert seen == ["a", "b", "a", "b"]


def test_counts_survive_a_resume(tmp_path):
    seen = []
    for steps in (4, 12, 24):
        run, _ = noisy(tmp_path)
        run.on("step")(lambda run: run.emit("tick"))
        for name, every in (("epoch", 5), ("validation", 2), ("tick", 10), ("end", 3)):
            run.on(name, every=every)(lambda run, name=name: seen.append((name, run.step)))
        run.fit(steps=steps)
    assert seen == [
        *[("validation", 8), ("tick", 10), ("validation", 16), ("tick", 20), ("epoch", 20)],
        *[("validation", 24), ("end", 24)],
    ]


@pytest.mark.parametrize(
    ("slip", "meant"),
    [("steps", "step"), ("Epoch", "epoch"), ("epoch_end", "epoch"), ("valdation", "validation")],
)
def test_a_slip_for_a_built_in_event_names_the_right_one(slip, meant):
    with pytest.raises(treadle.UsageError, match=f"Did you mean '{meant}'"):
        one_variable()[0].on(slip)


def test_names_of_ones_own_are_allowed():
    run, _ = one_variable()
    seen = []
    names = ["restart", "substep", "sample", "spike", "backward_done"]
    run.on(*names)(seen.append)
    for name in names:
        run.emit(name)
    assert len(seen) == len(names)


@pytest.mark.parametrize("event", ["step", "validation"])
def test_a_checkpoint_from_a_handler_neither_skips_nor_repeats_the_rest(tmp_path, event):
    def launch(directory, crash):
        def plateau(optimizer):
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, 0)
            return {"scheduler": treadle.on_metric(scheduler, "valid/samples")}

        run, _ = noisy(directory, learner=plateau)
        calls = run.track("calls", Counter([]))

        @run.on(event, when=lambda run: run.step == 8)
        def save(run):
            run.checkpoint()
            if crash:
                raise ConnectionError

        for name in ("step", "epoch", "validation"):
            run.on(name)(lambda run, name=name: calls.value.append((name, run.step)))
        run.fit(epochs=3)
        return calls.value

    with pytest.raises(ConnectionError):
        launch(tmp_path / "broken", crash=True)
    assert launch(tmp_path / "broken", crash=False) == launch(tmp_path / "whole", crash=False)
    compare.assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_what_a_handler_logs_joins_its_steps_row(tmp_path):
    run, _ = one_variable(directory=tmp_path)
    run.on("step", every=2)(lambda run: treadle.log("twice", 2 * run.metrics["train/loss"]))
    run.train(3)
    rows = treadle.history(tmp_path)
    assert [row.get("train/twice") for row in rows] == [None, 2 * rows[1]["train/loss"], None]


def test_what_a_handler_logs_is_kept_when_a_later_one_saves(tmp_path):
    run, _ = one_variable(directory=tmp_path)
    run.on("step")(lambda run: treadle.log("mine", 1))
    run.on("step", every=2)(lambda run: run.checkpoint())
    run.train(3)
    assert [row["train/mine"] for row in treadle.history(tmp_path)] == [1, 1, 1]


def test_a_watching_handler_changes_no_other_handlers_random_numbers():
    def drawn(*watchers):
        run, seen = one_variable()[0], []
        for handler in (*watchers, lambda run: seen.append(torch.rand(1))):
            run.on("step")(handler)
        run.train(2)
        return seen

    assert drawn() == drawn(lambda run: torch.rand(5))


CALLS = []


def note(label, run):
    CALLS.append((label, run.step))


class Noting:
    def __init__(self, label):
        self.label = label

    def __call__(self, run):
        note(self.label, run)

    def method(self, run):
        note(self.label, run)


def functions():
    def a(run):
        note("a", run)

    def b(run):
        note("b", run)

    def c(run):
        note("c", run)

    def d(run):
        note("d", run)

    return [a, b, c, d]


def lambdas():
    return [
        lambda run: note("a", run),
        lambda run: note("b", run),
        lambda run: note("c", run),
        lambda run: note("d", run),
    ]


def closure(label):
    return lambda run: note(label, run)


HANDLERS = {
    "functions": functions,
    "lambdas": lambdas,
    "closures": lambda: map(closure, "abcd"),
    "defaults": lambda: [lambda run, label=label: note(label, run) for label in "abcd"],
    "partials": lambda: [functools.partial(note, label) for label in "abcd"],
    "objects": lambda: map(Noting, "abcd"),
    "methods": lambda: [Noting(label).method for label in "abcd"],
}


def calls_of_a_launch(directory, handlers, *, crash=False):
    """`handlers(run)` lists those of step 2, with None for one that saves and may then crash."""

    def save(run):
        run.checkpoint()
        if crash:
            raise ConnectionError

    run = treadle.Run(lambda batch: {}, treadle.Batches(range(4), 1), directory=directory, sinks=[])
    CALLS.clear()
    for handler in handlers(run):
        run.on("step", once=2)(handler or save)
    with pytest.raises(ConnectionError) if crash else contextlib.nullcontext():
        run.fit(steps=3)
    return list(CALLS)


@pytest.mark.parametrize("kind", HANDLERS)
@pytest.mark.parametrize("order", ["a-bc", "-bc", "a-c", "da-bc", "a-dbc", "cb-a", "bc"])
def test_pending_calls_are_made_once_whatever_became_of_the_other_handlers(tmp_path, kind, order):
    def arranged(labels):
        return lambda run: map(dict(zip("abcd", HANDLERS[kind](), strict=True)).get, labels)

    assert calls_of_a_launch(tmp_path, arranged("a-bc"), crash=True) == [("a", 2)]
    assert calls_of_a_launch(tmp_path, arranged(order)) == [(x, 2) for x in "bc" if x in order]


def test_a_pending_handler_that_was_edited_is_still_called(tmp_path):
    def b(run):
        note("edited", run)

    calls_of_a_launch(tmp_path, lambda run: [functions()[0], None, functions()[1]], crash=True)
    assert calls_of_a_launch(tmp_path, lambda run: [None, b]) == [("edited", 2)]


def test_handlers_made_from_the_runs_position_are_not_taken_for_each_other(tmp_path):
    def handlers(run):
        return [closure(run.step), None, closure(run.step + 2)]

    assert calls_of_a_launch(tmp_path, handlers, crash=True) == [(0, 2)]
    assert calls_of_a_launch(tmp_path, handlers) == [(4, 2)]


def test_one_handler_that_was_added_thrice_gets_the_calls_that_are_left(tmp_path):
    same = closure("same")
    calls_of_a_launch(tmp_path, lambda run: [same, None, same, same], crash=True)
    assert calls_of_a_launch(tmp_path, lambda run: [same, same, same]) == [("same", 2)] * 2

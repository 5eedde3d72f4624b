import numpy as np
import pytest
import torch

import treadle
import treadle.torch
from treadle import Checkpoint, Stop, Train, Validate

from tests.support import compare
from tests.support.models import classify, noisy, one_variable, squared_error


def test_train_crosses_epochs_and_its_reply_covers_its_own_steps_only():
    run, _ = one_variable()
    run.train(10)
    reply = run.train(10)
    losses = [0.998 ** (2 * n) for n in range(10, 20)]
    assert (reply.step, run.step, run.epoch, reply.stop_requested) == (20, 20, 1, False)
    assert [each["train/loss"] for each in reply.per_step] == pytest.approx(losses, abs=1e-6)
    assert reply.metrics["train/loss"] == pytest.approx(np.mean(losses), abs=1e-6)
    assert reply.metrics["train/samples"] == 40


def test_every_workload_gets_one_reply(tmp_path):
    run, _ = one_variable(directory=tmp_path)
    replies = []

    def plan():
        for count in range(1, 16):
            replies.append((yield Train(5)))
            if count % 4 == 0:
                replies.append((yield Validate()))

    run.execute(plan())
    assert len(replies) == 18
    assert [row["step"] for row in compare.step_rows(tmp_path)] == list(range(1, 76))
    assert compare.validated_steps(tmp_path) == [20, 40, 60]


def test_a_list_is_a_stream_and_stop_ends_it():
    run, _ = one_variable()
    run.execute([Train(3), Train(until=5), Train(until=2), Stop(), Train(100)])
    assert run.step == 5


def test_train_can_end_on_a_condition():
    run, _ = one_variable()

    def plan():
        reply = yield Train(when=lambda run: run.epoch == 2)
        assert (reply.step, len(reply.per_step)) == (32, 32)
        assert (yield Train(100, when=lambda run: True)).step == 33

    run.execute(plan())
    assert run.step == 33


def test_after_a_stop_one_train_does_nothing_and_a_second_is_an_error(tmp_path):
    run, _ = one_variable(directory=tmp_path)
    run.on("step", once=3)(lambda run: run.stop())
    seen = []

    def plan():
        for workload in (Train(10), Validate(), Checkpoint(), Train(10), Train(10)):
            seen.append((yield workload))

    with pytest.raises(treadle.UsageError, match="stop_requested"):
        run.execute(plan())
    assert [reply.step for reply in seen] == [3, 3, 3, 3]
    assert seen[0].stop_requested and seen[3].stop_requested and seen[3].per_step == []


def test_an_exception_closes_the_generator_and_leaves_the_directory_sound(tmp_path):
    def failing(model, batch):
        if run.step == 7:
            raise KeyError("boom")
        return classify(model, batch)

    closed = []

    def plan():
        try:
            yield Train(5)
            yield Checkpoint(wait=False)
            yield Train(5)
        finally:
            closed.append(True)

    run, _ = noisy(tmp_path / "broken", loss_fn=failing)
    with pytest.raises(KeyError, match="step 8"):
        run.execute(plan())
    assert closed and len(treadle.history(tmp_path / "broken")) == 7
    for name in ("broken", "whole"):
        noisy(tmp_path / name)[0].execute([Train(until=10), Checkpoint()])
    compare.assert_same_run(tmp_path / "broken", tmp_path / "whole")


def test_a_step_that_raised_can_be_tried_again():
    def flaky(model, batch):
        loss = classify(model, batch)
        if run.step == 2 and failures:
            raise failures.pop()
        return loss

    failures = [OSError("once")]
    run, model = noisy(loss_fn=flaky)
    with pytest.raises(OSError, match="once"):
        run.fit(steps=6)
    run.fit(steps=6)
    whole, expected = noisy()
    whole.fit(steps=6)
    compare.assert_same_weights(model, expected)


def test_predictions_are_in_the_reply_and_not_in_the_history(tmp_path):
    def predict(model, batch):
        x, _ = batch
        extras = {"out": model(x), "ragged": [[1], [1, 2]], "text": "word"}
        return treadle.Loss(squared_error(model, batch), metrics=extras)

    run, _ = one_variable(predict, directory=tmp_path)
    trained, checked = run.train(2), run.validate()
    assert trained.metrics["train/out"].shape == (8, 1)
    assert trained.per_step[1]["train/ragged"] == [[1], [1, 2]]
    assert checked.metrics["valid/text"] == ["word"] * 16
    names = {name.split("/")[-1] for row in treadle.history(tmp_path) for name in row}
    assert names.isdisjoint({"out", "ragged", "text"})


def test_a_checkpoint_at_a_path_of_the_users_is_never_cleaned_up(tmp_path):
    run, _ = noisy(tmp_path, keep=1)
    run.train(3)
    before = run.validate().metrics
    saved = run.checkpoint(tmp_path / "checkpoints" / "mine")
    run.fit(steps=12, checkpoint=treadle.every(steps=1))
    assert saved.step == 3 and saved.id != run.checkpoint().id
    assert noisy(start_from=saved.path)[0].validate().metrics == before


def test_1000_steps_equal_100_and_900_in_a_new_process(tmp_path, launch):
    for name, steps in (("whole", 1000), ("parts", 100), ("parts", 1000)):
        launch("train_until.py", tmp_path / name, steps).succeeds()
    assert len(compare.rows(tmp_path / "parts")) == 1000
    compare.assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("pause_at", [3, 5])
def test_a_paused_plan_validates_as_an_unbroken_one(tmp_path, pause_at):
    def plan(run):
        while run.step < 10:
            yield Train(until=(run.step // 5 + 1) * 5)
            yield Validate()

    run, _ = noisy(tmp_path)
    run.on("step", once=pause_at)(lambda run: run.pause())
    run.execute(plan(run))
    run, _ = noisy(tmp_path)
    assert run.step == pause_at
    run.execute(plan(run))
    assert compare.validated_steps(tmp_path) == [5, 10]


class IndexWeighted(treadle.Metric):
    def __init__(self, total):
        self.totals = [total]

    def merge(self, other):
        self.totals += other.totals
        return self

    def compute(self):
        return sum(place * total for place, total in enumerate(self.totals))


def test_reducers_see_batches_in_order():
    def loss_fn(model, batch):
        total = batch[1].sum()
        metrics = {
            "by_step": treadle.Reduce(total * run.step, sum),
            "function": treadle.Reduce(total, lambda v: sum(i * t for i, t in enumerate(v))),
            "class": IndexWeighted(total),
        }
        return treadle.Loss(squared_error(model, batch), metrics=metrics)

    run, _ = one_variable(loss_fn)
    replies = [run.train(10).metrics for _ in range(3)]
    assert [each["train/by_step"] for each in replies] == [180, 580, 980]
    assert [each["train/class"] for each in replies] == [180, 180, 180]
    checked = run.validate().metrics
    assert checked["valid/function"] == checked["valid/class"] == 480


def test_a_short_last_batch_counts_for_what_it_holds():
    def measure(y):
        return {
            "sum": treadle.Sum(y),
            "mean": y.mean(),
            "list": treadle.Sum([y, y]),
            "dict": treadle.Reduce(
                {"a": y, "b": y}, lambda v: sum(sum(d["a"] + d["b"]) for d in v)
            ),
        }

    labels = treadle.Batches(np.arange(10.0), batch_size=4)
    run = treadle.Run(measure, labels, labels, sinks=[])
    expected = {"sum": 45, "mean": 4.5, "list": 90, "dict": 90, "samples": 10}
    for _ in range(2):
        assert run.validate().metrics == {f"valid/{k}": v for k, v in expected.items()}


def test_evaluate_touches_no_history_and_takes_another_function(tmp_path):
    run, _ = noisy(tmp_path)
    run.train(2)
    data = treadle.Batches((torch.zeros(5, 4), torch.arange(5)), batch_size=2)
    result = run.evaluate(data, name="new", fn=lambda model, batch: {"labels": batch[1]})
    assert result["new/labels"].tolist() == [0, 1, 2, 3, 4]
    assert len(treadle.history(tmp_path)) == 2 and "new/labels" not in run.metrics


def test_work_leaves_the_callers_generators_alone():
    run, _ = noisy()
    treadle.seed(5)
    expected = (torch.rand(1), np.random.rand())
    treadle.seed(5)
    run.fit(steps=2)
    assert (torch.rand(1), np.random.rand()) == expected

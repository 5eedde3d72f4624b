import itertools
import math

import pytest
import torch
from torch.optim import lr_scheduler

import treadle
from treadle import every, maximize, minimize

from tests.support import compare
from tests.support.models import Augmented, Recorder, classify, noisy, one_variable, squared_error


def scripted(losses, **options):
    """A run whose validation at step n has the loss `losses[n - 1]`."""
    learner = {"eval_fn": lambda model, batch: {"loss": treadle.Last(losses[run.step - 1])}}
    run, model = one_variable(learner=learner, **options)
    return run, model


def plateau(optimizer):
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
    return {"scheduler": treadle.on_metric(scheduler, "valid/loss")}


@pytest.mark.parametrize(
    ("limits", "step", "reason"),
    [({"epochs": 2, "steps": 99}, 32, "epochs"), ({"epochs": 2, "steps": 21}, 21, "steps")],
)
def test_fit_ends_at_the_first_limit_then_validates_and_saves(tmp_path, limits, step, reason):
    result = one_variable(directory=tmp_path)[0].fit(**limits)
    assert (result.step, result.reason, result.finished, result.best) == (step, reason, True, None)
    assert compare.validated_steps(tmp_path) == [16, step]
    assert compare.saved_steps(tmp_path) == [step]
    assert result.metrics["valid/loss"] == pytest.approx(0.998 ** (2 * step), abs=1e-6)


def test_cadences_can_be_combined_and_turned_off(tmp_path):
    run, _ = one_variable(directory=tmp_path)
    run.fit(steps=25, validate=every(steps=10, epochs=1), checkpoint=None)
    assert compare.validated_steps(tmp_path) == [10, 16, 20, 25]
    assert compare.saved_steps(tmp_path) == []
    run.fit(steps=40, validate=None, checkpoint=every(epochs=2))
    assert compare.validated_steps(tmp_path)[-1] == 25
    assert compare.saved_steps(tmp_path) == [32, 40]


def test_checkpoints_can_follow_the_clock(tmp_path):
    one_variable(directory=tmp_path, keep=None)[0].fit(steps=4, checkpoint=every(minutes=1e-12))
    assert compare.saved_steps(tmp_path) == [1, 2, 3, 4]


def test_min_lr_waits_for_the_warm_up_also_across_a_resume(tmp_path):
    factors = [0.01, 0.05, 1, 0.5, 0.05, 0.01]

    def schedule(optimizer):
        return {"scheduler": lr_scheduler.LambdaLR(optimizer, lambda step: factors[step])}

    for steps, expected in ((3, (3, "steps")), (None, (4, "min_lr")), (None, (4, "min_lr"))):
        run, _ = one_variable(learner=schedule, directory=tmp_path)
        result = run.fit(min_lr=1e-4, steps=steps)
        assert (result.step, result.reason) == expected


def test_patience_ends_the_run_and_only_a_strict_improvement_is_best(tmp_path):
    run, model = scripted([5, 4, 4, 4.5, 1], directory=tmp_path, keep=1)
    result = run.fit(validate=every(steps=1), best=minimize("valid/loss", patience=2))
    assert (result.step, result.reason, result.best.step, result.best.value) == (
        4,
        "patience",
        2,
        4,
    )
    assert compare.checkpoints(tmp_path)[0] == result.best.path
    assert compare.saved_steps(tmp_path) == [2, 4]
    with run.best_weights():
        assert model.weight.item() == pytest.approx(1 - 0.998**2, abs=1e-7)
    assert model.weight.item() == pytest.approx(1 - 0.998**4, abs=1e-7)


@pytest.mark.parametrize(
    ("losses", "goal", "best"),
    [
        ([5, 4.75, 4.5, 4.25], minimize("valid/loss", min_delta=0.5), 4),
        ([math.nan, 3, math.nan, 3], minimize("valid/loss"), 2),
        ([1, 3, 2, 3], maximize("valid/loss"), 2),
    ],
)
def test_the_best_without_a_directory_is_kept_in_memory(losses, goal, best):
    run, model = scripted(losses)
    result = run.fit(steps=4, validate=every(steps=1), best=goal)
    assert (result.best.step, result.best.path) == (best, None)
    with run.best_weights():
        assert model.weight.item() == pytest.approx(1 - 0.998**best, abs=1e-7)
        with pytest.raises(treadle.UsageError, match="best_weights"):
            run.train(1)


def test_best_and_patience_survive_a_resume_at_every_step(tmp_path):
    results = []
    for _ in range(5):
        run, _ = scripted([5, 4, 4, 4.5, 1], directory=tmp_path)
        run.on("validation")(lambda run: run.pause())
        results.append(run.fit(validate=every(steps=1), best=minimize("valid/loss", patience=2)))
    assert [(r.step, r.reason) for r in results[-2:]] == [(4, "paused"), (4, "patience")]
    assert results[-1].best.step == 2
    assert compare.validated_steps(tmp_path) == [1, 2, 3, 4]


def test_37_steps_extended_to_100_give_the_weights_of_100(tmp_path):
    options = {"validate": every(steps=10), "best": minimize("valid/loss", patience=50)}
    noisy(tmp_path, learner=plateau)[0].fit(steps=37, **options)
    extended, model = noisy(tmp_path, learner=plateau)
    whole, expected = noisy(learner=plateau)
    assert extended.fit(steps=100, **options).metrics["train/lr"] < 0.01
    whole.fit(steps=100, **options)
    compare.assert_same_weights(model, expected)


def test_a_validation_off_the_cadence_can_be_best_but_does_not_move_patience(tmp_path):
    losses = [9, 5, 1, 4, 9, 4.5, 9, 4.5, 9, 9]
    options = {"validate": every(steps=2), "best": minimize("valid/loss", patience=2)}
    assert scripted(losses, directory=tmp_path)[0].fit(steps=3, **options).best.step == 3
    result = scripted(losses, directory=tmp_path)[0].fit(**options)
    assert (result.step, result.best.step) == (8, 3)


def test_validation_sets_report_separately_on_their_own_cadences(tmp_path):
    def ones(target):
        return treadle.Batches((torch.zeros(3, 1), torch.full((3, 1), target)), batch_size=2)

    learner = {"eval_fn": {"far": lambda model, batch: {"gap": batch[1].mean()}}}
    valid = {"near": ones(2.0), "far": ones(3.0)}
    run, _ = one_variable(valid=valid, learner=learner, directory=tmp_path)
    goal = minimize("far/gap", patience=2)
    result = run.fit(validate={"near": every(steps=2), "far": every(steps=3)}, best=goal)
    assert compare.validated_steps(tmp_path, "near/loss") == [2, 4, 6, 8, 9]
    assert compare.validated_steps(tmp_path, "far/gap") == [3, 6, 9]
    assert (result.metrics["near/loss"], result.metrics["far/gap"]) == (4, 3)
    assert result.metrics["train/loss"] == pytest.approx(0.998**16, abs=1e-6)


def test_the_epochs_summary_is_the_exact_merge_also_across_a_resume(tmp_path):
    def loss_fn(model, batch):
        loss = classify(model, batch).value
        metrics = {"worst": treadle.Max(loss), "exp": treadle.Mean(loss).map(math.exp)}
        return treadle.Loss(loss, metrics=metrics)

    noisy(tmp_path, loss_fn=loss_fn)[0].fit(steps=6)
    sink = Recorder()
    run, _ = noisy(tmp_path, loss_fn=loss_fn, sinks=[sink])
    run.fit(steps=9)
    rows = compare.step_rows(tmp_path)[4:8]
    mean = sum(row["train/loss"] * row["train/samples"] for row in rows) / 22
    summary = run.epoch_metrics
    assert (summary["train/loss"], summary["train/exp"]) == (mean, math.exp(mean))
    assert summary["train/worst"] == max(row["train/loss"] for row in rows)
    assert sink.epochs == [{"step": 8, "epoch": 2, **summary}]


def test_max_time_pauses_with_a_checkpoint_and_no_validation(tmp_path):
    run, _ = one_variable(directory=tmp_path)
    result = run.fit(steps=3, max_time=0)
    assert (result.step, result.reason, result.finished) == (1, "paused", False)
    assert (compare.saved_steps(tmp_path), compare.validated_steps(tmp_path)) == ([1], [])
    assert run.fit(steps=3).reason == "steps"


def test_a_stopped_run_stays_stopped_until_fit_gets_other_limits(tmp_path):
    run, _ = one_variable(directory=tmp_path)
    run.on("step", once=3)(lambda run: run.stop())
    assert (run.fit(steps=10).reason, compare.validated_steps(tmp_path)) == ("stopped", [3])
    run, _ = one_variable(directory=tmp_path)
    assert (run.fit(steps=10).reason, run.step) == ("stopped", 3)
    assert (run.fit(steps=11).reason, run.step) == ("steps", 11)


def test_a_stop_from_a_checkpoints_handler_is_saved_too(tmp_path):
    run, _ = one_variable(directory=tmp_path)
    run.on("checkpoint")(lambda run: run.stop())
    run.fit(steps=10, checkpoint=every(steps=2), validate=None)
    assert one_variable(directory=tmp_path)[0].fit(steps=10).step == 2


@pytest.mark.parametrize("limits", [{"epochs": 2}, {"best": minimize("valid/samples", 1)}])
def test_a_finished_run_does_nothing_when_run_again_and_says_so(tmp_path, limits):
    first = noisy(tmp_path)[0].fit(**limits)
    before = compare.contents(tmp_path / "checkpoints"), treadle.history(tmp_path)
    sink = Recorder()
    again = noisy(tmp_path, sinks=[sink], loss_fn=lambda model, batch: 1 / 0)[0].fit(**limits)
    assert again == first
    assert (compare.contents(tmp_path / "checkpoints"), treadle.history(tmp_path)) == before
    assert sum("Nothing left to do" in note for note in sink.notes) == 1


def test_watching_changes_no_weight(tmp_path):
    def sampling(model, batch):
        model.visits += 1
        return classify(model, (batch[0] + torch.randn(4) * model.visits, batch[1]))

    models = []
    for place, cadence in enumerate((None, every(steps=1), every(steps=3))):
        run, model = noisy(tmp_path / str(place), loss_fn=sampling)
        model.register_buffer("visits", torch.zeros(()))
        if place == 2:
            run.on("step")(lambda run: (run.metrics, torch.rand(3)))
            run.on("step", every=2)(lambda run: run.evaluate(treadle.Batches(Augmented(), 5)))
        run.fit(epochs=2, validate=cadence, checkpoint=cadence)
        models.append(model)
    compare.assert_same_weights(models[0], models[1])
    compare.assert_same_weights(models[0], models[2])


def test_validation_draws_the_same_numbers_every_time():
    run, _ = one_variable(lambda model, batch: squared_error(model, batch) * 0 + torch.rand(()))
    first = run.validate().metrics
    run.train(3)
    assert run.validate().metrics == first


def counting(items, **limits):
    valid = treadle.Batches([1], 1)
    stream = treadle.Stream(lambda epoch: itertools.islice(itertools.count(), items), batch_size=1)
    return treadle.Run(lambda batch: {}, stream, valid, sinks=[]).fit(**limits)


@pytest.mark.parametrize(
    ("limits", "message"),
    [({"steps": 5}, "5 steps.*validation"), ({"steps": 1200}, "1,000 steps.*validation")],
)
def test_an_endless_stream_is_not_left_unvalidated_in_silence(limits, message):
    with pytest.warns(treadle.TreadleWarning, match=message) as warned:
        assert counting(None, **limits).metrics["valid/samples"] == 1
    assert len(warned) == 1


def test_an_epoch_limit_on_an_endless_stream_warns():
    # The tests turn this warning into an error, which is what ends the run.
    with pytest.raises(treadle.TreadleWarning, match="holds up epochs=1"):
        counting(None, epochs=1, validate=every(steps=500))


def test_a_stream_that_ends_or_a_cadence_in_steps_gives_no_warning():
    assert counting(3, steps=5).step == counting(None, steps=5, validate=every(steps=2)).step == 5


@pytest.mark.parametrize("first", [{"epochs": 1}, {"best": maximize("valid/samples", 1)}])
@pytest.mark.parametrize("pause_at", [8, 10, 12, 16])
def test_a_script_that_calls_fit_twice_resumes_anywhere(tmp_path, first, pause_at):
    def script(directory, pause_at=10**6):
        run, _ = noisy(directory, keep=1, learner=plateau)
        run.fit(**first)
        run.on("step", once=pause_at)(lambda run: run.pause())
        return run.fit(epochs=9, best=minimize("valid/samples", patience=2))

    whole = script(tmp_path / "whole")
    script(tmp_path / "parts", pause_at)
    for _ in range(2):
        result = script(tmp_path / "parts")
        assert (result.step, result.best.step) == (whole.step, whole.best.step)
        assert result.best.path.is_dir()
        compare.assert_same_run(tmp_path / "parts", tmp_path / "whole")


@pytest.mark.parametrize("steps, reason", [(2, "steps"), (8, "epochs"), (9, "epochs")])
def test_a_fit_that_a_later_one_has_passed_keeps_its_reason(tmp_path, steps, reason):
    for _ in range(2):
        run, _ = noisy(tmp_path, valid=None)
        assert run.fit(epochs=2, steps=steps).reason == reason
        assert run.fit(epochs=3).step == 12


def test_a_plain_function_has_no_best_weights_to_hold():
    data = treadle.Batches([1], 1)
    run = treadle.Run(lambda batch: {"loss": 1}, data, data, sinks=[])
    run.fit(steps=1, best=minimize("valid/loss"))
    with pytest.raises(treadle.UsageError, match="start_from"), run.best_weights():
        pass

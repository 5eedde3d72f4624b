"""Callbacks, and the events that came with them."""

import pytest
import torch

import treadle

from tests.support.models import Recorder, noisy, one_variable


class Killed(BaseException):
    """Ends a launch with nothing more saved."""


class Trace(treadle.Callback):
    """Its state is the list of its calls."""

    def __init__(self):
        self.calls = []
        for event in ("epoch_start", "before_step", "step", "epoch"):
            self.listen(event)
        for event in ("before_validation", "validation"):
            self.listen(event)

    def listen(self, event):
        setattr(self, f"on_{event}", lambda run: self.calls.append(f"{event} {run.step}"))

    def state_dict(self):
        return {"calls": list(self.calls)}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Losses(treadle.Callback):
    def __init__(self):
        self.seen = []

    def on_rows(self, run, rows):
        self.seen += [[row["step"], row["train/loss"]] for row in rows if "train/loss" in row]

    def state_dict(self):
        return {"seen": list(self.seen)}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def plain(directory=None, **options):
    data = treadle.Batches([0, 1], 1)
    return treadle.Run(lambda batch: {}, data, data, directory=directory, sinks=[], **options)


def test_the_events_come_in_order(tmp_path):
    run = plain(tmp_path)
    trace = Trace()
    for event in ("start", "before_checkpoint", "checkpoint", "end"):
        trace.listen(event)
    assert run.add(trace) is trace
    run.fit(epochs=1)
    assert trace.calls == [
        *("start 0", "epoch_start 0", "before_step 0", "step 1", "before_step 1", "step 2"),
        *("epoch 2", "before_validation 2", "validation 2"),
        *("before_checkpoint 2", "checkpoint 2", "end 2"),
    ]


def test_filters_count_the_step_that_is_about_to_be_made():
    run = plain()
    trace = run.add(Trace(), every=3, when=lambda run: run.step > 2)
    run.train(6)
    assert trace.calls == ["step 3", "epoch_start 4", "before_step 5", "step 6", "epoch 6"]


def test_a_callback_hears_the_scripts_own_events_until_it_is_removed():
    run, trace = plain(), Trace()
    trace.listen("spike")
    run.add(trace)
    run.emit("spike")
    run.off(trace)
    run.emit("spike")
    run.train(1)
    assert trace.calls == ["spike 0"]


@pytest.mark.parametrize("saver_first", [True, False])
@pytest.mark.parametrize(
    "event", ["epoch_start", "before_step", "step", "before_validation", "before_checkpoint"]
)
def test_no_call_is_lost_or_repeated_when_a_handler_saves_and_the_launch_dies(
    tmp_path, event, saver_first
):
    def launch(directory, dies):
        def save(run):
            run.checkpoint()
            if dies:
                raise Killed

        run = plain(directory)
        run.on(event, once=2)(save if saver_first else lambda run: None)
        trace = run.add(Trace(), name="trace")
        run.on(event, once=2)((lambda run: None) if saver_first else save)
        run.fit(epochs=3, checkpoint=treadle.every(steps=2))
        return trace.calls

    with pytest.raises(Killed):
        launch(tmp_path / "killed", dies=True)
    assert launch(tmp_path / "killed", dies=False) == launch(tmp_path / "whole", dies=False)


def test_what_before_checkpoint_changes_is_saved(tmp_path):
    run, trace = plain(tmp_path), Trace()
    trace.listen("before_checkpoint")
    run.add(trace)
    run.checkpoint()
    assert plain(tmp_path).add(Trace()).calls == ["before_checkpoint 0"]


def test_a_stop_before_a_step_leaves_that_step_unmade():
    run = plain()
    run.on("before_step", once=3)(treadle.Run.stop)
    assert run.fit(steps=5).step == 2


def test_a_pause_before_a_step_that_follows_a_save_comes_only_once(tmp_path):
    def launch():
        run = plain(tmp_path)
        run.on("before_step", once=4)(treadle.Run.pause)
        return run.fit(steps=6, checkpoint=treadle.every(steps=3)).step

    assert [launch(), launch()] == [3, 6]


def test_a_validation_that_failed_does_not_use_up_a_later_ones_event():
    data, steps = treadle.Batches([0], 1), []
    learner = treadle.Function(lambda batch: {}, eval_fn=lambda batch: {"x": 1 / (run.step - 1)})
    run = treadle.Run(learner, data, data, sinks=[])
    run.on("before_validation")(lambda run: steps.append(run.step))
    run.train(1)
    with pytest.raises(ZeroDivisionError):
        run.validate()
    run.train(1), run.validate()
    assert steps == [1, 2]


def test_what_before_validation_logs_is_in_the_history_once_however_often_it_is_redone(tmp_path):
    plain(tmp_path).checkpoint()
    for _ in range(3):
        run = plain(tmp_path)
        run.on("before_validation")(lambda run: treadle.log("x", 1))
        run.validate()
    assert sum("train/x" in row for row in treadle.history(tmp_path)) == 1


def test_what_before_step_logs_joins_that_steps_row():
    run, _ = one_variable(sinks=[sink := Recorder()])
    run.on("before_step")(lambda run: treadle.log("next", run.step + 1))
    run.train(3)
    assert [row["train/next"] for row in sink.rows] == [1, 2, 3]


@pytest.mark.parametrize("killed_at", [3, 4, 7])
def test_rows_reach_a_callbacks_state_once_each_across_a_kill(tmp_path, killed_at):
    def die(run):
        raise Killed

    run, _ = one_variable(directory=tmp_path)
    run.add(Losses())
    run.on("step", every=3)(lambda run: run.checkpoint())
    run.on("step", once=killed_at)(die)
    with pytest.raises(Killed):
        run.fit(steps=9)
    run, _ = one_variable(directory=tmp_path)
    losses = run.add(Losses())
    run.fit(steps=9)
    assert [step for step, _ in losses.seen] == [*range(1, 10)]
    assert [loss for _, loss in losses.seen] == pytest.approx([0.998 ** (2 * n) for n in range(9)])


def test_filters_choose_rows_by_their_step_and_a_handler_cannot_change_them(tmp_path):
    run, _ = one_variable(sinks=[sink := Recorder()])
    run.on("rows")(lambda run, rows: [row.clear() for row in rows])
    losses = run.add(Losses(), every=2)
    run.train(5)
    assert [step for step, _ in losses.seen] == [2, 4]
    assert [row["step"] for row in sink.rows] == [1, 2, 3, 4, 5]


def test_callbacks_that_draw_random_numbers_change_no_weight():
    class Drawing(treadle.Callback):
        def on_rows(self, run, rows):
            torch.rand(1)

        def on_before_step(self, run):
            torch.rand(1)

    (first, expected), (second, model) = noisy(), noisy()
    second.add(Drawing())
    first.fit(epochs=2), second.fit(epochs=2)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "act", [lambda run: run.checkpoint(), lambda run: run.validate(), lambda _: treadle.log("x", 1)]
)
def test_a_handler_of_rows_cannot_act_on_the_clock(tmp_path, act):
    run = plain(tmp_path)
    run.on("rows")(lambda run, rows: act(run))
    with pytest.raises(treadle.UsageError, match="handler of step"):
        run.train(1)


def callback(**members):
    return type("Mine", (treadle.Callback,), members)()


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        (Trace, "an instance of a subclass"),
        (print, r"run.on\("),
        (callback(on_epoch_end=lambda self, run: None), "Did you mean 'epoch'"),
        (callback(on_before_stpe=lambda self, run: None), "Did you mean 'before_step'"),
        (callback(on_train_batch_end=lambda self, run: None), "would never be called"),
        (callback(on_step=lambda self: None), "takes the run"),
        (callback(on_rows=lambda self, run: None), r"handler\(run, rows\)"),
        (callback(state_dict=lambda self: {}), "both state_dict"),
    ],
)
def test_a_callback_that_could_not_work_is_refused(given, advice):
    with pytest.raises(treadle.UsageError, match=advice):
        plain().add(given)


def test_two_states_cannot_share_a_name_and_a_refused_callback_is_not_called():
    run = plain()
    first, second = run.add(Trace()), Trace()
    with pytest.raises(treadle.UsageError, match="added already"):
        run.add(first, name="again")
    with pytest.raises(treadle.UsageError, match="Choose another name"):
        run.add(second)
    run.train(1)
    assert (len(first.calls), second.calls) == (3, [])


@pytest.mark.parametrize("name", ["row", "grows", "before_test", "before_epoch", "exit"])
def test_names_that_only_resemble_the_built_in_ones_are_free(tmp_path, name):
    run, heard = plain(tmp_path), []
    run.on(name)(heard.append)
    run.emit(name)
    assert heard == [run]


def test_on_several_processes_only_a_callback_that_needs_it_makes_them_meet(launch):
    assert launch.job(2, "callbacks_together.py")

"""Keras's callbacks and a second `compile`, against `model.fit` and through kills."""

import datetime

import keras
import numpy as np
import pytest
from keras import callbacks, layers, optimizers
from safetensors.numpy import load_file

import treadle
import treadle.keras

from tests.keras.models import BACKEND, ONES, X, Y, assert_weights, in_order, line, value

TRAIN, VALID = (X[:16], Y[:16]), (X[:8], 1 - Y[:8])

on_one_back_end = pytest.mark.skipif(BACKEND != "torch", reason="PyTorch compiles nothing.")


class Killed(BaseException):
    """Nothing is saved on its way out."""


def start(model, listed, directory=None, train=None, valid=None, **options):
    learner = treadle.keras.Learner(model, callbacks=listed)
    train = in_order(TRAIN) if train is None else train
    return treadle.Run(learner, train, valid, directory=directory, sinks=[], **options)


def kill_after_save(run, event, count):
    @run.on(event, once=count)
    def kill(run):
        run.checkpoint()
        raise Killed


def keras_fit(model, listed, **options):
    given = {"validation_data": VALID, "validation_batch_size": 4, "verbose": 0} | options
    return model.fit(*TRAIN, batch_size=8, shuffle=False, callbacks=listed, **given)


def assert_logs(found, expected):
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5, err_msg=name)


class Diary(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.entries = []


for _hook in ("train", "epoch", "train_batch", "test", "test_batch"):
    for _name in (f"on_{_hook}_begin", f"on_{_hook}_end"):

        def _note(self, *arguments, logs=None, name=_name):
            *numbers, logs = arguments if logs is None else (*arguments, logs)
            self.entries.append(((name, *numbers, dict(self.params)), dict(logs)))

        setattr(Diary, _name, _note)


def assert_diaries(found, expected):
    assert [head for head, _ in found.entries] == [head for head, _ in expected.entries]
    for (_, one), (_, other) in zip(found.entries, expected.entries, strict=True):
        assert_logs(one, other)


def usual_program(folder):
    """The validation's labels are wrong, so its loss rises from the start."""
    model = keras.Sequential([keras.Input((4,)), layers.Dense(1, "sigmoid", True, "zeros")])
    metrics = ["accuracy", keras.metrics.AUC(name="auc")]
    model.compile(optimizers.Adam(0.1), "binary_crossentropy", metrics=metrics)
    folder.mkdir(exist_ok=True)
    return model, [
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9 if epoch else rate),
        callbacks.ReduceLROnPlateau(factor=0.5, patience=2),
        callbacks.EarlyStopping(patience=3, restore_best_weights=True, start_from_epoch=1),
        callbacks.ModelCheckpoint(
            folder / "best.weights.h5", "val_accuracy", save_best_only=True, save_weights_only=True
        ),
        callbacks.CSVLogger(folder / "log.csv"),
        Diary(),
    ]


def run_usual_program(folder, kill=None, epochs=20):
    model, listed = usual_program(folder)
    run = start(model, listed, folder / "run", valid=in_order(VALID, 4))
    if kill:
        kill_after_save(run, *kill)
    return run.fit(epochs=epochs), model, listed[-1]


def test_the_usual_callbacks_act_as_under_fit_and_resume_to_the_bit(tmp_path):
    expected, listed = usual_program(tmp_path / "keras")
    history = keras_fit(expected, listed, epochs=20)
    result, model, diary = run_usual_program(tmp_path / "whole")
    assert result.reason == "stopped"
    assert model.history.epoch == history.epoch == [0, 1, 2, 3, 4]
    assert_logs(model.history.history, history.history)
    assert_diaries(diary, listed[-1])
    assert_weights(model, expected, 1e-5)

    # Within an epoch, between a validation and its epoch's end, and after the stop.
    kills = [("step", 3), ("validation", 3), ("epoch", 4), ("end", 1)]
    for kill in kills if BACKEND == "torch" else kills[:1]:
        with pytest.raises(Killed):
            run_usual_program(tmp_path / "killed", kill)
    for _ in range(2 if BACKEND == "torch" else 1):
        again, resumed, resumed_diary = run_usual_program(tmp_path / "killed")
        assert (again.step, again.reason) == (10, "stopped")
        assert resumed_diary.entries == diary.entries
        assert resumed.history.history == model.history.history
        assert_weights(resumed, model)
    texts = [(tmp_path / name / "log.csv").read_text() for name in ("whole", "killed", "keras")]
    assert texts[0] == texts[1]
    assert texts[0].splitlines()[0] == texts[2].splitlines()[0]
    for each, name in ((expected, "keras"), (model, "killed")):
        each.load_weights(tmp_path / name / "best.weights.h5")
    assert_weights(model, expected, 1e-5)


def transfer_program(fit):
    """A frozen base gets a new head. Then all is trained, slowly, with another loss."""
    treadle.seed(0)
    base = keras.Sequential([keras.Input((4,)), layers.Dense(3), layers.BatchNormalization()])
    base.trainable = False
    model = keras.Sequential([keras.Input((4,)), base, layers.Dense(1, "sigmoid")])
    model.compile(optimizers.Adam(0.1), "binary_crossentropy", metrics=["accuracy"])
    stopping = callbacks.EarlyStopping(patience=9, restore_best_weights=True)
    fit = fit(model, [stopping, callbacks.ReduceLROnPlateau(patience=0, min_delta=1, factor=0.5)])
    fit(0, 2)
    first = model.history
    base.trainable = True
    model.compile(optimizers.RMSprop(0.01, epsilon=1e-3), "mse", metrics=["mae"])
    fit(2, 5)
    return model, first.history, model.history.history


def test_fine_tuning_in_two_stages_gives_what_two_fits_give_and_resumes_to_the_bit(tmp_path):
    def by_keras(model, listed):
        return lambda first, last: keras_fit(model, listed, initial_epoch=first, epochs=last)

    def by_run(directory, kill=None):
        def prepare(model, listed):
            run = start(model, listed, tmp_path / directory, valid=in_order(VALID, 4))
            if kill:
                kill_after_save(run, *kill)
            return lambda first, last: run.fit(epochs=last)

        return transfer_program(prepare)

    expected, whole = transfer_program(by_keras), by_run("whole")
    assert_weights(whole[0], expected[0], 1e-5)
    assert_logs(whole[1], expected[1])
    assert_logs(whole[2], expected[2])
    kills = [("step", 1), ("validation", 2), ("before_step", 5), ("step", 5), ("validation", 4)]
    for kill in kills if BACKEND == "torch" else kills[3:4]:
        with pytest.raises(Killed):
            by_run("killed", kill)
    for _ in range(2 if BACKEND == "torch" else 1):
        resumed = by_run("killed")
        assert_weights(resumed[0], whole[0])
        assert resumed[1:] == whole[1:]


@on_one_back_end
def test_a_launch_with_more_epochs_goes_on_as_if_the_shorter_fit_had_never_ended(tmp_path):
    _, whole, diary = run_usual_program(tmp_path / "whole")
    run_usual_program(tmp_path / "extended", epochs=3)
    _, extended, extended_diary = run_usual_program(tmp_path / "extended")
    assert_weights(extended, whole)
    assert extended.history.history == whole.history.history
    assert [logs for _, logs in extended_diary.entries] == [logs for _, logs in diary.entries]


def doubled(y, output):
    return 2 * output


class Scaled(keras.losses.Loss):
    def __init__(self, factor, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, y, output):
        return self.factor * output

    def get_config(self):
        return super().get_config() | {"factor": self.factor}


@on_one_back_end
@pytest.mark.parametrize("loss", [doubled, Scaled(2)])
@pytest.mark.parametrize("by", ["handler", "callback"])
def test_a_compile_during_training_is_repeated_by_a_resume(tmp_path, by, loss):
    def launch(kill):
        def recompile(epoch, logs=None):
            if epoch == 1:
                model.compile(optimizers.SGD(0.25, momentum=0.5), loss)

        model = line()
        listed = [callbacks.LambdaCallback(on_epoch_begin=recompile)] * (by == "callback")
        run = start(model, listed, tmp_path, ONES)
        if by == "handler":
            run.on("epoch")(lambda run: recompile(run.epoch))
        kill_after_save(run, "step", kill)
        run.fit(epochs=2)
        return model

    for step in (4, 6):
        with pytest.raises(Killed):
            launch(step)
    assert value(launch(99)) == 1 - 4 - (0.5 + 0.75 + 0.875 + 0.9375)


@on_one_back_end
def test_a_compile_that_a_resume_could_not_repeat_is_refused_in_a_handler_only(tmp_path):
    def launch(kill):
        run = start(model := line(), None, tmp_path / "script", ONES)
        kill_after_save(run, "step", kill)
        for stage in (1, 2, 3):
            run.fit(epochs=stage)
            model.compile(optimizers.SGD(1.0, momentum=stage / 4), lambda y, output: -output)
        return value(model)

    for step in (6, 10):
        with pytest.raises(Killed):
            launch(step)
    assert (
        launch(99)
        == launch(99)
        == 1 - 4 + (1 + 1.25 + 1.3125 + 1.328125) + (1 + 1.5 + 1.75 + 1.875)
    )
    run = start(model := line(), None, tmp_path / "handler", ONES)
    run.on("step", once=1)(lambda run: model.compile("sgd", lambda y, output: -output))
    with pytest.raises(treadle.UsageError, match=r"<lambda>.*between two calls of fit"):
        run.fit(epochs=1)


@on_one_back_end
def test_a_script_that_skips_its_finished_stage_gets_the_stored_optimizer(tmp_path):
    def launch(kill):
        run = start(model := line(), [], tmp_path, ONES)
        kill_after_save(run, "step", kill)
        if run.step < 4:
            run.fit(epochs=1)
            model.compile(optimizers.SGD(0.25, momentum=0.5), doubled)
        run.fit(epochs=2)
        return value(model)

    with pytest.raises(Killed):
        launch(6)
    assert launch(99) == 1 - 4 - (0.5 + 0.75 + 0.875 + 0.9375)


class Keeper(callbacks.Callback):
    def __init__(self, shared):
        super().__init__()
        self.shared, self.sums = shared, {"loss": keras.metrics.Sum()}
        self.random = np.random.default_rng(0)

    def on_train_begin(self, logs=None):
        self.began, self.layer = datetime.datetime(2020, 1, 2), self.model.layers[0]
        self.counts = [keras.Variable(0.0)]

    def on_epoch_end(self, epoch, logs=None):
        self.sums["loss"].update_state(logs["loss"])
        self.counts[0].assign_add(1)
        self.shared.append((self.began.day, self.random.random(), np.random.rand()))
        self.shared.append(self.counts[0].numpy().item())
        self.layer.set_weights([self.layer.get_weights()[0] / 2])
        logs["extra"] = float(self.sums["loss"].result())

    def on_train_end(self, logs=None):
        self.figure = object()


@on_one_back_end
def test_a_callbacks_variables_lists_and_draws_resume_and_its_logs_can_be_monitored(tmp_path):
    def launch(directory, kill):
        listed = [Keeper(shared := []), callbacks.EarlyStopping("extra", mode="max", patience=2)]
        run = start(model := line(), listed, tmp_path / directory, ONES)
        kill_after_save(run, "step", kill)
        run.fit(epochs=9)
        return shared, model.history.history

    with pytest.raises(Killed):
        launch("killed", 6)
    shared, history = launch("killed", 99)
    assert (shared, history) == launch("whole", 99)
    assert history["extra"] == [-0.5, -0.5 - 3, -0.5 - 3 - 4.25]


@on_one_back_end
def test_a_stop_within_an_epoch_validates_and_ends_the_epoch_as_under_fit(tmp_path):
    train = (np.where(np.arange(24)[:, None] == 9, np.nan, X).astype("float32"), Y)
    model, listed = usual_program(tmp_path)
    model.compile("sgd", "mse")
    model.fit(*train, 8, 3, 0, [callbacks.TerminateOnNaN(), expected := Diary()], shuffle=False)
    for _ in range(2):
        model, _ = usual_program(tmp_path)
        model.compile("sgd", "mse")
        listed = [callbacks.TerminateOnNaN(), diary := Diary()]
        result = start(model, listed, tmp_path / "run", in_order(train)).fit(epochs=3)
        assert (result.step, result.reason) == (2, "stopped")
        assert_diaries(diary, expected)


@on_one_back_end
def test_a_model_file_is_written_every_few_batches_and_never_half(tmp_path):
    saver = callbacks.ModelCheckpoint(tmp_path / "{epoch}-{batch}.keras", save_freq=3)
    model, _ = usual_program(tmp_path)
    start(model, [saver]).fit(epochs=3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2-1.keras", "3-2.keras"]
    assert_weights(keras.saving.load_model(tmp_path / "3-2.keras"), model)

    def die(self, store):
        raise Killed

    whole = (tmp_path / "3-2.keras").read_bytes()
    model.layers[0].save_own_variables = die.__get__(model.layers[0])
    with pytest.raises(Killed):
        start(model, [callbacks.ModelCheckpoint(tmp_path / "3-2.keras")]).fit(epochs=1)
    assert (tmp_path / "3-2.keras").read_bytes() == whole


@on_one_back_end
def test_callbacks_without_batch_hooks_read_no_step_before_the_epoch_ends(tmp_path, monkeypatch):
    model, listed = usual_program(tmp_path)
    run, read_after = start(model, listed[:-1], train=in_order(TRAIN, 2), valid=in_order(VALID)), []
    monkeypatch.setattr(treadle.keras.logs, "read_together", lambda _: read_after.append(run.step))
    run.fit(epochs=1)
    assert set(read_after) == {0, 8}


@on_one_back_end
def test_the_averages_are_what_a_callback_after_swap_ema_weights_keeps(capsys):
    model = line(optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5))
    stopping = callbacks.EarlyStopping(mode="max", patience=1, restore_best_weights=True)
    listed = [callbacks.SwapEMAWeights(True), stopping, callbacks.ProgbarLogger()]
    run = start(model, listed, train=ONES, valid=ONES)
    assert run.fit(epochs=5).step == 8
    assert value(model) == run.evaluate(ONES)["test/loss"] == model.history.history["val_loss"][0]
    assert "Epoch 2/5" in capsys.readouterr().out


@on_one_back_end
def test_a_callback_that_cannot_work_is_refused_by_name(tmp_path):
    class Writing(callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.rows = iter([])

    for callback, message in [
        (callbacks.BackupAndRestore(tmp_path), r"BackupAndRestore.*directory="),
        (treadle.Callback(), "run.add"),
        (callbacks.EarlyStopping(), r"EarlyStopping monitors 'val_loss'.*valid="),
        (callbacks.ReduceLROnPlateau("los"), "ReduceLROnPlateau monitors 'los'.*'loss'"),
        (Writing(), r"Writing\.rows is a list_iterator.*set_model"),
    ]:
        with pytest.raises(treadle.UsageError, match=message):
            start(line(), [Diary(), callback], tmp_path / "run", ONES).fit(steps=1)
    assert start(line(), [Writing()], train=ONES).fit(steps=1).finished


@on_one_back_end
def test_hooks_come_once_a_step_under_alternate_and_outside_fit():
    diary, expected = Diary(), Diary()
    learner = treadle.keras.Learner(line(), callbacks=[diary])
    run = treadle.Run(treadle.Alternate({"a": learner}, repeat={"a": 2}), ONES, ONES, sinks=[])
    for _ in range(2):
        run.train(4)
        run.validate()
    start(line(), [expected], train=ONES, valid=ONES).fit(epochs=2)
    names = [[head[:-1] for head, _ in each.entries] for each in (diary, expected)]
    assert [*names[0], ("on_train_end",)] == names[1]


@on_one_back_end
@pytest.mark.parametrize("ema", [False, True])
def test_the_last_checkpoint_has_the_restored_weights_and_can_still_be_extended(tmp_path, ema):
    def launch(directory, steps):
        model = line(optimizers.SGD(1.0, use_ema=ema, ema_momentum=0.5))
        stopping = callbacks.EarlyStopping(mode="max", patience=2, restore_best_weights=True)
        slowing = callbacks.ReduceLROnPlateau(factor=0.5, patience=0, mode="max")
        listed = [callbacks.SwapEMAWeights(True)] * ema + [stopping, slowing]
        run = start(model, listed, directory, ONES, ONES)
        run.fit(steps=steps, best=treadle.minimize("valid/loss"))
        newest = max((directory / "checkpoints").glob("step*"))
        (stored,) = load_file(newest / "model.safetensors").values()
        losses = model.history.history["val_loss"]
        assert stored.item() == value(model) == losses[0]
        with run.best_weights():
            assert value(model) == losses[-1]
        return losses

    for steps in (6, 8, 8, 99):
        found = launch(tmp_path / "extended", steps)
    assert found == launch(tmp_path / "whole", 99)


@on_one_back_end
def test_an_edited_callback_is_refused_and_one_that_monitors_anew_starts_afresh(tmp_path):
    def launch(epochs, stopping, **options):
        return start(line(), [stopping], tmp_path, ONES, ONES, **options).fit(epochs=epochs).step

    launch(1, used := callbacks.EarlyStopping(min_delta=0.5, patience=1))
    assert launch(2, used) == 8
    other = callbacks.EarlyStopping("loss", mode="max", min_delta=0.5, patience=1)
    with pytest.raises(treadle.UsageError, match="monitor of EarlyStopping was 'val_loss' and"):
        launch(9, other)
    assert launch(9, other, allow_changes=["EarlyStopping"]) == 16


class Wrapping(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.inner = callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=9)
        self.inner.outer, self.results = self, []

    def set_model(self, model):
        super().set_model(model)
        self.inner.set_model(model)

    def on_train_batch_end(self, batch, logs=None):
        self.results += map(float, self.model.get_metrics_result().values())

    def on_epoch_end(self, epoch, logs=None):
        self.on_train_batch_end(None)
        self.inner.on_epoch_end(epoch, logs)


@on_one_back_end
def test_a_callback_that_wraps_another_and_reads_the_models_metrics_resumes(tmp_path):
    def launch(kill):
        model, _ = usual_program(tmp_path)
        run = start(model, [wrapping := Wrapping()], tmp_path / "run", valid=in_order(VALID, 4))
        kill_after_save(run, *kill)
        run.fit(epochs=3)
        return model, wrapping

    expected, _ = usual_program(tmp_path)
    keras_fit(expected, [own := Wrapping()], epochs=3)
    with pytest.raises(Killed):
        launch(("validation", 2))
    model, wrapping = launch(("step", 99))
    assert_weights(model, expected, 1e-5)
    np.testing.assert_allclose(wrapping.results, own.results, atol=1e-5)


@on_one_back_end
def test_a_stage_or_a_callback_that_would_do_nothing_is_refused():
    run = start(model := line(), [callbacks.EarlyStopping("loss", mode="max")], train=ONES)
    assert run.fit(epochs=9).step == 8
    model.compile("sgd", doubled)
    with pytest.raises(treadle.UsageError, match=r"would make no step.*higher limit"):
        run.fit(epochs=9)
    assert run.fit(epochs=10).step == 16

    class Endless(keras.utils.PyDataset):
        num_batches = None

        def __getitem__(self, index):
            return (X[:1, :1],) * 2

    with pytest.raises(treadle.UsageError, match=r"EarlyStopping would never.*steps_per_epoch"):
        start(line(), [callbacks.EarlyStopping("loss")], train=Endless()).fit(steps=9)


@on_one_back_end
def test_a_run_says_that_it_is_past_an_edited_compile(tmp_path, capsys):
    for rate in (0.5, 0.5, 0.25):
        assert "learning rate was" not in str(capsys.readouterr())
        run = treadle.Run(treadle.keras.Learner(model := line()), ONES, directory=tmp_path)
        run.fit(steps=1)
        model.compile(optimizers.SGD(rate), doubled)
        run.fit(steps=2)
        assert value(model) == -1
    assert "learning rate was 0.5 and is now 0.25" in str(capsys.readouterr())

"""What the model holds, and what comes back from a checkpoint."""

import keras
import numpy as np
import pytest
from keras import layers, ops, optimizers
from safetensors.numpy import load_file

import treadle

from tests.keras.models import (
    BACKEND,
    ONES,
    X,
    Y,
    assert_weights,
    classifier,
    history,
    in_order,
    line,
    start,
    value,
)


class Shaky(layers.Layer):
    """Draws with no seed where Keras allows that."""

    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator() if BACKEND == "jax" else None

    def call(self, x):
        return x + 0.1 * keras.random.normal(ops.shape(x), seed=self.seeds)


def test_an_unbuilt_model_with_every_kind_of_noise_resumes_exactly(tmp_path):
    def launch(name, steps, seed=0):
        noise = [layers.Dropout(0.3), layers.Dropout(0.3, seed=1), Shaky()]
        optimizer = optimizers.LossScaleOptimizer(optimizers.Adam(0.05, use_ema=True), 4.0, 2)
        model = classifier(optimizer, layers.BatchNormalization(), *noise, built=False, seed=seed)
        run = start(model, treadle.Batches((X, Y), 8), directory=tmp_path / name)
        with run.averaged_weights():
            restored = model.get_weights()
        run.fit(steps=steps)
        return model, restored

    whole, _ = launch("whole", 5)
    first, _ = launch("parts", 2)
    second, restored = launch("parts", 5, seed=1)
    assert_weights(restored, first)
    assert_weights(second, whole)
    assert history(tmp_path / "parts") == history(tmp_path / "whole")


def test_each_micro_batch_and_layer_has_its_own_mask_unless_layers_share_a_seed():
    x = keras.Input((64,))
    ones = layers.Dense(64, kernel_initializer="zeros", bias_initializer="ones")(x)
    model = keras.Model(x, [layers.Dropout(0.5, seed=seed)(ones) for seed in (1, 1, 2, None, None)])
    model.compile(optimizers.SGD(0.0), "mse")
    zeros = np.zeros((4, 64), np.float32)
    run = start(model, in_order((zeros, (zeros,) * 5), 2, 1), predictions=True)
    first, twin, *others = run.train(2).metrics["train/predictions"]
    np.testing.assert_array_equal(first, twin)
    assert len({row.tobytes() for masks in (first, *others) for row in masks}) == 16


def test_the_model_holds_the_right_weights_whenever_it_is_looked_at(tmp_path):
    model = classifier(optimizers.SGD(0.5))
    # Training makes the loss on the opposite labels worse, so the first epoch is the best.
    run = start(model, valid=in_order((X, 1 - Y)), directory=tmp_path / "run")
    seen = []
    run.on("epoch")(lambda run: seen.append((model.get_weights(), model.predict(X, verbose=0))))
    assert run.fit(epochs=3, best=treadle.minimize("valid/loss")).best.step == 3
    with run.best_weights():
        assert_weights(model, seen[0][0])
        np.testing.assert_array_equal(model.predict(X, verbose=0), seen[0][1])
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_weights(loaded, seen[2][0])
    assert loaded.optimizer.iterations.numpy() == 9
    run.fit(epochs=4)
    start(loaded).train(3)
    assert_weights(loaded, model)


def test_what_a_handler_assigns_is_what_trains_and_resumes(tmp_path):
    model = classifier(optimizers.SGD(0.5))
    run = start(model, directory=tmp_path)
    ones = [np.ones_like(each) for each in model.get_weights()]

    @run.on("step", once=1)
    def meddle(run):
        model.optimizer.learning_rate = 0.0
        model.set_weights(ones)

    run.fit(steps=2)
    again = classifier(optimizers.SGD(0.5))
    start(again, directory=tmp_path).fit(steps=3)
    assert [row["train/lr"] for row in history(tmp_path)] == [0.5, 0, 0]
    assert_weights(again, ones)


def test_looking_and_assigning_among_many_small_steps_acts_at_the_right_step():
    treadle.seed(0)
    fixed, moving = (layers.Dense(1, None, False, "ones", trainable=flag) for flag in (False, True))
    base = keras.Sequential([keras.Input((1,)), fixed])
    model = keras.Sequential([keras.Input((1,)), base, moving])
    # The loss is the output, so each step takes the fixed weight from the other.
    model.compile(optimizers.SGD(1.0), lambda y, output: output)
    run, seen = start(model, in_order((np.ones((40, 1)),) * 2, 1)), []
    run.on("step", once=13)(lambda run: seen.append(moving.kernel.numpy().item()))
    # It gives away the memory of the weights.
    run.on("step", once=17)(lambda run: base.predict(np.ones((1, 1)), verbose=0))
    run.on("step", once=20)(lambda run: fixed.kernel.assign([[2.0]]))
    run.on("step", once=27)(lambda run: moving.kernel.assign_add([[100.0]]))
    run.train(30)
    assert [*seen, moving.kernel.numpy().item()] == [1 - 13, 1 - 20 - 2 * 10 + 100]


def test_a_layer_that_only_training_calls_is_trained():
    class Assisted(keras.Model):
        def build(self, shape):
            self.main, self.helper = (layers.Dense(1, None, False, "zeros") for _ in "ab")

        def call(self, x, training=False):
            return self.main(x) + self.helper(x) if training else self.main(x)

    model = Assisted()
    model.compile(optimizers.SGD(1.0), lambda y, output: output)
    start(model, in_order((np.ones((1, 1)),) * 2, 1)).train(2)
    assert [each.item() for each in model.get_weights()] == [-2, -2]


def test_alternating_models_that_share_a_layer_see_each_others_updates():
    x = keras.Input((1,))
    shared = layers.Dense(1, None, False, "ones")
    models = {name: keras.Model(x, shared(x)) for name in "ab"}
    for rate, model in enumerate(models.values(), 1):
        model.compile(optimizers.SGD(float(rate)), lambda y, output: output)
    both = treadle.Alternate({name: treadle.keras.Learner(m) for name, m in models.items()})
    treadle.Run(both, in_order((np.ones((4, 1)),) * 2, 1), sinks=[]).train(4)
    assert shared.kernel.numpy().item() == 1 - 4 * (1 + 2)


def test_averages_are_validated_saved_and_held_after_a_fit(tmp_path):
    ours, theirs = (classifier(optimizers.SGD(0.5, use_ema=True, ema_momentum=0.8)) for _ in "ab")
    run = start(ours, in_order((X, Y), 24), in_order((X, Y), 24), directory=tmp_path)
    loss = run.fit(steps=3).metrics["valid/loss"]
    own = run.evaluate(in_order((X, Y), 24), fn=lambda model, batch: {"out": model(batch[0])})
    for _ in range(3):
        theirs.train_on_batch(X, Y)
    theirs.optimizer.finalize_variable_values(theirs.trainable_weights)
    assert_weights(ours, theirs, 1e-6)
    assert loss == pytest.approx(theirs.evaluate(X, Y, verbose=0), rel=1e-5)
    np.testing.assert_allclose(own["test/out"], theirs.predict_on_batch(X), atol=1e-6)
    stored = load_file(run.checkpoint().path / "model.safetensors")
    assert list(stored) == [f"layers.{i}.{kind}" for i in (0, 1) for kind in ("bias", "kernel")]
    np.testing.assert_allclose(stored["layers.0.kernel"], theirs.get_weights()[0], atol=1e-6)


def test_training_goes_on_from_the_weights_behind_the_averages(tmp_path):
    def make():
        return classifier(optimizers.SGD(0.5, use_ema=True, ema_momentum=0.8))

    whole, model, relaunched = make(), make(), make()
    start(whole).train(9)
    run = start(model, valid=in_order((X, Y)), directory=tmp_path)
    run.train(3)
    own = model.get_weights()
    with run.averaged_weights():
        averaged = model.get_weights()
    assert_weights(model, own)
    run.fit(steps=3)
    run.validate()
    run.checkpoint()
    assert_weights(model, averaged)
    again = start(relaunched, directory=tmp_path)
    again.fit(steps=3)
    assert_weights(relaunched, averaged)
    again.fit(steps=6)
    start(relaunched).train(3)
    assert_weights(relaunched, whole)
    run = start(model)
    run.fit(steps=3)
    run.train(3)
    assert_weights(model, whole)


def test_what_is_assigned_after_a_fit_wins_over_the_weights_behind_the_averages():
    model = line(optimizers.SGD(1.0, use_ema=True))
    run = start(model, ONES)
    run.fit(steps=3)
    model.set_weights([np.full((1, 1), 10.0)])
    run.train(1)
    assert value(model) == 9


def test_other_settings_are_refused_on_resuming_and_win_with_start_from(tmp_path):
    first = classifier(optimizers.Adam(0.1))
    start(first, directory=tmp_path).fit(steps=2)
    with pytest.raises(treadle.UsageError, match="learning rate was 0.1 and is now 0.01"):
        start(classifier(optimizers.Adam(0.01)), directory=tmp_path)
    with pytest.raises(treadle.UsageError, match="optimizer was 'Adam' and is now 'SGD'"):
        start(classifier(optimizers.SGD(0.1)), directory=tmp_path)
    start(other := classifier(optimizers.SGD(0.1, momentum=0.9)), start_from=tmp_path)
    assert_weights(other, first)
    assert not any(variable.numpy().any() for variable in other.optimizer.variables[2:])
    with pytest.raises(treadle.UsageError, match="layers.2.kernel is not stored"):
        start(classifier("sgd", layers.Dense(6)), start_from=treadle.weights(tmp_path))
    model = classifier(optimizers.Adam(0.01))
    start(model, start_from=tmp_path)
    assert model.optimizer.learning_rate.numpy() == np.float32(0.01)
    moments = [[v.numpy() for v in each.optimizer.variables[2:]] for each in (model, first)]
    assert_weights(*moments)


def test_weights_wait_for_an_unbuilt_model_and_come_before_its_optimizer(tmp_path):
    first = classifier(seed=5)
    file = start(first).checkpoint(tmp_path / "saved").path / "model.safetensors"
    # This optimizer starts from a copy of the weights.
    model = classifier(optimizers.ScheduleFreeAdamW(0.0), built=False)
    start(model, start_from=treadle.weights(file)).train(1)
    assert_weights(model, first, 1e-6)


def test_exported_weights_load_into_a_built_model_with_no_run(tmp_path):
    first, second = classifier(seed=5), classifier()
    file = start(first).checkpoint(tmp_path / "saved").path / "model.safetensors"
    treadle.keras.Learner(second).load_weights(load_file(file))
    assert_weights(second, first)


def test_a_run_saved_before_its_first_step_gives_an_unbuilt_model_its_weights(tmp_path):
    first, second = (classifier(built=False, seed=seed) for seed in (0, 1))
    run = start(first, valid=in_order((X, Y)), directory=tmp_path)
    run.checkpoint(tmp_path / "unbuilt")
    run.validate()
    run.checkpoint()
    start(second, directory=tmp_path)
    assert_weights(second, first)
    assert start(classifier(built=False), start_from=tmp_path / "unbuilt").train(1).step == 1


def test_frozen_weights_stay_and_are_stored_once(tmp_path):
    def launch(steps, seed):
        treadle.seed(seed)
        wide = layers.Dense(4096, trainable=False)
        model = keras.Sequential([keras.Input((4,)), wide, layers.Dense(1)])
        model.compile("sgd", "mse")
        run = start(model, directory=tmp_path)
        before = wide.get_weights()
        run.fit(steps=steps, checkpoint=treadle.every(steps=1))
        return before, wide.get_weights()

    before, _ = launch(2, seed=0)
    assert_weights(launch(3, seed=1)[1], before)
    assert len(list(tmp_path.glob("frozen/*.safetensors"))) == 1


def test_the_back_ends_own_tensors_and_a_py_dataset_are_data():
    class Pages(keras.utils.PyDataset):
        def __len__(self):
            return 3

        def __getitem__(self, page):
            return tuple(ops.convert_to_tensor(a[8 * page : 8 * page + 8]) for a in (X, Y))

    tensors = in_order((ops.convert_to_tensor(X), ops.convert_to_tensor(Y)))
    models = [classifier() for _ in range(3)]
    for model, data in zip(models, (None, tensors, in_order(Pages(), None)), strict=True):
        assert start(model, data).train(3).metrics["train/samples"] == 24
        assert_weights(model, models[0])


def test_exact_changes_only_rounding():
    plain, exact = classifier(), classifier()
    start(plain, in_order((X, Y), 8, 4)).train(3)
    start(exact, in_order((X, Y), 8, 4), exact=True).train(3)
    assert_weights(exact, plain, 1e-6)


def test_a_first_stage_that_sets_the_rate_to_what_it_is_counts_once(tmp_path):
    def launch(name, last):
        model = classifier(optimizers.SGD(0.125))
        run = start(model, treadle.Batches((X, Y), 8), directory=tmp_path / name)
        for steps, rate in ((1, 0.125), (last, 0.0625)):
            model.optimizer.learning_rate = rate
            run.fit(steps=steps)
        return [row["train/lr"] for row in history(tmp_path / name)]

    launch("run", 2)
    assert launch("run", 3) == [0.125, 0.0625, 0.0625]


def test_a_profile_is_made_by_the_back_ends_own_profiler(tmp_path):
    run = start(classifier())
    run.add(treadle.Profile(2, directory=tmp_path))
    run.train(3)
    name = "trace.json" if keras.backend.backend() == "torch" else "*.xplane.pb"
    assert len([*(tmp_path / "step-2").rglob(name)]) == 1

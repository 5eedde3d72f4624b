"""`tf.data` pipelines. No back end takes part in reading them, so one is enough."""

import keras
import numpy as np
import pytest

import treadle
import treadle.keras

from tests.keras.models import BACKEND, X, assert_weights

pytestmark = pytest.mark.skipif(BACKEND != "tensorflow", reason="It needs TensorFlow.")

if BACKEND == "tensorflow":
    import tensorflow as tf

    Dataset, AUTOTUNE = tf.data.Dataset, tf.data.AUTOTUNE


@pytest.fixture(autouse=True)
def no_global_seed():
    tf.random.set_seed(None)


def numbers():
    return Dataset.from_tensor_slices(np.arange(12.0, dtype=np.float32))


def jitter(x):
    return x + tf.random.uniform(tf.shape(x), 0, 0.4)


def seen(dataset, steps, **options):
    found = []

    def step(batch):
        found.append(np.concatenate([np.ravel(a) for a in keras.tree.flatten(batch)]).tolist())

    treadle.Run(step, dataset, sinks=[], **options).fit(steps=steps)
    return found


def resumed(make, directory, **options):
    """Three epochs of three batches, after checking that several launches give the same."""
    whole, first = seen(make(), 9, **options), seen(make(), 4, directory=directory, **options)
    list((dataset := make()).take(1))  # The script looks at its data.
    assert first + seen(dataset, 9, directory=directory, **options) == whole
    return np.array(whole).reshape(3, -1)


def augmented():
    layer = keras.layers.RandomBrightness((0.0, 0.4), value_range=(0, 1))
    dataset = numbers().shuffle(12).map(jitter, AUTOTUNE, deterministic=False).batch(4)
    return dataset.map(lambda x: x + layer(tf.zeros((4, 1, 1, 1)))[:, 0, 0, 0], AUTOTUNE).prefetch(
        2
    )


def cached():
    dataset = numbers().map(jitter).cache()
    list(dataset)
    return dataset.shuffle(12).batch(4).prefetch(AUTOTUNE)


def in_python():
    rng = np.random.default_rng(0)

    def generate():
        yield from np.random.permutation(12) + rng.random(12) / 2

    dataset = Dataset.from_generator(generate, output_signature=tf.TensorSpec((), tf.float32))
    return dataset.batch(4, num_parallel_calls=2).prefetch(AUTOTUNE)


def interleaved():
    def part(n):
        return numbers().shard(2, n).shuffle(6).map(jitter, AUTOTUNE).prefetch(1)

    return Dataset.range(2).interleave(part, 2, num_parallel_calls=2).batch(4)


def endless():
    return numbers().shuffle(12).repeat().map(jitter).batch(4)


def eager():
    traced = tf.function(jitter)

    def noisy(x):
        return tf.py_function(lambda x: traced(jitter(x)), [x], tf.float32)

    return numbers().shuffle(12).batch(4).map(noisy)


@pytest.mark.parametrize("make", [augmented, cached, in_python, eager, interleaved, endless])
def test_an_unseeded_pipeline_has_a_new_order_in_each_epoch_and_resumes(make, tmp_path):
    epochs = resumed(make, tmp_path, steps_per_epoch=3 if make is endless else None)
    assert (np.sort(np.floor(epochs)) == np.arange(12)).all()
    assert len({*map(tuple, np.floor(epochs))}) == 3
    assert len({*epochs.flat}) == (12 if make is cached else 36)


def test_a_seeded_pipeline_gives_what_a_plain_loop_gets(tmp_path):
    def make():
        split = numbers().shuffle(12, seed=1, reshuffle_each_iteration=False).skip(3)
        return split.shuffle(9, seed=2).map(lambda x: x + tf.random.uniform((), seed=3)).batch(3)

    dataset = make()
    expected = [np.concatenate([*dataset.as_numpy_iterator()]) for _ in range(3)]
    assert (resumed(make, tmp_path) == expected).all()


def test_a_directory_of_images_resumes_though_keras_draws_its_seed(tmp_path):
    for n in range(6):
        (folder := tmp_path / "images" / "ab"[n % 2]).mkdir(parents=True, exist_ok=True)
        keras.utils.save_img(folder / f"{n}.png", np.full((1, 1, 1), n, np.uint8), scale=False)

    def make(seed=None):
        np.random.seed(None)
        options = {"color_mode": "grayscale", "batch_size": 2, "image_size": (1, 1), "seed": seed}
        return keras.utils.image_dataset_from_directory(tmp_path / "images", **options)

    dataset = make(5)
    expected = [[*np.ravel(x), *y.numpy()] for _ in range(2) for x, y in dataset]
    assert seen(make(5), 2, directory=tmp_path / "run") == expected[:2]
    assert seen(make(), 6, directory=tmp_path / "run") == expected[2:]


@pytest.mark.parametrize("before", [jitter, abs])
def test_the_lock_that_a_kill_leaves_on_a_cache_file_stops_nothing(before, tmp_path):
    def make(name):
        return numbers().map(before).cache(str(tmp_path / name)).batch(4).repeat()

    (tmp_path / "locked_0.lockfile").touch()
    assert seen(make("locked"), 7) == seen(make("free"), 7)


def test_a_cached_part_of_a_shuffle_is_no_split(tmp_path):
    epochs = resumed(lambda: numbers().shuffle(12).take(9).cache().batch(3), tmp_path)
    assert (epochs == epochs[0]).all()


def test_a_variable_that_a_pipeline_reads_may_change_between_epochs():
    scale, found = tf.Variable(1.0), []
    dataset = numbers().map(jitter).cache().batch(12).map(lambda x: x * scale)
    run = treadle.Run(found.append, dataset, sinks=[])
    run.on("epoch")(lambda run: scale.assign(2.0))
    run.fit(epochs=2)
    assert (found[1] == 2 * found[0]).all()


def test_a_pipeline_that_could_not_resume_is_refused_at_the_first_launch(tmp_path):
    def drawn():
        yield from np.random.default_rng().random((3, 4))

    count, noisy = tf.Variable(0.0), numbers().map(jitter).batch(4)
    fixed = numbers().shuffle(12, reshuffle_each_iteration=False)
    refused = {
        r"batch\(32\)": numbers(),
        r"seed=0": fixed.take(8).batch(4),
        "no seed": fixed.enumerate().filter(lambda n, x: n % 3 > 0).batch(4),
        "assigns to a variable": numbers().batch(4).map(lambda x: x + count.assign_add(1.0)),
        "Python code": Dataset.from_generator(drawn, output_signature=tf.TensorSpec((4,))),
        "dataset itself": treadle.Stream(lambda epoch: noisy.as_numpy_iterator(), batch_size=None),
    }
    for place, (advice, dataset) in enumerate(refused.items()):
        with pytest.raises(treadle.UsageError, match=advice):
            seen(dataset, 1, directory=tmp_path / str(place))


def test_ragged_batches_train():
    mean = keras.layers.Lambda(lambda x: tf.reduce_mean(x, 1, keepdims=True), (1,))
    last = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((None,), ragged=True), mean, last])
    model.compile(keras.optimizers.SGD(0.25), "mse")
    dataset = Dataset.range(1, 3).map(lambda n: (tf.ones([n]), [1.0])).ragged_batch(2)
    treadle.Run(treadle.keras.Learner(model), dataset, sinks=[]).train(1)
    assert last.kernel.numpy().item() == 0.5


def test_imbalanced_classification_from_tf_data_resumes_and_matches_fit(tmp_path):
    """Rare fraud among payments, which have numbers and a country."""
    features = {"amounts": X, "country": np.array(["de", "fr", "it"] * 8)}
    fraud = (X[:, 0] > 0.8).astype(np.float32)
    class_weight = {0: 1 / (1 - fraud.mean()), 1: 1 / fraud.mean()}

    def program():
        keras.utils.set_random_seed(0)
        payments = Dataset.from_tensor_slices((features, fraud))
        payments = payments.shuffle(24, reshuffle_each_iteration=False)
        lookup = keras.layers.StringLookup(vocabulary=["de", "fr"], output_mode="one_hot")
        train, valid = (
            part.batch(6)
            .map(lambda x, y: (x | {"country": lookup(x["country"])}, y), AUTOTUNE)
            .cache()
            .prefetch(AUTOTUNE)
            for part in (payments.skip(8), payments.take(8))
        )
        inputs = {"amounts": keras.Input((4,)), "country": keras.Input((3,))}
        joined = keras.layers.Concatenate()([*inputs.values()])
        model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(joined))
        model.compile(keras.optimizers.Adam(0.05), "binary_crossentropy", metrics=["accuracy"])
        return model, train, valid

    def launch(directory, steps):
        model, train, valid = program()
        learner = treadle.keras.Learner(model, class_weight=class_weight)
        run = treadle.Run(learner, train, valid, directory=tmp_path / directory, sinks=[])
        return model, run.fit(steps=steps).metrics

    theirs, train, valid = program()
    logs = theirs.fit(train, epochs=3, validation_data=valid, class_weight=class_weight, verbose=0)
    ours, metrics = launch("whole", 9)
    assert_weights(ours, theirs, 1e-5)
    assert metrics["valid/loss"] == pytest.approx(logs.history["val_loss"][-1], rel=1e-4)
    launch("parts", 4)
    assert_weights(launch("parts", 9)[0], ours)

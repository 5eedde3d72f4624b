"""`class_weight` and `PyDataset`s, against Keras's own `fit`."""

import random

import keras
import numpy as np
import pytest

import treadle
import treadle.keras

from tests.keras.models import BACKEND, W, X, Y, assert_weights, classifier, in_order, start

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="It is the same on every back end.")


def weighted_run(model, data, class_weight, **options):
    learner = treadle.keras.Learner(model, class_weight=class_weight)
    return treadle.Run(learner, data, data, sinks=[], **options)


def three_classes(loss="sparse_categorical_crossentropy"):
    treadle.seed(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", loss)
    return model


def test_class_weights_count_in_training_alone_as_under_fit(tmp_path):
    labels, weights = np.arange(24) % 3, {2: 5.0, "0": 0.5}
    ours, hot, theirs = three_classes(), three_classes("categorical_crossentropy"), three_classes()
    theirs.fit(X, labels, 8, shuffle=False, class_weight=weights, verbose=0)
    data = in_order((X, labels[:, None]), 8, 4)
    result = weighted_run(ours, data, weights, directory=tmp_path).fit(epochs=1)
    weighted_run(hot, in_order((X, np.eye(3)[labels])), weights).train(3)
    assert_weights(ours, theirs, 1e-6)
    assert_weights(hot, theirs, 1e-6)
    unweighted = -np.log(keras.ops.convert_to_numpy(theirs(X))[range(24), labels]).mean()
    assert result.metrics["valid/loss"] == pytest.approx(unweighted, rel=1e-5)
    with pytest.raises(treadle.UsageError, match=r"class_weight was .*5\.0.* and is now"):
        weighted_run(three_classes(), data, None, directory=tmp_path)
    for batch, why in [((X, Y, W), "sample weights, and"), ((X, (Y, Y)), "several outputs")]:
        with pytest.raises(treadle.UsageError, match=why):
            weighted_run(ours, in_order(batch), weights).train(1)
    with pytest.raises(treadle.UsageError, match="dict.enumerate"):
        treadle.keras.Learner(ours, class_weight=[1.0, 5.0])


class Plain(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return X[8 * index : 8 * index + 8], Y[8 * index : 8 * index + 8]


def test_a_py_dataset_trains_in_the_order_of_the_default_fit():
    ours, theirs = classifier(), classifier()
    theirs.fit(Plain(), epochs=2, verbose=0)
    assert start(ours, Plain(), Plain()).fit(epochs=2).metrics["valid/samples"] == 24
    assert_weights(ours, theirs, 1e-6)


class Shuffled(keras.utils.PyDataset):
    """It shuffles with no seed when it is made, and each order comes from the one before."""

    def __init__(self, **options):
        super().__init__(**options)
        self.order, self._rng = np.random.default_rng().permutation(12), np.random.default_rng()
        self.begun = self.ended = 0

    def __len__(self):
        return 3

    def __getitem__(self, index):
        noise = (self._rng.random(4) + np.random.random(4)) / 2
        return self.order[4 * index : 4 * index + 4] + noise + 100 * (self.begun + self.ended)

    def on_epoch_begin(self):
        self.begun += 1

    def on_epoch_end(self):
        self.ended += 1
        np.random.shuffle(self.order)


class Files(keras.utils.PyDataset):
    """No checkpoint holds its generator, so its hooks are called again."""

    num_batches = 3

    def __init__(self, folder="data", step=1):
        self.paths, self.rng = [f"{folder}/{n}" for n in range(12)][::step], None

    def __getitem__(self, index):
        paths = self.paths[4 * index : 4 * index + 4]
        return np.array([int(path[5:]) for path in paths]) + self.rng.random(4)

    def on_epoch_begin(self):
        self.rng = np.random.default_rng()
        random.shuffle(self.paths)


class Endless(keras.utils.PyDataset):
    """It keeps its own place."""

    num_batches, place, ended = None, 0, 0

    def __getitem__(self, index):
        self.place += 4
        return np.arange(self.place - 4, self.place) + 100.0 * self.ended + np.random.random(4)

    def on_epoch_end(self):
        self.ended += 1


def batches_seen(dataset, steps, valid=None, **options):
    seen, validated = [], []
    learner = treadle.Function(
        lambda b: seen.append(b.tolist()), eval_fn=lambda b: validated.extend(b)
    )
    treadle.Run(learner, dataset, valid, sinks=[], **options).fit(steps=steps)
    return seen if valid is None else (seen, validated)


def test_a_py_dataset_resumes_to_the_same_batches_whatever_it_keeps(tmp_path):
    def first():
        dataset = Shuffled()
        dataset.order, dataset._rng = np.arange(12)[::-1].copy(), np.random.default_rng(0)
        return dataset

    whole, validated = batches_seen(dataset := first(), 9, Shuffled())
    assert (dataset.begun, dataset.ended) == (3, 3)
    epochs = np.floor(whole).reshape(3, 12) - [[100], [300], [500]]
    assert (np.sort(epochs) == np.arange(12)).all()
    assert len({*map(tuple, epochs)}) == 3
    assert validated[:12] == validated[12:24]
    launches = [(first(), 2), (Shuffled(workers=2), 6), (Shuffled(), 7), (Shuffled(), 9)]
    assert [b for d, n in launches for b in batches_seen(d, n, directory=tmp_path / "s")] == whole

    launches = [(Files(), 2), (Files("else", -1), 6), (Files(), 8)]
    parts = [b for d, n in launches for b in batches_seen(d, n, directory=tmp_path / "f")]
    assert parts == batches_seen(Files(), 8)

    whole = batches_seen(Endless(), 8, steps_per_epoch=3)
    options = {"steps_per_epoch": 3, "directory": tmp_path / "e"}
    assert [b for n in (3, 7, 8) for b in batches_seen(Endless(), n, **options)] == whole
    assert np.floor(whole)[:, 0].tolist() == [0, 4, 8, 112, 116, 120, 224, 228]
    with pytest.raises(treadle.UsageError, match="Endless never ends"):
        batches_seen(Files(), 1, Endless())


class Labelled(keras.utils.PyDataset):
    """Its files and labels are shuffled together, with no seed when it is made."""

    num_batches, scale = 3, 1

    def __init__(self):
        self.paths, self.labels = [f"data/{n}" for n in range(120)], range(120)
        random.seed()
        self.on_epoch_end()

    def __getitem__(self, index):
        assert [int(path[5:]) for path in self.paths] == [*self.labels]
        return np.array([index, self.scale])

    def on_epoch_end(self):
        pairs = random.sample([*zip(self.paths, self.labels, strict=True)], 120)
        self.paths, self.labels = zip(*pairs, strict=True)
        self.scale += 1


@pytest.mark.parametrize(("event", "scales"), [("epoch", [2, 6, 14]), ("epoch_start", [4, 10, 22])])
def test_a_handler_and_the_hooks_may_change_one_attribute(event, scales, tmp_path):
    seen = []
    for steps in (3, 4, 9):
        dataset = Labelled()
        data = treadle.keras.unshuffled(dataset)
        run = treadle.Run(lambda b: seen.append(b.tolist()), data, directory=tmp_path, sinks=[])
        run.on(event)(lambda run, own=dataset: setattr(own, "scale", own.scale * 2))
        run.fit(steps=steps)
    assert seen == [[index, scale] for scale in scales for index in range(3)]


def test_a_py_dataset_that_shuffles_at_its_first_batch_resumes(tmp_path):
    class AtFirst(keras.utils.PyDataset):
        num_batches = 3

        def __init__(self):
            self.order = np.arange(60)

        def __getitem__(self, index):
            if index == 0:
                np.random.shuffle(self.order)
            return self.order[index::3].copy()

    parts = [b for n in (4, 6) for b in batches_seen(AtFirst(), n, directory=tmp_path)]
    assert parts == batches_seen(AtFirst(), 6)


def test_a_step_takes_the_arrays_that_were_uploaded_ahead(monkeypatch):
    from treadle.torch import transfers

    staged, result = [], transfers.Upload.result
    with monkeypatch.context() as patch:
        patch.setattr(transfers, "has_streams", lambda device: True)
        run = start(model := classifier(), in_order((X, Y.astype(np.float64))))
    for name in ("_sent", "_handed_over"):
        monkeypatch.setattr(transfers, name, lambda tensor, device: tensor)
    monkeypatch.setattr(
        transfers.Upload, "result", lambda *a: staged.append(result(*a)) or staged[-1]
    )
    run.train(3)
    assert staged == [{}, {}]  # Nothing is left of what went ahead, so no float64 did.
    start(expected := classifier()).train(3)
    assert_weights(model, expected)

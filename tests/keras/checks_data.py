"""`class_weight` and `PyDataset`s, against Keras's own `fit`."""

import keras
import numpy as np
import pytest

import treadle
import treadle.keras

from tests.keras.models import W, X, Y, assert_weights, in_order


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

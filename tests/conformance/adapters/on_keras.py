"""The Keras learner, on each of its back ends."""

import tests.support.lean_keras  # noqa: F401  # isort: skip
import keras

import treadle
import treadle.keras

from tests.conformance.contract import Built

VARIANTS = {
    "keras-jax": {"KERAS_BACKEND": "jax"},
    "keras-torch": {"KERAS_BACKEND": "torch"},
    "keras-tensorflow": {"KERAS_BACKEND": "tensorflow"},
}
SECOND_MOMENT = "velocity"


class Reporting(keras.losses.MeanSquaredError):
    def __init__(self, report, reduction):
        super().__init__(reduction=reduction)
        self.report = report

    def call(self, y_true, y_pred):
        for name, metric in self.report(y_true).items() if self.report else ():
            treadle.log(name, metric)
        return super().call(y_true, y_pred)


def build(problem):
    layers, dense = [], {}
    for kernel, bias in problem.layers:
        if dense and problem.noisy:
            tanh = keras.layers.Activation("tanh")
            layers += [keras.layers.BatchNormalization(), tanh, keras.layers.Dropout(0.25)]
        elif dense:
            layers.append(keras.layers.Activation("tanh"))
        layer = keras.layers.Dense(kernel.shape[1], use_bias=bias is not None)
        dense[len(layers)] = layer
        layers.append(layer)
    inputs = keras.Input((None,) * problem.masked + (len(problem.layers[0][0]),))
    model = keras.Sequential([inputs, *layers])
    for layer, arrays in zip(dense.values(), problem.layers, strict=True):
        layer.set_weights([array for array in arrays if array is not None])
    kind = {"sgd": keras.optimizers.SGD, "adam": keras.optimizers.Adam}[problem.optimizer]
    reduction = "mean_with_sample_weight" if problem.masked else "sum_over_batch_size"
    model.compile(kind(problem.rate), Reporting(problem.report, reduction))

    def present():
        return [(*layer.get_weights(), None)[:2] for layer in dense.values()]

    names = [
        (f"layers.{place}.kernel", f"layers.{place}.bias" if layer.use_bias else None)
        for place, layer in dense.items()
    ]
    return Built(treadle.keras.Learner(model, diagnostics=problem.diagnostics), present, names)

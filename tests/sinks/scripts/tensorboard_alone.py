"""Logs to TensorBoard with no framework, and checks that no other tracker is imported."""

import sys

import treadle

sys.modules.update(torch=None, tensorflow=None)
treadle.MLflow(), treadle.WandB()
data, sinks = treadle.Batches([1, 2], 2), [treadle.TensorBoard()]
treadle.Run(lambda b: {"loss": b.mean()}, data, directory="run", sinks=sinks).train(1)
assert not {"mlflow", "wandb"} & set(sys.modules)

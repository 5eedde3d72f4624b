"""Trains with the default sink, and prints the optional libraries that got imported."""

import sys

import treadle

treadle.Run(lambda b: {"x": b.mean()}, treadle.Batches([1, 2], 2)).fit(steps=1)
print({"rich", "tensorboard", "mlflow", "wandb"} & set(sys.modules))

"""The names of the package `treadle`."""

from treadle.alternate import Alternate
from treadle.best import maximize, minimize
from treadle.data.batches import Batches
from treadle.data.counting import Counted
from treadle.data.mixing.mix import Mix
from treadle.data.streaming.stream import Stream
from treadle.data.tokens import TokenBatches
from treadle.diagnostics import Diagnostics
from treadle.errors import StepError, StorageError, TreadleError, TreadleWarning, UsageError
from treadle.experiments.cross_validation import cross_validate
from treadle.experiments.folds import Fold
from treadle.experiments.results import CrossValidated
from treadle.fitting.cadence import every
from treadle.function import Function
from treadle.learner import Loss
from treadle.metrics.aggregation import aggregate, log
from treadle.metrics.collecting import Collect, Reduce
from treadle.metrics.metric import Metric
from treadle.metrics.reducers import Last, Max, Mean, Min, Sum
from treadle.metrics.throughput import Rate, Throughput
from treadle.run import Run
from treadle.schedules import on_metric, per_epoch
from treadle.seeds import seed
from treadle.sinks.console import Console
from treadle.sinks.mlflow import MLflow
from treadle.sinks.sink import Sink
from treadle.sinks.tensorboard import TensorBoard
from treadle.sinks.wandb import WandB
from treadle.starting import weights
from treadle.storage.history import history
from treadle.storage.retention import Keep
from treadle.workloads import Checkpoint, Stop, Train, Validate

__all__ = [
    "Alternate",
    "Batches",
    "Checkpoint",
    "Collect",
    "Console",
    "Counted",
    "CrossValidated",
    "Diagnostics",
    "Fold",
    "Function",
    "Keep",
    "Last",
    "Loss",
    "MLflow",
    "Max",
    "Mean",
    "Metric",
    "Min",
    "Mix",
    "Rate",
    "Reduce",
    "Run",
    "Sink",
    "StepError",
    "Stop",
    "StorageError",
    "Stream",
    "Sum",
    "TensorBoard",
    "Throughput",
    "TokenBatches",
    "Train",
    "TreadleError",
    "TreadleWarning",
    "UsageError",
    "Validate",
    "WandB",
    "aggregate",
    "cross_validate",
    "every",
    "history",
    "log",
    "maximize",
    "minimize",
    "on_metric",
    "per_epoch",
    "seed",
    "weights",
]

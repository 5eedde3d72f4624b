"""The names of the package `treadle`."""

from typing import TYPE_CHECKING

from treadle.callbacks.profiling import Profile
from treadle.core.seeds import seed
from treadle.crossval.cross_validation import cross_validate
from treadle.crossval.folds import Fold
from treadle.crossval.results import CrossValidated
from treadle.data.batches import Batches
from treadle.data.counting import Counted
from treadle.data.tokens import TokenBatches
from treadle.diagnostics import Diagnostics
from treadle.engine.callback import Callback
from treadle.engine.fit_options import every, maximize, minimize
from treadle.engine.restore import weights
from treadle.engine.workloads import Checkpoint, Stop, Train, Validate
from treadle.errors import StepError, StorageError, TreadleError, TreadleWarning, UsageError
from treadle.learners.alternate import Alternate
from treadle.learners.function import Function
from treadle.learners.protocol import Loss
from treadle.learners.schedules import on_metric, per_epoch
from treadle.metrics.aggregation import aggregate, log
from treadle.metrics.metric import Metric
from treadle.metrics.reducers import Collect, Last, Max, Mean, Min, Reduce, Sum
from treadle.metrics.throughput import Rate, Throughput
from treadle.run import Run
from treadle.sinks.console import Console
from treadle.sinks.sink import Sink
from treadle.storage.rundir.history import history
from treadle.storage.rundir.retention import Keep

if TYPE_CHECKING:
    from treadle.data.mixing.mix import Mix
    from treadle.data.streaming.stream import Stream
    from treadle.sinks.trackers.mlflow import MLflow
    from treadle.sinks.trackers.tensorboard import TensorBoard
    from treadle.sinks.trackers.wandb import WandB

# Most runs use none of these, so each is imported at its own first use.
LATE = {
    "Mix": "treadle.data.mixing.mix",
    "Stream": "treadle.data.streaming.stream",
    "MLflow": "treadle.sinks.trackers.mlflow",
    "TensorBoard": "treadle.sinks.trackers.tensorboard",
    "WandB": "treadle.sinks.trackers.wandb",
}

__all__ = [
    "Alternate",
    "Batches",
    "Callback",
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
    "Profile",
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

"""The types needed to write a learner or a sink, and to annotate what a run returns."""

from treadle.core.distributed import Group
from treadle.core.seeds import Seeds
from treadle.engine.best import Best
from treadle.engine.fitting.options import Fitted
from treadle.engine.workloads import Saved, Trained, Validated
from treadle.learners.protocol import (
    Evaluator,
    Learner,
    MicroBatch,
    Report,
    Setup,
    State,
    Step,
    Update,
    measure,
)
from treadle.sinks.sink import Stretch

__all__ = [
    "Best",
    "Evaluator",
    "Fitted",
    "Group",
    "Learner",
    "MicroBatch",
    "Report",
    "Saved",
    "Seeds",
    "Setup",
    "State",
    "Step",
    "Stretch",
    "Trained",
    "Update",
    "Validated",
    "measure",
]

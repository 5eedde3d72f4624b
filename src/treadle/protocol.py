"""The types needed to write a learner or a sink, and to annotate what a run returns."""

from treadle.best import Best
from treadle.fitting.options import Fitted
from treadle.group import Group
from treadle.learner import (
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
from treadle.seeds import Seeds
from treadle.sinks.sink import Stretch
from treadle.workloads import Saved, Trained, Validated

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

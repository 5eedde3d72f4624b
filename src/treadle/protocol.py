"""The types needed to write a learner or a sink, and to annotate what a run returns."""

from treadle.best import Best
from treadle.fitting.options import Fitted
from treadle.learner import Evaluator, Learner, MicroBatch, Setup, State, Step, Update, measure
from treadle.sinks.sink import Stretch
from treadle.workloads import Saved, Trained, Validated

__all__ = [
    "Best",
    "Evaluator",
    "Fitted",
    "Learner",
    "MicroBatch",
    "Saved",
    "Setup",
    "State",
    "Step",
    "Stretch",
    "Trained",
    "Update",
    "Validated",
    "measure",
]

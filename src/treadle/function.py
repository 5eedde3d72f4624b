"""A plain function as a learner."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from treadle import frameworks
from treadle.errors import UsageError
from treadle.learner import Evaluator, Learner, MicroBatch, Report, Setup, Step, Update, measure
from treadle.seeds import Seeds

_SHARED = (
    "The function that trains also validates, so it must not update anything there. "
    "To give each its own, write treadle.Function(train_fn, eval_fn=...)."
)


class Function(Learner):
    """A function `batch -> dict of metrics`, called on each micro-batch, as a learner.

    It does its own updating, and its state is saved through `Run.track`. `eval_fn` is called in
    its place when validating.
    """

    def __init__(
        self, fn: Callable[[Any], Any], *, eval_fn: Callable[[Any], Any] | None = None
    ) -> None:
        self._fn = fn
        self._eval_fn = eval_fn

    def join(self, setup: Setup) -> None:
        if setup.validation_sets and self._eval_fn is None:
            setup.note(_SHARED)
        if setup.group.size > 1:
            setup.note("Each process calls the function on its own share. No update is exchanged.")

    def objects(self) -> dict[str, Any]:
        return {"fn": self._fn, "eval_fn": self._eval_fn}

    def settings(self) -> dict[str, Any]:
        return {"learner": "function"}

    def step(self, step: Step) -> Sequence[Update]:
        return [Update([_report(self._fn, each, step.seeds) for each in step.micro_batches])]

    @contextmanager
    def evaluating(self, name: str, fn: Any = None) -> Iterator[Evaluator]:
        chosen = fn or self._eval_fn or self._fn_without_update
        with ExitStack() as stack:
            for framework in frameworks.loaded():
                stack.enter_context(framework.no_gradients())
            yield lambda micro_batch, seeds: _report(chosen, micro_batch, seeds)

    def _fn_without_update(self, batch: Any) -> Any:
        try:
            return self._fn(batch)
        except RuntimeError as error:
            error.add_note(_SHARED)
            raise


def _report(fn: Callable[[Any], Any], micro_batch: MicroBatch, seeds: Seeds) -> Report:
    return measure(lambda: fn(micro_batch.data), micro_batch, seeds)[1]


def as_learner(learner: Any) -> Learner:
    if isinstance(learner, Learner):
        return learner
    # A model is callable too, and calling it would train nothing.
    if callable(learner) and not hasattr(learner, "state_dict") and not isinstance(learner, type):
        return Function(learner)
    raise UsageError(
        f"A {type(learner).__name__} is not a learner. Write "
        "treadle.torch.Learner(model, optimizer, loss_fn), or pass a function batch -> metrics."
    )

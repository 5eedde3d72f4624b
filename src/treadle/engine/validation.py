"""A run's validation sets, and the `Validate` workload."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from treadle.core.distributed import Group
from treadle.data.source import ReadContext, Source, as_source
from treadle.engine.evaluation import check_set_name, evaluate
from treadle.engine.events import Events
from treadle.engine.recorder import Ledger, Row
from treadle.engine.script_state import ScriptState
from treadle.engine.state import Progress
from treadle.engine.workloads import Glance, Validate, Validated
from treadle.errors import UsageError, choices
from treadle.learners.protocol import Learner
from treadle.metrics.accumulator import MetricAccumulator
from treadle.metrics.aggregation import LogCapture
from treadle.metrics.metric import fetched
from treadle.metrics.values import MetricValues, scalars

_TAKEN = ("train", "time", "diagnostics")


def validation_sets(valid: Any) -> dict[str, Source]:
    if valid is None:
        return {}
    if not isinstance(valid, Mapping):
        return {"valid": as_source(valid, "valid")}
    for name in valid:
        if check_set_name(name) in _TAKEN:
            raise UsageError(f"Metrics under {name}/ are the run's own. Name the set otherwise.")
    return {name: as_source(data, f"valid[{name!r}]") for name, data in valid.items()}


@dataclass
class _Handled:
    """A validation whose handlers are running. What they log joins its `reply` and its `row`."""

    opened: dict[str, Any]
    reply: MetricValues
    row: Row | None
    measured: set[str]
    capture: LogCapture = field(default_factory=LogCapture)
    tally: MetricAccumulator = field(default_factory=MetricAccumulator)

    def logged(self) -> MetricValues:
        """A name is put under the first set, unless it starts with one of the sets."""
        sets, news = self.opened["names"], MetricAccumulator()
        for name, metric in self.capture.release():
            named = "/" in name and name.partition("/")[0] in sets
            self.tally.add(full := name if named else f"{sets[0]}/{name}", fetched(metric))
            news.metrics[full] = self.tally.metrics[full]
        self.capture.logged.clear()
        return MetricValues({k: v for k, v in news.compute().items() if k not in self.measured})


@dataclass
class Validator:
    """Measures, calls the handlers, records, and then lets the learner decide."""

    learner: Learner
    sets: dict[str, Source]
    reading: ReadContext
    group: Group
    progress: Progress
    events: Events
    ledger: Ledger
    script: ScriptState
    _open: dict[str, Any] | None = None
    """A validation whose handlers are running. One of them may save a checkpoint."""
    _reply: MetricValues = field(default_factory=MetricValues)
    _handled: list[_Handled] = field(default_factory=list)

    def measure(self, workload: Validate, interrupted: Callable[[], bool]) -> MetricValues:
        metrics = MetricValues()
        for name in self._names(workload):
            metrics.update(self.evaluate(self.sets[name], name, interrupted=interrupted))
        return metrics

    def evaluate(self, source: Source, name: str, **options: Any) -> MetricValues:
        arguments = (self.learner, source, self.reading, self.group)
        with self.script.validating(options.get("fn")):
            return self.script.inventory.load_data(
                lambda: evaluate(*arguments, name=name, **options)
            )

    def validate(
        self,
        workload: Validate,
        interrupted: Callable[[], bool],
        failed: Callable[[Exception], None],
    ) -> Validated:
        """`failed` hears of an error in measuring, which has left the state as it was."""
        step, names = self.progress.step, self._names(workload)
        self.record()
        if self._open and (self._open["step"], self._open["names"]) == (step, names):
            metrics = MetricValues(self._open["metrics"])
        else:
            started = time.perf_counter()
            try:
                metrics = self.measure(workload, interrupted)
            except Exception as error:
                failed(error)
                raise
            self.ledger.add_validation(metrics, time.perf_counter() - started)
            numbers = dict(scalars(metrics))
            due = not isinstance(workload, Glance)
            opened = {"step": step, "names": names, "metrics": numbers, "due": due}
            self._open, self._reply = opened, metrics
            try:
                self.events.emit("validation")
            finally:
                self.ledger.publish()
            # A handler may have validated another set meanwhile.
            self._open = opened
        self.decide()
        self._open = None
        return Validated(step, metrics)

    @contextmanager
    def handling(self) -> Iterator[None]:
        """Around the handlers of the open validation, those that a resume calls too."""
        opened = self._open or {"names": [*self.sets] or ["valid"], "metrics": {}}
        row = self.ledger.open_row("validation")
        self._handled.append(handled := _Handled(opened, self._reply, row, {*opened["metrics"]}))
        try:
            with self.ledger.holding(), handled.capture:
                yield
        except BaseException:
            # The other processes may not have failed, and would never answer.
            self.record(alone=True)
            raise
        else:
            self.record()
        finally:
            self._handled.pop()

    def record(self, *, alone: bool = False) -> None:
        """Take in what the running handlers have logged so far."""
        for handled in self._handled:
            logged = handled.logged()
            # The main process's values hold, since all must decide alike.
            logged = logged if alone else self.group.gather(logged)[0]
            handled.reply.update(logged)
            handled.opened["metrics"] |= scalars(logged)
            self.ledger.add_to(handled.row, logged, after_save=True)

    def decide(self) -> None:
        """Show the learner a validation that it has not yet seen."""
        if self._open and self._open["due"]:
            self.learner.validated(self._open["metrics"], self._open["names"])
            self._open["due"] = False

    def _names(self, workload: Validate) -> list[str]:
        if not self.sets:
            raise UsageError("This run has no validation set. Pass Run(valid=), or use evaluate.")
        for name in workload.names:
            if name not in self.sets:
                raise UsageError(f"There is no validation set {name!r}. {choices(name, self.sets)}")
        return list(workload.names or self.sets)

    def state_dict(self) -> dict[str, Any]:
        return {"open": self._open}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._open = state["open"]

"""Taking workloads from a stream, and sending it their replies."""

import inspect
from collections.abc import Callable, Generator, Iterable
from typing import Any

from treadle.engine.workloads import Checkpoint, Stop, Train, Validate
from treadle.errors import UsageError

Stream = Generator[Any, Any, Any]


def as_stream(workloads: Any) -> Stream:
    if isinstance(workloads, Generator):
        return workloads
    if isinstance(workloads, Iterable):
        return (workload for workload in workloads)
    hint = (
        "Call it: execute(plan(run))" if inspect.isfunction(workloads) else "Write execute([...])"
    )
    raise UsageError(
        f"execute takes a generator or a list of workloads, not {workloads!r}. {hint}."
    )


def drive(stream: Stream, do: Callable[[Train | Validate | Checkpoint], Any]) -> None:
    """Go on until the stream ends, or `do` has no reply because its work was cut short.

    A stream sees only whole workloads, so it acts as in an unbroken run.
    """
    reply = None
    while True:
        try:
            workload = stream.send(reply)
        except StopIteration:
            return
        if not isinstance(workload, Train | Validate | Checkpoint | Stop):
            raise UsageError(
                f"{workload!r} is not a workload. Yield treadle.Train(steps), "
                "Validate(), Checkpoint() or Stop()."
            )
        if isinstance(workload, Stop) or (reply := do(workload)) is None:
            return

"""`treadle diff`: a comparison of two runs, in words or as JSON."""

from collections.abc import Iterator
from dataclasses import asdict

from treadle.cli import output
from treadle.cli.comparing import RunDiff, compare
from treadle.errors import counted
from treadle.storage.fs.locations import Location


def show(a: Location, b: Location, *, as_json: bool) -> bool:
    """Print how the runs differ, and say whether they are the same."""
    found = compare(a, b)
    if as_json:
        output.print_json({"same": found.same, "metric": found.metric, **asdict(found)})
    else:
        output.say([*_history(found, a, b), _weights(found, a, b)])
    return found.same


def _history(found: RunDiff, a: Location, b: Location) -> Iterator[str]:
    if found.step is None:
        yield "History: the same."
        return
    where = f", in {found.metric}" if found.metric else ""
    yield f"History: parts at step {found.step:,}{where}."
    width = max(len(str(a)), len(str(b)))
    for path, value in zip((a, b), found.values, strict=True):
        yield f"  {path!s:<{width}}  {'has no such value' if value is None else repr(value)}"
    if found.metrics[1:]:
        yield f"  Also in that row: {output.listed(found.metrics[1:])}."


def _weights(found: RunDiff, a: Location, b: Location) -> str:
    first, second = found.checkpoints
    if first is None and second is None:
        return "Weights: not compared, because neither run has a checkpoint."
    if first is None or second is None:
        return f"Weights: {a if first is None else b} has no checkpoint."
    where = f"step {first:,}" if first == second else f"steps {first:,} and {second:,}"
    if not found.tensors:
        return f"Weights at {where}: the same, bit for bit."
    tensors = counted(len(found.tensors), "tensor")
    return f"Weights at {where}: different in {tensors}: {output.listed(found.tensors)}."

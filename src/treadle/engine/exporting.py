"""`Run.export`: bringing the weights to the main process, which writes them."""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any

from treadle.core import frameworks
from treadle.core.distributed import Group
from treadle.core.frameworks import LazyArray, RawArray
from treadle.errors import UsageError
from treadle.storage.checkpoint import tensors
from treadle.storage.checkpoint.snapshot import copied
from treadle.storage.rundir import exporting, output_file


def export(
    path: Path, weights: Mapping[str, Any], rest: Any, group: Group, note: Callable[[str], None]
) -> None:
    """`rest` is that of the learner's state. Every process must make the call."""
    dense = {name: value for name, value in weights.items() if _is_dense(value)}
    if not dense:
        raise UsageError("This run's learner has no weights. Save its state with run.checkpoint().")
    if exporting.is_file(path):
        plan = None
        group.from_main(lambda: output_file.checked(path, exporting.WEIGHTS))
    else:
        stored = rest.get(exporting.PRETRAINED) if isinstance(rest, Mapping) else None
        plan = exporting.checked_plan(path, stored)
    arrays = _gathered(dense, group)

    def write() -> None:
        if plan is not None:
            exporting.write_folder(path, arrays, plan)
        elif as_bytes := exporting.write_file(path, arrays):
            note(f"Exported as bytes, of types that safetensors lacks: {', '.join(as_bytes)}.")

    group.from_main(write)
    if left_out := [name for name in weights if name not in dense]:
        note(f"Not exported, since safetensors holds only dense tensors: {', '.join(left_out)}.")


def _is_dense(value: Any) -> bool:
    if (framework := frameworks.owner(value)) is not None:
        return framework.take_apart(value) is None
    return isinstance(value, LazyArray) or frameworks.is_array(value)


def _gathered(weights: Mapping[str, Any], group: Group) -> dict[str, RawArray]:
    """On the main process, every array whole. The others hold only one at a time."""
    arrays: dict[str, RawArray] = {}
    first_names: dict[Hashable, str] = {}
    for name, value in weights.items():
        framework = frameworks.owner(value)
        first = first_names.setdefault(framework.identity(value) if framework else id(value), name)
        parts = framework.parts(value) if framework and first == name else None
        everyone = [] if parts is None else group.gather([(at, copied(p)) for at, p in parts])
        if group.rank:
            continue
        if first != name:
            arrays[name] = arrays[first]
        elif shards := [shard for own in everyone for shard in own]:
            origin = [0] * len(value.shape)
            arrays[name] = tensors.region(shards, origin, value.shape, shards[0][1].dtype)
        else:
            arrays[name] = copied(value.whole() if isinstance(value, LazyArray) else value)
    return arrays

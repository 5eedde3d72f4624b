"""`treadle export`: weights as one plain safetensors file, or the history as CSV."""

from pathlib import Path
from typing import Any

from treadle.cli import averaging, output, spreadsheet, target, weights
from treadle.cli.overview import overview
from treadle.cli.runs import is_checkpoint, newest_state, open_run
from treadle.cli.weights import StoredWeights, Tensor
from treadle.core.frameworks import RawArray
from treadle.errors import StorageError, UsageError, counted
from treadle.storage.checkpoint import tensors
from treadle.storage.fs.locations import Location
from treadle.storage.rundir import history
from treadle.storage.rundir.directory import RunDirectory


def write(source: Location, file: Path, *, best: bool, average: int | None, as_json: bool) -> None:
    """Export from a run or one checkpoint, in the format that the file's suffix names."""
    suffix = file.suffix.lower()
    if suffix not in (".safetensors", ".csv"):
        raise UsageError(f"{file} must end in .safetensors for weights, or .csv for the history.")
    if best and average:
        raise UsageError("Give --best or --average, not both.")
    if suffix == ".csv" and (best or average):
        raise UsageError(f"--best and --average choose weights, and {file} gets the history.")
    real = target.checked(file, suffix)
    if suffix == ".csv":
        facts, what = _history(open_run(source), real)
    else:
        facts, what = _weights(_choose(source, best, average), real)
    if as_json:
        output.print_json({"file": str(file), **facts})
    else:
        output.say([f"Wrote {what} to {file}."])


def _history(run: RunDirectory, file: Path) -> tuple[dict[str, Any], str]:
    with history.on_disk(run.path) as source, target.writing(file) as partial:
        rows, columns = spreadsheet.write(source, run.path, partial)
    return {"rows": rows, "columns": columns}, f"{counted(rows, 'row')} of history"


def _choose(source: Location, best: bool, average: int | None) -> list[StoredWeights]:
    if is_checkpoint(source) and not best and not average:
        return weights.chosen(lambda: [source])
    run = open_run(source)
    if best:
        return weights.chosen(lambda: [_best_path(run)])
    found = weights.newest(run, average or 1)
    if not found:
        raise StorageError(f"{source} has no checkpoint. Export it once it has saved one.")
    if average and len(found) < average:
        raise UsageError(
            f"{source} has {counted(len(found), 'checkpoint')}, too few for --average {average}. "
            "Ask for fewer, or train with a larger Run(keep=)."
        )
    return found


def _best_path(run: RunDirectory) -> Location:
    while True:
        steps = run.steps()
        # The manifest comes first, because `run.json` may name a best that is still being saved.
        standing = newest_state(run, "fit").get("fit", {}).get("standing")
        step = (standing or overview(run).best or {}).get("step")
        if step is None:
            raise UsageError(
                f"{run.path} has no best checkpoint. Drop --best, or train with "
                "fit(..., best=treadle.minimize('valid/loss'))."
            )
        if (path := run.best_path(step)) is not None:
            return path
        if run.steps() == steps:
            raise StorageError(
                f"The best weights, of step {step:,}, have no checkpoint in {run.path}: it was "
                "deleted or never saved. Drop --best to take the newest."
            )


def _weights(found: list[StoredWeights], file: Path) -> tuple[dict[str, Any], str]:
    arrays = _combined(found)
    if not arrays:
        raise UsageError("This run's learner has no weights. A .csv file gets its history.")
    with target.writing(file) as partial:
        tensors.write(partial, arrays)
        written = tensors.read(partial)
    if left_out := [name for name in found[-1].named if name not in arrays]:
        output.remark(
            f"Left out, because safetensors holds only dense tensors: {output.listed(left_out)}. "
            "Load the file with strict=False."
        )
    if as_bytes := [name for name, raw in arrays.items() if written[name].dtype != raw.dtype]:
        output.remark(f"Written as bytes, of types safetensors lacks: {output.listed(as_bytes)}.")
    steps = [each.step for each in found]
    origin = f"the mean of steps {', '.join(map(str, steps))}" if steps[1:] else f"step {steps[0]}"
    facts = {"steps": steps, "tensors": len(arrays), "left_out": left_out, "as_bytes": as_bytes}
    return facts, f"{counted(len(arrays), 'tensor')}, from {origin},"


def _combined(found: list[StoredWeights]) -> dict[str, RawArray]:
    """Every dense tensor. A tied one is under each of its names, as `load_state_dict` wants."""
    arrays: dict[str, RawArray] = {}
    done: dict[tuple[int, ...], RawArray] = {}
    for name, newest in found[-1].named.items():
        if not isinstance(newest, Tensor):
            continue
        versions = [_like(newest, name, each) for each in found]
        if (key := tuple(map(id, versions))) not in done:
            done[key] = averaging.mean(name, [version.whole() for version in versions])
        arrays[name] = done[key]
    return arrays


def _like(newest: Tensor, name: str, older: StoredWeights) -> Tensor:
    tensor = older.named.get(name)
    if isinstance(tensor, Tensor) and (tensor.dtype, tensor.shape) == (newest.dtype, newest.shape):
        return tensor
    raise UsageError(
        f"Step {older.step:,} has no {name} of type {newest.dtype} and shape {newest.shape}, as "
        "the newest checkpoint has. Average fewer checkpoints."
    )

"""Exporting weights with no framework: as a safetensors file, or a folder for `from_pretrained`."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from treadle.core.frameworks import RawArray
from treadle.errors import StorageError, UsageError
from treadle.storage.checkpoint import tensors
from treadle.storage.fs.locations import is_plain_name
from treadle.storage.rundir import output_file

PRETRAINED = "pretrained"
"""The entry of a learner's state that has the fields of a `FolderPlan`."""
WEIGHTS = ".safetensors"

_MOST_BYTES = 512 << 20
# A name that ends so was meant for a file, where `v1.5` may well be a folder's.
_OTHER_FORMATS = ".bin .ckpt .csv .gguf .h5 .json .keras .npz .onnx .pkl .pt .pth .zip"


@dataclass
class FolderPlan:
    """What a folder holds. A learner makes it while it has the model, and checkpoints store it."""

    files: dict[str, Any] = field(default_factory=dict)
    """By name, what `packed` made of the content."""
    weights: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each file of weights, the checkpoint's name for each name in the file."""
    problem: str | None = None
    """Why there can be no folder."""


def packed(content: bytes) -> Any:
    """Compressed, since a tokenizer can be larger than the rest of an adapter's checkpoint."""
    return np.frombuffer(zlib.compress(content, 1), np.uint8)


def is_file(path: Path) -> bool:
    return path.suffix.lower() == WEIGHTS


def checked_plan(path: Path, stored: Any) -> FolderPlan:
    """The plan for a folder at `path`, from a learner's entry `PRETRAINED`, if it has one."""
    if stored is None or path.suffix.lower() in _OTHER_FORMATS.split():
        raise UsageError(
            f"{path} must end in {WEIGHTS} for a file of weights. A folder for from_pretrained has "
            "no such ending, and needs a run of treadle.hf.Learner."
        )
    try:
        plan = msgspec.convert(stored, FolderPlan)
    except msgspec.ValidationError as error:
        raise _not_ours(str(error)) from None
    if plan.problem is not None:
        raise UsageError(
            f"This run cannot be exported as a folder, as {plan.problem}. Export a {WEIGHTS} file, "
            "or call model.save_pretrained inside `with run.best_weights():`."
        )
    for name in (*plan.files, *plan.weights):
        if name.endswith(".py") or not all(map(is_plain_name, name.split("/"))):
            raise _not_ours(f"it lists the file {name!r}")
    return plan


def write_file(path: Path, arrays: Mapping[str, RawArray]) -> list[str]:
    """Returns the names of those that were written as bytes, since the format lacks their types."""
    with output_file.writing(output_file.checked(path, WEIGHTS)) as partial:
        tensors.write(partial, arrays)
        written = tensors.read(partial)
    return [name for name, raw in arrays.items() if written[name].dtype != raw.dtype]


def write_folder(path: Path, arrays: Mapping[str, RawArray], plan: FolderPlan) -> None:
    with output_file.writing_folder(path) as partial:
        for name in (*plan.files, *plan.weights):
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
        for name, content in plan.files.items():
            (partial / name).write_bytes(_unpacked(name, content))
        for name, sources in plan.weights.items():
            if missing := [source for source in sources.values() if source not in arrays]:
                raise _not_ours(f"the weight {missing[0]} is missing")
            tensors.write(partial / name, {key: arrays[source] for key, source in sources.items()})


def _unpacked(name: str, array: Any) -> bytes:
    reader = zlib.decompressobj()
    try:
        content = reader.decompress(array, _MOST_BYTES)
    except (zlib.error, TypeError):
        content = b""
    if not reader.eof:
        raise _not_ours(f"{name} is damaged, or has over {_MOST_BYTES >> 20} MiB")
    return content


def _not_ours(why: str) -> StorageError:
    return StorageError(
        f"The checkpoint describes no folder as Treadle does: {why}. Export a {WEIGHTS} file."
    )

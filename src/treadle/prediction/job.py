"""What decides a directory's predictions, so that those of two jobs are never mixed."""

import functools
from typing import Any

import msgspec

from treadle.core import frameworks
from treadle.core.fingerprints import Sketch, changed_leaf, digest
from treadle.core.walk import defines, walk
from treadle.crossval.description import FunctionDescription, describe_function, differences
from treadle.data.source import Position, ReadContext, Source
from treadle.errors import UsageError
from treadle.storage.fs.locations import Location

OTHER_SAMPLES = "the data has other samples"

_BLOCK = 256
_MOST_TABLE_BYTES = 64 << 20  # Its values are read as Python's, which is slow.


class Job(msgspec.Struct):
    seed: int
    length: int | None
    data: str
    """A digest of all that the data holds as plain values and arrays."""
    samples: list[Sketch]
    batching: str
    weights: str | None
    function: FunctionDescription
    reached: dict[str, str]
    """By path, a digest of each array and layer that the function can reach."""
    first_items: dict[str, Any] = msgspec.field(default_factory=dict)


def describe(fn: Any, source: Source, context: ReadContext, weights: str | None) -> Job:
    reached = {}
    for found in walk({"fn": fn}):
        if defines(type(layer := found.value), "named_parameters", "named_buffers"):
            reached[found.path] = digest([*layer.parameters(False), *layer.buffers(False)])
        elif frameworks.is_array(layer) or defines(type(layer), "get_weights"):
            reached[found.path] = digest(layer)
    return Job(
        context.seeds.value,
        source.fixed_length(),
        _digest_of(source.user_objects().get("dataset")),
        source.fingerprint(context),
        repr(source.settings(Position(), context)),
        weights,
        describe_function(fn, "fn"),
        reached,
    )


def _digest_of(dataset: Any) -> str:
    if defines(type(dataset), "with_format", "num_rows"):  # A dataset of Hugging Face's.
        rows, stride = dataset.with_format("arrow"), 1 + dataset.data.nbytes // _MOST_TABLE_BYTES
        starts = range(0, len(rows), _BLOCK * stride)
        return digest([digest(rows[at : at + _BLOCK].to_pydict()) for at in starts])
    for framework in frameworks.loaded():
        dataset = framework.columns(dataset) or dataset
    return digest(dataset)


def compare(
    old: Job, new: Job, source: Source, context: ReadContext, directory: Location, *, finished: bool
) -> str | None:
    """Refuse another job. Returns how the function differs, if it may still give the same values.

    One that has failed is often mended, and its work should then be kept.
    """
    if old.weights != new.weights:
        raise another_job(directory, "the model has other weights")
    if old.length and new.length and old.length != new.length:
        raise another_job(directory, f"the data had {old.length:,} samples and has {new.length:,}")
    again = (
        None if source.fingerprint_is_stable() else functools.partial(source.fingerprint, context)
    )
    if old.data != new.data or changed_leaf(old.samples, new.samples, again) is not None:
        raise another_job(directory, OTHER_SAMPLES)
    for name, (before, now) in differences(old.function, new.function).items():
        if finished:
            raise another_job(directory, f"{name} was {before} and is now {now}")
        return f"{name} was {before} and is now {now}"
    moved = (path for path, own in new.reached.items() if old.reached.get(path, own) != own)
    return next((f"{path} has other values" for path in moved), None)


def another_job(directory: Location, why: str) -> UsageError:
    return UsageError(
        f"{directory} holds the predictions of another job: {why}. Use a new directory, or delete "
        "this one."
    )

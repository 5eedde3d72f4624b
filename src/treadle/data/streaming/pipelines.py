"""Stages of `tf.data` and WebDataset whose order no other launch could repeat.

Neither library is imported, and neither lists a stage's settings in public. If a private name
changes, nothing is found here, and a resume still compares the items that it reads.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any


def is_tensorflow(value: Any) -> bool:
    """TensorFlow's threads do not outlive a fork, so a worker that used it would hang."""
    name = value.__name__ if inspect.ismodule(value) else type(value).__module__
    return str(name).partition(".")[0] in ("tensorflow", "tensorflow_datasets")


def is_pipeline(value: Any) -> bool:
    return any(kind.__name__ == "DatasetV2" for kind in type(value).__mro__)


def flaw(iterable: Any, lasting: Sequence[Any]) -> str | None:
    """What is wrong with a shard's iterable. The `lasting` datasets serve every epoch."""
    if is_tensorflow(iterable):
        return _of_tf_data(getattr(iterable, "_dataset", iterable), lasting)
    if any(kind.__module__.startswith("webdataset.") for kind in type(iterable).__mro__):
        return _of_webdataset(iterable)
    return None


def _of_tf_data(dataset: Any, lasting: Sequence[Any]) -> str | None:
    old = {id(stage) for each in lasting for stage in _inputs(each)}
    for stage in _inputs(dataset):
        if not hasattr(stage, "_reshuffle_each_iteration"):
            continue
        unseeded = not any(int(getattr(stage, name, 1)) for name in ("_seed", "_seed2"))
        if unseeded or (stage._reshuffle_each_iteration and id(stage) in old):
            why = "has no seed" if unseeded else "depends on how often this process has read it"
            return (
                f"is a tf.data.Dataset with a shuffle that {why}. Shuffle inside the function, as "
                "in lambda epoch: dataset.shuffle(1000, seed=epoch).batch(32).as_numpy_iterator()"
                ", and give list_files a seed or shuffle=False"
            )
    return None


def _inputs(dataset: Any) -> Iterator[Any]:
    yield dataset
    for each in getattr(dataset, "_inputs", tuple)():
        yield from _inputs(each)


def _of_webdataset(dataset: Any) -> str | None:
    for stage in getattr(dataset, "pipeline", ()):
        options = getattr(stage, "kw", {})
        shuffles = getattr(getattr(stage, "f", None), "__name__", None) == "_shuffle"
        if shuffles and options.get("seed") is None and options.get("rng") is None:
            return (
                "is a WebDataset whose shuffle() is seeded from the clock. Remove it, and write "
                "treadle.Stream(..., shuffle_buffer=1000)"
            )
        if getattr(stage, "deterministic", True) is False:
            return (
                "is a WebDataset that resamples its files with a seed from the clock. Remove "
                "resampled=True, and give the Stream one WebDataset for each file"
            )
        if found := _of_webdataset(stage):
            return found
    return None

"""Stages of `tf.data` and WebDataset whose order no other launch could repeat.

Neither library is imported, and neither lists a stage's settings in public. If a private name
changes, nothing is found here, and a resume still compares the items that it reads.
"""

import functools
import inspect
import types
from collections.abc import Iterator, Sequence
from typing import Any

from treadle.core.generators import RandomGenerator
from treadle.core.walk import FoundObject


def loads_in_parallel(value: Any) -> bool:
    """TensorFlow would hang in a worker, and a `DataLoader` could start no processes there."""
    is_loader = any(kind.__name__ == "DataLoader" for kind in type(value).__mro__)
    return _uses_tensorflow(value) or (is_loader and bool(getattr(value, "num_workers", 0)))


def _uses_tensorflow(value: Any) -> bool:
    names = [value.__name__ if inspect.ismodule(value) else type(value).__module__]
    names += value.__code__.co_names if isinstance(value, types.FunctionType) else ()
    return any(str(name).startswith("tensorflow") for name in names)


def tf_datasets(found: Sequence[FoundObject]) -> list[FoundObject]:
    return [each for each in found if _is_tf_dataset(each.value)]


def drawn_seeds(found: Sequence[FoundObject]) -> Iterator[tuple[str, tuple[int, RandomGenerator]]]:
    """WebDataset draws a seed when it is given none. It is kept as a generator's state is."""
    for each in found:
        if _is_webdataset(each.value) and hasattr(each.value, "__dict__"):
            options = vars(each.value).get("kw", vars(each.value))
            if isinstance(options, dict) and type(options.get("seed")) in (int, float):
                get = functools.partial(options.__getitem__, "seed")
                put = functools.partial(options.__setitem__, "seed")
                yield f"{each.path}.seed", (id(options), RandomGenerator("seed", get, put, int))


def flaw(iterable: Any, lasting: Sequence[FoundObject]) -> str | None:
    """What is wrong with a shard's iterable. The `lasting` datasets serve every epoch."""
    if _is_webdataset(iterable):
        return _of_webdataset(iterable)
    old = [each.value for each in lasting]
    if _uses_tensorflow(iterable):
        return _of_tf_data(getattr(iterable, "_dataset", iterable), old)
    # The script's own loop over a dataset that it names.
    named = (each.value for each in lasting if each.path.count(".") == 1)
    return next(filter(None, (_of_tf_data(dataset, old) for dataset in named)), None)


def _is_tf_dataset(value: Any) -> bool:
    return any(kind.__name__ == "DatasetV2" for kind in type(value).__mro__)


def _is_webdataset(value: Any) -> bool:
    return any(str(kind.__module__).startswith("webdataset.") for kind in type(value).__mro__)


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

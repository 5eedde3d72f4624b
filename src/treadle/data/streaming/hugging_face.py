"""What a stream must know of Hugging Face's iterable datasets. It never imports them.

They have no public way to be copied or to list their stages, so this reads private attributes.
`private_copy` checks that those are there.
"""

import copy
import sys
from collections.abc import Container, Iterator
from typing import Any

from treadle.errors import UsageError

_ATTRIBUTES = {"_distributed", "_epoch", "_ex_iterable", "_starting_state_dict"}
_SHUFFLING = "BufferShuffledExamplesIterable"
_LARGEST_SEED = 2**96  # Without a seed, NumPy takes 128 bits from the system.


def is_iterable_dataset(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def private_copy(dataset: Any) -> Any:
    """The same samples, from a dataset that nobody else reads.

    A dataset reports the state of whichever iterator was made last, and applies a loaded state
    to every later one.
    """
    shuffling = hasattr(sys.modules.get("datasets.iterable_dataset"), _SHUFFLING)
    if not shuffling or _ATTRIBUTES - vars(dataset).keys():
        raise UsageError(
            f"Treadle does not know how datasets {sys.modules['datasets'].__version__} keeps its "
            "state. Upgrade Treadle, or write treadle.Stream(lambda epoch: iter(dataset), ...), "
            "which resumes by reading forward."
        )
    if dataset._distributed is not None:
        raise UsageError(
            "The dataset is split by node, and every process must be given the same stream. "
            "Drop split_dataset_by_node: Treadle deals the micro-batches out itself."
        )
    # `copy.copy` would share the attributes, and `copy.deepcopy` would copy the data.
    twin = object.__new__(type(dataset))
    stages = _copied(dataset._ex_iterable)
    vars(twin).update(vars(dataset), _ex_iterable=stages, _epoch=0, _starting_state_dict=None)
    return twin


def state_loses_samples(dataset: Any) -> bool:
    """Whether the dataset has a shuffle buffer of its own, which its state leaves out."""
    return any(type(stage).__name__ == _SHUFFLING for stage in _stages(dataset._ex_iterable))


def state_replays(dataset: Any) -> bool:
    """Whether loading a state runs users' code again, on samples that come before it.

    A batched `map` or `filter` does its last batch again, and a generator starts from its top.
    """
    batched = any(getattr(stage, "batched", False) for stage in _stages(dataset._ex_iterable))
    return batched or dataset.info.builder_name == "generator"


def flaw(dataset: Any, restored: Container[int]) -> str | None:
    """Why another launch would read other samples. `restored` has the ids of known generators."""
    stages = [*_stages(getattr(dataset, "_ex_iterable", None))]
    several = any(getattr(stage, "num_shards", 1) > 1 for stage in stages)
    for stage in stages:
        generator, shuffles = getattr(stage, "generator", None), type(stage).__name__ == _SHUFFLING
        source = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
        entropy = getattr(source, "entropy", None)
        unseeded = isinstance(entropy, int) and entropy > _LARGEST_SEED
        # A shuffle puts the files in order when it is called, before any state can be restored.
        if unseeded and (id(generator) not in restored or (shuffles and several)):
            call = "shuffle" if shuffles else "interleave_datasets"
            return (
                f"is a Hugging Face dataset whose {call}() has no seed. Write {call}(..., seed=0)"
            )
    return None


def _copied(stage: Any) -> Any:
    """Each stage holds its part of the state, and datasets made from one another share stages."""
    twin = copy.copy(stage)
    if hasattr(stage, "ex_iterable"):
        twin.ex_iterable = _copied(stage.ex_iterable)
    if hasattr(stage, "ex_iterables"):
        twin.ex_iterables = [_copied(each) for each in stage.ex_iterables]
    return twin


def _stages(last: Any) -> Iterator[Any]:
    yield last
    if hasattr(last, "ex_iterable"):
        yield from _stages(last.ex_iterable)
    for each in getattr(last, "ex_iterables", ()):
        yield from _stages(each)

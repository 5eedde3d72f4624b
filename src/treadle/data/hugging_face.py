"""What a stream must know of Hugging Face's iterable datasets. It never imports them."""

import copy
import sys
from typing import Any

from treadle.errors import UsageError


def is_iterable_dataset(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def private_copy(dataset: Any) -> Any:
    """The same samples, from a dataset that nobody else reads.

    A dataset reports the state of whichever iterator was made last, and applies a loaded state
    to every later one.
    """
    if getattr(dataset, "_distributed", None) is not None:
        raise UsageError(
            "The dataset is split by node, and every process must read the same stream. "
            "Drop split_dataset_by_node: Treadle deals the micro-batches out itself."
        )
    # `copy.copy` would share the attributes, and `copy.deepcopy` would copy the data.
    twin = object.__new__(type(dataset))
    stages = _copied(dataset._ex_iterable)
    vars(twin).update(vars(dataset), _ex_iterable=stages, _epoch=0, _starting_state_dict=None)
    return twin


def _copied(stage: Any) -> Any:
    """Each stage holds its part of the state, and datasets made from one another share stages."""
    twin = copy.copy(stage)
    if hasattr(stage, "ex_iterable"):
        twin.ex_iterable = _copied(stage.ex_iterable)
    if hasattr(stage, "ex_iterables"):
        twin.ex_iterables = [_copied(each) for each in stage.ex_iterables]
    return twin


def state_loses_samples(dataset: Any) -> bool:
    """Whether the dataset has a shuffle buffer of its own, which its state leaves out."""
    waiting = [dataset._ex_iterable]
    while waiting:
        stage = waiting.pop()
        if type(stage).__name__ == "BufferShuffledExamplesIterable":
            return True
        waiting += getattr(stage, "ex_iterables", [])
        waiting += [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    return False

"""What a stream must know of Hugging Face's datasets, `tf.data` and WebDataset. None is imported.

They have no public way to list their stages or to be copied, so this reads private attributes.
`hf_private_copy` checks that Hugging Face's are there. If one of the others' changes, no flaw is
found here, and a resume still compares the items that it reads.
"""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Container, Iterator, Sequence
from typing import Any

from treadle.core.generators import RandomGenerator
from treadle.core.walk import FoundObject
from treadle.errors import UsageError

_HF_ATTRIBUTES = {"_distributed", "_epoch", "_ex_iterable", "_starting_state_dict"}
_HF_SHUFFLE = "BufferShuffledExamplesIterable"
_LARGEST_SEED = 2**96  # Without a seed, NumPy takes 128 bits from the system.


def inherits(value: Any, name: str) -> bool:
    """`isinstance`, by the name of a library's class."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def loads_in_parallel(value: Any) -> bool:
    """TensorFlow would hang in a worker, and a `DataLoader` could start no processes there."""
    is_loader = inherits(value, "DataLoader")
    return uses_tensorflow(value) or (is_loader and bool(getattr(value, "num_workers", 0)))


def uses_tensorflow(value: Any) -> bool:
    names = [value.__name__ if inspect.ismodule(value) else type(value).__module__]
    names += value.__code__.co_names if isinstance(value, types.FunctionType) else ()
    return any(str(name).startswith("tensorflow") for name in names)


def is_tf_dataset(value: Any) -> bool:
    return inherits(value, "DatasetV2")


def tf_datasets(found: Sequence[FoundObject]) -> list[FoundObject]:
    return [each for each in found if is_tf_dataset(each.value)]


def webdataset_seeds(
    found: Sequence[FoundObject],
) -> Iterator[tuple[str, tuple[int, RandomGenerator]]]:
    """WebDataset draws a seed when it is given none. It is kept as a generator's state is."""
    for each in found:
        if _is_webdataset(each.value) and hasattr(each.value, "__dict__"):
            options = vars(each.value).get("kw", vars(each.value))
            if isinstance(options, dict) and type(options.get("seed")) in (int, float):
                get = functools.partial(options.__getitem__, "seed")
                put = functools.partial(options.__setitem__, "seed")
                yield f"{each.path}.seed", (id(options), RandomGenerator("seed", get, put, int))


def flaw(iterable: Any, lasting: Sequence[FoundObject], restored: Container[int]) -> str | None:
    """Why another launch could not read the same items from `iterable`, and what to write instead.

    The `lasting` datasets serve every epoch. `restored` has the ids of the known generators.
    """
    if is_hf_iterable(iterable):
        return _hf_flaw(iterable, restored)
    if _is_webdataset(iterable):
        return _webdataset_flaw(iterable)
    old = [each.value for each in lasting]
    if uses_tensorflow(iterable):
        return _tf_flaw(getattr(iterable, "_dataset", iterable), old)
    # The script's own loop over a dataset that it names.
    named = (each.value for each in lasting if each.path.count(".") == 1)
    return next(filter(None, (_tf_flaw(dataset, old) for dataset in named)), None)


def _is_webdataset(value: Any) -> bool:
    return any(str(kind.__module__).startswith("webdataset.") for kind in type(value).__mro__)


def _tf_flaw(dataset: Any, lasting: Sequence[Any]) -> str | None:
    old = {id(stage) for each in lasting for stage in tf_stages(each)}
    for stage in tf_stages(dataset):
        if not hasattr(stage, "_reshuffle_each_iteration"):
            continue
        unseeded = not any(int(getattr(stage, name, 1)) for name in ("_seed", "_seed2"))
        if unseeded or (stage._reshuffle_each_iteration and id(stage) in old):
            why = "has no seed" if unseeded else "depends on how often this process has read it"
            return (
                f"is a tf.data.Dataset with a shuffle that {why}. Pass the batched dataset itself "
                "to Run, without a Stream, or shuffle inside the function with seed=epoch"
            )
    if any(map(_tf_draws_freely, tf_stages(dataset))):
        return (
            "is a tf.data.Dataset that draws random numbers with no seed, in parallel, or from a "
            "generator. Pass the batched dataset itself to Run, without a Stream"
        )
    return None


def _tf_draws_freely(stage: Any) -> bool:
    parallel = getattr(stage, "_num_parallel_calls", None) is not None
    for traced in _tf_traced(stage):
        graph = traced.function.graph.as_graph_def()
        for node in (*graph.node, *(n for f in graph.library.function for n in f.node_def)):
            if node.op in ("AssignVariableOp", "RngReadAndSkip"):
                return True
            if "seed2" in node.attr and (
                parallel or not node.attr["seed"].i | node.attr["seed2"].i
            ):
                return True
    return False


def _tf_traced(stage: Any) -> list[Any]:
    return list(getattr(stage, "_functions", list)())


def tf_functions(dataset: Any) -> list[Any]:
    """The Python functions that its stages were made from."""
    return [traced._func for stage in tf_stages(dataset) for traced in _tf_traced(stage)]


def tf_variables(dataset: Any) -> list[Any]:
    graphs = (each.function.graph for stage in tf_stages(dataset) for each in _tf_traced(stage))
    return [variable for graph in graphs for variable in graph.variables]


def tf_stages(dataset: Any) -> Iterator[Any]:
    yield dataset
    for each in getattr(dataset, "_inputs", tuple)():
        yield from tf_stages(each)


def _webdataset_flaw(dataset: Any) -> str | None:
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
        if found := _webdataset_flaw(stage):
            return found
    return None


def is_hf_iterable(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def hf_private_copy(dataset: Any) -> Any:
    """The same samples, from a dataset that nobody else reads.

    A dataset reports the state of whichever iterator was made last, and applies a loaded state
    to every later one.
    """
    shuffling = hasattr(sys.modules.get("datasets.iterable_dataset"), _HF_SHUFFLE)
    if not shuffling or _HF_ATTRIBUTES - vars(dataset).keys():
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
    stages = _hf_copied(dataset._ex_iterable)
    vars(twin).update(vars(dataset), _ex_iterable=stages, _epoch=0, _starting_state_dict=None)
    return twin


def hf_state_loses_samples(dataset: Any) -> bool:
    """Whether the dataset has a shuffle buffer of its own, which its state leaves out."""
    return any(type(stage).__name__ == _HF_SHUFFLE for stage in _hf_stages(dataset._ex_iterable))


def hf_state_replays(dataset: Any) -> bool:
    """Whether loading a state runs users' code again, on samples that come before it.

    A batched `map` or `filter` does its last batch again, and a generator starts from its top.
    """
    batched = any(getattr(stage, "batched", False) for stage in _hf_stages(dataset._ex_iterable))
    return batched or dataset.info.builder_name == "generator"


def _hf_flaw(dataset: Any, restored: Container[int]) -> str | None:
    stages = [*_hf_stages(getattr(dataset, "_ex_iterable", None))]
    several = any(getattr(stage, "num_shards", 1) > 1 for stage in stages)
    for stage in stages:
        generator, shuffles = getattr(stage, "generator", None), type(stage).__name__ == _HF_SHUFFLE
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


def _hf_copied(stage: Any) -> Any:
    """Each stage holds its part of the state, and datasets made from one another share stages."""
    twin = copy.copy(stage)
    if hasattr(stage, "ex_iterable"):
        twin.ex_iterable = _hf_copied(stage.ex_iterable)
    if hasattr(stage, "ex_iterables"):
        twin.ex_iterables = [_hf_copied(each) for each in stage.ex_iterables]
    return twin


def _hf_stages(last: Any) -> Iterator[Any]:
    yield last
    if hasattr(last, "ex_iterable"):
        yield from _hf_stages(last.ex_iterable)
    for each in getattr(last, "ex_iterables", ()):
        yield from _hf_stages(each)

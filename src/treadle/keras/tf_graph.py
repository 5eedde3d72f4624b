"""A `tf.data` pipeline, made again for each epoch so that it depends on nothing but seeds.

TensorFlow fixes an operation's seed when the pipeline is built, counts the iterators that a
shuffle has served, and lets threads race for random numbers. Its iterator checkpoints leave out
the random operations' state. But a dataset can be written as a `GraphDef`, and made from one, as
its data service does. Here that graph is edited in between.
"""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from treadle.core import frameworks
from treadle.core.fingerprints import Sketch, sketch
from treadle.core.seeds import Seeds
from treadle.errors import UsageError

_Seeder = Callable[[int, Seeds], None]
"""Writes an epoch's seeds into the graph."""

_SEED_INPUT = {
    "ShuffleDataset": 2,
    "ShuffleDatasetV3": 2,
    "ShuffleAndRepeatDataset": 2,
    "ShuffleAndRepeatDatasetV2": 2,
    "SamplingDataset": 2,
    "GlobalShuffleDataset": 1,
    "RandomDataset": 0,
    "RandomDatasetV2": 0,
}
"""Where the first of a stage's two seeds is among its inputs."""

_MAP = ("f", "Targuments", "preserve_cardinality")
_SEQUENTIAL = {
    "ParallelMapDataset": ("MapDataset", slice(-1, None), _MAP),
    "ParallelMapDatasetV2": ("MapDataset", slice(-1, None), _MAP),
    "ParallelInterleaveDatasetV4": ("InterleaveDataset", slice(-3, None), ("f", "Targuments")),
    "ParallelBatchDataset": ("BatchDatasetV2", slice(2, 3), ()),
    "PrefetchDataset": ("OptionsDataset", slice(1, 2), ()),
}
"""For a stage with threads: one without, the inputs that it lacks and the attributes it keeps."""

_PYTHON = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}
_MOVES_A_SEED = {"AssignVariableOp", "RngReadAndSkip", "RngSkip"}
_SPLITS = {"TakeDataset", "SkipDataset", "ShardDataset"}
_IGNORE_EXTERNAL_STATE = 1


class PipelineGraph:
    """`from_directory` says that Keras listed the files. `listing_seed` replaces their seed."""

    def __init__(self, dataset: Any, *, from_directory: bool, listing_seed: int | None) -> None:
        self._dataset, self._graph = dataset, _graph_of(dataset)
        self._nodes = {node.name: node for node in self._graph.node}
        self._functions = {each.signature.name: each for each in self._graph.library.function}
        self._seeders: list[_Seeder] = []
        self._streams: dict[object, int] = {}
        self._caches: list[Any] = []
        self._edited = False
        self._cached = self._before(n for n in self._graph.node if n.op.startswith("CacheDataset"))
        self._split = self._before(filter(self._takes_by_place, self._graph.node))
        python = {n.name for n in self._graph.node if _PYTHON & {e.op for e in self._called(n)}}
        self.runs_python, self.caches_python = bool(python), bool(python & self._cached)
        self.has_unseeded_split = False
        """Whether it takes a part of an order that only this process has."""
        self.given_seeds: list[int] = []
        self.batch_sizes = [
            int(self._constant(node.input[1]))
            for node in self._graph.node
            if "Batch" in node.op and "f" not in node.attr and len(node.input) > 1
            if self._constant(node.input[1]).ndim == 0
        ]
        self.listing_seed: int | None = None
        """The seed with which Keras has shuffled a directory's files, and may have drawn."""
        arrays = {node.name: self._constant(node.name) for node in self._arrays()}
        if from_directory:
            arrays |= self._shuffle_files(arrays, listing_seed)
        self.sketches: list[Sketch] = [*map(sketch, arrays.values())]
        random = python | self._seed_stages() | self._seed_functions()
        self._avoid_locked_caches(random)
        self._replace_caches(random)

    def for_epoch(self, epoch: int, seeds: Seeds) -> Any:
        """A dataset whose first iterator gives the same elements in any process."""
        if not (self._edited or self._seeders):
            return _in_order(self._dataset, threads=True)
        for seeder in self._seeders:
            seeder(epoch, seeds)
        variant = tf.raw_ops.DatasetFromGraph(graph_def=self._graph.SerializeToString())
        made = tf.data.experimental.from_variant(variant, self._dataset.element_spec)
        return _in_order(made, threads=not self.runs_python)

    def keep_caches_of(self, other: "PipelineGraph") -> None:
        """Go on with what an earlier graph of the same dataset has cached."""
        for own, (_, handle, holder) in zip(self._caches, other._caches, strict=True):
            own[0].attr["value"].CopyFrom(handle)
            own[1:] = handle, holder

    # Reading the graph.

    def _before(self, nodes: Iterable[Any]) -> set[str]:
        """The names of these nodes and of all that they are made from."""
        found: set[str] = set()
        waiting = [node.name for node in nodes]
        while waiting:
            if (name := waiting.pop().lstrip("^").partition(":")[0]) not in found:
                found.add(name)
                waiting += self._nodes[name].input
        return found

    def _takes_by_place(self, node: Any) -> bool:
        """A filter does so after `enumerate`, which is a zip with a range."""
        if "FilterDataset" not in node.op:
            return node.op in _SPLITS
        return {"ZipDataset", "RangeDataset"} <= {self._nodes[n].op for n in self._before([node])}

    def _called(self, node: Any) -> Iterator[Any]:
        """The nodes of the functions that a node calls, at any depth."""
        return (each for function in self._functions_of(node) for each in function.node_def)

    def _functions_of(self, node: Any) -> list[Any]:
        found: dict[str, Any] = {}
        waiting = [node]
        while waiting:
            attributes = waiting.pop().attr
            for key in sorted(attributes):
                for name in (
                    each.name for each in (attributes[key].func, *attributes[key].list.func)
                ):
                    if name in self._functions and name not in found:
                        found[name] = self._functions[name]
                        waiting += found[name].node_def
        return [*found.values()]

    def _constant(self, name: str) -> Any:
        tensor = self._nodes[name].attr["value"].tensor
        if tensor.dtype != tf.string.as_datatype_enum:
            return tf.make_ndarray(tensor)
        # `make_ndarray` cannot read strings that are packed.
        return np.asarray(tf.io.parse_tensor(tensor.SerializeToString(), tf.string).numpy())

    def _arrays(self) -> list[Any]:
        """The constants that `from_tensor_slices` was given."""
        slices = (node for node in self._graph.node if node.op == "TensorSliceDataset")
        given = (self._nodes[name] for node in slices for name in node.input)
        kinds = (tf.variant.as_datatype_enum, tf.resource.as_datatype_enum)
        return [n for n in given if n.op == "Const" and n.attr["dtype"].type not in kinds]

    # Seeds.

    def _drawn(self, key: object, *, cached: bool) -> Callable[[int, Seeds], list[int]]:
        """Two seeds for each epoch. Equal keys get equal ones, and a cache holds epoch 0's."""
        stream = self._streams.setdefault(key, len(self._streams))
        return lambda epoch, seeds: [
            1 + (seeds.key(f"tf.data {stream}/{half}", 0 if cached else epoch) >> 2)
            for half in range(2)
        ]

    def _shuffle_files(self, arrays: dict[str, Any], seed: int | None) -> dict[str, Any]:
        """Order Keras's files and labels as it would have with `seed`, and give them sorted."""
        shuffle = next((node for node in self._graph.node if node.op.startswith("Shuffle")), None)
        if shuffle is None or shuffle.name in self._split:
            return {}
        sources = self._before([shuffle])
        read = self._before(self._nodes[n] for n in sources if "f" in self._nodes[n].attr)
        arrays = {name: array for name, array in arrays.items() if name in sources}
        name, files = next(iter(arrays.items()), ("", np.zeros(0)))
        alike = files.ndim == 1 and all(len(each) == len(files) for each in arrays.values())
        if files.dtype != object or not alike or name in read:  # The shuffle is the script's.
            return {}
        self.listing_seed = own = int(self._constant(shuffle.input[3]))
        if seed is not None:
            old, new = (np.random.RandomState(s).permutation(len(files)) for s in (own, seed))
            for name, array in arrays.items():
                _set(self._nodes[name], array[np.argsort(old)[new]])
            _set(self._nodes[shuffle.input[3]], seed)
            self.listing_seed = seed
        return {name: array[np.argsort(files)] for name, array in arrays.items()}

    def _seed_stages(self) -> set[str]:
        """Have shuffles follow the epoch."""
        stages = [node for node in self._graph.node if node.op in _SEED_INPUT]
        captured = (name for n in self._graph.node if "f" in n.attr for name in n.input[1:])
        repeats = (node for node in self._graph.node if "Repeat" in node.op)
        repeated = self._before([*repeats, *map(self._nodes.get, captured)])
        caches = (n for n in self._graph.node if n.op.startswith("CacheDataset"))
        split_cache = self._before(node for node in caches if node.name in self._split)
        for node in stages:
            inputs = [self._nodes[name] for name in node.input[_SEED_INPUT[node.op] :]]
            given = [int(self._constant(each.name)) for each in inputs[:2]]
            seeded = any(given)
            flag = next((a for name, a in node.attr.items() if "each_iteration" in name), None)
            once = not flag.b if flag else seeded
            fixed = once or node.name in self._cached
            split = node.name in (self._split if once else split_cache)
            if split and not seeded and "Shuffle" in node.op:
                self.has_unseeded_split = True
                continue
            self.given_seeds += given if seeded and given[1] != self.listing_seed else []
            handles = [
                n for n in inputs[2:] if n.attr["dtype"].type == tf.resource.as_datatype_enum
            ]
            # A stage that the pipeline has twice, as after `take` and `skip`, has one handle.
            key = handles[0].attr["value"].SerializeToString() if handles else node.name
            pair = self._drawn(key if fixed else node.name, cached=fixed)
            if seeded and not fixed and flag and node.name not in repeated:
                pair, flag.b = _as_tensorflow_draws(given), False
            elif seeded:
                pair = _first_or_later(given, None if fixed else _as_tensorflow_draws(given))
            self._seeders.append(_writing_to(inputs[:2], pair))
            for handle in handles:  # It is that of the script's own count of iterators.
                handle.op = "DummySeedGenerator"
                handle.ClearField("attr")
        return {node.name for node in stages}

    def _seed_functions(self) -> set[str]:
        """Seed what the stages' functions draw from, and give the names of those stages."""
        users: Counter[str] = Counter()
        random = []
        for node in self._graph.node:
            for function in self._functions_of(node):
                if any(map(_is_random, function.node_def)):
                    users[name := function.signature.name] += 1
                    random.append(node)
                    if users[name] == 1:
                        self._seed_function(function, cached=node.name in self._cached)
            self._seed_variables(node)
        # Two stages with one function share its generators, and Python's are shared by all.
        shared = self.runs_python or any(count > 1 for count in users.values())
        for node in self._graph.node:
            sequential = shared or any(node is each for each in random)
            for each in (node, *self._called(node)):
                if "deterministic" in each.attr and each.attr["deterministic"].s == b"false":
                    each.attr["deterministic"].s, self._edited = b"true", True
                if sequential and each.op in _SEQUENTIAL:
                    _make_sequential(each)
            self._edited |= sequential or node.op == "VarHandleOp"
        return {node.name for node in random}

    def _seed_function(self, function: Any, *, cached: bool) -> None:
        """What has a seed here starts from it for each iterator, as it does in TensorFlow."""
        own = {node.name: node for node in function.node_def}
        for node in function.node_def:
            key = (function.signature.name, node.name)
            if "seed2" in node.attr and not (node.attr["seed"].i or node.attr["seed2"].i):
                self._seeders.append(_writing_to([node], self._drawn(key, cached=cached)))
            elif node.op in _SEED_INPUT:
                names = node.input[_SEED_INPUT[node.op] :][:2]
                inputs = [own.get(name.partition(":")[0]) for name in names]
                if all(map(_is_zero, inputs)):
                    self._seeders.append(_writing_to(inputs, self._drawn(key, cached=cached)))

    def _seed_variables(self, node: Any) -> None:
        """The graph has a copy of each variable. Those of generators start anew in each epoch."""
        writes = [each for each in self._called(node) if _writes(each)]
        if not writes:
            return
        captured = [self._nodes[name] for name in node.input]
        sources = self._before(each for each in captured if each.op == "Identity")
        assigned = (n for n in self._graph.node if n.name in sources and n.op == "AssignVariableOp")
        values = [(self._nodes[each.input[1]], self._constant(each.input[1])) for each in assigned]
        states = [(n, v) for n, v in values if v.dtype == np.int64 and v.shape in ((2,), (3,))]
        kinds = {each.attr["dtype"].type for each in writes if "dtype" in each.attr}
        moves = {each.op for each in writes} <= _MOVES_A_SEED
        if not (states and moves and kinds <= {tf.int64.as_datatype_enum}):
            raise UsageError(
                "The tf.data.Dataset assigns to a variable as it is read, which a resumed run "
                "could not follow. Count with dataset.enumerate(), or assign in an epoch handler."
            )
        for constant, value in states:
            # Layers that were given the same seed draw the same numbers, as in Keras.
            pair = self._drawn(("state", int(value[0])), cached=node.name in self._cached)
            self._seeders.append(_writing_state(constant, len(value), pair))

    # Caches.

    def _avoid_locked_caches(self, random: set[str]) -> None:
        """A cache file has one writer, whose lock outlives a kill. Others do without the file."""
        for node in (each for each in self._graph.node if each.op.startswith("CacheDataset")):
            path = os.fsdecode(self._constant(node.input[1]).item())
            if not path or tf.io.gfile.exists(f"{path}.index"):
                continue
            if frameworks.group().rank or tf.io.gfile.exists(f"{path}_0.lockfile"):
                self._edited = True
                if random & self._before([node]):
                    _set(self._nodes[node.input[1]], "")
                else:
                    node.op = "OptionsDataset"
                    node.attr["serialized_options"].s = b""
                    del node.input[1:]

    def _replace_caches(self, random: set[str]) -> None:
        """The script may have filled one with what was drawn from other seeds."""
        for node in () if self.has_unseeded_split else self._graph.node:
            if node.op == "CacheDatasetV2" and random & self._before([node]):
                holder, own = tf.data.Dataset.range(1).cache(), self._nodes[node.input[2]]
                nodes = {each.name: each for each in _graph_of(holder).node}
                cache = next(each for each in nodes.values() if each.op == node.op)
                own.attr["value"].CopyFrom(handle := nodes[cache.input[2]].attr["value"])
                self._caches.append([own, handle, holder])


def _graph_of(dataset: Any) -> Any:
    try:
        written = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=_IGNORE_EXTERNAL_STATE,
        ).numpy()
    except tf.errors.OpError as error:
        raise UsageError(
            "TensorFlow cannot write this tf.data.Dataset as a graph, so Treadle cannot seed it. "
            "Write treadle.Stream(lambda epoch: dataset.as_numpy_iterator(), batch_size=None)."
        ) from error
    if not written or len(written) >> 31:
        raise UsageError(
            "The tf.data.Dataset holds over 2 GB of arrays, which is too much for a graph. Pass "
            "the arrays themselves: treadle.Batches((x, y), batch_size=32)."
        )
    return tf.compat.v1.GraphDef.FromString(written)


def _in_order(dataset: Any, *, threads: bool) -> Any:
    options = tf.data.Options()
    options.deterministic = True
    if not threads:
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)


def _writes(node: Any) -> bool:
    return node.op in _MOVES_A_SEED or node.op.startswith(("Assign", "ResourceScatter"))


def _is_random(node: Any) -> bool:
    return "seed2" in node.attr or node.op in _SEED_INPUT or _writes(node)


def _is_zero(node: Any) -> bool:
    is_constant = node is not None and node.op == "Const"
    return is_constant and not tf.make_ndarray(node.attr["value"].tensor)


def _make_sequential(node: Any) -> None:
    node.op, dropped, kept = _SEQUENTIAL[node.op]
    inputs = [name for name in node.input if not name.startswith("^")]
    del inputs[dropped]
    node.input[:] = [*inputs, *(name for name in node.input if name.startswith("^"))]
    for name in {*node.attr} - {*kept, "output_types", "output_shapes"}:
        del node.attr[name]
    if node.op == "OptionsDataset":
        node.attr["serialized_options"].s = b""


def _set(constant: Any, value: Any) -> None:
    kind = tf.as_dtype(constant.attr["dtype"].type)
    constant.attr["value"].tensor.CopyFrom(tf.make_tensor_proto(value, kind))


def _as_tensorflow_draws(given: list[int]) -> Callable[[int, Seeds], list[int]]:
    """The seeds that a shuffle with these gives to its iterators, one after another."""

    def pair(epoch: int, seeds: Seeds) -> list[int]:
        numbers = tf.raw_ops.RandomDataset(
            seed=given[0], seed2=given[1], output_types=[tf.int64], output_shapes=[()]
        )
        drawn = tf.data.experimental.from_variant(numbers, tf.TensorSpec((), tf.int64))
        return [*map(int, itertools.islice(drawn.skip(2 * epoch), 2))]

    return pair


def _first_or_later(
    given: list[int], later: Callable[[int, Seeds], list[int]] | None
) -> Callable[[int, Seeds], list[int]]:
    return lambda epoch, seeds: later(epoch, seeds) if epoch and later else given


def _writing_to(nodes: list[Any], pair: Callable[[int, Seeds], list[int]]) -> _Seeder:
    """To two constants, or to the attributes of one operation."""

    def write(epoch: int, seeds: Seeds) -> None:
        first, second = pair(epoch, seeds)
        if len(nodes) == 1:
            nodes[0].attr["seed"].i, nodes[0].attr["seed2"].i = first, second
        else:
            _set(nodes[0], first)
            _set(nodes[1], second)

    return write


def _writing_state(constant: Any, size: int, pair: Callable[[int, Seeds], list[int]]) -> _Seeder:
    # Keras narrows a state to 32 bits.
    return lambda epoch, seeds: _set(constant, [pair(epoch, seeds)[0] >> 32, *[0] * (size - 1)])

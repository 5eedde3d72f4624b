"""A micro-batch as the arguments of a compiled function."""

import dataclasses
import enum
import functools
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from treadle.core import frameworks
from treadle.core.seeds import Seeds
from treadle.errors import UsageError
from treadle.learners.protocol import MicroBatch

_WORD = 0xFFFFFFFF


class Inputs(NamedTuple):
    """`form` is compiled in, `arrays` and `words` go to the device, and `passing` goes round it.

    `words` are the seed's two, the micro-batch's position, and its number of samples. That number
    is also the first of `passing`. `seed` is to be called before the function.
    """

    form: Hashable
    arrays: list[Any]
    words: Any
    passing: list[Any]
    seed: Callable[[], None]


def inputs_of(micro_batch: MicroBatch, seeds: Seeds) -> Inputs:
    data, position, samples = micro_batch.data, micro_batch.position, micro_batch.samples
    arrays: list[Any] = []
    passing: list[Any] = [samples]
    words = np.array((*_seed(seeds, position >> 32), position & _WORD, samples), np.uint32)

    def seed() -> None:
        if not compiling():
            seeds.apply("forward", position)

    return Inputs(_form(data, arrays, passing), arrays, words, passing, seed)


def compiling() -> bool:
    """False under `jax.disable_jit`, where a function runs in Python at every call."""
    config: Any = jax.config
    return not config.jax_disable_jit


@functools.lru_cache(maxsize=8)
def _seed(seeds: Seeds, era: int) -> tuple[int, int]:
    return divmod(seeds.key("forward", era), 1 << 32)


def key_of(words: jax.Array) -> jax.Array:
    """A micro-batch's random key. The derivation is part of the stored format."""
    return jax.random.fold_in(jax.random.wrap_key_data(words[:2], impl="threefry2x32"), words[2])


def samples_of(words: jax.Array) -> jax.Array:
    return words[3].astype(np.int32)


class Passing:
    """Stands for a value that a compiled function cannot read, such as a list of strings.

    It can be reported, as in `Collect(batch["id"])`, and is then replaced by the value.
    """

    def __init__(self, place: int) -> None:
        self.place = place

    def _refuse(self, *_: Any) -> NoReturn:
        raise UsageError(
            "A compiled function cannot read a batch's strings or objects. Report them whole, as "
            "in treadle.Collect(batch['id']), or turn them into numbers when loading."
        )

    __eq__ = __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = _refuse


def _form(value: Any, arrays: list[Any], passing: list[Any]) -> Hashable:
    leaves, structure = jax.tree_util.default_registry.flatten(value, _is_texts)
    return structure, tuple([_leaf_form(leaf, arrays, passing) for leaf in leaves])


def _is_texts(value: Any) -> bool:
    return type(value) is list and bool(value) and _is_text(value[0])


def _is_text(value: Any) -> bool:
    return isinstance(value, str | bytes) or (type(value) is list and all(map(_is_text, value)))


def _leaf_form(leaf: Any, arrays: list[Any], passing: list[Any]) -> Hashable:
    if isinstance(leaf, (np.ndarray, np.generic)):
        numeric = leaf.dtype.kind not in "OSUTMm"
    elif isinstance(leaf, str | bool | enum.Enum):
        return "constant", leaf
    elif isinstance(leaf, Mapping):
        return "mapping", _form(dict(leaf), arrays, passing)
    elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        fields = {field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)}
        return type(leaf), _form(fields, arrays, passing)
    else:
        if frameworks.is_array(leaf) and not isinstance(leaf, jax.Array):
            leaf = frameworks.to_numpy(leaf)
        numeric = isinstance(leaf, jax.Array | np.ndarray | numbers.Number)
    if numeric:
        arrays.append(leaf)
        return "array", None
    passing.append(leaf)
    return "passing", len(passing) - 1


def batch_of(form: Any, arrays: Iterator[Any]) -> Any:
    """The batch that `inputs_of` took apart."""
    structure, leaves = form
    return jax.tree.unflatten(structure, [_leaf(kind, detail, arrays) for kind, detail in leaves])


def _leaf(kind: Any, detail: Any, arrays: Iterator[Any]) -> Any:
    match kind:
        case "array":
            return next(arrays)
        case "constant":
            return detail
        case "passing":
            return Passing(detail)
        case "mapping":
            return batch_of(detail, arrays)
    instance = object.__new__(kind)
    for name, value in batch_of(detail, arrays).items():
        object.__setattr__(instance, name, value)
    return instance

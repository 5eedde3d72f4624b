"""A pytree as a list of plain arrays, each with a readable name."""

import numbers
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey, keystr

from treadle.errors import UsageError

JaxArrays = list[jax.Array]


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def path_name(path: Sequence[Any]) -> str:
    """`Dense_0.kernel`. The attribute in which Flax boxes an array is left out."""
    path = [key for key in path if key != GetAttrKey("")]
    boxed = len(path) > 1 and path[-1] == GetAttrKey("value")
    return keystr(tuple(path[:-1] if boxed else path), simple=True, separator=".")


class TreeSpec:
    """The structure, shapes and types of a tree, which hold for a whole run.

    A random key is held as its words. A leaf that is not numeric, such as a
    string, is a part of the structure. `name` turns a leaf's path into its name.
    """

    def __init__(self, what: str, tree: Any, name: Callable[[str], str] = str) -> None:
        self._what = what
        pairs, self._structure = jax.tree.flatten_with_path(tree)
        self._paths = [path_name(path) for path, _ in pairs]
        self._places = [place for place, (_, leaf) in enumerate(pairs) if _is_numeric(leaf)]
        self._others = [None if _is_numeric(leaf) else leaf for _, leaf in pairs]
        leaves = [pairs[place][1] for place in self._places]
        self._keys = [jax.random.key_impl(leaf) if is_key(leaf) else None for leaf in leaves]
        self.shapes = [np.shape(_plain(leaf)) for leaf in leaves]
        self.dtypes = [jnp.result_type(_plain(leaf)) for leaf in leaves]
        self.names = [name(self._paths[place]) for place in self._places]
        for repeated, count in Counter(self.names).items():
            if count > 1:
                raise UsageError(f"{count} arrays in {what} are called {repeated!r}. Rename one.")

    def unflatten(self, arrays: Sequence[Any]) -> Any:
        leaves = list(self._others)
        for place, key, array in zip(self._places, self._keys, arrays, strict=True):
            leaves[place] = array if key is None else jax.random.wrap_key_data(array, impl=key)
        return jax.tree.unflatten(self._structure, leaves)

    def flatten(self, tree: Any) -> JaxArrays:
        """The arrays of a tree like the first one, in the first one's types."""
        pairs = jax.tree.leaves_with_path(tree)
        if (paths := [path_name(path) for path, _ in pairs]) != self._paths:
            raise UsageError(
                f"{self._what} must keep its structure, and went from the leaves {self._paths} "
                f"to {paths}. Start with every leaf that a step returns."
            )
        arrays = []
        for place, shape, dtype in zip(self._places, self.shapes, self.dtypes, strict=True):
            array = jnp.asarray(_plain(pairs[place][1]))
            rounds = jnp.issubdtype(array.dtype, jnp.inexact) > jnp.issubdtype(dtype, jnp.inexact)
            if array.shape != shape or rounds:
                raise UsageError(
                    f"{self._what} must keep its shapes and types, and {paths[place] or 'it'} "
                    f"went from {dtype}{list(shape)} to {array.dtype}{list(array.shape)}. Start "
                    "with what a step returns."
                )
            # This also ends weak typing, which a checkpoint would not bring back.
            arrays.append(jax.lax.convert_element_type(array, dtype))
        return arrays

    def named(self, arrays: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.names, arrays, strict=True))


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | numbers.Number)


def _plain(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf

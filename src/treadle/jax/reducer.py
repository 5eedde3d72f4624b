"""Adding up a step's micro-batches, on one process and over several."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from treadle.core.distributed import Group, PairwiseSum, share_of, subtrees
from treadle.jax.pytrees import JaxArrays
from treadle.learners.step_rule import scaled

_AXIS = "process"


class PartialSum(NamedTuple):
    """Some neighbouring micro-batches. Adding keeps the `state` of the first with any weight.

    `gradient` and `loss` are weighted sums, as `step_rule` describes. For the noise scale, `sizes`
    has a column per micro-batch of the step: its gradient's squared norm, and its own weight.
    """

    gradient: JaxArrays
    weight: jax.Array
    loss: jax.Array
    state: JaxArrays
    sizes: jax.Array | None = None


def weighted(one: PartialSum, size: jax.Array) -> PartialSum:
    """A micro-batch's own values as a term of the sum."""
    share = one.weight / size

    def term(value: jax.Array) -> jax.Array:
        # A mean over nothing is NaN, and NaN times 0 is NaN.
        return jnp.where(share > 0, scaled(jnp, value, share), 0)

    return PartialSum([*map(term, one.gradient)], share, term(one.loss), one.state, one.sizes)


def mean(total: PartialSum) -> PartialSum:
    return total._replace(
        gradient=[each / total.weight.astype(each.dtype) for each in total.gradient],
        loss=total.loss / total.weight,
    )


def _added(left: PartialSum, right: PartialSum) -> PartialSum:
    return PartialSum(
        [a + b for a, b in zip(left.gradient, right.gradient, strict=True)],
        left.weight + right.weight,
        left.loss + right.loss,
        [jnp.where(left.weight > 0, a, b) for a, b in zip(left.state, right.state, strict=True)],
        jax.tree.map(jnp.add, left.sizes, right.sizes),
    )


add = jax.jit(_added, donate_argnums=0)


@functools.partial(jax.jit, static_argnums=2)
def in_column(sizes: jax.Array, index: int, count: int) -> jax.Array:
    """One micro-batch's sizes among the step's. A pass that did this would depend on `count`."""
    return jnp.where(jnp.arange(count) == index, sizes[:, None], 0)


class CrossProcessSum:
    """Adds the processes' sums through one device of each. All must make the same calls."""

    def __init__(self, group: Group, device: Any, *, exact: bool) -> None:
        by_id = {each.id: each for each in jax.devices(device.platform)}
        mesh = Mesh(np.array([by_id[number] for number in group.gather(device.id)]), _AXIS)
        self._group, self._device, self._exact = group, device, exact
        self._rows = NamedSharding(mesh, PartitionSpec(_AXIS))
        self._programs: dict[Any, Any] = {}
        # The first collective connects the processes and soon gives up on a late one, such as one
        # that is compiling a large model. Here they have just met.
        meet = jax.jit(jnp.sum, out_shardings=NamedSharding(mesh, PartitionSpec()))
        meet(self._among_all(jax.device_put(np.zeros(1, np.float32), device))).block_until_ready()

    def total(
        self, own: Sequence[PartialSum], count: int, empty: Callable[[], PartialSum]
    ) -> PartialSum:
        """`own` is this process's sum if it has one or, for `exact`, those of its subtrees."""
        size = self._group.size
        held = tuple(
            tuple(subtrees(share_of(count, rank, size))) if self._exact else ((rank, 1),)
            for rank in range(size)
        )
        missing = max(map(len, held)) - len(own)
        padded = [*own, *[empty()] * missing] if missing else list(own)
        rows = _as_rows(jax.device_put(padded, self._device))
        if held not in self._programs:
            join = functools.partial(_joined, held=held, exact=self._exact)
            mesh, spec = self._rows.mesh, self._rows.spec
            on_each = jax.shard_map(
                mesh=mesh, in_specs=spec, out_specs=PartitionSpec(), check_vma=False
            )
            self._programs[held] = jax.jit(on_each(join))
        total = self._programs[held](jax.tree.map(self._among_all, rows))
        own_copy: PartialSum = jax.tree.map(lambda array: array.addressable_data(0), total)
        return own_copy

    def _among_all(self, row: jax.Array) -> jax.Array:
        shape = (self._group.size, *row.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, self._rows, [row])


@jax.jit
def _as_rows(tree: Any) -> Any:
    return jax.tree.map(lambda array: array[None], tree)


def _joined(
    rows: list[PartialSum], held: Sequence[Sequence[tuple[int, int]]], exact: bool
) -> PartialSum:
    """On each process's device: the total, from its own sums and the nodes that each one holds.

    For `exact`, each process finishes the tree for one slice of the gradient.
    """
    size = len(held)
    own = jax.tree.map(lambda array: array[0], rows)
    received = [
        jax.lax.all_gather(sums._replace(gradient=[]), _AXIS)._replace(
            gradient=[_exchanged(gradient, size) for gradient in sums.gradient] if exact else []
        )
        for sums in own
    ]
    tree = PairwiseSum(_added)
    for rank, nodes in enumerate(held):
        for (start, leaves), everyone in zip(nodes, received, strict=False):
            tree.push(start, leaves, jax.tree.map(lambda a, rank=rank: a[rank], everyone))
    total = tree.total()
    if not exact:
        main = [everyone[0] for everyone in received[0].state]
        return total._replace(gradient=jax.lax.psum(own[0].gradient, _AXIS), state=main)
    slices = jax.lax.all_gather(total.gradient, _AXIS, tiled=True)
    pairs = zip(slices, own[0].gradient, strict=True)
    return total._replace(gradient=[flat[: like.size].reshape(like.shape) for flat, like in pairs])


def _exchanged(gradient: jax.Array, size: int) -> jax.Array:
    """This process's slice of every process's gradient, one per row."""
    flat = jnp.pad(gradient.ravel(), (0, -gradient.size % size))
    rows: jax.Array = jax.lax.all_to_all(flat.reshape(size, -1), _AXIS, 0, 0)
    return rows

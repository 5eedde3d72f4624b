"""Making several small steps in one call, which costs the host about as much as one step does.

Whether a kind of step goes through the compiled loop never depends on the clock, or on who looks.
Only the number of turns does, and that is an argument, so it cannot change a bit.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.config import trace_context
from jax.extend.core import Jaxpr, subjaxprs

from treadle.jax import flight, outcome
from treadle.jax.inputs import Inputs
from treadle.jax.layout import Arrays
from treadle.jax.memory import Carried, Memory, Weights
from treadle.jax.reports import Packed
from treadle.jax.update import Found
from treadle.learner import Update

_MOST_STEPS = 64
_FEWEST_STEPS = 4
_MOST_SECONDS = 0.05
_MOST_STAGED_BYTES = 1 << 20

# Beyond this, the update alone takes far longer than the host needs to ask for it.
_MOST_PARAMETERS = 1 << 20

Peers = Sequence[Weights]


class _Kind(NamedTuple):
    """Steps that one `program` makes. `packed` has no arrays, and `rows` is room for a group.

    The program is compiled ahead, so the JAX options of whoever has the steps sent cannot reach it.
    """

    program: Callable[..., tuple[Carried, tuple[Found, Packed]]]
    packed: Packed
    rows: list[jax.ShapeDtypeStruct]


class _Group:
    """Steps of one kind, in a row. `rows` has their batches' arrays and, last, their words."""

    def __init__(self, kind: _Kind, peers: Peers, first: int) -> None:
        self.kind, self.peers, self.first, self.count = kind, peers, first, 0
        self.rows = [np.empty(each.shape, each.dtype) for each in kind.rows]
        self.begun = time.perf_counter()
        self.results: tuple[Found, Packed] | None = None

    def is_ready(self) -> bool:
        return self.results is not None and flight.is_ready(self.results[0].arrays[0])

    @functools.cached_property
    def on_host(self) -> list[Any]:
        assert self.results is not None
        arrays = [array for part in self.results for array in part.arrays]
        whole = outcome.fetched(arrays, self.first, self.first + self.count - 1)
        # A step's metrics are views, which would keep the unused rows alive.
        return [rows[: self.count].copy() for rows in whole]


class Grouper:
    """Stages steps on the host until enough have gathered, or anything reads the memory.

    `whole_step` is the jitted function of one step.
    """

    def __init__(self, memory: Memory, whole_step: Any) -> None:
        self._memory, self._whole_step = memory, whole_step
        self._loop = jax.jit(self._trace_loop, static_argnums=(2, 3), donate_argnums=0)
        self._kinds: dict[Any, _Kind | None] = {}
        self._open: _Group | None = None
        self._limit = 1

    @staticmethod
    def suits(memory: Memory) -> bool:
        # On a GPU, the host would have to read the loop's condition at every turn.
        return len(memory.placement.devices) == 1 and not memory.placement.accelerated

    def stage(self, number: int, peers: Peers, inputs: Inputs, due: bool) -> Update | None:
        """The step's update, or None if it has to be made by itself.

        Steps are grouped only while `peers` is empty, or the same object.
        """
        if (kind := self._kind_of(peers, inputs, due)) is None:
            return None
        group = self._open
        if group is None or group.kind is not kind or (peers and group.peers is not peers):
            self._memory.check_whole()
            group = self._open = _Group(kind, peers, number)
            self._memory.behind = self._send
            flight.own.unsent.add(self._send)
        row = group.count
        for rows, array in zip(group.rows, (*inputs.arrays, inputs.words), strict=True):
            rows[row] = array
        group.count += 1
        if group.count >= min(self._limit, len(group.rows[-1])):
            self._send(full=True)
        elif time.perf_counter() - group.begun > _MOST_SECONDS:
            self._send()
        read = functools.partial(self._read, group, row, inputs.passing)
        return outcome.deferred(read, group.is_ready, (kind.packed,))

    def _kind_of(self, peers: Peers, inputs: Inputs, due: bool) -> _Kind | None:
        config: Any = jax.config
        if config.jax_disable_jit or config.jax_debug_nans:
            return None
        key = [inputs.form, due, trace_context()]
        for array in inputs.arrays:
            if not isinstance(array, (np.ndarray, np.generic)):
                return None
            key += (array.shape, array.dtype)
        try:
            return self._kinds[tuple(key)]
        except KeyError:
            pass
        kind = self._kinds[tuple(key)] = self._new_kind(peers, inputs, due)
        return kind

    def _new_kind(self, peers: Peers, inputs: Inputs, due: bool) -> _Kind | None:
        """Tracing now raises a mistake in the loss function in the step that meets it."""
        carried = self._memory.carried
        if sum(map(np.size, jax.tree.leaves((carried.params, peers)))) > _MOST_PARAMETERS:
            return None
        form, arrays, words, _ = inputs
        traced = self._whole_step.trace(carried, peers, form, arrays, words, due)
        packed = traced.out_info[2]
        given = [jax.typeof(array) for array in (*arrays, words)]
        size = sum(a.size * a.dtype.itemsize for a in (*given, *packed.arrays))
        room = min(_MOST_STEPS, _MOST_STAGED_BYTES // size)
        # A leaked tracer is one more input. A plain call says so, where ours would only miscount.
        leaks = len(traced.jaxpr.in_avals) > len(jax.tree.leaves(traced.args_info))
        if room < _FEWEST_STEPS or leaks or not _may_loop(traced.jaxpr.jaxpr):
            return None
        rows = [jax.ShapeDtypeStruct((room, *each.shape), each.dtype) for each in given]
        program = self._loop.lower(carried, peers, form, due, rows, np.int32(0)).compile()
        return _Kind(program, Packed([], packed.pattern, packed.places), rows)

    def _send(self, *, full: bool = False) -> None:
        group, memory = self._open, self._memory
        assert group is not None
        self._open = memory.behind = None
        flight.own.unsent.discard(self._send)
        kind, peers, rows = group.kind, group.peers, group.rows
        group.peers, group.rows = (), []
        try:
            # Whoever reads the parameters may be tracing a function, or debugging one.
            with jax.core.eval_context(), jax.disable_jit(False):
                memory.carried, group.results = kind.program(
                    memory.carried, peers, rows, np.int32(group.count)
                )
        except BaseException as error:
            memory.lost_steps = True
            if isinstance(error, Exception):
                error.add_note(outcome.whose(group.first, group.first + group.count - 1))
            raise
        if flight.sent(group.results[0].arrays[0]) and full:
            pace = (time.perf_counter() - group.begun) / group.count
            self._limit = max(1, min(2 * self._limit, _MOST_STEPS, int(_MOST_SECONDS / pace)))

    def _read(self, group: _Group, row: int, passing: list[Any]) -> Update:
        if group.results is None:
            self._memory.check_whole()
        assert group.results is not None
        found, packed = group.results
        arrays, own = [rows[row, ...] for rows in group.on_host], len(found.arrays)
        report = packed.report(arrays[own:], passing)
        return outcome.described(
            self._memory, group.first + row, found.names, arrays[:own], [report]
        )

    def _trace_loop(
        self, carried: Carried, peers: Peers, form: Any, due: bool, rows: Arrays, count: jax.Array
    ) -> tuple[Carried, tuple[Found, Packed]]:
        def step(carried: Carried, row: Any) -> tuple[Carried, Any]:
            *arrays, words = (_row_of(each, row) for each in rows)
            carried, *results = self._whole_step(carried, peers, form, arrays, words, due)
            return carried, tuple(results)

        def turn(row: jax.Array, before: tuple[Carried, Any]) -> tuple[Carried, Any]:
            carried, results = step(before[0], row)
            put: Callable[..., Any] = jax.lax.dynamic_update_index_in_dim
            return carried, jax.tree.map(lambda a, b: put(a, b, row, 0), before[1], results)

        shapes = jax.eval_shape(step, carried, count)[1]
        blank = jax.tree.map(lambda s: jnp.zeros((len(rows[-1]), *s.shape), s.dtype), shapes)
        after: tuple[Carried, Any] = jax.lax.fori_loop(0, count, turn, (carried, blank))
        return after


def _row_of(rows: jax.Array, row: jax.Array) -> jax.Array:
    one: jax.Array = jax.lax.dynamic_index_in_dim(
        rows, row, keepdims=False, allow_negative_indices=False
    )
    return one


def _may_loop(jaxpr: Jaxpr) -> bool:
    """A callback must not run late. In a loop, XLA convolves in a slower way, with other bits."""
    names = {equation.primitive.name for equation in jaxpr.eqns}
    barred = jaxpr.effects or names & {"pure_callback", "conv_general_dilated"}
    return not barred and all(map(_may_loop, subjaxprs(jaxpr)))

"""The compiled functions of a learner, and the order in which a step calls them."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from treadle.core.distributed import PairwiseSum
from treadle.diagnostics import squared_norm
from treadle.errors import UsageError
from treadle.jax import async_dispatch, outcome, summing
from treadle.jax.captured import Watched
from treadle.jax.inputs import Inputs, batch_of, compiling, inputs_of
from treadle.jax.layout import Arrays
from treadle.jax.reports import Packed, traced
from treadle.jax.state import Carried, Memory, Weights
from treadle.jax.summing import OverProcesses, Sums
from treadle.jax.update import Found, update
from treadle.learners.protocol import Report, Setup, Step, Update
from treadle.learners.tracing import freezing

Call = Callable[[Any, Weights, Sequence[Weights], Any, jax.Array], tuple[Any, Any]]
"""(function, own weights, peers' weights, batch, words) -> (its result, the new state or None)."""

_MANY_SHAPES = 32
_MOST_EVALUATORS = 16

_EXACT = {"xla_gpu_deterministic_ops": True}


class Programs:
    """One micro-batch on one process is one call. Otherwise passes, sums and update are apart.

    With `exact` they are always apart, so that the same code runs however the work is dealt, and
    each micro-batch starts from the step's state. Without it, each hands its state to the next.
    """

    def __init__(
        self, memory: Memory, call: Call, loss_fn: Any, clip_norm: float | None, setup: Setup
    ) -> None:
        self._memory, self._call, self._setup = memory, call, setup
        self._loss = Watched(loss_fn, memory.rule.given)
        self._update = functools.partial(update, memory, clip_norm)
        self._sizing = memory.diagnostics is not None and memory.diagnostics.noise_scale
        placement = memory.placement
        homes = jax.tree.map(lambda array: array.sharding, memory.carried)
        jit = self._jit = functools.partial(
            jax.jit, compiler_options=_EXACT if setup.exact else None
        )
        self._whole_step = jit(
            self._trace_whole_step,
            static_argnums=(2, 5),
            donate_argnums=0,
            out_shardings=(homes, placement.whole, None),
        )
        self._term = jit(self._trace_term, static_argnums=2)
        self._finish = jit(
            lambda carried, total, due: self._update(carried, summing.mean(total), due),
            static_argnums=2,
            donate_argnums=0,
            out_shardings=(homes, placement.whole),
        )
        self._rate = jit(self._trace_rate, out_shardings=placement.whole)
        self._evaluators: list[tuple[Watched, Any]] = []
        self._others = None
        if setup.group.size > 1:
            self._others = OverProcesses(setup.group, placement.devices[0], exact=setup.exact)

    def step(self, step: Step, peers: Sequence[Weights]) -> Update:
        """Move the memory on. Nothing waits for the device until the update is looked at."""
        memory = self._memory
        due = memory.diagnostics is not None and memory.diagnostics.due(step.number)
        inputs = [inputs_of(micro_batch, step.seeds) for micro_batch in step.micro_batches]
        memory.check_whole()
        with self._loss.calling():
            if step.count == 1 and self._others is None and not self._setup.exact:
                form, arrays, words, _, seed = inputs[0]
                seed()
                memory.carried, found, *packs = self._whole_step(
                    memory.carried, peers, form, memory.placement.batch(arrays), words, due
                )
            else:
                packs, total = self._passes(step, inputs, peers)
                memory.carried, found = self._finish(memory.carried, total, due)
        async_dispatch.sent(found.arrays[0])
        passed = [(packed, own.passing) for packed, own in zip(packs, inputs, strict=True)]
        return outcome.deferred(memory, step.number, found, passed)

    def _passes(
        self, step: Step, inputs: list[Inputs], peers: Sequence[Weights]
    ) -> tuple[list[Packed], Sums]:
        placement, exact = self._memory.placement, self._setup.exact
        weights = placement.for_passes(self._memory.training())
        lanes = placement.lanes(len(inputs))
        copies = {
            lane: (weights, peers) if lane is None else jax.device_put((weights, peers), lane)
            for lane in set(lanes)
        }
        tree: PairwiseSum[Sums] = PairwiseSum(summing.add)
        packs, state = [], weights.state
        for micro_batch, own, lane in zip(step.micro_batches, inputs, lanes, strict=True):
            arrays = placement.batch(own.arrays, lane)
            own.seed()
            given, others = copies[lane] if exact else (weights._replace(state=state), peers)
            term, packed = self._term(
                given, others, own.form, arrays, own.words, np.float32(step.size)
            )
            packs.append(packed)
            if self._sizing:
                sizes = summing.in_column(term.sizes, micro_batch.index, step.count)
                term = term._replace(sizes=sizes)
            if lane is not None:
                term = jax.device_put(term, placement.local)
            if not exact:
                # Sharded as the first pass had it, so that the next compiles nothing.
                state = jax.device_put(term.state, [array.sharding for array in state])
                if tree.nodes:
                    # A running sum holds one gradient, where the tree holds one per level.
                    term = summing.add(tree.total()._replace(state=[]), term._replace(state=[]))
                term = term._replace(state=state)
            tree.push(micro_batch.index, 1, term)
        if self._others is None:
            return packs, tree.total()
        total = self._others.total(
            [sums for *_, sums in tree.nodes],
            step.count,
            lambda: summing.nothing(*weights, jnp.zeros((2, step.count)) if self._sizing else None),
        )
        return packs, jax.tree.map(placement.everywhere, total)

    def evaluator(self, fn: Any) -> Callable[[Weights, Sequence[Weights], Inputs], Report]:
        """`fn`, compiled. The latest few are kept, so that a validation compiles only once."""
        known = next((pair for pair in self._evaluators if pair[0].fn == fn), None)
        if known is None:
            watched = Watched(fn)
            trace = functools.partial(self._trace_evaluation, watched)
            known = watched, self._jit(trace, static_argnums=2)
            self._evaluators = [known, *self._evaluators[: _MOST_EVALUATORS - 1]]
        watched, compiled = known

        def evaluate(weights: Weights, peers: Sequence[Weights], inputs: Inputs) -> Report:
            arrays = self._memory.placement.batch(inputs.arrays)
            inputs.seed()
            with watched.calling():
                packed: Packed = compiled(weights, peers, inputs.form, arrays, inputs.words)
            report = packed.report(packed.arrays, inputs.passing)
            packed.pattern.announce([report])
            return report

        return evaluate

    def learning_rate(self) -> float | None:
        with self._loss.calling():
            rate = self._rate(self._memory.carried)
        return None if rate is None else float(rate)

    def _trace_whole_step(
        self, carried: Carried, peers: Any, form: Any, arrays: Arrays, words: jax.Array, due: bool
    ) -> tuple[Carried, Found, Packed]:
        weights = Weights(carried.params, carried.state)
        one, packed = self._differentiate(weights, peers, form, arrays, words)
        return *self._update(carried, one, due), packed

    def _trace_term(
        self, weights: Weights, peers: Any, form: Any, arrays: Arrays, words: jax.Array, size: Any
    ) -> tuple[Sums, Packed]:
        one, packed = self._differentiate(weights, peers, form, arrays, words)
        if self._sizing:
            square = squared_norm(jax.lax.optimization_barrier(one.gradient))
            one = one._replace(sizes=jnp.array([square, one.weight], float))
        # What a micro-batch with no weight has averaged is NaN, and must not reach the next.
        state = [
            jnp.where((one.weight == 0) & jnp.isnan(new), old, new)
            for new, old in zip(one.state, weights.state, strict=True)
        ]
        return summing.weighted(one._replace(state=state), size), packed

    def _differentiate(
        self, weights: Weights, peers: Any, form: Any, arrays: Arrays, words: jax.Array
    ) -> tuple[Sums, Packed]:
        self._count_trace()

        def forward(params: Arrays) -> tuple[jax.Array, Any]:
            own = Weights(params, weights.state)
            loss, packed, state = self._measure(self._loss, own, peers, form, arrays, words)
            if loss is None:
                raise UsageError(
                    "loss_fn must return the loss: a scalar, or "
                    "treadle.Loss(loss, metrics={...}). It returned a dict or None."
                )
            layout = self._memory.state
            if state is None and layout.names:
                raise UsageError("With state=, loss_fn must return a pair: (loss, new_state).")
            state = [] if state is None else layout.arrays(state)
            return loss.value, (_checked_weight(loss.weight), state, packed)

        (value, (weight, state, packed)), gradient = jax.value_and_grad(forward, has_aux=True)(
            weights.params
        )
        return Sums(gradient, weight, value.astype(float), state), packed

    def _trace_evaluation(self, watched: Watched, *arguments: Any) -> Packed:
        return self._measure(watched, *arguments)[1]

    def _measure(
        self,
        watched: Watched,
        weights: Weights,
        peers: Any,
        form: Any,
        arrays: Arrays,
        words: jax.Array,
    ) -> tuple[Any, Packed, Any]:
        state = None

        def call() -> Any:
            nonlocal state
            batch = batch_of(form, iter(arrays))
            result, state = self._call(watched.fn, weights, peers, batch, words)
            return result

        with _tracing(watched):
            return *traced(call, words), state

    def _trace_rate(self, carried: Carried) -> Any:
        # A schedule shows its rate only by making an update. The compiler drops the rest of it.
        memory = self._memory
        params, before = (
            memory.params.tree(carried.params),
            memory.optimizer.tree(carried.optimizer),
        )
        with _tracing(self._loss), freezing(compiling()):
            _, after = memory.rule.apply(params, before, params, jnp.zeros(()))
        return memory.rule.rate(before, after)

    def _count_trace(self) -> None:
        self._loss.traces += 1
        if self._loss.traces == _MANY_SHAPES:
            self._setup.note(
                f"loss_fn has been compiled for {_MANY_SHAPES} kinds of batch. Pad batches to a "
                "few lengths, as treadle.text.pad(multiple_of=) does, and give TokenBatches "
                "lengths that are rounded up in the same way."
            )


def _tracing(watched: Watched) -> AbstractContextManager[None]:
    return watched.tracing() if compiling() else nullcontext()


def _checked_weight(weight: Any) -> jax.Array:
    """The weight, or NaN for one that only the device can know to be wrong."""
    if not isinstance(weight, jax.Array) and not 0 <= weight < math.inf:
        raise UsageError(f"The loss's weight must be a count, 0 or more, not {weight}.")
    weight = jnp.asarray(weight, float)
    return jnp.where(weight >= 0, weight, jnp.nan)

"""The JAX learner."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import jax
import jaxlib.version

from treadle.core.arguments import check_callable, number
from treadle.core.seeds import Seeds
from treadle.diagnostics import Diagnostics, checked
from treadle.errors import UsageError
from treadle.jax import adapter, captured, describing, joining, storing
from treadle.jax.inputs import inputs_of, key_of
from treadle.jax.optimizer import Optax
from treadle.jax.sharding import Placement, cores
from treadle.jax.state import Memory, Weights
from treadle.jax.step import Programs
from treadle.learners import protocol as core
from treadle.learners.checks import (
    check_eval_names,
    check_same_kind,
    checked_ema,
    checked_skip,
    not_finite,
)
from treadle.learners.protocol import Evaluator, MicroBatch, Report, Setup, State, Step, Update

LossFn = Callable[..., Any]

_LOG_OUTSIDE = (
    "treadle.log cannot reach out of a jit, scan, vmap or checkpoint inside the loss function. "
    "Return the value from there, and log it outside."
)


class Learner(core.Learner):
    """Trains a copy of the pytree `params` with an Optax `optimizer`.

    `loss_fn(params, batch, key)` returns a scalar or a `treadle.Loss`, and is compiled. With
    `state`, it is `loss_fn(params, state, batch, key)` and returns `(loss, new_state)`. `eval_fn`,
    or a dict with one per validation set, takes its place when validating, and need not return a
    state. `ema` is the decay of an average of the parameters and the state, which is then what is
    validated and saved as the model. With `skip=()`, a gradient that is not finite is an error, and
    every step waits for the device to find out.
    """

    def __init__(
        self,
        params: Any,
        optimizer: Any,
        loss_fn: LossFn,
        *,
        eval_fn: LossFn | Mapping[str, LossFn] | None = None,
        state: Any = None,
        clip_norm: float | None = None,
        ema: float | None = None,
        skip: Sequence[str] = ("nonfinite",),
        diagnostics: Diagnostics | None = None,
    ) -> None:
        self._skip = checked_skip(skip)
        if "out_of_memory" in self._skip:
            raise UsageError(
                "JAX cannot skip on 'out_of_memory': a failed step has already given up the old "
                "parameters' memory. Leave it out of skip=, and make the micro-batches smaller."
            )
        self._clip_norm = None if clip_norm is None else number("clip_norm", clip_norm)
        self._stateful = state is not None
        self._loss_fn, self._eval_fn = loss_fn, eval_fn
        self._check_function("loss_fn", loss_fn)
        given = eval_fn.values() if isinstance(eval_fn, Mapping) else filter(None, [eval_fn])
        self._eval_fns = list(given)
        for fn in self._eval_fns:
            self._check_function("eval_fn", fn)
        self._rule = Optax(optimizer)
        memory = self._memory = Memory(
            params, state, self._rule, checked_ema(ema), checked(diagnostics), _stored_name
        )
        first = memory.optimizer.tree(memory.carried.optimizer)
        self._description = describing.Optimizer(optimizer, first, params)
        shapes = zip(memory.params.names, memory.params.shapes, strict=True)
        self._settings = {
            "learner": "JAX",
            **self._description.settings,
            "clip_norm": self._clip_norm,
            "ema": memory.ema,
            "dtype": sorted({dtype.name for dtype in memory.params.dtypes}),
            **{f"shape of {name}": list(shape) for name, shape in shapes},
            **describing.layers(loss_fn, params, state),
        }
        self._fingerprints: dict[str, str] | None = None
        self._held: Weights | None = None
        self._traced: Weights | None = None
        self._exact = False
        self._compile_for(core.ALONE)

    @property
    def params(self) -> Any:
        """A copy of the parameters that train, or of those that a block of the run holds."""
        return self._memory.params.tree([*map(adapter.hold, self._shown().params)])

    @property
    def state(self) -> Any:
        """A copy of the state that goes with `params`."""
        return self._memory.state.tree([*map(adapter.hold, self._shown().state)])

    @property
    def sharded(self) -> bool:
        return self._memory.placement.spread

    def step(self, step: Step) -> Sequence[Update]:
        peers = [peer._for_passes(peer._memory.training()) for peer in self._peers]
        try:
            update = self._programs.step(step, peers)
        except jax.errors.UnexpectedTracerError as error:
            error.add_note(_LOG_OUTSIDE)
            raise
        # A step with no weight is skipped too, and has no norm.
        if "nonfinite" not in self._skip and update.skipped and "grad_norm" in update.metrics:
            raise not_finite()
        return [update]

    @contextmanager
    def evaluating(self, name: str, fn: Any = None) -> Iterator[Evaluator]:
        self._memory.check_whole()
        if fn is not None:
            self._check_function("fn", fn)
        own = self._eval_fn.get(name) if isinstance(self._eval_fn, Mapping) else self._eval_fn
        compiled = self._programs.evaluator(fn or own or self._loss_fn)
        weights, *peers = (
            each._for_passes(each._held or each._memory.averaged()) for each in (self, *self._peers)
        )

        def evaluate(micro_batch: MicroBatch, seeds: Seeds) -> Report:
            try:
                return compiled(weights, peers, inputs_of(micro_batch, seeds))
            except jax.errors.UnexpectedTracerError as error:
                error.add_note(_LOG_OUTSIDE)
                raise

        yield evaluate

    def join(self, setup: Setup) -> None:
        check_eval_names(self._eval_fn, setup.validation_sets)
        joining.check_group(setup.group)
        memory = self._memory
        if setup.exact != self._exact:
            memory.move(Placement(memory.carried.params, exact=setup.exact))
            self._exact = setup.exact
        if setup.exact and (threads := memory.placement.threads() or 0) > cores():
            setup.note(
                f"With {threads} CPU devices XLA runs {threads} threads, which changes the bits of "
                f"long sums. For the same bits on fewer devices, set PJRT_NPROC={threads} there."
            )
        # As on PyTorch, for a script that did not seed its initial weights.
        if not self.sharded and (main := joining.from_main(memory, setup.group)) is not None:
            self.load_weights(main)
        self._compile_for(setup)

    def learning_rate(self) -> float | None:
        return self._programs.learning_rate()

    def objects(self) -> dict[str, Any]:
        given = {"loss_fn": self._loss_fn, "eval_fn": self._eval_fn, "optimizer": self._rule.given}
        return {name: value for name, value in given.items() if value is not None}

    def schedule(self, steps: Sequence[int]) -> dict[int, list[float]]:
        return self._description.rates(steps)

    def settings(self) -> dict[str, Any]:
        return self._settings

    def environment(self) -> dict[str, Any]:
        devices = self._memory.placement.devices
        return {
            "jax": jax.__version__,
            "jaxlib": jaxlib.version.__version__,
            "device": devices[0].device_kind,
            "devices": None if self._exact else len(devices),
            "XLA threads": self._memory.placement.threads(),
        }

    def snapshot(self) -> State:
        self._memory.check_whole()
        if self._fingerprints is None:
            self._fingerprints = storing.fingerprints(self._memory)
        return storing.stored(self._memory, self._fingerprints)

    def restore(self, state: State, settings: Mapping[str, Any]) -> None:
        check_same_kind(settings, self._settings)
        self._fingerprints, memory = None, self._memory
        storing.restore(memory, state)
        if settings != self._settings:
            stored = memory.optimizer.tree(memory.carried.optimizer)
            arrays = memory.optimizer.arrays(self._description.overruled(stored, settings))
            memory.carried = memory.carried._replace(optimizer=memory.placement.adopt(arrays))

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        self._fingerprints = None
        self._memory.start(storing.read(self._memory, weights), self._memory.placement)

    def holding(self, weights: Mapping[str, Any]) -> AbstractContextManager[None]:
        return self._holding(storing.read(self._memory, weights))

    def averaged(self) -> AbstractContextManager[None]:
        self._memory.check_whole()
        return self._holding(self._memory.averaged())

    @contextmanager
    def _holding(self, weights: Weights) -> Iterator[None]:
        before, self._held = self._held, weights
        try:
            yield
        finally:
            self._held = before

    def _compile_for(self, setup: Setup) -> None:
        self._peers = [peer for peer in setup.peers if isinstance(peer, Learner)]
        self._programs = Programs(self._memory, self._call, self._loss_fn, self._clip_norm, setup)
        for fn in (self._loss_fn, *self._eval_fns):
            self._programs.evaluator(fn)  # It notes the first state of the function's generators.

    def _shown(self) -> Weights:
        self._memory.check_whole()
        if self._traced is None:
            name = "the weights of a learner outside its Alternate"
            captured.depend_on(name, lambda: self._held or self._memory.carried)
        return self._traced or self._held or self._memory.training()

    def _for_passes(self, weights: Weights) -> Weights:
        return self._memory.placement.for_passes(weights)

    def _call(
        self, fn: LossFn, own: Weights, peers: Sequence[Weights], batch: Any, words: jax.Array
    ) -> tuple[Any, Any]:
        """Traced: a user's function's result, and the new state if it gave one."""
        params, key = self._memory.params.tree(own.params), key_of(words)
        with ExitStack() as stack:
            # A loss may read a peer's `params`, which must not be compiled in as constants.
            for learner, weights in zip((self, *self._peers), (own, *peers), strict=True):
                stack.callback(setattr, learner, "_traced", None)
                learner._traced = weights
            if not self._stateful:
                return fn(params, batch, key), None
            result = fn(params, self._memory.state.tree(own.state), batch, key)
        paired = isinstance(result, tuple) and len(result) == 2
        return (result[0], result[1]) if paired else (result, None)

    def _check_function(self, name: str, fn: Any) -> None:
        arguments = "params, state, batch, key" if self._stateful else "params, batch, key"
        when = "With state=, " if self._stateful else ""
        problem = f"{when}{name} must be a function: def {name}({arguments}): ..."
        check_callable(fn, 4 if self._stateful else 3, problem)


def _stored_name(kind: str, path: str) -> str:
    """The name in `model.safetensors` of a leaf of the "params" or the "state"."""
    return f"state.{path}" if kind == "state" and path else path or kind

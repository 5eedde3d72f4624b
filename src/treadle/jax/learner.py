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
from treadle.jax import adapter, distributed, recompiling
from treadle.jax.description import OptimizerDescription, layer_settings
from treadle.jax.optimizer import OptaxRule
from treadle.jax.sharding import cores
from treadle.jax.state import DeviceState, ModelArrays
from treadle.jax.step import JittedStep
from treadle.learners import protocol as core
from treadle.learners.checks import (
    check_eval_names,
    check_same_kind,
    checked_ema,
    checked_skip,
    not_finite,
    weights_of_main,
)
from treadle.learners.protocol import Evaluator, MicroBatch, Report, Setup, State, Step, Update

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
        loss_fn: Callable[..., Any],
        *,
        eval_fn: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        state: Any = None,
        clip_norm: float | None = None,
        ema: float | None = None,
        skip: Sequence[str] = ("nonfinite",),
        diagnostics: Diagnostics | None = None,
        mesh: jax.sharding.Mesh | None = None,
        batch_spec: Any = None,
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
        self._optimizer, rule = optimizer, OptaxRule(optimizer)
        ema, diagnostics = checked_ema(ema), checked(diagnostics)
        own = self._state = DeviceState(
            params, state, rule, ema, diagnostics, "state.", mesh, batch_spec
        )
        self._description = OptimizerDescription(optimizer, own.opt_state, params)
        spec = own.params_spec
        self._settings = {
            "learner": "JAX",
            **self._description.settings,
            "clip_norm": self._clip_norm,
            "ema": own.ema,
            "dtype": sorted({dtype.name for dtype in spec.dtypes}),
            **{f"shape of {name}": list(shape) for name, shape in spec.named(spec.shapes).items()},
            **layer_settings(loss_fn, params, state),
        }
        self._swapped: ModelArrays | None = None
        self._traced: ModelArrays | None = None
        self._compile_for(core.ALONE)

    @property
    def params(self) -> Any:
        """A copy of the parameters that train, or of those that a block of the run holds."""
        return self._state.params_spec.unflatten([*map(adapter.hold, self._shown().params)])

    @property
    def state(self) -> Any:
        """A copy of the state that goes with `params`."""
        return self._state.state_spec.unflatten([*map(adapter.hold, self._shown().state)])

    @property
    def sharded(self) -> bool:
        params = self._state.current.params
        return self.data_share is not None or not all(array.is_fully_replicated for array in params)

    @property
    def data_share(self) -> core.DataShare | None:
        if not (placement := self._state.placement).is_global:
            return None
        return core.DataShare(0, 1, self._is_main, placement.held_rows)

    def working(self) -> AbstractContextManager[object]:
        return self._state.placement.computing()

    def replicas(self) -> Mapping[str, Any]:
        own = self._state.named(self._state.training())
        return {name: array for name, array in own.items() if array.is_fully_replicated}

    def step(self, step: Step) -> Sequence[Update]:
        peers = [peer._state.training() for peer in self._peers]
        try:
            update = self._compiled.step(step, peers)
        except jax.errors.UnexpectedTracerError as error:
            error.add_note(_LOG_OUTSIDE)
            raise
        # A step with no weight is skipped too, and has no norm.
        if "nonfinite" not in self._skip and update.skipped and "grad_norm" in update.metrics:
            raise not_finite()
        return [update]

    @contextmanager
    def evaluating(self, name: str, fn: Any = None) -> Iterator[Evaluator]:
        self._state.check_consistent()
        if fn is not None:
            self._check_function("fn", fn)
        own = self._eval_fn.get(name) if isinstance(self._eval_fn, Mapping) else self._eval_fn
        compiled = self._compiled.evaluator(fn or own or self._loss_fn)
        weights, *peers = (each._swapped or each._state.averaged() for each in (self, *self._peers))

        def evaluate(micro_batch: MicroBatch, seeds: Seeds) -> Report:
            try:
                return compiled(weights, peers, micro_batch, seeds)
            except jax.errors.UnexpectedTracerError as error:
                error.add_note(_LOG_OUTSIDE)
                raise

        yield evaluate

    def join(self, setup: Setup) -> None:
        check_eval_names(self._eval_fn, setup.validation_sets)
        distributed.check_group(setup.group)
        # A loss may read a peer's weights, so all must be on one mesh.
        meshes = (peer._state.placement.mesh for peer in setup.peers if isinstance(peer, Learner))
        self._state.place(exact=setup.exact, mesh=next(filter(None, meshes), None))
        if setup.exact and (threads := self._state.placement.threads() or 0) > cores():
            setup.note(
                f"With {threads} CPU devices XLA runs {threads} threads, which changes the bits of "
                f"long sums. For the same bits on fewer devices, set PJRT_NPROC={threads} there."
            )
        if setup.group.size > 1 and (main := weights_of_main(setup.group, self.replicas())):
            self.load_weights({**self._state.named(self._state.training()), **main})
        self._compile_for(setup)

    @property
    def nondeterministic(self) -> bool:
        return bool(self._state.placement.devices[0].platform == "gpu")

    def learning_rate(self) -> float | None:
        return self._compiled.learning_rate()

    def objects(self) -> dict[str, Any]:
        given = {"loss_fn": self._loss_fn, "eval_fn": self._eval_fn, "optimizer": self._optimizer}
        return {name: value for name, value in given.items() if value is not None}

    def schedule(self, steps: Sequence[int]) -> dict[int, list[float]]:
        return self._description.rates(steps)

    def settings(self) -> dict[str, Any]:
        return self._settings

    def environment(self) -> dict[str, Any]:
        placement = self._state.placement
        return {
            "jax": jax.__version__,
            "jaxlib": jaxlib.version.__version__,
            "device": placement.devices[0].device_kind,
            "devices": None if placement.exact else len(placement.devices),
            "XLA threads": placement.threads(),
        }

    def snapshot(self) -> State:
        return self._state.snapshot()

    def restore(self, state: State, settings: Mapping[str, Any]) -> None:
        check_same_kind(settings, self._settings)
        own = self._state
        own.restore(state)
        if settings != self._settings:
            own.opt_state = self._description.with_own_settings(own.opt_state, settings)

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        self._state.start(self._state.read(weights))

    def holding(self, weights: Mapping[str, Any]) -> AbstractContextManager[None]:
        return self._holding(self._state.read(weights))

    def averaged(self) -> AbstractContextManager[None]:
        self._state.check_consistent()
        return self._holding(self._state.averaged())

    @contextmanager
    def _holding(self, weights: ModelArrays) -> Iterator[None]:
        before, self._swapped = self._swapped, weights
        try:
            yield
        finally:
            self._swapped = before

    def _compile_for(self, setup: Setup) -> None:
        self._is_main = setup.group.rank == 0
        self._peers = [peer for peer in setup.peers if isinstance(peer, Learner)]
        self._compiled = JittedStep(self._state, self._call, self._loss_fn, self._clip_norm, setup)
        for fn in (self._loss_fn, *self._eval_fns):
            self._compiled.evaluator(fn)  # It notes the first state of the function's generators.

    def _shown(self) -> ModelArrays:
        self._state.check_consistent()
        if self._traced is None:
            name = "the weights of a learner outside its Alternate"
            recompiling.depend_on(name, lambda: self._swapped or self._state.current)
        return self._traced or self._swapped or self._state.training()

    def _call(
        self,
        fn: Callable[..., Any],
        own: ModelArrays,
        peers: Sequence[ModelArrays],
        batch: Any,
        key: jax.Array,
    ) -> tuple[Any, Any]:
        """Traced: a user's function's result, and the new state if it gave one."""
        params = self._state.params_spec.unflatten(own.params)
        with ExitStack() as stack:
            # A loss may read a peer's `params`, which must not be compiled in as constants.
            for learner, weights in zip((self, *self._peers), (own, *peers), strict=True):
                stack.callback(setattr, learner, "_traced", None)
                learner._traced = weights
            if not self._stateful:
                return fn(params, batch, key), None
            result = fn(params, self._state.state_spec.unflatten(own.state), batch, key)
        paired = isinstance(result, tuple) and len(result) == 2
        return (result[0], result[1]) if paired else (result, None)

    def _check_function(self, name: str, fn: Any) -> None:
        arguments = "params, state, batch, key" if self._stateful else "params, batch, key"
        when = "With state=, " if self._stateful else ""
        problem = f"{when}{name} must be a function: def {name}({arguments}): ..."
        check_callable(fn, 4 if self._stateful else 3, problem)

"""Diagnostics on trees of arrays."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from treadle.core import trees
from treadle.diagnostics import leaves, measuring
from treadle.diagnostics.arithmetic import Arithmetic, arithmetic_for
from treadle.diagnostics.measuring import DiagnosticsState, Measurer
from treadle.diagnostics.options import NOISE_SCALE, DiagnosticsOptions
from treadle.diagnostics.readings import KEY, Readings
from treadle.errors import UsageError
from treadle.metrics.metric import Metric

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _traced_as_written(fn: _Function) -> _Function:
    """Leave the mark of `tf.autograph.experimental.do_not_convert`, without importing it.

    Nothing here branches on an array, and AutoGraph warns of syntax that it does not know.
    """
    vars(fn)["autograph_info__"] = None
    return fn


class Diagnostics(DiagnosticsOptions):
    """What to measure about training: pass it to a learner, or use it alone on trees of arrays.

    Values are reported at every `every`th step. `ema` is the decay of the averages behind
    `grad_var`, `update_var` and `update_ratio`, which are off without it. `optimizer_fields` names
    parts of the optimizer's state, such as `"exp_avg_sq"` or `"nu"`. `noise_ema` is the decay that
    smooths the noise scale. Each other keyword turns off the group of its name, which then costs
    nothing. `update_ratio` needs `update_var` and `param_norm`.

    No method changes its arguments or reads from the device, so all can be traced.
    """

    @_traced_as_written
    def init(
        self, params: Any, stored: DiagnosticsState | None = None, *, accumulating: bool = False
    ) -> DiagnosticsState:
        """The state before the first step, or as much of a `stored` one as fits these parameters.

        `accumulating` makes room for the noise scale.
        """
        named = _parameters(params)
        work = Measurer(self, arithmetic_for(named.values()))
        return work.start(named, stored or {}, accumulating=accumulating)

    def due(self, step: int) -> bool:
        """Whether the step of this number, counted from 1, is one to measure and report."""
        return step % self.every == 0

    @_traced_as_written
    def update(
        self,
        state: DiagnosticsState,
        loss: Any,
        grads: Any,
        old: Any,
        new: Any,
        optimizer_state: Any = None,
        *,
        measure: bool = True,
        micro_batches: tuple[Any, Any] | None = None,
        skipped: Any = False,
    ) -> DiagnosticsState:
        """The state after a step that took the parameters from `old` to `new`.

        A gradient that is None or absent counts as zero. No value depends on `loss`. Without
        `measure`, only the averages move. `micro_batches` holds the squared norms of their mean
        gradients, and their weights. If `skipped`, which may be an array, the state stays.
        """
        if micro_batches is not None and self.noise_scale and NOISE_SCALE not in state:
            raise UsageError("For the noise scale, start with init(params, accumulating=True).")
        if skipped is True:
            return state
        names = sorted(state["leaves"])
        before = _checked("old", old, names, {})
        after = _checked("new", new, names, before)
        given = _checked("grads", grads, names, before, whole=False)
        ops = arithmetic_for([*before.values(), *given.values(), *trees.leaves(state)])
        olds = [before[name] for name in names]
        gradients = [given[n] if n in given else ops.zeros_like(before[n]) for n in names]
        wanted = self._on("optimizer_sum") or self._on("optimizer_sumsq")
        fields: list[Any] = leaves.fields(
            optimizer_state, [*self.optimizer_fields] * wanted, before
        )
        changes = (
            ops.differences([after[name] for name in names], olds)
            if measuring.needs_changes(state, measure=measure)
            else []
        )
        work = Measurer(self, ops)
        moved = work.before(state, gradients, olds, measure=measure, micro_batches=micro_batches)
        moved = work.after(moved, changes, fields, measure=measure)
        return moved if skipped is False else _either(ops, skipped, state, moved)

    @_traced_as_written
    def summarize(self, state: DiagnosticsState) -> dict[str, Any]:
        """Each value as a scalar array, under its name in the history less `diagnostics/`."""
        values = readings_of(self, state)
        return {name: values[place] for place, name in enumerate(measuring.names(self, state))}


@_traced_as_written
def readings_of(diagnostics: Diagnostics, state: DiagnosticsState) -> Any:
    """All values in one vector, on the device."""
    return Measurer(diagnostics, arithmetic_for(trees.leaves(state))).readings(state)


def report_readings(
    diagnostics: Diagnostics, state: DiagnosticsState, values: Any
) -> dict[str, Metric]:
    """The entry of `Update.metrics` that takes that vector to the history."""
    return {KEY: Readings(measuring.names(diagnostics, state), values)}


def checked(diagnostics: Any) -> Diagnostics | None:
    """A learner's `diagnostics` argument."""
    if diagnostics is None or isinstance(diagnostics, Diagnostics):
        return diagnostics
    raise UsageError(f"Write diagnostics=treadle.Diagnostics(), or None, not {diagnostics!r}.")


@_traced_as_written
def squared_norm(tree: Any) -> Any:
    """The squared L2 norm of all arrays in a tree, as a scalar on their device."""
    arrays = [array for _, array in sorted(_parameters(tree).items())]
    ops = arithmetic_for(arrays)
    return ops.total(ops.squares(arrays))


def _parameters(tree: Any) -> dict[str, Any]:
    if named := leaves.named(tree):
        return named
    raise UsageError(
        f"Found no floating-point array in this {type(tree).__name__}. Pass arrays in dicts, lists "
        "or tuples, such as dict(model.named_parameters())."
    )


def _checked(
    what: str, tree: Any, names: list[str], like: Mapping[str, Any], *, whole: bool = True
) -> dict[str, Any]:
    """A tree's arrays, which must have these names, and the shapes of those in `like`."""
    named = _parameters(tree)
    problems = [f"has {name!r}" for name in sorted(named.keys() - names)]
    problems += [f"lacks {name!r}" for name in names if whole and name not in named]
    # While TensorFlow traces, it may know only a part of a shape, or nothing of it.
    shapes = {name: tuple(getattr(array, "shape", None) or ()) for name, array in named.items()}
    problems += [
        f"has the shape {shape} for {name!r}"
        for name, shape in shapes.items()
        if name in like and shape and None not in shape and shape != tuple(like[name].shape)
    ]
    if problems:
        raise UsageError(
            f"{what} {problems[0]}, unlike the parameters given to init. Pass trees of the same "
            "form, or go on with other parameters from init(params, state)."
        )
    return named


def _either(ops: Arithmetic, condition: Any, first: Any, second: Any) -> Any:
    if first is second:
        return first
    if isinstance(first, dict):
        return {key: _either(ops, condition, first[key], second[key]) for key in first}
    return ops.xp.where(condition, first, second)

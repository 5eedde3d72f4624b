"""The state of diagnostics, and how a step moves it.

A step has two halves, so that a learner that updates in place need not copy its gradient. Lists
of arrays, and vectors with an entry per leaf, are in the order of the leaves' sorted names.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from treadle.diagnostics import noise
from treadle.diagnostics.arithmetic import Arithmetic, ArrayList
from treadle.diagnostics.options import NOISE_SCALE, DiagnosticsOptions

DiagnosticsState = dict[str, Any]

_MEASURED = ("param_norm", "grad_norm", "update_norm", "optimizer_sum", "optimizer_sumsq")
_AVERAGED = ("grad_var", "update_var")


@dataclass(frozen=True)
class Measurer:
    options: DiagnosticsOptions
    ops: Arithmetic

    def start(
        self, params: Mapping[str, Any], stored: DiagnosticsState, *, accumulating: bool
    ) -> DiagnosticsState:
        """A state for these parameters, with all that fits them taken from `stored`."""
        options, ops, leaves = self.options, self.ops, sorted(params)
        # As keys, the names pass through a compiled function.
        state: DiagnosticsState = {"leaves": dict.fromkeys(leaves, ())}
        same = sorted(stored.get("leaves", ())) == leaves
        for group in filter(options._on, _MEASURED):
            zeros = ops.vector([0.0] * len(options._names(group, leaves)))
            fits = same and group in stored and len(stored[group]) == len(zeros)
            state[group] = ops.copy_like(stored[group], zeros) if fits else zeros
        for group in filter(options._on, _AVERAGED):
            state[group] = self._start_average(params, stored.get(group))
        if accumulating and options.noise_scale:
            fresh = noise.start(ops)
            kept = stored.get(NOISE_SCALE, fresh)
            state[NOISE_SCALE] = {key: ops.copy_like(kept[key], fresh[key]) for key in fresh}
        return state

    def _start_average(
        self, params: Mapping[str, Any], stored: DiagnosticsState | None
    ) -> DiagnosticsState:
        ops, means, variances = self.ops, {}, []
        places = {
            name: place for place, name in enumerate(sorted(stored["mean"] if stored else ()))
        }
        for name, array in sorted(params.items()):
            if stored and name in places and stored["mean"][name].shape == tuple(array.shape):
                means[name] = ops.copy_like(stored["mean"][name], array)
                variances.append(stored["variance"][places[name]])
            else:
                means[name] = ops.zeros_like(array)
                variances.append(0.0)
        return {"mean": means, "variance": ops.vector(variances)}

    def before(
        self,
        state: DiagnosticsState,
        grads: ArrayList,
        old: ArrayList,
        *,
        measure: bool,
        micro_batches: Any,
    ) -> DiagnosticsState:
        """Take in the gradient, and the parameters before their update."""
        ops, state = self.ops, dict(state)
        if measure and "param_norm" in state:
            state["param_norm"] = ops.xp.sqrt(ops.squares(old))
        norms = measure and "grad_norm" in state
        estimates = micro_batches is not None and NOISE_SCALE in state
        squares = ops.squares(grads) if norms or estimates else None
        if norms:
            state["grad_norm"] = self._norms(squares)
        if estimates:
            decay, square = self.options.noise_ema, ops.total(squares)
            state[NOISE_SCALE] = noise.moved(ops, state[NOISE_SCALE], decay, square, micro_batches)
        elif NOISE_SCALE in state:
            state[NOISE_SCALE] = noise.rested(state[NOISE_SCALE])
        if "grad_var" in state:
            state["grad_var"] = self._averaged(state["grad_var"], grads)
        return state

    def after(
        self, state: DiagnosticsState, changes: ArrayList, fields: list[ArrayList], *, measure: bool
    ) -> DiagnosticsState:
        """Take in new minus old parameters, if `needs_changes`, and each optimizer field."""
        ops, state = self.ops, dict(state)
        if measure and "update_norm" in state:
            state["update_norm"] = self._norms(ops.squares(changes))
        for group, sums in (("optimizer_sum", ops.sums), ("optimizer_sumsq", ops.squares)):
            if measure and group in state:
                state[group] = ops.vector([ops.total(sums(f)) if f else 0.0 for f in fields])
        if "update_var" in state:
            state["update_var"] = self._averaged(state["update_var"], changes)
        return state

    def _norms(self, squares: Any) -> Any:
        """The norm of the whole, and then each leaf's."""
        ops = self.ops
        return ops.xp.sqrt(ops.joined([ops.vector([ops.total(squares)]), squares]))

    def _averaged(self, average: DiagnosticsState, arrays: ArrayList) -> DiagnosticsState:
        # For m = EMA(x) and v = EMA(x²) - m², a step gives v = β (v + (1 - β) (x - m)²). That is
        # linear in v, so its sum over a leaf is all that is kept, and nothing large cancels.
        decay, names = self.options.ema or 0.0, sorted(average["mean"])
        means, gaps = self.ops.follow([average["mean"][n] for n in names], arrays, 1 - decay)
        return {
            "mean": dict(zip(names, means, strict=True)),
            "variance": decay * (average["variance"] + (1 - decay) * gaps),
        }

    def readings(self, state: DiagnosticsState) -> Any:
        """One vector of all values, in the order of `names`."""
        vectors = [self._vector(state, group) for group in groups(self.options, state)]
        # With the empty one the result is always a new array, so the state's may be donated.
        return self.ops.joined([*vectors, self.ops.vector([])])

    def _vector(self, state: DiagnosticsState, group: str) -> Any:
        if group == "update_ratio":
            return noise.ratio(self.ops, state["update_var"]["variance"], state["param_norm"])
        if group == NOISE_SCALE:
            return state[group]["scale"]
        return state[group]["variance"] if group in _AVERAGED else state[group]


def needs_changes(state: DiagnosticsState, *, measure: bool) -> bool:
    return "update_var" in state or (measure and "update_norm" in state)


def groups(options: DiagnosticsOptions, state: DiagnosticsState) -> list[str]:
    """The groups that a state reports."""
    held = [group for group in (*_MEASURED, *_AVERAGED) if group in state]
    ratio = ["update_ratio"] * options._on("update_ratio")
    return held + ratio + [NOISE_SCALE] * (NOISE_SCALE in state)


def names(options: DiagnosticsOptions, state: DiagnosticsState) -> list[str]:
    leaves = sorted(state["leaves"])
    return [name for group in groups(options, state) for name in options._names(group, leaves)]

"""Which layers of a module that came in evaluation mode are switched for training."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar, cast

import jax

from treadle.errors import UsageError

Path = tuple[Any, ...]
T = TypeVar("T")

FLAGS = {"deterministic", "use_running_average", "inference"}


class Mode(NamedTuple):
    """That of a layer which has one. It does not matter to a dropout whose rate is 0."""

    kind: type
    evaluating: bool
    matters: bool


def label(path: Path) -> str:
    """`model.layers[0].norm`."""
    return "model" + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)


def chosen(
    layers: Mapping[Path, Mode], parts: Collection[Path], trained: Mapping[Path, bool]
) -> tuple[set[Path], list[Path]]:
    """The `layers` to switch, and the parts whose evaluation mode could be an oversight.

    `parts` are the modules below the root, and `trained` says of each parameter whether it moves.
    """

    def is_frozen(part: Path) -> bool:
        return set(inside(part, trained).values()) == {False}

    if all(mode.evaluating for mode in layers.values()):
        # A module has no mode of its own, so `eval()` on one of these is as on the whole model.
        holders = [
            part
            for part in sorted(parts, key=len)
            if part not in layers and inside(part, layers) == layers
            if inside(part, trained) != trained
        ]
        if any(map(is_frozen, holders)):
            return set(), []
        for part in holders:
            in_list = any(isinstance(p[n], int) for p in layers for n in (len(part) - 1, len(part)))
            if not in_list and any(mode.matters for mode in layers.values()):
                return set(), [part]
        children = [p for p in parts if not any(p[:n] in parts for n in range(len(p)))]
        spared = (inside(part, layers) for part in children if is_frozen(part))
        return set(layers).difference(*spared), []
    training = {mode.kind for mode in layers.values() if not mode.evaluating}

    def is_unclear(part: Path) -> bool:
        own = inside(part, layers).values()
        if len(own) < 2 or not all(mode.evaluating for mode in own):
            return False
        # All layers of one kind were chosen as layers, as when every BatchNorm is frozen.
        kinds = {mode.kind for mode in own}
        return (len(kinds) > 1 or kinds <= training) and any(mode.matters for mode in own)

    if not any(mode.evaluating for mode in layers.values()):
        return set(), []
    return set(), [*filter(is_unclear, sorted(parts, key=len))]


def inside(part: Path, found: Mapping[Path, T]) -> dict[Path, T]:
    return {path: each for path, each in found.items() if path[: len(part)] == part}


def refusal(part: Path, layers: Mapping[Path, Mode], fix: str) -> str:
    """`fix` is the code that switches a part, with `{0}` for its name."""
    path, mode = next(pair for pair in inside(part, layers).items() if pair[1].matters)
    return (
        f"{label(part)} is trained and is in evaluation mode, which changes what {label(path)} "
        f"({mode.kind.__name__}) does. First switch it, with {fix.format(label(part))}. If the "
        "mode is meant, write treadle.jax.Learner(..., keep_modes=True)."
    )


def without_gradient(parameter: jax.Array, problem: str) -> jax.Array:
    """Traced: the parameter. It is an error for a gradient to reach it."""

    def backward(_: None, gradient: Any) -> tuple[None]:
        if not isinstance(gradient, jax.custom_derivatives.SymbolicZero):
            raise UsageError(problem)
        return (None,)

    same = jax.custom_vjp(lambda array: array)
    same.defvjp(lambda primal: (primal.value, None), backward, symbolic_zeros=True)
    return cast(jax.Array, same(parameter))

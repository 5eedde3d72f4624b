"""Which layers of a module that came in evaluation mode are switched for training."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from treadle.errors import UsageError

Path = tuple[Any, ...]

FLAGS = {"deterministic", "use_running_average", "inference"}


class Mode(NamedTuple):
    """That of a layer which has one. It does not matter to a dropout whose rate is 0."""

    kind: type
    evaluating: bool
    matters: bool


def label(path: Path) -> str:
    """`model.layers[0].norm`."""
    return "model" + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)


def switched(
    layers: Mapping[Path, Mode], parts: Collection[Path], trained: Mapping[Path, bool], fix: str
) -> set[Path]:
    """The `layers` to switch. A part whose mode could be an oversight is refused.

    `parts` are the modules below the root, and `trained` says of each parameter whether it moves.
    `fix` is the code that switches a part, with `{0}` for its name.
    """

    def inside(part: Path, found: Mapping[Path, Any]) -> dict[Path, Any]:
        return {path: each for path, each in found.items() if path[: len(part)] == part}

    if all(mode.evaluating for mode in layers.values()):
        children = [p for p in parts if not any(p[:n] in parts for n in range(len(p)))]
        frozen = [p for p in children if set(inside(p, trained).values()) == {False}]
        return set(layers).difference(*(inside(part, layers) for part in frozen))
    if not any(mode.evaluating for mode in layers.values()):
        return set()
    training = {mode.kind for mode in layers.values() if not mode.evaluating}
    for part in sorted(parts, key=len):
        own = inside(part, layers)
        if len(own) < 2 or not all(mode.evaluating for mode in own.values()):
            continue
        # A module has no mode of its own. All layers of one kind were chosen as layers, as when
        # every BatchNorm is frozen.
        kinds = {mode.kind for mode in own.values()}
        as_a_whole = len(kinds) > 1 or kinds <= training
        changed = [path for path, mode in own.items() if mode.matters]
        if as_a_whole and changed and any(inside(part, trained).values()):
            raise UsageError(
                f"{label(part)} is trained and is in evaluation mode, which changes what "
                f"{label(changed[0])} ({own[changed[0]].kind.__name__}) does. First switch it, "
                f"with {fix.format(label(part))}. If the mode is meant, write "
                "treadle.jax.Learner(..., keep_modes=True)."
            )
    return set()

"""One update, decided on the device."""

import enum
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from treadle.diagnostics import readings_of
from treadle.jax.inputs import compiling
from treadle.jax.layout import Arrays
from treadle.jax.sharding import Placement
from treadle.jax.state import Carried, Memory
from treadle.jax.summing import Sums, wide
from treadle.learners.tracing import freezing

# A power of two that brings the square of any finite 32-bit number into range.
_SHRINK = 2.0**-80

# Up to this many numbers, a CPU copies them into one array faster than it starts a sum of each.
_SMALL = 1 << 18


class Verdict(enum.IntEnum):
    SOUND = 0
    WEIGHTLESS = 1
    NOT_FINITE = 2
    BAD_WEIGHT = 3


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Found:
    """`arrays` are a vector of the numbers that `names` lists, and any diagnostics that are due."""

    arrays: Arrays
    names: tuple[str, ...] = field(metadata={"static": True})


def update(
    memory: Memory, clip_norm: float | None, old: Carried, step: Sums, due: bool
) -> tuple[Carried, Found]:
    """Traced: the arrays after a step with this mean gradient. Diagnostics measure if `due`."""
    gradient, before = step.gradient, memory.optimizer.tree(old.optimizer)
    norm, verdict = _judged(memory.rule.repaired(gradient, before), step.weight, memory.placement)
    if clip_norm is not None:
        factor = jnp.minimum(1, clip_norm / (norm + 1e-6))
        gradient = [wide(each) * factor for each in gradient]
    gradient = [each.astype(p.dtype) for each, p in zip(gradient, old.params, strict=True)]
    tree = memory.params.tree(gradient)
    clipped = memory.rule.clipped(tree) if clip_norm is None else 100 * (norm > clip_norm)
    with freezing(compiling()):
        moved, after = memory.rule.apply(tree, before, memory.params.tree(old.params), step.loss)
    params = memory.params.arrays(moved)
    average = []
    if (decay := memory.ema) is not None:
        latest = [*memory.evaluation_point(params, after), *step.state]
        average = [_averaged(*pair, decay) for pair in zip(old.average, latest, strict=True)]
    for place in memory.frozen:
        # Even adding zero could change a bit, that of -0.0.
        params[place] = old.params[place]
        if average:
            average[place] = old.average[place]
    new = Carried(params, step.state, memory.optimizer.arrays(after), average, old.diagnostics)
    readings = []
    if (diagnostics := memory.diagnostics) is not None:
        # Behind the barrier, measuring cannot change how the update is fused, and so its bits.
        grads, start, end, optimizer = jax.lax.optimization_barrier(
            (step.gradient, old.params, new.params, new.optimizer)
        )
        watched = diagnostics.update(
            old.diagnostics,
            step.loss,
            memory.params.named(grads),
            memory.params.named(start),
            memory.params.named(end),
            memory.optimizer.tree(optimizer),
            measure=due,
            micro_batches=None if step.sizes is None else (step.sizes[0], step.sizes[1]),
        )
        new = new._replace(diagnostics=watched)
        readings = [readings_of(diagnostics, watched)] if due else []
    sound = verdict == Verdict.SOUND
    kept = jax.tree.map(lambda a, b: a if a is b else jnp.where(sound, a, b), new, old)
    rate = memory.rule.rate(before, after)
    numbers = {"verdict": verdict, "grad_norm": norm, "lr": rate, "clipped": clipped}
    given = {name: jnp.asarray(n, norm.dtype) for name, n in numbers.items() if n is not None}
    return kept, Found([jnp.stack([*given.values()]), *readings], tuple(given))


def _averaged(mean: jax.Array, latest: jax.Array, decay: float) -> jax.Array:
    """Counts and keys have no average. Nor has an infinity, such as one in a mask."""
    if not jnp.issubdtype(mean.dtype, jnp.inexact):
        return latest
    moved = mean + (1 - decay) * (wide(latest) - mean)
    return jnp.where(jnp.isnan(moved), wide(latest), moved)


def _judged(gradient: Arrays, weight: jax.Array, where: Placement) -> tuple[jax.Array, jax.Array]:
    """The L2 norm, which is finite if every element is though their squares are not, and a verdict.

    A branch saves a pass over the gradient. On a GPU, it would wait for its condition.
    """
    branching = not where.accelerated
    at_once = branching and len(where.whole.device_set) == 1
    at_once &= sum(each.size for each in gradient) <= _SMALL

    def scaled_by(factor: float) -> jax.Array:
        parts = [wide(each) for each in gradient]
        if at_once:
            parts = [jnp.concatenate([each.ravel() for each in parts])]
        return jnp.sqrt(sum(jnp.sum(jnp.abs(each * factor) ** 2) for each in parts))

    def with_verdict(norm: jax.Array) -> tuple[jax.Array, jax.Array]:
        verdict = jnp.where(jnp.isfinite(norm), Verdict.SOUND, Verdict.NOT_FINITE)
        verdict = jnp.where(weight == 0, Verdict.WEIGHTLESS, verdict)
        return norm, jnp.where(jnp.isfinite(weight), verdict, Verdict.BAD_WEIGHT)

    plain = scaled_by(1)
    if not branching:
        return with_verdict(jnp.where(jnp.isfinite(plain), plain, scaled_by(_SHRINK) / _SHRINK))
    # A verdict outside the branches would be worked out again in the kernel of every array.
    judged: tuple[jax.Array, jax.Array] = jax.lax.cond(
        jnp.isfinite(plain),
        lambda: with_verdict(plain),
        lambda: with_verdict(scaled_by(_SHRINK) / _SHRINK),
    )
    return judged

"""One update, decided on the device, and what the host later reads of it."""

import enum
import functools
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from treadle.errors import UsageError
from treadle.jax.layout import Arrays
from treadle.jax.memory import Carried, Memory
from treadle.jax.summing import Sums, wide
from treadle.metrics.metric import Metric
from treadle.metrics.reducers import Last, Mean

# A power of two that brings the square of any finite 32-bit number into range.
_SHRINK = 2.0**-80


class Verdict(enum.IntEnum):
    SOUND = 0
    WEIGHTLESS = 1
    NOT_FINITE = 2
    BAD_WEIGHT = 3


Found = tuple[jax.Array, jax.Array | None]
"""The numbers that `Outcome` reads, and the readings of diagnostics if any were due."""


def update(
    memory: Memory, clip_norm: float | None, old: Carried, step: Sums, due: bool
) -> tuple[Carried, Found]:
    """Traced: the arrays after a step with this mean gradient. Diagnostics measure if `due`."""
    gradient = step.gradient
    norm = _norm(gradient)
    verdict = jnp.where(jnp.isfinite(norm), Verdict.SOUND, Verdict.NOT_FINITE)
    verdict = jnp.where(step.weight == 0, Verdict.WEIGHTLESS, verdict)
    verdict = jnp.where(jnp.isfinite(step.weight), verdict, Verdict.BAD_WEIGHT)
    if clip_norm is not None:
        factor = jnp.minimum(1, clip_norm / (norm + 1e-6))
        gradient = [wide(each) * factor for each in gradient]
    gradient = [each.astype(p.dtype) for each, p in zip(gradient, old.params, strict=True)]
    before = memory.optimizer.tree(old.optimizer)
    moved, after = memory.rule.apply(
        memory.params.tree(gradient), before, memory.params.tree(old.params), step.loss
    )
    params = memory.params.arrays(moved)
    average = [
        mean + (1 - (memory.ema or 0)) * (wide(param) - mean)
        for mean, param in zip(old.average, params, strict=False)
    ]
    new = Carried(params, step.state, memory.optimizer.arrays(after), average, old.diagnostics)
    readings = None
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
        readings = diagnostics.readings(watched) if due else None
    kept = jax.tree.map(lambda a, b: jnp.where(verdict == Verdict.SOUND, a, b), new, old)
    rate = memory.rule.rate(before, after)
    numbers = [verdict, norm] if rate is None else [verdict, norm, rate]
    return kept, (jnp.stack([jnp.asarray(each, norm.dtype) for each in numbers]), readings)


def _norm(gradient: Arrays) -> jax.Array:
    """The L2 norm. It is finite if every element is, though their squares may not be."""

    def scaled_by(factor: float) -> jax.Array:
        return jnp.sqrt(sum(jnp.sum(jnp.abs(wide(each) * factor) ** 2) for each in gradient))

    plain = scaled_by(1)
    return jnp.where(jnp.isfinite(plain), plain, scaled_by(_SHRINK) / _SHRINK)


class Outcome(Mapping[str, Metric]):
    """An update's metrics. Which there are depends on its verdict, so looking waits for it."""

    def __init__(
        self, numbers: jax.Array, clip_norm: float | None, diagnosed: Mapping[str, Metric]
    ) -> None:
        self._on_device = numbers
        self._clip_norm = clip_norm
        self._diagnosed = diagnosed

    @functools.cached_property
    def _numbers(self) -> list[float]:
        numbers: list[float] = np.asarray(self._on_device).tolist()
        return numbers

    def verdict(self) -> Verdict:
        if self._numbers[0] == Verdict.BAD_WEIGHT:
            raise UsageError(
                "The loss's weight must be a count, 0 or more, and was negative or not finite."
            )
        return Verdict(int(self._numbers[0]))

    @functools.cached_property
    def _metrics(self) -> dict[str, Metric]:
        verdict, (_, norm, *rate) = self.verdict(), self._numbers
        metrics: dict[str, Metric] = {"lr": Last(rate[0])} if rate else {}
        if verdict != Verdict.WEIGHTLESS:
            metrics["grad_norm"] = Mean(norm, 1)
        if verdict == Verdict.SOUND and self._clip_norm is not None:
            metrics["clipped"] = Mean(100.0 if norm > self._clip_norm else 0.0, 1)
        return {**metrics, **self._diagnosed}

    def __getitem__(self, name: str) -> Metric:
        return self._metrics[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics)

    def __len__(self) -> int:
        return len(self._metrics)


class Skipped:
    """True if the update was skipped. Asking waits for it."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome = outcome

    def __bool__(self) -> bool:
        return self._outcome.verdict() != Verdict.SOUND

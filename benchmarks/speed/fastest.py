"""Digits on PyTorch with a fused optimizer, and compiled."""

from functools import partial

import torch

from benchmarks.speed import digits
from benchmarks.speed.torch_loops import bare, loss_fn, timed, with_treadle
from benchmarks.timing import Times, interleave


def bare_compiled(*arguments):
    bare(*arguments, loss_fn=torch.compile(loss_fn))


FUSED = {
    "Bare loop": partial(timed, bare),
    "Bare loop, fused": partial(timed, bare, fused=True),
    "Treadle, fused": partial(timed, with_treadle, fused=True),
}
COMPILED = {
    "Bare loop, fused and compiled": partial(timed, bare_compiled, fused=True),
    "Treadle, fused and compiled": partial(timed, partial(with_treadle, compile=True), fused=True),
}


def measure(quick):
    epochs, rounds = (2, 2) if quick else (digits.EPOCHS, 5)
    for loop in FUSED.values():
        loop(1)
    # The compiler's own start is nobody's time, and neither loop may find kernels on the disk.
    torch.compile(lambda x: x.sin() + 1)(torch.ones(8))
    with torch.compiler.config.patch(force_disable_caches=not quick):
        # The second epoch shows a full batch after a short one, which may compile once more.
        first = {name: [loop(2)] for name, loop in COMPILED.items()}
    measures = {name: partial(loop, epochs) for name, loop in (FUSED | COMPILED).items()}
    with torch.compiler.set_stance("fail_on_recompile"):
        times = Times(f"Digits, fastest settings, {epochs} epochs", interleave(measures, rounds))
    yield times
    yield Times("Compiling for that, with two epochs", first)
    yield times.at_most(0.75, "Digits, with a fused optimizer", "Treadle, fused")
    yield times.at_most(
        0.75, "Digits, fused and compiled, compiling left out", "Treadle, fused and compiled"
    )

"""What diagnostics at every step add to the language-model example."""

import treadle
from benchmarks import paragraphs as example
from benchmarks.speed.transformer import FULL, SMALL, make_run
from benchmarks.timing import in_stretches, scratch

SETTINGS = {
    "No diagnostics": None,
    "The defaults": treadle.Diagnostics(),
    "Everything": treadle.Diagnostics(ema=0.9, optimizer_fields=["exp_avg", "exp_avg_sq"]),
}


def measure(quick):
    sizes = [
        ("small transformer", SMALL, 20, 21),
        ("full-size transformer, short steps", FULL, 1, 21),
        ("full-size transformer, the example's steps", example.FULL, 1, 7),
    ]
    for name, size, steps, rounds in sizes[:2] if quick else sizes:
        with scratch() as folder:
            loops = {
                label: make_run(size, folder / label, diagnostics).train
                for label, diagnostics in SETTINGS.items()
                if size is not example.FULL or label != "The defaults"
            }
            times = in_stretches(f"Diagnostics, {name}", loops, steps, 1 if quick else rounds)
        yield times
        yield times.at_most(1.05, f"All diagnostics at every step, {name}", "Everything")

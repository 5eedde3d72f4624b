"""What diagnostics at every step add to the language-model example."""

import treadle
from benchmarks.speed.transformer import FULL, SMALL, make_run
from benchmarks.timing import in_stretches, scratch

SETTINGS = {
    "No diagnostics": None,
    "The defaults": treadle.Diagnostics(),
    "Everything": treadle.Diagnostics(ema=0.9, optimizer_fields=["exp_avg", "exp_avg_sq"]),
}


def measure(quick):
    for name, size, steps in (("small", SMALL, 20), ("full-size", FULL, 1)):
        with scratch() as folder:
            loops = {
                label: make_run(size, folder / label, diagnostics).train
                for label, diagnostics in SETTINGS.items()
            }
            times = in_stretches(
                f"Diagnostics, {name} transformer", loops, steps, 1 if quick else 21
            )
        yield times
        yield times.at_most(
            1.05, f"All diagnostics at every step, {name} transformer", "Everything"
        )

"""`import treadle`, in new processes that have their bytecode cached, as an installed one does."""

import os
import subprocess
import sys
from functools import partial

from benchmarks.timing import Spread, Target, interleave, scratch

# The package's names load at their first use, so the import alone says little.
STATEMENTS = ["import treadle", "from treadle import Run"]


def measure(quick):
    with scratch() as cache:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": str(cache)}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)

        def timed(statement):
            script = f"from time import perf_counter as c; t = c(); {statement}; print(c() - t)"
            return float(subprocess.check_output([sys.executable, "-c", script], env=environment))

        measures = {statement: partial(timed, statement) for statement in STATEMENTS}
        interleave(measures, 1)
        taken = interleave(measures, 2 if quick else 11)
    for statement, own in taken.items():
        low, median, high = Spread.of(own)
        measured = f"{median:.3f} s ({low:.3f} to {high:.3f})"
        yield Target(f"`{statement}`", "under 0.25 s", measured, median < 0.25)

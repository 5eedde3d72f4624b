"""Check Treadle's results and other trainers', in real runs.

python -m benchmarks.correctness              every trainer
python -m benchmarks.correctness lightning    one of them
python -m benchmarks.publish                  put the results into docs/speed.md
"""

import contextlib
import importlib
import os

from benchmarks import ON_ONE_THREAD, parts, results, tables
from benchmarks.correctness import TRAINERS
from benchmarks.timing import scratch


def check_trainer(name):
    os.environ.update(ON_ONE_THREAD, KERAS_BACKEND="torch")
    trainer = importlib.import_module(f"benchmarks.correctness.with_{name}")
    # These load at their first use, which every launch would otherwise repeat.
    for module in ["torch._dynamo", *["tensorflow"] * (name == "keras")]:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    from benchmarks.correctness.checks import CHECKS
    from benchmarks.correctness.problem import Job

    def outcome(check, careful):
        with scratch() as directory:
            return check(trainer, Job(directory, careful))

    cells = {}
    for key, (title, check) in CHECKS.items():
        plain, opt_in = outcome(check, careful=False), trainer.OPT_INS.get(key)
        careful = outcome(check, careful=True) if opt_in else plain
        cells[title] = {"plain": plain, "careful": careful, "opt_in": opt_in}
        print(f"{title}: {plain[1]}" + (f"; opting in: {careful[1]}" if opt_in else ""), flush=True)
    results.update("correctness", name, cells=cells)


if __name__ == "__main__":
    options = parts.parser("benchmarks.correctness", __doc__, TRAINERS).parse_args()
    parts.run_each(check_trainer, options.names or TRAINERS)
    print(f"\n{tables.correctness(results.read('correctness'))}")

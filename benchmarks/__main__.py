"""Time Treadle beside bare loops and other trainers.

python -m benchmarks                   every row
python -m benchmarks digits --quick    one row, too briefly to mean anything
python -m benchmarks.publish           put the results into docs/speed.md
"""

import argparse
import importlib
import multiprocessing
import os
import sys
import time

from benchmarks import ON_ONE_THREAD, results, tables
from benchmarks.speed import ROWS


def run_row(name, quick):
    module, environment = ROWS[name]
    os.environ.update(ON_ONE_THREAD | environment)
    findings = list(importlib.import_module(f"benchmarks.speed.{module}").measure(quick))
    results.update("speed-quick" if quick else "speed", name, findings=results.encode(findings))
    print(tables.markdown(findings), flush=True)


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--quick", action="store_true", help="only try the code out")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}. Choose from {', '.join(ROWS)}.")
    failed = []
    for name in options.rows or ROWS:
        print(f"\n## {name}\n", flush=True)
        started = time.perf_counter()
        # Thread counts and Keras's back end are fixed at import, and a peak of memory never falls.
        process = multiprocessing.get_context("fork").Process(
            target=run_row, args=(name, options.quick)
        )
        process.start()
        process.join()
        print(f"\nThe row took {time.perf_counter() - started:.0f} s.", flush=True)
        if process.exitcode:
            failed.append(name)
    if failed:
        sys.exit(f"These rows did not run to their end: {', '.join(failed)}. See the errors above.")


if __name__ == "__main__":
    main()

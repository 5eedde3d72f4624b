"""Time Treadle beside bare loops and other trainers.

python -m benchmarks                   every row
python -m benchmarks digits --quick    one row, too briefly to mean anything
python -m benchmarks.publish           put the results into docs/speed.md
"""

import importlib
import os
from functools import partial

from benchmarks import ON_ONE_THREAD, parts, results, tables
from benchmarks.speed import ROWS


def run_row(name, quick):
    module, environment = ROWS[name]
    os.environ.update(ON_ONE_THREAD | environment)
    findings = list(importlib.import_module(f"benchmarks.speed.{module}").measure(quick))
    results.update("speed-quick" if quick else "speed", name, findings=results.encode(findings))
    print(tables.speed(findings), flush=True)


if __name__ == "__main__":
    parser = parts.parser("benchmarks", __doc__, ROWS)
    parser.add_argument("--quick", action="store_true", help="only try the code out")
    options = parser.parse_args()
    parts.run_each(partial(run_row, quick=options.quick), options.names or ROWS)

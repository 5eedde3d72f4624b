"""ARGUMENTS: the `treadle` program, in a new interpreter that has imported no framework."""

import os
import sys

os.environ["PYTHONPATH"] += os.pathsep + os.path.dirname(__file__)
os.execv(sys.executable, [sys.executable, "-m", "treadle", *sys.argv[1:]])

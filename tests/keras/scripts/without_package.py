"""PACKAGE: imports `treadle.keras` where that package is missing, and prints the error."""

import sys

sys.modules[sys.argv[1]] = None
try:
    import treadle.keras  # noqa: F401
except Exception as error:
    print(error)

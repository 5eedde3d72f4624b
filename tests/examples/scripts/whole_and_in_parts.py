"""EXAMPLE: runs it unbroken, and in two parts. One process does all, to import Flax once."""

import runpy
import sys

example = sys.argv[1]
for directory, epochs in (("whole", "3"), ("parts", "1"), ("parts", "3")):
    sys.argv = [example, "--directory", directory, "--epochs", epochs]
    runpy.run_path(example, run_name="__main__")

"""Prints the frameworks that importing `treadle.text` loads."""

import sys

import treadle.text  # noqa: F401

print({"torch", "jax", "keras"} & set(sys.modules))

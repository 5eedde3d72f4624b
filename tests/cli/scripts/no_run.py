"""DIVISOR: prints a quotient and trains nothing."""

import sys

print(1 / int(sys.argv[1]))

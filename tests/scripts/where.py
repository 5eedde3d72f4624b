"""Prints where Treadle is imported from."""

import treadle

print(treadle.__file__)

"""Opens `run` with Python's limits on recursion and on digits lifted."""

import sys

import treadle

from tests.support.models import noisy

sys.setrecursionlimit(10**7)
sys.set_int_max_str_digits(0)
print(len(treadle.history("run")), noisy("run")[0].step)

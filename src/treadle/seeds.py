"""Seeds computed from (seed, purpose, position). The derivation is part of the stored format."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from treadle import frameworks
from treadle.arguments import whole_number
from treadle.errors import UsageError

_WORD = 0xFFFFFFFF

# NumPy and PyTorch run the same Mersenne Twister, so one seed would give them the same stream.
_NUMPY_MASK = 0x9E3779B9


def seed(value: int) -> None:
    """Seed Python, NumPy and the frameworks imported so far, for the initial weights.

    A run seeds its own steps, from `Run(seed=)`.
    """
    value = whole_number("seed", value, least=0)
    if value > _WORD:
        raise UsageError(f"seed must be below 2**32, not {value}.")
    random.seed(value)
    np.random.seed(value)
    for framework in frameworks.loaded():
        framework.seed_everything(value)


class Seeds:
    """A family of seeds: one for each purpose and position."""

    def __init__(self, value: int, scope: str = "") -> None:
        self._value = value
        self._scope = scope
        self._keys: dict[tuple[str, int], int] = {}

    def child(self, name: str) -> "Seeds":
        """An independent family."""
        return Seeds(self._value, f"{self._scope}{name}/")

    def key(self, purpose: str, index: int = 0) -> int:
        """64 bits that depend on the seed, the purpose and an index such as the epoch."""
        text = f"{self._value}:{self._scope}{purpose}:{index}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")

    def derive(self, purpose: str, position: int) -> int:
        """A 32-bit seed. For one purpose, no two of the first 2**32 positions share one."""
        era = (purpose, position >> 32)
        key = self._keys.get(era)
        if key is None:
            key = self._keys[era] = self.key(*era)
        # Each operation is one-to-one on 32-bit words, so the whole is a permutation.
        word = position & _WORD
        for half in (key & _WORD, key >> 32):
            word ^= half
            word = ((word ^ (word >> 16)) * 0x85EBCA6B) & _WORD
            word = ((word ^ (word >> 13)) * 0xC2B2AE35) & _WORD
            word ^= word >> 16
        return word

    def apply(self, purpose: str, position: int) -> None:
        """Seed the global generators of Python, NumPy and the frameworks."""
        value = self.derive(purpose, position)
        random.seed(value)
        np.random.seed(value ^ _NUMPY_MASK)
        for framework in frameworks.loaded():
            framework.seed(value)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Put the global generators back on leaving, so that the caller's own draws go on."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state(legacy=False))
        for framework in frameworks.loaded():
            stack.enter_context(framework.generators_kept())
        yield

import random

import numpy as np
import torch

import treadle
from treadle.core.seeds import Seeds


def test_the_derivation_is_pinned():
    seeds = Seeds(0)
    derived = [seeds.derive("forward", 0), seeds.derive("load", 1), seeds.derive("update", 2**32)]
    assert derived == [3148966089, 419808235, 2073907041]
    assert Seeds(7).child("validation").key("shuffle", 3) == 13573103293000012158


def test_positions_never_share_a_seed():
    # At this count, independent 32-bit hashes would collide about ten times.
    seeds = Seeds(1)
    assert len({seeds.derive("forward", position) for position in range(300_000)}) == 300_000


def test_the_generators_get_different_streams():
    Seeds(0).apply("forward", 0)
    from_numpy = set(np.random.randint(0, 2**16, 8, dtype=np.uint32).tolist())
    assert from_numpy.isdisjoint(torch.randint(0, 2**16, (8,)).tolist())


def test_seed_is_each_librarys_own_seeding():
    treadle.seed(3)
    drawn = (random.random(), np.random.rand(), torch.rand(1))
    own = torch.rand(1, generator=torch.Generator().manual_seed(3))
    assert drawn == (random.Random(3).random(), np.random.RandomState(3).rand(), own)

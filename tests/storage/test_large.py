import threading

import numpy as np
import torch

import treadle
from treadle.torch import adapter

from support.models import Counter


def test_a_large_state_is_copied_by_two_threads_and_comes_back_whole(tmp_path, monkeypatch):
    def make():
        return treadle.Run(lambda batch: {}, treadle.Batches([1], 1), directory=tmp_path, sinks=[])

    both, to_raw = threading.Barrier(2, timeout=60), adapter.to_raw

    def in_step(array, reuse):
        both.wait()
        return to_raw(array, reuse)

    monkeypatch.setattr(adapter, "to_raw", in_step)
    arrays = [torch.arange(1 << 20) + n for n in range(4)]
    run = make()
    run.track("value", Counter(arrays))
    run.checkpoint()
    np.testing.assert_array_equal(make().track("value", Counter()).value, arrays)

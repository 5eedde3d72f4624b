"""Several processes, whose clocks differ, with a save that falls due at an epoch's start."""

import shutil
import time

import pytest

import treadle
import treadle.torch

if __name__ == "__main__":
    treadle.torch.setup()
    data = treadle.Batches([0, 1], 2, micro_batch_size=1)
    run = treadle.Run(lambda batch: {}, data, directory="run", sinks=[])
    time.monotonic = lambda: (100.0 if run.is_main else 70.0) * run._state.step
    run.on("epoch_start")(lambda run: None)
    assert run.train(20).step == 20
    for step in range(1, 6):
        run = treadle.Run(lambda batch: {}, data, directory="lost", sinks=[])
        run.on("step", once=step)(lambda run: run.is_main and shutil.rmtree("lost"))
        with pytest.raises(treadle.StorageError, match="is saved in"):
            run.train(20)

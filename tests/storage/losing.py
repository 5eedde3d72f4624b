"""A run on several processes, whose directory is deleted under it."""

import shutil

import pytest

import treadle
import treadle.torch

from support.models import noisy

if __name__ == "__main__":
    treadle.torch.setup()
    run, _ = noisy("run", valid=None)
    run.on("step", once=3)(lambda run: run.is_main and shutil.rmtree("run"))
    with pytest.raises(treadle.StorageError, match="is saved in"):
        run.fit(steps=10**6, checkpoint=None)

"""Checks that one job and two give the same bits, once PyTorch's threads have started."""

import torch

import treadle

torch.set_num_threads(2)
torch.set_default_dtype(torch.float64)
torch.set_float32_matmul_precision("high")
x = torch.randn(300_000)
x.sum()


def make(scale):
    def train_fold(fold):
        settings = torch.get_num_threads(), torch.get_float32_matmul_precision()
        return {"sum": (scale * x * torch.rand(len(x))).sum(), "settings": settings}

    return train_fold


splits = [([0], [1]), ([1], [0])]
one, two = (treadle.cross_validate(make(3), splits, directory=str(j), jobs=j) for j in (1, 2))
assert one.folds == two.folds and one.std["sum"] > 0

"""`even=True` on two processes, with collectives inside the passes, against one plain pass."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn import functional as collectives
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import treadle
import treadle.torch

X = torch.randn(11, 4, generator=torch.Generator().manual_seed(0))
Y = torch.arange(11) % 3
LABELLED = torch.tensor([1.0, 1, 1, 0, 0, 0, 0, 1, 1, 1, 1])


class Centred(nn.Module):
    """Like SyncBatchNorm, it exchanges sums in its forward pass and in its backward pass."""

    synced = True

    def forward(self, x):
        if not self.synced:
            return x - x.mean(0)
        return x - collectives.all_reduce(x.sum(0)) / (len(x) * dist.get_world_size())


class Network(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(4, 5), nn.Tanh(), Centred(), nn.Tanh(), nn.Linear(5, 3))


def masked(model, batch):
    losses = cross_entropy(model(batch[0]), batch[1], reduction="none")
    return treadle.Loss((losses * batch[2]).sum() / batch[2].sum(), weight=batch[2].sum())


def run_of(model, data, loss_fn=masked, exact=False, **options):
    learner = treadle.torch.Learner(
        model, torch.optim.SGD(model.parameters(), 0.0), loss_fn, **options
    )
    return treadle.Run(learner, data, data, exact=exact, sinks=[])


def outputs_of(model):
    """In micro-batches of 2, the two processes are first on rows 0, 1, 4, 5, and then the rest."""
    model[2].synced, order = False, torch.tensor([0, 1, 4, 5, 2, 3, 6, 7])
    return torch.cat([model(X[rows]) for rows in order.split(4)])[order.argsort()]


def assert_same_gradients(*models):
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in models))


def a_process_without_labels_passes_on_the_others_gradients(data):
    expected = copy.deepcopy(model := Network())
    losses = cross_entropy(outputs_of(expected), Y[:8], reduction="none")
    ((losses * LABELLED[:8]).sum() / LABELLED[:8].sum()).backward()
    run = run_of(model, data)
    metrics = run.train(1).metrics
    assert_same_gradients(model, expected)
    assert (run.epoch, metrics["train/samples"], metrics["train/dropped_samples"]) == (1, 8, 3)
    metrics = run.validate().metrics
    assert (metrics["valid/samples"], metrics["valid/dropped_samples"]) == (8, 3)


def encode_may_hold_collectives(data):
    def loss_fn(model, z):
        return cross_entropy(z @ z.T, torch.arange(8))

    expected = copy.deepcopy(model := Network())
    loss_fn(expected, outputs_of(expected)).backward()
    run_of(model, data, loss_fn, encode=lambda model, batch: model(batch[0])).train(1)
    assert_same_gradients(model, expected)


def refusals():
    columns, norm = (X, Y, LABELLED), nn.Sequential(nn.SyncBatchNorm(4))
    run_of(norm, treadle.Batches(columns, 8, even=True))
    run_of(norm, DataLoader(TensorDataset(*columns), 8, drop_last=True))
    for data in treadle.Batches(columns, 8), DataLoader(TensorDataset(*columns), 7, drop_last=True):
        with pytest.raises(treadle.UsageError, match=r"model\.0 is a SyncBatchNorm.* even=True"):
            run_of(norm, data)
    with pytest.raises(treadle.UsageError, match=r"SyncBatchNorm.* exact=True"):
        run_of(norm, treadle.Batches(columns, 8, micro_batch_size=2, even=True), exact=True)
    uneven = treadle.Batches(columns, 6, micro_batch_size=2, even=True)
    with pytest.raises(treadle.UsageError, match=r"the training data.* multiple of 4"):
        run_of(Network(), uneven)
    with pytest.raises(treadle.UsageError, match=r"the data set 'test'.* multiple of 4"):
        run_of(Network(), treadle.Batches(columns, 8)).evaluate(uneven)
    with pytest.raises(treadle.UsageError, match="collate dropped"):
        run_of(
            Network(), treadle.Batches([None] * 8, 8, collate=lambda rows: None, even=True)
        ).train(1)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*deprecated")
    treadle.torch.setup()
    options = {"batch_size": 8, "micro_batch_size": 2, "even": True}
    for data in (
        treadle.Batches((X, Y, LABELLED), shuffle=False, **options),
        treadle.Stream([*zip(X, Y, LABELLED, strict=True)], **options),
    ):
        a_process_without_labels_passes_on_the_others_gradients(data)
    encode_may_hold_collectives(treadle.Batches((X, Y), shuffle=False, **options))
    refusals()
    dist.barrier()

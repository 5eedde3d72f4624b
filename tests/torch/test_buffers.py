"""What becomes of buffers over the micro-batches of a step."""

import copy
import math

import pytest
import torch
from torch import nn

import treadle
import treadle.torch

from tests.support.compare import assert_same_weights

X = torch.randn(12, 2, generator=torch.Generator().manual_seed(0))


def run_of(model, x=X, size=12, exact=False, fused=False, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.0, fused=fused)
    learner = treadle.torch.Learner(model, optimizer, lambda m, x: m(x).square().mean(), **options)
    data = treadle.Batches(x, size, micro_batch_size=4, shuffle=False)
    return treadle.Run(learner, data, exact=exact, sinks=[])


class Total(nn.Linear):
    def __init__(self, rows, persistent, in_place):
        super().__init__(2, 1)
        self.in_place = in_place
        self.register_buffer("total", torch.zeros(rows), persistent=persistent)

    def forward(self, x):
        self.total = self.total.add_(x.sum()) if self.in_place else self.total + x.sum()
        return super().forward(x)


KINDS = pytest.mark.parametrize(
    "kind", [(2, True, True), (2, True, False), (2, False, False), (1 << 14, False, True)], ids=str
)


def test_buffers_go_on_from_one_micro_batch_to_the_next():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.utils.spectral_norm(nn.Linear(2, 2)))
    expected = copy.deepcopy(model)
    for part in X.split(4):
        expected(part)
    run_of(model).train(1)
    assert_same_weights(model, expected)


@KINDS
@pytest.mark.parametrize("fused", [False, True])
def test_a_skipped_step_leaves_buffers_as_they_were(kind, fused):
    x = torch.cat([X, X, X])
    x[17] = math.nan
    reply = run_of(model := Total(*kind), x, fused=fused).train(3)
    assert [row["train/skipped"] for row in reply.per_step] == [0, 1, 0]
    torch.testing.assert_close(model.total, torch.full_like(model.total, 2 * X.sum()))


@KINDS
def test_a_failed_step_leaves_buffers_as_they_were(kind):
    with pytest.raises(treadle.StepError):
        run_of(model := Total(*kind), X.log(), skip=()).train(1)
    assert not model.total.any()


@KINDS
def test_an_exact_run_refuses_a_buffer_whose_changes_it_would_lose(kind):
    model = nn.Sequential(nn.BatchNorm1d(2), Total(*kind))
    nn.init.ones_(model[0].bias)
    with pytest.raises(treadle.UsageError, match=r"buffer 1\.total.*Leave out exact=True"):
        run_of(model, exact=True).train(1)
    assert not model[1].total.any()
    # With one micro-batch in a step, nothing is lost.
    run_of(model, size=4, exact=True).train(1)
    assert model[1].total[0].item() == pytest.approx(8, abs=1e-4)


class Tables(nn.Module):
    """Caches of each kind, and constants."""

    def __init__(self):
        super().__init__()
        self.rows = 0
        self.register_buffer("longer", torch.zeros(1), persistent=False)
        self.register_buffer("rescaled", torch.zeros(1), persistent=False)
        self.register_buffer("lazy", None, persistent=False)
        self.register_buffer("mask", torch.ones(1 << 14), persistent=False)
        self.register_buffer("unknown", torch.tensor(math.nan))

    def forward(self, x):
        if len(x) > self.rows:
            self.rows, self.longer, self.lazy = len(x), torch.zeros(len(x), 1), torch.ones(())
            self.rescaled = torch.tensor([float(len(x))])
        assert self.rescaled == self.rows == len(self.longer)
        return x + self.longer * self.lazy


def test_an_exact_run_keeps_the_first_micro_batchs_statistics_and_leaves_caches_alone():
    model = nn.Sequential(nn.BatchNorm1d(2), Tables())
    expected = copy.deepcopy(model[0])
    run = run_of(model, exact=True)
    for _ in range(2):
        run.train(1)
        expected(X[:4])
    assert_same_weights(model[0], expected)


def test_a_buffer_can_be_resized_in_place_in_a_stored_run(tmp_path):
    def loss_fn(model, x):
        model.seen.resize_(len(model.seen) + 1).fill_(1)
        return model(x).square().mean()

    for steps in (2, 4):
        model = nn.Linear(2, 1)
        model.register_buffer("seen", torch.ones(1))
        learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn)
        treadle.Run(learner, treadle.Batches(X, 4), directory=tmp_path, sinks=[]).fit(steps=steps)
    assert model.seen.tolist() == [1] * 5

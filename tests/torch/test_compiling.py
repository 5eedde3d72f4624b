"""What `compile=` traces. The graphs run eagerly here: making kernels would take minutes."""

import functools
import math

import pytest
import torch
from torch import nn

import treadle
import treadle.torch

from tests.support.compare import assert_close_runs, assert_same_run
from tests.support.models import classify, noisy, points


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    """Lists, for each graph that is compiled, whether its shapes are fixed."""
    fixed, compile = [], torch.compile

    def backend(graph, inputs, **_):
        fixed.append(not any(isinstance(each, torch.SymInt) for each in inputs))
        return graph

    monkeypatch.setattr(torch, "compile", functools.partial(compile, backend=backend))
    torch.compiler.reset()
    return fixed


def test_a_short_last_batch_does_not_bring_general_kernels(graphs):
    noisy(learner={"compile": True})[0].fit(epochs=2)
    assert graphs == [True] * 4


def test_shapes_that_keep_changing_share_general_kernels(graphs):
    data = treadle.Batches(points(60), batch_size=[30, 20, 15, 12, 10, 6])
    noisy(train=data, valid=None, learner={"compile": True})[0].fit(epochs=6)
    assert graphs[:2] == [True, True] and len(graphs) <= 4


class Shared(nn.Module):
    """Two parameters get the very same gradient tensor, one gets none, and one is frozen."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.unused = (nn.Parameter(torch.randn(4, 2)) for _ in range(3))
        self.frozen = nn.Parameter(torch.ones(2), requires_grad=False)
        self.norm = nn.BatchNorm1d(4)

    def forward(self, x):
        return self.norm(x) @ (self.first + self.second) * self.frozen


def with_reducers(model, batch):
    loss = classify(model, batch).value
    tokens, value = (batch[1] >= 0).sum(), loss.detach()
    metrics = {"odds": treadle.Mean(value, tokens).map(math.exp), "most": treadle.Max(value)}
    return treadle.Loss(loss, tokens, metrics)


@pytest.mark.parametrize("loss_fn", [classify, with_reducers])
def test_one_graph_trains_as_autograd_does_and_resumes(tmp_path, loss_fn):
    for name, how, stops in [
        ("plain", False, [8]),
        ("whole", "step", [8]),
        ("cut", "step", [3, 8]),
    ]:
        for stop in stops:
            options = {"model": Shared(), "loss_fn": loss_fn, "valid": None}
            learner = {"compile": how, "clip_norm": 0.1}
            noisy(tmp_path / name, learner=learner, **options)[0].fit(steps=stop)
    assert_close_runs(tmp_path / "plain", tmp_path / "whole")
    assert_same_run(tmp_path / "whole", tmp_path / "cut")


def test_one_graph_has_a_fused_optimizer_skip_a_gradient_that_is_not_finite():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, fused=True)
    learner = treadle.torch.Learner(model, optimizer, lambda m, x: m(x).sum(), compile="step")
    data = treadle.Batches(torch.tensor([[1], [math.inf], [math.nan], [2]]), 1, shuffle=False)
    steps = treadle.Run(learner, data, sinks=[]).train(4).per_step
    assert [step["train/skipped"] for step in steps] == [0, 1, 1, 0]
    assert model.weight.item() == -3


@pytest.mark.parametrize("way", ["register_hook", "register_post_accumulate_grad_hook"])
def test_one_graph_gives_way_to_a_hook_on_a_gradient(way, monkeypatch):
    # Unlike the plain graph, this back end traces the backward pass, as the default one does.
    compile = functools.partial(torch.compile, backend="aot_eager")
    monkeypatch.setattr(torch, "compile", compile)
    model, calls = nn.Linear(4, 2), []
    getattr(model.bias, way)(calls.append)
    noisy(model=model, valid=None, learner={"compile": "step"})[0].train(2)
    assert len(calls) == 2


def test_a_loss_that_is_not_one_graph_is_told_what_to_use():
    def loss_fn(model, batch):
        loss = classify(model, batch).value
        return loss if loss.item() > 0 else -loss

    with pytest.raises(treadle.UsageError, match="Pass compile=True"):
        noisy(loss_fn=loss_fn, learner={"compile": "step"})[0].train(1)


def test_another_word_is_refused():
    with pytest.raises(treadle.UsageError, match="True, 'step' or a dict"):
        noisy(learner={"compile": "max-autotune"})

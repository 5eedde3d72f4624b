"""Diagnostics in the PyTorch learner, beyond what the conformance suite asks of every learner."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import treadle
import treadle.torch
from treadle import Diagnostics

from tests.support import compare
from tests.support.models import classify, network, noisy, one_variable, points, squared_error


def diagnostics_of(row):
    prefix = "diagnostics/"
    return {name.removeprefix(prefix): v for name, v in row.items() if name.startswith(prefix)}


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(4, 3, sparse=True)
        self.twice, self.tied, self.frozen = (nn.Linear(3, 3, bias=False) for _ in range(3))
        self.rare, self.never = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2))
        self.tied.weight = self.twice.weight
        self.frozen.requires_grad_(False)

    def forward(self, index):
        x = self.frozen(self.table(index % 4))
        for layer in (self.twice, self.tied):
            x = checkpoint(layer, x, use_reentrant=True).tanh()
        return x.float().mean(1) + (self.rare if 5 in index else 0)


def weighted(model, index):
    weights = (index > 1) * index  # The first micro-batch has weight 0, and a mean of NaN.
    return treadle.Loss(((model(index) - 2) ** 2 * weights).sum() / weights.sum(), weights.sum())


def awkward(diagnostics):
    """Steps of the micro-batches 0-1, 2-3, 4-5, 6-7, and then of 8-9 and 10-11."""
    model = Awkward()
    rest = [p for name, p in model.named_parameters() if "table" not in name]
    # With these settings, SGD writes into the gradient.
    nesterov = torch.optim.SGD(rest, 0.01, 0.9, nesterov=True, foreach=True)
    optimizers = [torch.optim.SGD(model.table.parameters(), 0.1), nesterov]
    options = {"diagnostics": diagnostics, "clip_norm": 0.1}
    learner = treadle.torch.Learner(model, optimizers, weighted, **options)
    data = treadle.Batches(torch.arange(12), 8, micro_batch_size=2, shuffle=False)
    return treadle.Run(learner, data, sinks=[]), model, nesterov


def gradients_by_hand(model, index):
    """The weight, and each trainable parameter's dense gradient."""
    twin = copy.deepcopy(model)
    twin.zero_grad()
    loss = weighted(twin, index)
    loss.value.backward()
    named = [(name, p) for name, p in twin.named_parameters() if p.requires_grad]
    dense = {n: torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for n, p in named}
    return loss.weight.item(), dense


def test_sparse_tied_unused_and_frozen_parameters_under_two_optimizers_and_clipping():
    run, model, nesterov = awkward(
        Diagnostics(ema=0.5, optimizer_fields=["momentum_buffer"], noise_ema=0)
    )
    means, squares = {}, {}
    for indices in (torch.arange(2, 8), torch.arange(8, 12)):
        parts = [gradients_by_hand(model, index) for index in indices.split(2)]
        total, old = sum(weight for weight, _ in parts), copy.deepcopy(model.state_dict())
        found = diagnostics_of(run.train(1).per_step[0])
        spread = square = 0
        for name in parts[0][1]:
            g = sum(weight * gradients[name] for weight, gradients in parts) / total
            spread += sum(w * (own[name] - g).square().sum().item() for w, own in parts)
            square += g.square().sum().item()
            means[name] = (means.get(name, 0) + g) / 2
            squares[name] = (squares.get(name, 0) + g**2) / 2
            expected = {
                "param_norm": old[name].norm(),
                "grad_norm": g.norm(),
                "update_norm": (model.state_dict()[name] - old[name]).norm(),
                "grad_var": (squares[name] - means[name] ** 2).sum(),
            }
            for group, value in expected.items():
                assert found[f"{group}/{name}"] == pytest.approx(value.item(), rel=1e-4), name
        variance = spread / (len(parts) - 1)
        noise = variance / (square - variance / total)
        assert found["noise_scale"] == pytest.approx(noise, rel=1e-3)
        assert found["grad_norm"] == pytest.approx(math.sqrt(square), rel=1e-5)
        assert run.metrics["train/clipped"] == 100
        moments = [s["momentum_buffer"].sum() for s in nesterov.state.values()]
        assert found["optimizer_sum/momentum_buffer"] == pytest.approx(sum(moments).item())
    leaves = {name.partition("/")[2] for name in found if name.startswith("param_norm/")}
    assert leaves == {"never", "rare", "table.weight", "twice.weight"}


def test_they_change_no_bit_of_such_a_model():
    models = []
    for diagnostics in (None, Diagnostics(ema=0.9)):
        run, model, _ = awkward(diagnostics)
        run.train(6)
        models.append(model)
    compare.assert_same_weights(*models)


def test_under_fp16_the_values_are_free_of_the_loss_scale():
    rows = []
    for precision in (None, "fp16"):
        model = nn.Linear(4, 1)
        model.load_state_dict({"weight": torch.ones(1, 4), "bias": torch.ones(1)})
        options = {"precision": precision, "diagnostics": Diagnostics(ema=0.5)}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loss_fn = lambda model, x: model(x).float().square().mean()  # noqa: E731
        learner = treadle.torch.Learner(model, optimizer, loss_fn, **options)
        data = treadle.Batches(points(8)[0] + 1, 8, micro_batch_size=3, shuffle=False)
        steps = treadle.Run(learner, data, sinks=[]).train(10).per_step
        assert [bool(diagnostics_of(row)) for row in steps] == [
            not row["train/skipped"] for row in steps
        ]
        rows.append(next(filter(None, map(diagnostics_of, steps))))
    assert steps[0]["train/skipped"] and rows[1] == pytest.approx(rows[0], rel=0.02)


def test_a_parameter_is_followed_from_when_it_is_unfrozen_also_across_resumes(tmp_path):
    def fit(directory, steps):
        model = network()
        model[0].requires_grad_(False)
        diagnostics = Diagnostics(every=2, ema=0.5, optimizer_fields=["exp_avg"])
        run, _ = noisy(directory, model=model, learner={"diagnostics": diagnostics})
        run.on("step", once=3)(lambda run: model[0].requires_grad_(True))
        run.on("step", once=7)(lambda run: model[0].requires_grad_(False))
        run.fit(steps=steps, validate=None)

    fit(tmp_path / "whole", 11)
    for steps in (2, 3, 5, 7, 10, 11):
        fit(tmp_path / "parts", steps)
    compare.assert_same_run(tmp_path / "parts", tmp_path / "whole")
    rows = compare.step_rows(tmp_path / "whole")[1::2]
    norms = [row.get("diagnostics/grad_norm/0.weight") for row in rows]
    assert norms[0] is None and min(norms[1:3]) > 0 and norms[3:] == [0, 0]


def test_they_follow_the_weights_that_train_and_not_their_average():
    run, _ = one_variable(learner={"ema": 0.9, "diagnostics": Diagnostics(every=10)})
    values = diagnostics_of(run.train(15).metrics)
    assert values["param_norm/weight"] == pytest.approx(1 - 0.998**9, rel=1e-5)
    assert values["update_norm"] == pytest.approx(0.002 * 0.998**9, rel=1e-5)
    assert diagnostics_of(run.metrics) == values and "noise_scale" not in values


def test_under_lbfgs_the_gradient_is_the_first_and_the_update_the_whole():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer, diagnostics = torch.optim.LBFGS(model.parameters()), Diagnostics(ema=0.5)
    learner = treadle.torch.Learner(model, optimizer, squared_error, diagnostics=diagnostics)
    data = treadle.Batches((torch.ones(4, 1), torch.full((4, 1), 3.0)), 4, micro_batch_size=2)
    values = diagnostics_of(treadle.Run(learner, data, sinks=[]).train(1).metrics)
    found = [values[name] for name in ("grad_norm", "grad_var/weight", "update_norm")]
    assert found == pytest.approx([6, 36 / 4, 3])


def test_alternating_learners_report_under_their_names_unless_skipped():
    def learner(loss_fn):
        model = network()
        optimizer = torch.optim.SGD(model.parameters())
        return treadle.torch.Learner(model, optimizer, loss_fn, diagnostics=Diagnostics())

    broken = learner(lambda model, batch: classify(model, batch).value * math.nan)
    both = treadle.Alternate({"d": learner(classify), "g": broken})
    (row,) = treadle.Run(both, treadle.Batches(points(), 8), sinks=[]).train(1).per_step
    assert row["diagnostics/d/grad_norm"] == pytest.approx(row["train/d/grad_norm"])
    assert {name.partition("/")[0] for name in diagnostics_of(row)} == {"d"}


def test_mistakes_are_named_at_once():
    diagnostics = Diagnostics(every=1000, optimizer_fields=["exp_avg_sqr"])
    with pytest.raises(treadle.UsageError, match="mean 'exp_avg_sq'.*step, exp_avg, exp_avg_sq"):
        noisy(learner={"diagnostics": diagnostics})[0].train(1)
    with pytest.raises(treadle.UsageError, match="Write diagnostics=treadle.Diagnostics"):
        noisy(learner={"diagnostics": True})


def operations(diagnostics):
    """The names of those in a second step, of two micro-batches."""
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            seen.append(str(operation))
            return operation(*args, **(kwargs or {}))

    data = treadle.Batches(points(16), 8, micro_batch_size=4)
    run, _ = noisy(train=data, learner={"diagnostics": diagnostics})
    run.train(1)
    with Watch():
        run.train(1)
    return seen


def test_they_read_no_number_from_the_device_and_do_nothing_between_reports():
    plain, full = operations(None), operations(Diagnostics(ema=0.9, optimizer_fields=["exp_avg"]))
    read = "aten._local_scalar_dense.default"
    assert full.count(read) == plain.count(read) > 0
    assert operations(Diagnostics(every=5, noise_scale=False)) == plain


@pytest.mark.parametrize("mode", ["plain", "exact"])
def test_the_history_is_the_same_on_any_number_of_processes(tmp_path, launch, mode):
    resized, whole = tmp_path / "resized", tmp_path / "whole"
    for size, steps in ((2, 3), (3, 9)):
        launch.job(size, "diagnostics.py", resized, steps, mode)
    launch.job(1, "diagnostics.py", whole, 9, mode)
    assert sum("diagnostics/noise_scale" in row for row in compare.rows(whole)) > 5
    (compare.assert_same_run if mode == "exact" else compare.assert_close_runs)(resized, whole)


def test_sharded_parameters_give_the_same_values_and_say_that_there_is_no_noise_scale(
    tmp_path, launch
):
    resized, whole = tmp_path / "resized", tmp_path / "whole"
    children = [
        child.succeeds() for child in launch.group(2, "diagnostics.py", resized, 2, "sharded")
    ]
    assert "no diagnostics/noise_scale on a sharded model" in children[0].stderr
    for size, steps in ((1, 4), (2, 6), (3, 8)):
        launch.job(size, "diagnostics.py", resized, steps, "sharded")
    launch.job(1, "diagnostics.py", whole, 8, "sharded")
    assert "diagnostics/update_var/3.weight" in compare.rows(whole)[-1]
    compare.assert_close_runs(resized, whole)

"""Diagnostics on trees of arrays, with no learner."""

import copy
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

import treadle
from treadle import Diagnostics
from treadle.core import trees

GROUPS = (
    "param_norm", "grad_norm", "update_norm", "optimizer_sum", "optimizer_sumsq", "grad_var",
    "update_var", "update_ratio",
)  # fmt: skip


@pytest.fixture(params=[np.asarray, torch.as_tensor], ids=["numpy", "torch"])
def full(request):
    return lambda size, value: request.param(np.full(size, value, np.float32))


def summary(diagnostics, state):
    return {name: float(value) for name, value in diagnostics.summarize(state).items()}


def once(diagnostics, params, optimizer_state=None):
    """The values after a step whose gradient equals the parameters, and that moves nothing."""
    state = diagnostics.init(params)
    state = diagnostics.update(state, 0, params, params, params, optimizer_state)
    return summary(diagnostics, state)


def test_norms_under_plain_sgd(full):
    old = {"dense": {"kernel": full((2, 2), 1.5)}, "heads": [full(4, 1)]}
    grads = {"dense": {"kernel": full((2, 2), 1.5)}, "heads": [full(4, 2)]}
    new = {"dense": {"kernel": full((2, 2), 1.35)}, "heads": [full(4, 0.8)]}
    diagnostics = Diagnostics()
    state = diagnostics.update(diagnostics.init(old), 1.0, grads, old, new, None)
    assert summary(diagnostics, state) == pytest.approx(
        {
            "param_norm/dense.kernel": 3,
            "param_norm/heads.0": 2,
            "grad_norm": 5,
            "grad_norm/dense.kernel": 3,
            "grad_norm/heads.0": 4,
            "update_norm": 0.5,
            "update_norm/dense.kernel": 0.3,
            "update_norm/heads.0": 0.4,
        }
    )


def with_averages(mean, square):
    """Two values whose average at a decay of 0.5, 0.25 x1 + 0.5 x2, is `mean`, and so on."""
    second = (4 * mean + math.sqrt(6 * square - 8 * mean**2)) / 3
    return 4 * mean - 2 * second, second


@pytest.mark.parametrize(
    ("size", "gradient", "change", "norm", "expected"),
    [(5, (1, 2), (2, 6), 7, (5, 10, 10 / 7)), (10, (2, 6), (1, 2), 2, (20, 10, 5))],
)
def test_variances_and_their_ratio(full, size, gradient, change, norm, expected):
    diagnostics, weight = Diagnostics(ema=0.5), norm / math.sqrt(size)
    old = {"w": full(size, weight)}
    state = diagnostics.init(old)
    for g, delta in zip(with_averages(*gradient), with_averages(*change), strict=True):
        new = {"w": full(size, weight + delta)}
        state = diagnostics.update(state, 0, {"w": full(size, g)}, old, new)
    values = summary(diagnostics, state)
    found = [values[f"{group}/w"] for group in ("grad_var", "update_var", "update_ratio")]
    assert found == pytest.approx(expected, rel=1e-5)


def test_without_measuring_only_the_averages_move_and_no_argument_changes(full):
    diagnostics, params = Diagnostics(every=3, ema=0.5), {"w": full(1, 1)}
    assert [step for step in range(1, 8) if diagnostics.due(step)] == [3, 6]
    first = diagnostics.update(diagnostics.init(params), 0, {"w": full(1, 4)}, params, params)
    kept = copy.deepcopy(first)
    second = diagnostics.update(first, 0, {"w": full(1, 2)}, params, params, measure=False)
    values = summary(diagnostics, second)
    assert values["grad_norm"] == 4
    assert values["grad_var/w"] == (0.25 * 16 + 0.5 * 4) - (0.25 * 4 + 0.5 * 2) ** 2
    np.testing.assert_equal(*([*map(np.asarray, trees.leaves(s))] for s in (first, kept)))


def test_a_small_variance_of_a_large_gradient_is_not_lost_to_rounding(full):
    diagnostics, params = Diagnostics(ema=0.5), {"w": full(1, 1)}
    state = diagnostics.init(params)
    for step in range(80):
        state = diagnostics.update(state, 0, {"w": full(1, 1e4 + step % 2)}, params, params)
    # The last value has 2/3 of the weight, and the other one 1/3.
    assert summary(diagnostics, state)["grad_var/w"] == pytest.approx(2 / 9, rel=1e-2)


def test_a_skipped_update_leaves_the_state(full):
    diagnostics, params = Diagnostics(ema=0.5), {"w": full(2, 1)}
    state = diagnostics.update(diagnostics.init(params), 0, params, params, params)
    for skipped in (True, full((), 1) > 0):
        bad = {"w": full(2, math.nan)}
        after = diagnostics.update(state, 0, bad, params, bad, skipped=skipped)
        assert summary(diagnostics, after) == summary(diagnostics, state)


@pytest.mark.parametrize("group", GROUPS)
def test_a_group_that_is_off_is_neither_reported_nor_stored(full, group):
    params, options = {"w": full(100, 1)}, {"ema": 0.9, "optimizer_fields": ["nu"]}
    diagnostics = Diagnostics(**options, **{group: False})
    gone = {group, "update_ratio"} if group in ("param_norm", "update_var") else {group}
    found = {name.partition("/")[0] for name in once(diagnostics, params, {"nu": params})}
    assert found == set(GROUPS) - gone
    large = [leaf for leaf in trees.leaves(diagnostics.init(params)) if len(leaf) == 100]
    assert len(large) == (1 if group.endswith("_var") else 2)


def test_with_every_group_off_there_is_no_state(full):
    diagnostics = Diagnostics(ema=0.9, noise_scale=False, **dict.fromkeys(GROUPS, False))
    assert trees.leaves(diagnostics.init([full(3, 1)], accumulating=True)) == []
    assert once(diagnostics, [full(3, 1)]) == {}


class Moments(NamedTuple):
    count: Any
    mu: Any
    nu: Any


def test_optimizer_fields_are_found_in_named_tuples(full):
    # One parameter has a field's name.
    params = {"layer": {"nu": full(2, 1), "w": full(3, 1)}}
    moments = Moments(np.int32(1), params, {"layer": {"nu": full(2, 2), "w": full(3, -3)}})
    values = once(Diagnostics(optimizer_fields=["nu"]), params, ((), (moments, ())))
    assert values["optimizer_sum/nu"] == -5
    assert values["optimizer_sumsq/nu"] == pytest.approx(35)
    with pytest.raises(treadle.UsageError, match="mean 'nu'\\? The names are: count, mu, nu\\.$"):
        once(Diagnostics(optimizer_fields=["nus"]), params, (moments,))


def test_optimizer_fields_are_found_in_every_form_of_a_pytorch_optimizers_state():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.5, 0.5))
    model(torch.tensor([2.0, 4.0])).sum().backward()
    optimizer.step()
    params = dict(model.named_parameters())
    for given in (optimizer, optimizer.state, optimizer.state_dict(), [optimizer.state]):
        values = once(Diagnostics(optimizer_fields="exp_avg_sq"), params, given)
        assert values["optimizer_sum/exp_avg_sq"] == (4 + 16 + 1) / 2
        with pytest.raises(treadle.UsageError, match="are: step, exp_avg, exp_avg_sq"):
            once(Diagnostics(optimizer_fields=["nu"]), params, given)


@dataclass
class Layer:
    weight: Any
    count: Any
    activation: str = "tanh"


def test_only_floating_arrays_are_leaves_and_a_missing_gradient_is_zero(full):
    params = {"a": Layer(full(4, 1), np.arange(3)), "b": Moments(None, full(1, 2), 3.0)}
    diagnostics = Diagnostics(update_norm=False)
    grads = {"a": {"weight": None}, "b": {"mu": full(1, 5)}}
    state = diagnostics.update(diagnostics.init(params), 0, grads, params, params)
    assert summary(diagnostics, state) == {
        "param_norm/a.weight": 2,
        "param_norm/b.mu": 2,
        "param_norm/b.nu": 3,
        "grad_norm": 5,
        "grad_norm/a.weight": 0,
        "grad_norm/b.mu": 5,
        "grad_norm/b.nu": 0,
    }


@pytest.mark.parametrize(
    "array",
    [
        np.full(4, 512, np.float16),
        np.full(4, 512j),
        torch.full((4,), 512, dtype=torch.float16),
        torch.full((4,), 512, dtype=torch.bfloat16),
        torch.full((4,), 512j),
    ],
    ids=lambda array: str(array.dtype),
)
def test_narrow_and_complex_arrays(array):
    values = once(Diagnostics(ema=0.5), {"w": array})
    assert (values["grad_norm"], values["grad_var/w"]) == (1024, 1024**2 / 4)


def test_the_ratio_of_a_parameter_of_norm_0_is_infinite_once_it_moves(full):
    diagnostics = Diagnostics(ema=0.5)
    old, new = [full(1, 0), full(1, 0)], [full(1, 0), full(1, 1)]
    values = summary(diagnostics, diagnostics.update(diagnostics.init(old), 0, new, old, new))
    assert (values["update_ratio/0"], values["update_ratio/1"]) == (0, math.inf)


def test_a_stored_state_is_taken_up_where_it_fits(full):
    diagnostics, params = Diagnostics(ema=0.5), {"b": full(1, 2), "c": full(1, 4), "d": full(1, 6)}
    stored = diagnostics.update(diagnostics.init(params), 0, params, params, params)
    others = {"a": full(1, 0), "c": full(1, 0), "d": full(2, 0)}
    state = diagnostics.init(others, trees.map_leaves(np.asarray, stored))
    values = summary(diagnostics, diagnostics.update(state, 0, others, others, others))
    assert [values[f"grad_var/{name}"] for name in others] == [0, 0.25 * 16 - 1, 0]


W = {"w": np.ones(2)}
STATE = Diagnostics().init(W)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: Diagnostics(every=0), "every must be a whole number of at least 1, not 0"),
        (lambda: Diagnostics(ema=1), "ema is a decay below 1"),
        (lambda: Diagnostics(noise_ema=-1), "noise_ema must be a number"),
        (lambda: Diagnostics(optimizer_fields=True), "optimizer_fields must list names"),
        (lambda: Diagnostics(grad_norm="no"), "grad_norm must be True or False"),
        (lambda: Diagnostics().init(torch.nn.Linear(1, 1)), "model.named_parameters"),
        (lambda: Diagnostics().init({"a.w": np.ones(1), "a": W}), "both named 'a.w'"),
        (lambda: Diagnostics().update(STATE, 0, {"v": np.ones(2)}, W, W), "grads has 'v'"),
        (lambda: Diagnostics().update(STATE, 0, {"w": np.ones(1)}, W, W), "shape \\(1,\\)"),
        (lambda: Diagnostics().update(STATE, 0, W, W, {"w": np.ones(1)}), "new has the shape"),
        (lambda: Diagnostics().update(STATE, 0, W, W, W, micro_batches=([], [])), "accumulating="),
        (lambda: once(Diagnostics(optimizer_fields=["nu"]), W), "no field 'nu'. There are none"),
    ],
)
def test_the_error_says_what_to_write(mistake, advice):
    with pytest.raises(treadle.UsageError, match=advice):
        mistake()

"""The gradient noise scale, on problems whose value is known."""

import itertools
import math

import numpy as np
import pytest
import torch

import treadle
import treadle.torch

PARAMS = {"w": np.zeros(1)}


def estimate(steps, decay):
    """`steps` has, for each micro-batch of each step, the gradients of its samples."""
    diagnostics = treadle.Diagnostics(noise_ema=decay)
    state = diagnostics.init(PARAMS, accumulating=True)
    for parts in steps:
        squares = [np.mean(part) ** 2 if part else math.nan for part in parts]
        grads = {"w": np.mean(np.concatenate(parts), keepdims=True)}
        micro_batches = (squares, [len(part) for part in parts])
        state = diagnostics.update(state, 0, grads, PARAMS, PARAMS, micro_batches=micro_batches)
    return float(diagnostics.summarize(state)["noise_scale"])


@pytest.mark.parametrize("sizes", [(1, 1), (1, 3), (2, 0, 1, 3)])
def test_over_all_possible_batches_the_estimates_have_no_bias(sizes):
    # A sample's gradient is 2 - 3 or 2 + 3, and so the noise scale is 9 / 4.
    ends = list(itertools.pairwise(np.cumsum([0, *sizes])))
    batches = itertools.product((-1, 5), repeat=sum(sizes))
    steps = [[samples[start:end] for start, end in ends] for samples in batches]
    # A decay this near to 1 weighs all steps alike.
    assert estimate(steps, 1 - 1e-9) == pytest.approx(9 / 4, rel=1e-6)


def test_a_step_that_gives_no_estimate_has_no_value_and_moves_no_average():
    useful, single, overflowing = [(1,), (3,)], [(7, 8), ()], [(1e200,), (-1e200,)]
    assert math.isnan(estimate([useful, single], 0.5))
    with np.errstate(over="ignore", invalid="ignore"):
        # S = 2 and |G|² = 4 - 2 / 2.
        assert estimate([useful, single, overflowing, useful], 0.5) == pytest.approx(2 / 3)


def test_without_noise_it_is_0_and_without_a_signal_infinite():
    assert estimate([[(2,), (2,)]], 0.5) == 0
    assert estimate([[(-2,), (2,)]], 0.5) == math.inf


def test_a_run_with_unequal_micro_batches_finds_the_known_value():
    # The gradient of |w - x|² / 2 at w = 0 is -x: 40 elements, of mean 0.5 and variance 4.
    x = 0.5 + 2 * torch.randn(4000, 40, generator=torch.Generator().manual_seed(0))
    model = torch.nn.ParameterDict({"w": torch.zeros(40)})
    learner = treadle.torch.Learner(
        model,
        torch.optim.SGD(model.parameters(), lr=0),
        lambda model, x: (model["w"] - x).square().sum(1).mean() / 2,
        diagnostics=treadle.Diagnostics(every=50),
    )
    run = treadle.Run(learner, treadle.Batches(x, 20, micro_batch_size=9), sinks=[])
    assert len({len(part) for part in run.samples(1)}) > 1
    found = [row.get("diagnostics/noise_scale") for row in run.train(200).per_step]
    assert found[49::50] == pytest.approx([4 / 0.25] * 4, rel=0.1)
    assert found.count(None) == 196

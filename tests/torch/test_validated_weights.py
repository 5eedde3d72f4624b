"""What is validated is what is kept, and a validation leaves the parameters as they were."""

import copy
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import treadle
import treadle.torch

from tests.support import compare
from tests.support.compare import assert_same_weights
from tests.support.models import classify, network, points
from tests.support.optimizers import ScheduleFree

X, Y = points(8)
OFTEN = treadle.every(steps=1)


def run_of(model, optimizer=None, directory=None, loss_fn=classify, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.3)
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **options)
    data = treadle.Batches((X, Y), 8, shuffle=False)
    return treadle.Run(learner, data, data, directory=directory, sinks=[])


def test_the_average_has_averaged_buffers_wherever_it_is_used(tmp_path):
    model = network()
    model.register_buffer("mask", torch.tensor([0.0, -math.inf]))
    expected = copy.deepcopy(model.state_dict())
    run = run_of(model, directory=tmp_path, ema=0.75)

    @run.on("step")
    def follow(run):
        for name, value in model.state_dict().items():
            averaged = value.is_floating_point() and name != "mask"
            expected[name] = 0.75 * expected[name] + 0.25 * value if averaged else value.clone()

    best = run.fit(
        steps=4, validate=treadle.every(steps=4), best=treadle.minimize("valid/loss")
    ).best
    own = copy.deepcopy(model)
    torch.testing.assert_close(load_file(best.path / "model.safetensors"), dict(expected))
    with run.averaged_weights():
        torch.testing.assert_close(model.state_dict(), expected)
        loss = classify(copy.deepcopy(model).eval(), (X, Y)).value.item()
        assert run.validate().metrics["valid/loss"] == best.value == pytest.approx(loss)
    assert_same_weights(model, own)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_average_with_buffers_resumes(tmp_path, dtype):
    def loss_fn(model, batch):
        return classify(model, (batch[0].to(dtype), batch[1]))

    for name, steps in (("parts", 2), ("parts", 5), ("whole", 5)):
        run = run_of(network().to(dtype), None, tmp_path / name, loss_fn, ema=0.9)
        run.fit(steps=steps, validate=OFTEN)
    compare.assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_the_best_of_a_shared_model_has_the_buffers_that_were_validated():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), network())
    learners = {
        name: treadle.torch.Learner(
            model, torch.optim.SGD(part.parameters(), 0.3), classify, ema=ema
        )
        for name, part, ema in zip("ab", model, (0.9, None), strict=True)
    }
    data = treadle.Batches((X, Y), 8)
    run = treadle.Run(treadle.Alternate(learners), data, data, sinks=[])
    best = run.fit(steps=3, best=treadle.minimize("valid/a/loss")).best
    with run.best_weights():
        assert run.validate().metrics["valid/a/loss"] == best.value


def linear():
    torch.manual_seed(0)
    return nn.Linear(4, 2)


def schedule_free_loop(steps):
    optimizer = ScheduleFree(model := linear())
    optimizer.train()
    for _ in range(steps):
        model.zero_grad()
        classify(model, (X, Y)).value.backward()
        optimizer.step()
    training = copy.deepcopy(model)
    optimizer.eval()
    return training, model


def test_a_schedule_free_run_is_a_plain_loops_however_often_it_validates_and_resumes(tmp_path):
    for steps in (1, 4, 9):
        run = run_of(model := linear(), ScheduleFree(model), tmp_path)
        run.validate()
        best = treadle.minimize("valid/loss")
        result = run.fit(steps=steps, validate=OFTEN, checkpoint=OFTEN, best=best)
    training, evaluated = schedule_free_loop(9)
    assert result.metrics["valid/loss"] == pytest.approx(classify(evaluated, (X, Y)).value.item())
    assert compare.newest_weights(tmp_path)["weight"].equal(evaluated.weight)
    for block in (run.averaged_weights, run.best_weights):
        with block():
            assert_same_weights(model, evaluated)
        assert_same_weights(model, training)


def test_an_optimizer_that_the_script_left_in_evaluation_mode_stays_and_resumes_so(tmp_path):
    run = run_of(model := linear(), optimizer := ScheduleFree(model), tmp_path)
    run.train(4)
    optimizer.eval()
    run.validate()
    run.checkpoint()
    assert_same_weights(model, schedule_free_loop(4)[1])
    run.train(2)
    run_of(resumed := linear(), ScheduleFree(resumed), tmp_path).train(2)
    assert_same_weights(resumed, model)


class Merging(nn.Linear):
    """Adds an adapter to its weight for evaluation, and takes it off again."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += -100.0 if mode else 100.0
        return super().train(mode)


def embedded(model, batch):
    return classify(model, (batch[1][:, None], batch[1]))


@pytest.mark.parametrize(
    ("make", "loss_fn"),
    [
        (lambda: Merging(4, 2), classify),
        (lambda: nn.Sequential(nn.Embedding(2, 2, max_norm=0.1), nn.Flatten()), embedded),
        (lambda: nn.EmbeddingBag(2, 2, max_norm=0.1), embedded),
    ],
)
def test_what_a_layer_does_to_its_own_weights_in_a_validation_is_undone(make, loss_fn):
    run = run_of(model := make(), loss_fn=loss_fn)
    run.train(1)
    before = copy.deepcopy(model)
    run.validate()
    assert_same_weights(model, before)


@pytest.mark.parametrize("ema", [None, 0.9])
@pytest.mark.parametrize(
    "adapt",
    [
        lambda layer: layer.bias.add_(1),
        lambda layer: layer.bias.data.mul_(0.5),
        lambda layer: setattr(layer, "bias", nn.Parameter(layer.bias + 1)),
    ],
)
def test_a_validation_that_changes_a_parameter_is_refused_and_never_saved(tmp_path, adapt, ema):
    def eval_fn(model, batch):
        adapt(model[4])
        return classify(model, batch)

    run = run_of(network(), directory=tmp_path, eval_fn=eval_fn, ema=ema)
    with pytest.raises(treadle.UsageError, match=r"'valid' changed the parameter 4\.bias"):
        run.fit(steps=2)
    with pytest.raises(treadle.UsageError, match=r"changed 4\.bias"):
        run.checkpoint()
    assert compare.saved_steps(tmp_path) == []

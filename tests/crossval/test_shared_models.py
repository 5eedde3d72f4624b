"""Models and optimizers that are made outside the fold."""

import copy
import functools
import types

import numpy as np
import pytest
import torch
from sklearn.linear_model import SGDRegressor
from torch import nn

import treadle
import treadle.torch

X = torch.linspace(-1, 1, 12).reshape(6, 2)
SPLITS = [(np.delete(np.arange(6), np.s_[i::3]), np.arange(i, 6, 3)) for i in range(3)]


def loss_fn(model, x):
    return (model(x) - 1).square().mean()


def make_parts():
    treadle.seed(0)
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def learner_of(model, optimizer, scheduler=None):
    return treadle.torch.Learner(model, optimizer, loss_fn, scheduler=scheduler)


def trained(learner, fold):
    data = treadle.Batches(X[fold.train], 4)
    run = treadle.Run(learner, data, directory=fold.directory, sinks=[])
    run.fit(epochs=2)
    return run.evaluate(treadle.Batches(X[fold.test], 2))


def by_hand(model, optimizer, scheduler, fold):
    for _ in range(2):
        loss_fn(model, X[fold.train]).backward()
        optimizer.step()
        scheduler.step()
    return {"test/loss": loss_fn(model.eval(), X[fold.test])}


def losses(train_fold, directory, **options):
    result = treadle.cross_validate(train_fold, SPLITS, directory=directory, **options)
    return [fold["test/loss"] for fold in result.folds]


def with_new_head(model, _optimizer, _scheduler, fold):
    model[0].requires_grad_(fold.index > 0)
    model.append(nn.LazyLinear(1))(X)
    return trained(learner_of(model, torch.optim.SGD(model.parameters(), 0.1)), fold)


WAYS = {
    "run": lambda *parts: trained(learner_of(*parts[:3]), parts[3]),
    "plain loop": by_hand,
    "new head": with_new_head,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_fold_gets_what_was_made_outside_as_the_first_did(tmp_path, way):
    train, held = WAYS[way], types.SimpleNamespace(by_name={"parts": make_parts()})
    pristine = copy.deepcopy(held.by_name["parts"])

    def anew(fold):
        parts = make_parts()
        treadle.seed(fold.seed)
        return train(*parts, fold)

    got = losses(lambda fold: train(*held.by_name["parts"], fold), tmp_path / "shared")
    assert got == losses(anew, tmp_path / "anew")
    torch.testing.assert_close(held.by_name["parts"][0].state_dict(), pristine[0].state_dict())


def trained_anew(fold):
    parts = make_parts()
    treadle.seed(fold.seed)
    return trained(learner_of(*parts), fold)


def test_a_learner_made_outside_starts_every_fold_afresh(tmp_path):
    expected = losses(trained_anew, tmp_path / "anew")
    assert losses(functools.partial(trained, learner_of(*make_parts())), tmp_path) == expected


def test_workers_and_a_resumed_experiment_give_the_same(tmp_path):
    parts, failing = make_parts(), [1]

    def train_fold(fold):
        result = trained(learner_of(*parts), fold)
        if fold.index in failing:
            raise ConnectionError
        return result

    with pytest.raises(ConnectionError):
        losses(train_fold, tmp_path / "resumed")
    failing.clear()
    expected = losses(trained_anew, tmp_path / "anew")
    assert losses(train_fold, tmp_path / "resumed") == expected
    assert losses(train_fold, tmp_path / "workers", jobs=2) == expected


def test_loose_weights_estimators_and_generators_are_put_back_and_lists_are_not(tmp_path):
    weight, estimator = torch.zeros((), requires_grad=True), SGDRegressor()
    generators, seen = (np.random.default_rng(0), torch.Generator()), []

    def train_fold(fold):
        (weight - 1).square().backward()
        weight.data -= weight.grad
        estimator.partial_fit(np.ones((2, 1)), np.ones(2))
        draws = generators[0].random(), torch.rand((), generator=generators[1]).item()
        seen.append((weight.item(), estimator.t_, *draws))
        return {"weight": weight}

    assert treadle.cross_validate(train_fold, SPLITS, directory=tmp_path).mean["weight"] == 2
    assert seen == [(2, 3, *seen[0][2:])] * 3


@pytest.mark.parametrize("copied_bytes", [0, 1 << 30])
def test_folds_may_share_a_frozen_backbone_and_keep_their_models(
    tmp_path, monkeypatch, copied_bytes
):
    monkeypatch.setattr("treadle.crossval.shared._MOST_FROZEN_BYTES", copied_bytes)
    backbone, models = nn.Linear(2, 3).requires_grad_(False), []
    backbone.register_buffer("positions", torch.zeros(1).expand(3))

    def train_fold(fold):
        models.append(model := nn.Sequential(backbone, nn.Linear(3, 1)))
        return trained(learner_of(model, torch.optim.SGD(model[1].parameters(), 0.1)), fold)

    got = losses(train_fold, tmp_path)
    kept = [loss_fn(model, X[test]).item() for model, (_, test) in zip(models, SPLITS, strict=True)]
    assert got == pytest.approx(kept)


def test_a_function_may_reset_the_shared_model_itself(tmp_path):
    def train(model, fold):
        treadle.seed(fold.seed)
        model.reset_parameters()
        return trained(learner_of(model, torch.optim.SGD(model.parameters(), 0.1)), fold)

    expected = losses(lambda fold: train(nn.Linear(2, 1), fold), tmp_path / "anew")
    assert losses(functools.partial(train, nn.Linear(2, 1)), tmp_path) == expected


@pytest.mark.parametrize("kind", ["cached", "too large"])
def test_training_shared_weights_that_have_no_copy_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("treadle.crossval.shared._MOST_FROZEN_BYTES", 0)
    load = functools.cache(lambda: nn.Linear(2, 1).requires_grad_(False))
    if kind == "too large":
        load()

    def train_fold(fold):
        model = load().requires_grad_()
        return trained(learner_of(model, torch.optim.SGD(model.parameters(), 0.1)), fold)

    index = int(kind == "cached")
    with pytest.raises(treadle.UsageError, match=f"Fold {index} changed .* train_fold.load"):
        losses(train_fold, tmp_path)
    assert len([*tmp_path.glob("*/fold-result.npz")]) == index


def test_a_jax_learner_made_outside_starts_every_fold_afresh(tmp_path):
    import optax

    import treadle.jax

    def halve_the_gap(params, batch, key):
        return (params["w"] - 1) ** 2

    learner = treadle.jax.Learner({"w": np.float32(0)}, optax.sgd(0.25), halve_the_gap)

    def train_fold(fold):
        treadle.Run(learner, treadle.Batches(fold.train, 4), sinks=[]).train(1)
        return {"test/loss": learner.params["w"]}

    assert losses(train_fold, tmp_path) == [0.5] * 3


def test_an_object_with_a_state_dict_is_put_back_with_its_helpers(tmp_path):
    class Total:
        __slots__ = ("value",)

    class Counter:
        def __init__(self):
            self.total = Total()
            self.total.value = 0

        def load_state_dict(self, state):
            self.total.value = state["value"]

    counter = Counter()

    def train_fold(fold):
        counter.total.value += len(fold.train)
        return {"test/loss": counter.total.value}

    assert losses(train_fold, tmp_path) == [4] * 3

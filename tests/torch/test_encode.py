"""Losses over a whole batch, against a loop that keeps every micro-batch's activations."""

import copy
import weakref
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import treadle
import treadle.torch

from tests.support.towers import (
    Towers,
    X,
    Y,
    assert_same_state,
    contrastive,
    encode,
    losses_of,
    plain_loop,
    run_of,
    valid_loss,
)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("micro", [1, 2, 5, 12])
def test_training_and_validation_are_those_of_the_whole_batch(micro, exact):
    run, expected = run_of(model := Towers(), micro, exact=exact), Towers()
    assert losses_of(run) == pytest.approx(plain_loop(expected, 12), rel=1e-5)
    assert_same_state(model, expected)
    metrics = run.validate().metrics
    assert metrics["valid/loss"] == pytest.approx(valid_loss(expected), rel=1e-5)
    assert metrics["valid/samples"] == 12


class Warming(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Lazy(nn.Module):
    def __init__(self):
        super().__init__()
        self.ready, self.table = False, None

    def forward(self, x):
        if not self.ready:
            self.ready, self.table = True, torch.arange(x.shape[1])
        return x + self.table


def test_dropout_buffers_counters_and_what_is_logged_count_once():
    seeds, teacher = [], nn.BatchNorm1d(4, affine=False)

    def logging(model, batch):
        seeds.append(torch.initial_seed())
        treadle.log("rows", treadle.Sum(len(batch[0])))
        treadle.log("size", len(batch[0]))
        return model(batch[0].mul_(2), teacher(batch[1]))

    def seeded(model, batch):
        torch.manual_seed(seeds.pop(0))
        return model(batch[0] * 2, nn.functional.batch_norm(batch[1], None, None, training=True))

    model = Towers(nn.Dropout(0.5), nn.BatchNorm1d(6), Warming(), Lazy())
    expected = copy.deepcopy(model)
    with treadle.aggregate() as seen:
        metrics = run_of(model, 5, encode=logging).train(1).metrics
    assert metrics["train/loss"] == pytest.approx(*plain_loop(expected, 5, 1, encode=seeded))
    assert_same_state(model, expected)
    assert model.left[3].calls == teacher.num_batches_tracked == 3
    assert metrics["train/rows"] == seen["rows"] == 12
    assert metrics["train/size"] == pytest.approx((25 + 25 + 4) / 12)


@pytest.mark.parametrize("exact", [False, True])
def test_a_queue_and_a_random_number_in_the_loss_do_not_follow_the_micro_batches(exact):
    def queued(model, encoded):
        loss = contrastive(model, encoded) + (encoded["left"] @ model.queue.clone().T).mean()
        model.queue.add_(encoded["right"].detach())
        return loss * torch.rand(())

    models = [Towers(), Towers()]
    for model, micro in zip(models, (3, 12), strict=True):
        model.register_buffer("queue", torch.zeros(12, 3))
        run_of(model, micro, queued, exact=exact).train(3)
    assert_same_state(*models)


def test_only_one_micro_batch_has_activations_at_a_time():
    alive, most = weakref.WeakSet(), []

    class Saved:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    def watched(model, batch):
        most.append(len(alive))
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            return model(*batch)

    run_of(Towers(), 3, encode=watched).train(1)
    assert most == [0] * 8


class Pair(NamedTuple):
    views: list
    names: list


@pytest.mark.parametrize("micro", [1, 2, 5])
def test_any_tree_arrives_in_data_order(micro):
    def tree(model, batch):
        z, ids = model.left(X[batch]), batch.tolist()
        return {
            "pair": Pair([z, 2 * z], [f"n{i}" for i in ids]),
            "ids": (batch, np.array([*map(str, ids)]), None, "constant"),
            "ragged": [row.repeat(i + 1) for i, row in zip(ids, z, strict=True)],
            "scale": model.scale[0].exp(),
        }

    def loss_fn(model, encoded):
        assert encoded["pair"].names == [f"n{i}" for i in range(12)]
        ids, texts, *constants = encoded["ids"]
        assert ids.tolist() == [*map(int, texts)] == [*range(12)]
        assert constants == [None, "constant"]
        first, second = encoded["pair"].views
        return (first @ second.T).sin().mean() * encoded["scale"] + torch.cat(
            encoded["ragged"]
        ).std()

    model, expected = Towers(), Towers()
    loss_fn(expected, tree(expected, torch.arange(12))).backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    learner = treadle.torch.Learner(model, optimizer, loss_fn, encode=tree)
    data = treadle.Batches(np.arange(12), 12, micro_batch_size=micro, shuffle=False)
    treadle.Run(learner, data, sinks=[]).train(1)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, expected)))


def test_a_loss_has_metrics_and_a_weight_and_of_weight_0_is_skipped():
    def loss_fn(model, encoded):
        rows = len(encoded["left"])
        return treadle.Loss(
            contrastive(model, encoded), weight=weights.pop(0), metrics={"rows": rows}
        )

    weights, expected = [3, 0, 1, 3], Towers()
    run = run_of(model := Towers(), 5, loss_fn)
    first, second = run.train(2).per_step
    assert (first["train/rows"], first["train/skipped"], second["train/skipped"]) == (12, 0, 1)
    plain_loop(expected, 12, 1)
    assert_same_state(model, expected)
    assert run.validate().metrics["valid/rows"] == (7 + 3 * 5) / 4


def test_evaluating_functions_get_whole_batches_also_under_alternate_and_of_tokens():
    def sizes(model, encoded):
        return {"sizes": treadle.Collect(torch.tensor([len(encoded["left"])]))}

    run = run_of(model := Towers(), 5, eval_fn=sizes)
    assert run.validate().metrics["valid/sizes"].tolist() == [7, 5]
    tokens = treadle.TokenBatches((X, Y), [1] * 12, 2, accumulate=4)
    assert run.evaluate(tokens, fn=sizes)["test/sizes"].tolist() == [8, 4]

    def learner(loss_fn, **options):
        return treadle.torch.Learner(model, torch.optim.SGD(model.parameters()), loss_fn, **options)

    rows = learner(lambda model, batch: model.scale * 0 + len(batch[0]))
    both = treadle.Alternate({"whole": learner(contrastive, encode=encode), "apart": rows})
    data = treadle.Batches((X, Y), 7, micro_batch_size=1)
    metrics = treadle.Run(both, data, data, sinks=[]).validate().metrics
    assert metrics["valid/whole/loss"] == pytest.approx(valid_loss(model), rel=1e-5)
    assert metrics["valid/apart/loss"] == 1


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
def test_the_gradient_under_autocast_is_a_plain_loop_s(precision):
    model, expected = Towers(), Towers()
    with torch.autocast("cpu", precision):
        loss = contrastive(expected, expected(X, Y))
    loss.backward()
    run = run_of(model, 4, precision=precision)
    while run.train(1).metrics["train/skipped"]:
        assert run.step < 10
    gradients = ([p.grad for p in m.parameters()] for m in (model, expected))
    torch.testing.assert_close(*gradients, rtol=0.05, atol=0.02)


def test_a_closure_a_compiled_model_and_diagnostics_see_the_whole_batch():
    model, expected = Towers(), Towers()
    plain = torch.optim.LBFGS(expected.parameters(), 0.1, max_iter=3)

    def closure():
        plain.zero_grad()
        (loss := contrastive(expected, expected(X, Y))).backward()
        return loss

    plain.step(closure)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)
    options = {"compile": {"backend": "aot_eager"}, "diagnostics": treadle.Diagnostics(every=1)}
    metrics = run_of(model, 4, optimizer=optimizer, closure=True, **options).train(1).per_step[0]
    assert_same_state(model, expected, rtol=1e-3, atol=1e-4)
    assert not [name for name in metrics if "noise" in name]


def test_a_resumed_run_ends_with_the_same_bits(tmp_path):
    def fitted(directory, steps):
        model = Towers(nn.Dropout(0.5), nn.BatchNorm1d(6))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        learner = treadle.torch.Learner(model, optimizer, contrastive, encode=encode)
        data = treadle.Batches((X, Y), 8, micro_batch_size=2)
        treadle.Run(learner, data, data, directory=tmp_path / directory, sinks=[]).fit(steps=steps)
        return model

    fitted("parts", 1)
    assert_same_state(fitted("parts", 4), fitted("whole", 4), rtol=0, atol=0)


def _entropy(shape):
    return torch.from_numpy(np.random.default_rng().random(shape, np.float32))


def _moves_a_teacher(model, batch):
    model.right.requires_grad_(False).weight.data.mul_(1 - 1e-6)
    return model(*batch)


def _calls_backward(model, batch):
    model.left(batch[0]).sum().backward()
    return model(*batch)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (
            lambda m, b: {"z": m.left(b[0]).mean()},
            r"encoded\['z'\] has the shape \(\).* per sample",
        ),
        (lambda m, b: m.left(torch.cat(b)), r"shape \(10, 3\) for a micro-batch of 5"),
        (lambda m, b: m.left(b[0])[:, : len(b[0])], r"\(5, 3\) in one .* \(2, 2\) .* Pad"),
        (lambda m, b: {"n": len(b[0])}, r"encoded\['n'\] is 5 in one micro-batch and 2"),
        (lambda m, b: {len(b[0]): b[0]}, r"a dict of \[5\] in one micro-batch and a dict of \[2\]"),
        (lambda m, b: m(b[0] + _entropy(b[0].shape), b[1]), "second"),
        (_moves_a_teacher, r"changes model\.right\.weight both times"),
        (_calls_backward, "encode calls backward"),
        (lambda batch: batch, r"def encode\(model, batch\)"),
    ],
)
def test_what_has_no_right_gradient_is_refused_before_a_weight_moves(fn, message):
    model = Towers()
    with pytest.raises(treadle.UsageError, match=message):
        run_of(model, 5, encode=fn).train(1)
    assert_same_state(model.left, Towers().left)

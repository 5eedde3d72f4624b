import copy
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler

import treadle
import treadle.torch

from tests.support import compare
from tests.support.models import Augmented, classify, network, noisy, one_variable, squared_error


def token_loss(model, batch):
    x, mask = batch
    return treadle.Loss((model(x).squeeze(-1) ** 2 * mask).sum() / mask.sum(), weight=mask.sum())


def token_run(lengths, batch_size, micro_batch_size, **options):
    torch.manual_seed(0)
    model, x = nn.Linear(3, 1), torch.randn(len(lengths), 100, 3)
    mask = (torch.arange(100) < torch.tensor(lengths)[:, None]).float()
    data = treadle.Batches((x, mask), batch_size, micro_batch_size=micro_batch_size, shuffle=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    learner = treadle.torch.Learner(model, optimizer, token_loss, **options)
    return treadle.Run(learner, data, data, sinks=[]), model, (x, mask)


@pytest.mark.parametrize("lengths", [[1, 100], [0, 7, 100], [5, 90, 1, 33, 60, 2]])
def test_accumulating_gives_the_gradient_of_one_large_batch(lengths):
    run, model, (x, mask) = token_run(lengths, batch_size=4, micro_batch_size=1)
    expected = copy.deepcopy(model)
    for start in range(0, len(lengths), 4):
        reported = run.train(1).metrics["train/loss"]
        expected.zero_grad()
        loss = token_loss(expected, (x[start : start + 4], mask[start : start + 4])).value
        loss.backward()
        torch.optim.SGD(expected.parameters(), 0.1).step()
        assert reported == pytest.approx(loss.item())
        torch.testing.assert_close(model.weight.grad, expected.weight.grad)
    assert run.validate().metrics["valid/loss"] == pytest.approx(
        token_loss(expected, (x, mask)).value.item()
    )


@pytest.mark.parametrize("micro_batch_size", [1, 2])
def test_a_step_of_weight_0_is_skipped(micro_batch_size):
    run, model, _ = token_run([0, 0], 2, micro_batch_size, skip=())
    before = copy.deepcopy(model)
    assert run.train(1).metrics["train/skipped"] == 1
    compare.assert_same_weights(model, before)


def test_accumulating_is_one_step_and_one_scheduler_step():
    def schedule(optimizer):
        return {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5)}

    data = treadle.Batches((torch.ones(64, 1), torch.ones(64, 1)), 16, micro_batch_size=4)
    reply = one_variable(train=data, learner=schedule)[0].train(3)
    assert [each["train/lr"] for each in reply.per_step] == [0.001, 0.0005, 0.00025]
    assert reply.metrics["train/samples"] == 48


def test_clipping_reports_the_norm_before_it_and_how_often_it_bites():
    run, model = one_variable(lr=0.25, learner={"clip_norm": 1.6})
    first = run.train(1).metrics
    assert (first["train/grad_norm"], first["train/clipped"]) == (2, 100)
    assert model.weight.item() == pytest.approx(0.25 * 2 * 1.6 / (2 + 1e-6), rel=2e-7)
    assert run.train(1).metrics["train/clipped"] == 0
    assert (
        one_variable(lr=0.25, learner={"clip_norm": 1.6})[0].train(4).metrics["train/clipped"] == 25
    )


def failing(kind, steps):
    """A loss that fails in these calls, counted from 1, after the buffers have moved."""
    calls = iter(range(1, 10**6))

    def loss_fn(model, batch):
        loss = classify(model, batch).value
        if not model.training or next(calls) not in steps:
            return loss
        return loss * math.nan if kind == "nonfinite" else loss + torch.empty(2**60).sum()

    return loss_fn


@pytest.mark.parametrize("kind", ["nonfinite", "out_of_memory"])
def test_a_skipped_step_changes_nothing_but_the_position_and_the_schedule(tmp_path, kind):
    def options(optimizer):
        return {"skip": [kind], "ema": 0.5, "scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5)}

    run, _ = noisy(tmp_path, loss_fn=failing(kind, [2]), learner=options)
    run.execute([treadle.Train(1), treadle.Checkpoint()] * 2)
    reply = run.train(1)
    before, after = compare.checkpoints(tmp_path)
    for name in ("model.safetensors", "state.safetensors"):
        assert (before / name).read_bytes() == (after / name).read_bytes()
    assert [row["train/skipped"] for row in treadle.history(tmp_path)] == [0, 1, 0]
    assert (reply.step, reply.metrics["train/lr"]) == (3, 0.0025)


def test_a_skipped_step_stays_out_of_the_means():
    run, _ = noisy(loss_fn=failing("nonfinite", [1]))
    reply = run.train(3)
    losses = [each["train/loss"] for each in reply.per_step]
    assert math.isnan(losses[0]) and reply.metrics["train/skipped"] == 1
    assert reply.metrics["train/loss"] == pytest.approx(sum(losses[1:]) / 2)
    assert run.totals["loss"] == sum(losses[1:])


@pytest.mark.parametrize("kind", ["nonfinite", "out_of_memory"])
def test_a_failure_that_is_not_listed_names_its_step_and_samples(tmp_path, kind):
    run, _ = noisy(tmp_path, loss_fn=failing(kind, [3]), learner={"skip": ()})
    with pytest.raises(treadle.StepError, match=f"Step 3 .*'{kind}'") as caught:
        run.fit(steps=5, checkpoint=treadle.every(steps=1))
    assert str(run.samples(3)[0]) in str(caught.value)
    assert compare.saved_steps(tmp_path) == [1, 2]


def test_many_skipped_steps_in_a_row_are_an_error():
    run, _ = noisy(loss_fn=failing("nonfinite", set(range(1, 99)) - {20}))
    with pytest.raises(treadle.StepError, match="25 updates in a row.*step 45"):
        run.fit(steps=99)


def test_a_huge_but_finite_gradient_is_not_skipped():
    model = nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    learner = treadle.torch.Learner(model, optimizer, lambda m, x: m(x).sum(), clip_norm=1)
    reply = treadle.Run(learner, treadle.Batches(torch.full((1, 2), 1e30), 1), sinks=[]).train(1)
    assert reply.metrics["train/grad_norm"] == pytest.approx(2**0.5 * 1e30)
    assert model.weight.grad.norm().item() == pytest.approx(1)


def test_fp16_lowers_its_scale_after_an_overflow_and_resumes_with_it(tmp_path):
    for directory, steps in (("parts", 1), ("parts", 6), ("whole", 6)):
        run, model = one_variable(directory=tmp_path / directory, learner={"precision": "fp16"})
        run.fit(steps=steps, validate=None)
    rows = compare.rows(tmp_path / "whole")
    # The gradient is 2, and the largest fp16 number is 65504.
    assert [row["train/loss_scale"] for row in rows] == [65536, 32768] + [16384] * 4
    assert [row["train/skipped"] for row in rows] == [1, 1, 0, 0, 0, 0]
    assert model.weight.item() == pytest.approx(1 - 0.998**4, rel=1e-2)
    compare.assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_the_average_is_what_is_validated_and_kept_as_best(tmp_path):
    run, model = one_variable(lr=0.05, directory=tmp_path, learner={"ema": 0.75})
    best = run.fit(steps=5, best=treadle.minimize("valid/loss")).best
    average = 0
    for step in range(1, 6):
        average = 0.75 * average + 0.25 * (1 - 0.9**step)
    assert best.value == pytest.approx((1 - average) ** 2)
    assert load_file(best.path / "model.safetensors")["weight"].item() == pytest.approx(average)
    run.train(5)
    with run.best_weights():
        assert model.weight.item() == pytest.approx(average)
        assert run.validate().metrics["valid/loss"] == best.value
    assert model.weight.item() == pytest.approx(1 - 0.9**10)


def test_validation_is_in_evaluation_mode_without_gradients_and_puts_modes_back():
    seen = []

    def eval_fn(model, batch):
        seen.append((any(m.training for m in model.modules()), torch.is_grad_enabled()))

    model = network()
    model[1].eval()
    noisy(model=model, learner={"eval_fn": eval_fn})[0].fit(steps=1)
    assert set(seen) == {(False, False)}
    assert [module.training for module in model] == [True, False, True, True, True]


def test_a_model_wholly_in_evaluation_mode_is_switched_to_training():
    run, model = noisy(model=network().eval())
    model.eval()
    with torch.no_grad():
        run.train(1)
    assert model[1].num_batches_tracked == 1


def adversaries(directory, seen):
    torch.manual_seed(0)
    critic, generator = network(), nn.Linear(4, 4)

    def judge(model, batch):
        seen.append(torch.rand(1).item())
        return critic(generator(batch[0])).square().mean()

    def learner(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        return treadle.torch.Learner(model, optimizer, judge, scheduler=scheduler)

    both = treadle.Alternate({"d": learner(critic), "g": learner(generator)}, repeat={"d": 2})
    data = treadle.Batches(Augmented(), 6)
    return treadle.Run(both, data, data, directory=directory, sinks=[])


def test_alternating_is_one_step_with_seeds_and_metrics_for_each():
    seen = []
    reply = adversaries(None, seen).train(2)
    assert len(set(seen)) == len(seen) == 6
    assert [(each["train/d/lr"], each["train/g/lr"]) for each in reply.per_step] == [
        (0.01, 0.01),
        (0.005, 0.005),
    ]
    assert reply.metrics["train/samples"] == 12 and "train/g/loss" in reply.metrics


def test_alternating_resumes_and_is_not_changed_by_validation(tmp_path):
    for steps in (3, 7):
        adversaries(tmp_path / "parts", []).fit(steps=steps, best=treadle.minimize("valid/g/loss"))
    adversaries(tmp_path / "whole", []).fit(steps=7, validate=None)
    parts, whole = (compare.checkpoints(tmp_path / name)[-1] for name in ("parts", "whole"))
    assert (parts / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert "d.1.running_mean" in load_file(parts / "model.safetensors")


def test_a_plain_function_is_a_learner(tmp_path):
    def fit(steps):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)

        def update(batch):
            optimizer.zero_grad()
            (loss := squared_error(model, batch)).backward()
            optimizer.step()
            return {"loss": loss}

        data = treadle.Batches((torch.ones(64, 1), torch.ones(64, 1)), 4)
        with pytest.raises(RuntimeError, match="eval_fn="):
            treadle.Run(update, data, data, sinks=[]).validate()
        learner = treadle.Function(update, eval_fn=lambda batch: squared_error(model, batch))
        run = treadle.Run(learner, data, data, directory=tmp_path, sinks=[])
        run.track("model", model)
        return run.fit(steps=steps).metrics

    fit(40)
    assert fit(100)["valid/loss"] == pytest.approx(0.998**200, abs=1e-6)


def test_under_fp16_accumulating_tokens_needs_no_smaller_scale():
    scales = [
        token_run([100] * 4, 4, size, precision="fp16")[0].train(12).metrics["train/loss_scale"]
        for size in (4, 1)
    ]
    assert scales[1] >= scales[0] / 2

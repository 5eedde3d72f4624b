"""An optimizer is called as a plain loop calls it."""

import copy
import functools
import random

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import treadle
import treadle.torch

from tests.support.compare import assert_close_runs, assert_same_weights
from tests.support.models import points, squared_error


def regression(dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 37), nn.Tanh(), nn.Linear(37, 3)).to(dtype)
    x = points(8)[0].to(dtype)
    return model, (x, x[:, :3].sin())


def make_run(model, optimizer, data, loss_fn=squared_error, **options):
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **options)
    return treadle.Run(learner, treadle.Batches(data, 8, shuffle=False), sinks=[])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adam_gives_a_plain_loops_bits(dtype):
    (ours, data), (plain, _) = regression(dtype), regression(dtype)
    make_run(ours, torch.optim.AdamW(ours.parameters()), data).train(20)
    optimizer = torch.optim.AdamW(plain.parameters())
    for _ in range(20):
        optimizer.zero_grad()
        squared_error(plain, data).backward()
        optimizer.step()
    assert_same_weights(ours, plain)


@pytest.mark.parametrize("way", ["hook", "global hook", "object", "wrapper", "class"])
def test_code_added_to_an_optimizer_runs_with_the_seeds_of_the_update(way, monkeypatch, request):
    drawn = []

    def draws(micro_batch_size):
        model, data = regression()
        optimizer = torch.optim.Adam(model.parameters())
        if way == "hook":
            optimizer.register_step_post_hook(lambda *_: drawn.append(random.random()))
        elif way == "object":
            optimizer.step = lambda: drawn.append(random.random())
        elif way == "wrapper":
            torch.optim.lr_scheduler.ConstantLR(optimizer)
            optimizer.step = functools.wraps(optimizer.step)(lambda: drawn.append(random.random()))
        learner = treadle.torch.Learner(model, optimizer, squared_error)
        batches = treadle.Batches(data, 8, micro_batch_size=micro_batch_size)
        treadle.Run(learner, batches, sinks=[]).train(2)

    if way == "global hook":
        register = register_optimizer_step_pre_hook
        request.addfinalizer(register(lambda *_: drawn.append(random.random())).remove)
    elif way == "class":
        torch.optim.Adam(regression()[0].parameters())
        plain = torch.optim.Adam.step

        @functools.wraps(plain)
        def step(self):
            drawn.append(random.random())

        monkeypatch.setattr(torch.optim.Adam, "step", step)
    draws(8)
    draws(2)
    assert len(drawn) == 4 and drawn[:2] == drawn[2:]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("share", [0.5, 0.94, 0.96, 0.999, 1.01])
def test_a_gradient_near_the_limit_is_clipped_as_in_a_plain_loop(dtype, share):
    (model, data), (twin, _) = regression(dtype), regression(dtype)
    squared_error(twin, data).backward()
    limit = nn.utils.get_total_norm([p.grad for p in twin.parameters()]).item() / share
    nn.utils.clip_grad_norm_(twin.parameters(), limit)
    make_run(model, torch.optim.SGD(model.parameters()), data, clip_norm=limit).train(1)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert ours.grad.equal(theirs.grad)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip_norm", [None, 0.5])
def test_clip_value_limits_each_element_as_in_a_plain_loop(fused, clip_norm):
    (ours, data), (plain, _) = regression(), regression()
    optimizer, own = (torch.optim.SGD(m.parameters(), 0.1, fused=fused) for m in (ours, plain))
    make_run(ours, optimizer, data, clip_value=0.02, clip_norm=clip_norm).train(3)
    for _ in range(3):
        own.zero_grad()
        squared_error(plain, data).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(plain.parameters(), clip_norm)
        nn.utils.clip_grad_value_(plain.parameters(), 0.02)
        own.step()
    assert_same_weights(ours, plain)
    assert ours[2].weight.grad.abs().max() == 0.02


def test_clip_value_limits_the_sum_of_a_sparse_gradient():
    model = nn.Embedding(2, 1, sparse=True, _weight=torch.zeros(2, 1))
    optimizer, rows = torch.optim.SGD(model.parameters(), 1), torch.tensor([0] * 7 + [1])
    make_run(model, optimizer, rows, lambda model, rows: model(rows).sum(), clip_value=2).train(1)
    assert model.weight.flatten().tolist() == [-2, -1]


def test_a_fused_optimizers_hook_does_not_run_in_a_skipped_step():
    (model, (x, y)), calls = regression(), []
    optimizer = torch.optim.SGD(model.parameters(), fused=True)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    make_run(model, optimizer, (torch.cat([x, x * torch.nan]), torch.cat([y, y]))).train(4)
    assert len(calls) == 2


@pytest.mark.parametrize("outputs", [3, 1])
def test_a_layer_replaced_after_the_optimizer_was_made_is_refused_before_a_weight_moves(outputs):
    model, (x, y) = regression()
    optimizer = torch.optim.SGD(model.parameters())
    model[2] = nn.Linear(37, outputs)
    before = copy.deepcopy(model)
    with pytest.raises(treadle.UsageError, match=r"2\.weight, 2\.bias.*optimizer last"):
        make_run(model, optimizer, (x, y[:, :outputs])).train(1)
    assert_same_weights(model, before)


def test_a_layer_that_a_handler_replaces_is_refused_at_the_next_step():
    model, data = regression()
    run = make_run(model, torch.optim.SGD(model.parameters()), data)
    run.on("step", once=2)(lambda run: model.__setitem__(2, nn.Linear(37, 3)))
    with pytest.raises(treadle.UsageError, match=r"2\.weight"):
        run.train(4)
    assert run.step == 2


def test_a_head_left_out_and_parameters_outside_the_model_are_no_replaced_layer():
    model, data = regression()
    probe, unused = nn.Linear(3, 3), nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([*model[0].parameters(), *probe.parameters(), unused])
    head, before = model[2].weight.clone(), probe.weight.clone()
    make_run(model, optimizer, data, lambda model, batch: probe(model(batch[0])).sum()).train(2)
    assert model[2].weight.equal(head) and not probe.weight.equal(before)


@pytest.mark.parametrize("stop", [2, 3, 5])
@pytest.mark.parametrize("by_handler", [False, True])
def test_a_group_that_the_script_adds_resumes_to_the_bit(tmp_path, stop, by_handler):
    def script(directory, steps):
        model, data = regression()
        optimizer = torch.optim.Adam(model[2].parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        learner = treadle.torch.Learner(model, optimizer, squared_error, scheduler=scheduler)
        run = treadle.Run(learner, treadle.Batches(data, 4), directory=directory, sinks=[])

        def add(run):
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.1})
            if not by_handler:
                scheduler.lr_lambdas.append(lambda step: 0.5**step)

        if by_handler:
            run.on("step", once=3)(add)
        run.fit(steps=min(3, steps))
        if steps > 3:
            if not by_handler:
                add(run)
            run.fit(steps=steps)
        return model

    script(tmp_path, stop)
    assert_same_weights(script(tmp_path, 8), script(None, 8))


def test_a_group_that_the_script_holds_is_still_the_optimizers_after_a_resume(tmp_path):
    for steps in (1, 3):
        model, data = regression()
        optimizer = torch.optim.SGD(model.parameters(), 1 / 8)
        (group,) = optimizer.param_groups
        learner = treadle.torch.Learner(model, optimizer, squared_error)
        run = treadle.Run(learner, treadle.Batches(data, 8), directory=tmp_path, sinks=[])
        run.on("step")(lambda run, group=group: group.update(lr=group["lr"] / 2))
        run.fit(steps=steps)
    assert [row["train/lr"] for row in treadle.history(tmp_path)] == [1 / 8, 1 / 16, 1 / 32]


def test_closures_and_evaluation_points_give_the_same_run_on_two_processes(launch, tmp_path):
    for size in (1, 2):
        launch.job(size, "unusual_optimizers.py", tmp_path / str(size))
    names = [directory.name for directory in (tmp_path / "1").iterdir()]
    assert len(names) == 4
    for name in names:
        assert_close_runs(tmp_path / "1" / name, tmp_path / "2" / name)

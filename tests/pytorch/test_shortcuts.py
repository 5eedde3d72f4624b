"""The ways in which a step is made cheaper must not show."""

import copy
import functools
import random
import sys

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import treadle
import treadle.torch

from support.compare import assert_same_weights
from support.models import points, squared_error


def regression(dtype=torch.float32):
    torch.manual_seed(0)
    # Odd sizes, so that kernels meet elements beyond their last whole vector.
    model = nn.Sequential(nn.Linear(4, 37), nn.Tanh(), nn.Linear(37, 3)).to(dtype)
    x = points(8)[0].to(dtype)
    return model, (x, x[:, :3].sin())


def make_run(model, optimizer, data, loss_fn=squared_error, **options):
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **options)
    return treadle.Run(learner, treadle.Batches(data, 8, shuffle=False), sinks=[])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize(
    "settings",
    [{}, {"weight_decay": 0.1, "amsgrad": True, "maximize": True}, {"lr": torch.tensor(0.01)}],
)
def test_adam_has_the_bits_of_its_default_form_and_keeps_its_settings(dtype, kind, settings):
    (ours, data), (plain, _) = regression(dtype), regression(dtype)
    optimizer, own = kind(ours.parameters(), **settings), kind(plain.parameters(), **settings)
    make_run(ours, optimizer, data).train(20)
    for _ in range(20):
        own.zero_grad()
        squared_error(plain, data).backward()
        own.step()
    assert_same_weights(ours, plain)
    assert optimizer.state_dict()["param_groups"] == own.state_dict()["param_groups"]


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


def test_a_mode_that_watches_backward_passes_still_sees_them():
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    model, data = regression()
    run = make_run(model, torch.optim.SGD(model.parameters()), data)
    with Watching():
        run.train(2)
    assert seen.count(torch.Tensor.backward) == 2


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


def test_the_profiler_still_sees_the_optimizer():
    model, data = regression()
    run = make_run(model, torch.optim.Adam(model.parameters()), data)
    with torch.profiler.profile() as profile:
        run.train(1)
    assert "Optimizer.step#Adam.step" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    "name", ["torch._foreach_copy_", "torch.optim.optimizer._global_optimizer_pre_hooks"]
)
def test_adam_is_not_packed_where_pytorch_lacks_a_private_name(name, monkeypatch):
    model, data = regression()
    optimizer = torch.optim.Adam(model.parameters())
    with monkeypatch.context() as patch:
        owner, _, attribute = name.rpartition(".")
        patch.delattr(sys.modules[owner], attribute)
        run = make_run(model, optimizer, data)
    run.train(3)
    assert len({s["exp_avg"].untyped_storage().data_ptr() for s in optimizer.state.values()}) == 4


def test_a_moment_that_the_script_holds_stays_the_optimizers():
    model, data = regression()
    optimizer = torch.optim.Adam(model.parameters())
    run = make_run(model, optimizer, data)
    run.train(1)
    moment = optimizer.state[model[0].bias]["exp_avg"]
    run.train(3)
    assert len({s["exp_avg"].untyped_storage().data_ptr() for s in optimizer.state.values()}) == 1
    assert optimizer.state[model[0].bias]["exp_avg"] is moment


def clear_state(model, optimizer):
    optimizer.state.clear()


def reload_state(model, optimizer):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def halve_a_moment(model, optimizer):
    optimizer.state[model[0].bias]["exp_avg"].mul_(0.5)


def step_a_part_by_hand(model, optimizer):
    model[0].bias.grad = None
    optimizer.step()


def freeze_a_layer(model, optimizer):
    model[0].requires_grad_(False)


def unfreeze_a_bias(model, optimizer):
    model[2].bias.requires_grad_(True)


def replace_a_weight(model, optimizer):
    model[0].weight.data = model[0].weight.data.T.contiguous().T / 2


def replace_a_parameter_and_keep_its_state(model, optimizer):
    old, model[0].bias = model[0].bias, nn.Parameter(model[0].bias.detach() / 2)
    optimizer.param_groups[0]["params"][1] = model[0].bias
    optimizer.state[model[0].bias] = optimizer.state.pop(old)


def replace_a_moments_data(model, optimizer):
    optimizer.state[model[0].bias]["exp_avg"].data = torch.zeros(37)


def reset_a_count_through_data(model, optimizer):
    optimizer.state[model[0].bias]["step"].data.zero_()


def tie_through_data(model, optimizer):
    model[0].bias.data = model[0].weight.data.view(-1)[5:42]


def change_settings(model, optimizer):
    optimizer.param_groups[1].update(lr=0.1, betas=(0.5, 0.9))


@pytest.mark.parametrize(
    "change",
    [
        clear_state,
        reload_state,
        halve_a_moment,
        step_a_part_by_hand,
        freeze_a_layer,
        unfreeze_a_bias,
        replace_a_weight,
        replace_a_parameter_and_keep_its_state,
        replace_a_moments_data,
        reset_a_count_through_data,
        tie_through_data,
        change_settings,
    ],
)
def test_what_a_handler_does_to_adam_acts_as_in_a_plain_loop(change):
    def parts():
        model, data = regression()
        model[2].bias.requires_grad_(False)
        groups = [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.01}]
        return model, torch.optim.AdamW(groups), data

    (ours, optimizer, data), (plain, own, _) = parts(), parts()
    run = make_run(ours, optimizer, data)
    run.on("step", once=4)(lambda run: change(ours, optimizer))
    run.train(8)
    for step in range(1, 9):
        own.zero_grad()
        squared_error(plain, data).backward()
        own.step()
        if step == 4:
            change(plain, own)
    assert_same_weights(ours, plain)
    states = [each.state_dict()["state"] for each in (optimizer, own)]
    torch.testing.assert_close(*states, rtol=0, atol=0)

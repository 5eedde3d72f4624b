"""Every optimizer and scheduler that PyTorch ships, and unusual models, resume exactly."""

import copy
import inspect

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR

import treadle
import treadle.torch

from tests.support import compare
from tests.support.models import Augmented, classify, network, noisy, points


def assert_resumes(tmp_path, build, data=None):
    """`build()` gives a learner and the objects whose state must come back."""

    def launch(name):
        torch.manual_seed(0)
        learner, objects = build()
        batches = treadle.Batches(data or points(), 6)
        return treadle.Run(learner, batches, batches, directory=tmp_path / name, sinks=[]), objects

    run, objects = launch("parts")
    run.fit(steps=4)
    saved = copy.deepcopy([each.state_dict() for each in objects])
    run, objects = launch("parts")
    assert repr([each.state_dict() for each in objects]) == repr(saved)
    run.fit(steps=9)
    launch("whole")[0].fit(steps=9)
    assert not any(row["train/skipped"] for row in compare.step_rows(tmp_path / "whole"))
    compare.assert_same_run(tmp_path / "parts", tmp_path / "whole")


def classes(module, base):
    found = (kind for _, kind in inspect.getmembers(module, inspect.isclass))
    return [k for k in found if issubclass(k, base) and k is not base and k.__name__[0] != "_"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", classes(torch.optim, torch.optim.Optimizer))
def test_every_optimizer(tmp_path, kind, dtype):
    def build():
        model = nn.Embedding(2, 4, sparse=kind is torch.optim.SparseAdam, dtype=dtype)
        optimizer = kind(model.parameters(), lr=0.01)

        def loss_fn(model, batch):
            return (model(batch[1]) - batch[0]).square().mean()

        limit = None if kind is torch.optim.LBFGS else 0.5
        learner = treadle.torch.Learner(model, optimizer, loss_fn, clip_norm=limit, ema=0.9)
        return learner, [optimizer]

    assert_resumes(tmp_path, build)


def test_an_optimizer_whose_state_has_a_layout_of_its_own(tmp_path):
    class Nested(torch.optim.Adam):
        def state_dict(self):
            return {"inner": super().state_dict()}

        def load_state_dict(self, state):
            super().load_state_dict(state["inner"])

    def build():
        optimizer = Nested((model := network()).parameters())
        scheduler = schedulers.ExponentialLR(optimizer, 0.9)
        return treadle.torch.Learner(model, optimizer, classify, scheduler=scheduler), [scheduler]

    assert_resumes(tmp_path, build)


def pair(optimizer):
    return [schedulers.LinearLR(optimizer), schedulers.ExponentialLR(optimizer, 0.9)]


SCHEDULERS = {
    schedulers.ChainedScheduler: lambda kind, o: kind(pair(o)),
    schedulers.SequentialLR: lambda kind, o: kind(o, pair(o), [5]),
    schedulers.ConstantLR: (),
    schedulers.CosineAnnealingLR: (9,),
    schedulers.CosineAnnealingWarmRestarts: (3,),
    schedulers.CyclicLR: (0.01, 0.1, 3),
    schedulers.ExponentialLR: (0.9,),
    schedulers.LambdaLR: (lambda step: 1 / (1 + step),),
    schedulers.LinearLR: (),
    schedulers.MultiStepLR: ([2, 6, 6],),
    schedulers.MultiplicativeLR: (lambda step: 0.9,),
    schedulers.OneCycleLR: (0.1, 9),
    schedulers.PolynomialLR: (9,),
    schedulers.ReduceLROnPlateau: ("max", 0.5, 0),
    schedulers.StepLR: (3,),
    SWALR: (0.05,),
}


@pytest.mark.parametrize("kind", [*classes(schedulers, schedulers.LRScheduler), SWALR])
def test_every_scheduler(tmp_path, kind):
    def build():
        model, recipe = network(), SCHEDULERS[kind]
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        scheduler = given = (
            recipe(kind, optimizer) if callable(recipe) else kind(optimizer, *recipe)
        )
        if kind is schedulers.ReduceLROnPlateau:
            given = treadle.on_metric(scheduler, "valid/loss")
        return treadle.torch.Learner(model, optimizer, classify, scheduler=given), [scheduler]

    assert_resumes(tmp_path, build)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.conv = nn.Conv2d(2, 2, (2, 1)).to(memory_format=torch.channels_last)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("growing", torch.zeros(0))
        self.register_buffer("sparse", torch.eye(4).to_sparse())
        self.register_buffer("expanded", torch.ones(1).expand(4))
        self.unused = nn.Linear(1, 1)

    def forward(self, x):
        self.calls = self.calls + 1
        self.growing = torch.cat([self.growing, x.mean()[None]])
        x = self.second(self.first(x @ self.sparse.to_dense() * self.expanded))
        return self.conv(x.view(-1, 2, 2, 1)).flatten(1) / self.calls + self.growing.sum()

    def get_extra_state(self):
        return {"version": (1, 2)}

    def set_extra_state(self, state):
        assert state == {"version": (1, 2)}


def test_an_unusual_model_and_a_parameter_outside_it(tmp_path):
    def build():
        model, temperature = Unusual(), nn.Parameter(torch.ones(()))
        optimizer = torch.optim.Adam([*model.parameters(), temperature], torch.tensor(0.01))

        def loss_fn(model, batch):
            return nn.functional.cross_entropy(model(batch[0]) * temperature, batch[1])

        models.append(model)
        return treadle.torch.Learner(model, optimizer, loss_fn), [optimizer]

    models = []
    assert_resumes(tmp_path, build)
    assert models[1].first.weight is models[1].second.weight


@pytest.mark.parametrize("named", [False, True])
def test_a_group_set_aside_and_an_unfrozen_parameter_outside_the_model_come_back(tmp_path, named):
    def launch(name):
        torch.manual_seed(0)
        model, scale = network(), nn.Parameter(torch.ones(()), requires_grad=False)
        first, *rest = model.named_parameters() if named else model.parameters()
        outside = ("scale", scale) if named else scale
        optimizer = torch.optim.Adam([{"params": [*rest, outside]}, {"params": [first]}])
        learner = treadle.torch.Learner(model, optimizer, lambda m, b: classify(m, b).value * scale)
        run = treadle.Run(
            learner, treadle.Batches(points(), 6), directory=tmp_path / name, sinks=[]
        )
        run.on("step", once=2)(lambda run: (optimizer.param_groups.pop(), scale.requires_grad_()))
        run.on("step", once=6)(lambda run: optimizer.add_param_group({"params": [first]}))
        return run

    for name, stop in [("parts", 4), ("parts", 5), ("parts", 9), ("whole", 9)]:
        launch(name).fit(steps=stop)
    compare.assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_layer_that_saves_more_than_it_loads_gets_that_back_too(tmp_path):
    class Quantized(nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[f"{prefix}weight.scale"] = self.scale

    for scale in (2.0, 3.0):
        model = network().insert(0, Quantized(4, 4).requires_grad_(False))
        model[0].scale = torch.tensor([scale])
        run, _ = noisy(tmp_path, model=model)
        run.fit(steps=run.step + 1)
    assert (run.step, model[0].scale.item()) == (2, 2)


def test_a_quantized_base_is_stored_once_with_its_scales(tmp_path):
    class Packed(nn.Parameter):
        pass

    class Quantized(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.scale = Packed(torch.ones(1 << 16).byte(), False), torch.ones(9)

        def forward(self, x):
            return x

        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[f"{prefix}weight.absmax"] = self.scale

    noisy(tmp_path, model=network().insert(0, Quantized()))[0].fit(steps=1)
    (frozen,) = (tmp_path / "frozen").iterdir()
    assert load_file(frozen).keys() == {"0.weight", "0.weight.absmax"}


def test_a_frozen_weight_that_is_changed_among_the_best_weights_is_put_back(tmp_path):
    model = network().insert(0, nn.Linear(4, 4).requires_grad_(False))
    run, _ = noisy(tmp_path, model=model)
    run.fit(steps=1, best=treadle.minimize("valid/loss"))
    run.train(1)
    before = copy.deepcopy(model)
    with run.best_weights():
        model[0].weight.add_(1)  # As merging an adapter does.
    compare.assert_same_weights(model, before)


def test_weights_tied_through_their_data_resume(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        model[1].weight.data = model[0].weight.data
        optimizer = torch.optim.AdamW(model.parameters())
        return treadle.torch.Learner(model, optimizer, classify), [model, optimizer]

    assert_resumes(tmp_path, build)


@pytest.mark.parametrize("compiled_first", [True, False])
def test_a_checkpoint_loads_with_or_without_compile(tmp_path, compiled_first):
    def launch(name, compiled, steps):
        model = network()
        if compiled:
            model[0] = torch.compile(model[0], backend="eager")
            model = torch.compile(model, backend="eager")
        noisy(tmp_path / name, model=model)[0].fit(steps=steps)

    launch("parts", compiled_first, 4)
    launch("parts", not compiled_first, 8)
    launch("whole", False, 8)
    compare.assert_same_run(tmp_path / "parts", tmp_path / "whole")
    assert "0.weight" in load_file(compare.checkpoints(tmp_path / "parts")[0] / "model.safetensors")


def test_the_learner_can_compile_the_model():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    data = treadle.Batches(Augmented(24), 6)
    runs = [noisy(train=data, learner={"compile": c}) for c in ({"backend": backend}, False)]
    for run, _ in runs:
        run.train(3)
    assert len(graphs) == 1
    compare.assert_same_weights(runs[0][1], runs[1][1])


def test_best_weights_hold_averages_in_a_shared_model_and_parameters_outside_it(tmp_path):
    def launch():
        torch.manual_seed(0)
        pair = nn.ModuleDict({"a": nn.Linear(4, 4), "b": nn.Linear(4, 2)})
        gain = nn.Parameter(torch.ones(()))

        def learner(parameters, ema):
            def loss_fn(pair, batch):
                return nn.functional.cross_entropy(pair.b(pair.a(batch[0])) * gain, batch[1])

            return treadle.torch.Learner(pair, torch.optim.SGD(parameters, 0.5), loss_fn, ema=ema)

        learners = {"a": learner([*pair.a.parameters(), gain], 0.9)}
        both = treadle.Alternate({**learners, "b": learner(pair.b.parameters(), None)})
        data = treadle.Batches(points(), 6)
        return treadle.Run(both, data, data, directory=tmp_path, sinks=[])

    for epochs in (2, 3):
        run = launch()
        result = run.fit(epochs=epochs, best=treadle.maximize("valid/a/loss"))
    with run.best_weights():
        assert run.validate().metrics["valid/a/loss"] == result.best.value
    assert result.best.step < 12
    assert run.validate().metrics["valid/a/loss"] == result.metrics["valid/a/loss"]


def test_a_cache_that_a_module_replaces_is_left_alone():
    class Caching(nn.Linear):
        def __init__(self):
            super().__init__(4, 2)
            self.rows = 0
            self.register_buffer("table", torch.zeros(1), persistent=False)

        def forward(self, x):
            if len(x) > self.rows:
                self.rows, self.table = len(x), torch.tensor([float(len(x))])
            assert self.table == self.rows
            return super().forward(x)

    run, _ = noisy(model=Caching(), train=treadle.Batches(points(), 12, micro_batch_size=6))
    assert run.validate().metrics == run.validate().metrics
    assert run.fit(steps=2).step == 2

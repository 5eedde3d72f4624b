"""State that the run was not told of comes back, and validation leaves no trace in it."""

import copy
import dataclasses
import enum
import threading
import weakref
from collections import deque, namedtuple
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

import treadle

from tests.support import compare
from tests.support.models import Counter, squared_error
from tests.support.resuming import X, Y, assert_resumes, mlp, run_for

VALID = treadle.Batches((X + 1, Y), 7)


class Remembers(nn.Module):
    """Adds something that depends on its earlier calls, in validation too."""

    def __init__(self, how):
        super().__init__()
        self.how, self.calls, self.total = how, 0, torch.zeros(6)
        self.recent, self.hidden = deque(maxlen=3), torch.zeros(300, 6)
        self.register_buffer("loose", torch.zeros(20_000), persistent=False)

    def forward(self, x):
        mean = x.detach().mean(0)
        if self.how == "number":
            self.calls += 1
            return x + 1 / self.calls
        if self.how == "tensor":
            return x + self.total.data.lerp_(mean, 0.5)
        if self.how == "deque":
            self.recent.append(mean)
            return x + sum(self.recent)
        if self.how == "buffer":
            return x + self.loose.lerp_(mean.sum(), 0.5)[0]
        if self.how == "late buffer":
            if not hasattr(self, "late"):
                self.register_buffer("late", torch.zeros(6), persistent=False)
            return x + self.late.lerp_(mean, 0.5)
        self.hidden = 0.5 * self.hidden.detach() + x.mean(0)
        return x + self.hidden[0]


@pytest.mark.parametrize("how", ["number", "tensor", "deque", "buffer", "late buffer", "hidden"])
def test_what_a_layer_remembers_comes_back_and_owes_nothing_to_validation(tmp_path, how):
    def script(directory):
        model = mlp(Remembers(how))
        return model, run_for(model, directory, valid=directory and VALID)

    assert_resumes(script, tmp_path)


def test_a_handler_reads_what_validation_gathered_and_its_own_changes_stand(tmp_path):
    model, seen = mlp(Remembers("number")), []
    run = run_for(model, tmp_path, valid=VALID)
    run.on("validation")(lambda run: seen.append(model[1].calls))
    run.on("validation", once=2)(lambda run: setattr(model[1], "calls", 100))
    run.fit(epochs=3)
    assert seen == [4 + 3, 8 + 3, 104 + 3]


def test_a_loss_objects_running_mean_comes_back(tmp_path):
    class Centred:
        mean = 0.0

        def __call__(self, model, batch):
            self.mean = 0.5 * self.mean + batch[1].mean().item()
            return squared_error(model, (batch[0], batch[1] - self.mean))

    def script(directory):
        return (model := mlp()), run_for(model, directory, Centred(), valid=directory and VALID)

    assert_resumes(script, tmp_path)


def test_what_a_handler_set_on_a_dataset_comes_back(tmp_path):
    class Harder:
        scale, reads = 1.0, 0

        def __len__(self):
            return 20

        def __getitem__(self, index):
            self.reads += 1
            return X[index] * self.scale, Y[index]

    made = []

    def script(directory):
        made.append(data := Harder())
        run = run_for(model := mlp(), directory, train=treadle.Batches(data, 5))
        run.on("epoch_start")(lambda run: setattr(data, "scale", data.scale * 1.5))
        return model, run

    assert_resumes(script, tmp_path)
    assert made[-1].reads == 4 * 5


def test_an_average_that_only_a_handler_keeps_comes_back(tmp_path):
    def script(directory):
        run = run_for(model := mlp(nn.BatchNorm1d(6)), directory)
        average = torch.optim.swa_utils.AveragedModel(model)
        run.on("step")(lambda run: average.update_parameters(model))
        return average, run

    assert_resumes(script, tmp_path)


def test_a_plain_functions_model_optimizer_and_scheduler_come_back(tmp_path):
    def script(directory):
        optimizer = torch.optim.Adam((model := mlp(nn.BatchNorm1d(6))).parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)

        def update(batch):
            optimizer.zero_grad()
            squared_error(model, batch).backward()
            optimizer.step()
            scheduler.step()

        learner = treadle.Function(update, eval_fn=lambda batch: squared_error(model, batch))
        valid = directory and VALID
        return model, treadle.Run(learner, treadle.Batches((X, Y), 5), valid, directory=directory)

    assert_resumes(script, tmp_path)


@pytest.mark.parametrize("shares", ["list", "groups"])
def test_an_inner_optimizer_comes_back_and_goes_on_following_the_schedule(tmp_path, shares):
    class Outer(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.05})
            self.inner, self.steps = torch.optim.Adam(self.param_groups), 0
            if shares == "list":
                self.param_groups = self.inner.param_groups

        def step(self):
            self.steps += 1
            for _ in range(1 + self.steps % 2):
                self.inner.step()

    def script(directory):
        optimizer = Outer((model := mlp()).parameters())
        learner = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)}
        return model, run_for(model, directory, optimizer=optimizer, learner=learner)

    assert_resumes(script, tmp_path)


def distilling(teacher):
    return lambda model, batch: squared_error(model, (batch[0], teacher(batch[0])[:, :1].detach()))


def test_a_small_unseeded_target_comes_back_and_a_large_one_is_refused(tmp_path):
    def launch(name, width, seed, steps, **options):
        torch.manual_seed(seed)
        teacher = nn.Linear(4, width)
        run_for(mlp(), tmp_path / name, distilling(teacher), **options).fit(steps=steps)
        return teacher

    compare.assert_same_weights(launch("small", 8, 1, 2), launch("small", 8, 2, 4))
    for steps in (2, 4):
        launch("large", 50_000, 1, steps)
    assert sum(map(len, compare.contents(tmp_path / "large").values())) < 100_000
    with pytest.raises(treadle.UsageError, match=r"loss_fn\.teacher\.bias is not what it was"):
        launch("large", 50_000, 2, 6)
    launch("large", 50_000, 2, 6, allow_changes=["loss_fn.teacher"])
    launch("large", 50_000, 2, 8)


def test_an_activation_is_not_saved(tmp_path):
    class Keeps(nn.Module):
        def forward(self, x):
            self.attention = x.repeat(1000, 10)
            return x

    run_for(mlp(Keeps()), tmp_path).fit(steps=1)
    assert sum(map(len, compare.contents(tmp_path).values())) < 100_000


def test_a_flag_for_what_cannot_be_saved_stays_as_the_launch_has_it(tmp_path):
    class SetsUp(nn.Module):
        ready, calls = False, 0

        def forward(self, x):
            if not self.ready:
                self.ready, self.fn = True, lambda x: 2 * x
            self.calls += 1
            return self.fn(x) + 1 / self.calls

    assert_resumes(lambda at: (model := mlp(SetsUp()), run_for(model, at)), tmp_path)


@pytest.mark.parametrize("wrap", ["compile", "script"])
def test_a_wrapped_module_resumes(tmp_path, wrap):
    def script(directory):
        if wrap == "script":
            model = mlp(torch.jit.script(nn.BatchNorm1d(6)))
        else:
            model = mlp(Remembers("tensor"))
        given = torch.compile(model, backend="eager") if wrap == "compile" and directory else model
        return model, run_for(given, directory, valid=VALID)

    assert_resumes(script, tmp_path)


def test_a_validation_that_trains_a_teacher_is_refused_and_never_saved(tmp_path):
    teacher = mlp()

    def adapt(model, batch):
        teacher[0].bias.data += 1

    run = run_for(mlp(), tmp_path, distilling(teacher), valid=VALID, learner={"eval_fn": adapt})
    for action in (lambda: run.fit(epochs=1), run.checkpoint, lambda: run.train(1)):
        with pytest.raises(treadle.UsageError, match=r"changed loss_fn\.teacher\.0\.bias"):
            action()
    assert compare.checkpoints(tmp_path) == []


def test_a_validation_may_adapt_a_copy_that_training_never_sees():
    twin = copy.deepcopy(model := mlp())

    def adapt(model, batch):
        twin.load_state_dict(model.state_dict())
        return squared_error(twin, batch)

    assert run_for(model, valid=VALID, learner={"eval_fn": adapt}).fit(epochs=2).step == 8


def test_a_plain_function_that_moves_tracked_state_in_validation_is_refused():
    counter = Counter()

    def update(batch):
        counter.value += 1

    run = treadle.Run(update, VALID, VALID, sinks=[])
    run.track("updates", counter)
    with pytest.raises(treadle.UsageError, match=r"changed updates.*eval_fn"):
        run.fit(epochs=1)


def test_tracked_state_that_cannot_be_stored_is_refused_after_the_first_step(tmp_path):
    run = run_for(mlp(), tmp_path)
    counter = run.track("counter", Counter())
    run.on("step")(lambda run: setattr(counter, "value", object()))
    with pytest.raises(treadle.UsageError, match="'counter'.*object"):
        run.fit(steps=8)
    assert run.step == 1


def test_validation_leaves_no_trace_in_a_tracked_object_that_the_loss_moves(tmp_path):
    def script(directory):
        def warming_up(model, batch):
            calls.value += 1
            return squared_error(model, batch) * calls.value / 20

        run = run_for(model := mlp(), directory, warming_up, valid=directory and VALID)
        calls = run.track("calls", Counter())
        return model, run

    assert_resumes(script, tmp_path)


def test_labels_that_a_handler_replaced_come_back_and_a_datasets_cache_does_not(tmp_path):
    class Cached:
        def __init__(self):
            self.labels, self.cache = Y.repeat(50, 1), torch.zeros(20, 400)
            self.filled = [False] * 20

        def __len__(self):
            return 20

        def __getitem__(self, index):
            if not self.filled[index]:
                self.cache[index, :4], self.filled[index] = X[index], True
            return self.cache[index, :4], self.labels[index]

    def script(directory):
        run = run_for(model := mlp(), directory, train=treadle.Batches(data := Cached(), 5))
        run.on("epoch", once=1)(lambda run: setattr(data, "labels", -data.labels))
        return model, run

    assert_resumes(script, tmp_path)


def test_a_plain_function_whose_bare_array_learns_is_refused_and_one_that_records_is_not():
    weight, last = np.zeros(1), np.zeros(1)

    def learns(batch):
        weight[:] += 0.5 * (batch.mean() - weight)
        return {"loss": abs(batch - weight).mean()}

    def records(batch):
        last[:] = batch.mean()
        return {"loss": last[0]}

    data = treadle.Batches(np.arange(8.0), 2)
    assert treadle.Run(records, data, data, sinks=[]).fit(epochs=2).metrics["valid/loss"] == 3.5
    with pytest.raises(treadle.UsageError, match=r"changed fn\.weight.*eval_fn"):
        treadle.Run(learns, data, data, sinks=[]).fit(epochs=1)


Count = namedtuple("Count", "n")
Phase = enum.IntEnum("Phase", "EARLY LATE")


@dataclasses.dataclass(slots=True)
class Slotted:
    n: int = 0


class Holds(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.count, self.phase, self.long = kind, Count(0), Phase.EARLY, [0] * 2000
        self.helper = Slotted() if kind == "slots" else SimpleNamespace(n=0, items=[])

    def forward(self, x):
        if self.kind == "named tuple":
            self.count = Count(self.count.n + 1)
        elif self.kind == "enum":
            x, self.phase = x * self.phase.value, Phase.LATE
        elif self.kind == "long list":
            self.long[700] += 1
        elif self.kind == "helper's list":
            self.helper.items.append(1)
        else:
            self.helper.n += 1
        items = len(getattr(self.helper, "items", ()))
        return x + 0.1 * (self.count.n + self.long[700] + self.helper.n + items)


@pytest.mark.parametrize("kind", ["named tuple", "enum", "long list", "helper's list", "slots"])
def test_state_in_other_containers_comes_back(tmp_path, kind):
    def script(directory):
        return (model := mlp(Holds(kind))), run_for(model, directory, valid=directory and VALID)

    assert_resumes(script, tmp_path)


def test_a_caches_key_does_not_come_back_without_the_cache(tmp_path):
    class Likelihood:
        size, prior = 0, None

        def __call__(self, model, batch):
            if self.size != len(batch[0]):
                self.size, self.prior = len(batch[0]), torch.distributions.Normal(0.0, 1.0)
            return -self.prior.log_prob(model(batch[0]) - batch[1]).mean()

    assert_resumes(lambda at: (model := mlp(), run_for(model, at, Likelihood())), tmp_path)


def test_a_loss_objects_reference_to_a_parameter_stays_one(tmp_path):
    class Decayed:
        def __init__(self, model):
            self.first, self.all = model[0].weight, [*model.parameters()]

        def __call__(self, model, batch):
            penalty = self.first.abs().sum() + sum(each.square().sum() for each in self.all)
            return squared_error(model, batch) + 0.1 * penalty

    assert_resumes(lambda at: (model := mlp(), run_for(model, at, Decayed(model))), tmp_path)


def test_a_teacher_that_a_step_makes_gets_its_state_a_step_late_with_a_warning(tmp_path):
    class Lazy:
        teacher = None

        def __call__(self, model, batch):
            self.teacher = self.teacher or copy.deepcopy(model)
            return squared_error(model, batch)

    run_for(mlp(), tmp_path, Lazy()).fit(steps=2)
    with pytest.warns(treadle.TreadleWarning, match=r"^\[restored-late\] loss_fn\.teacher"):
        run_for(mlp(), tmp_path, loss := Lazy()).fit(steps=4)
    compare.assert_same_weights(loss.teacher, mlp())


def test_objects_that_resist_being_looked_at_do_no_harm(tmp_path):
    class Strict(dict):
        __getattr__ = dict.__getitem__

    def script(directory):
        model, nodes = mlp(), [[] for _ in range(10)]
        for node in nodes:
            node += nodes
        model.odd = [nodes, mock.MagicMock(), Strict(), weakref.proxy(Counter()), threading.Lock()]
        return model, run_for(model, directory, valid=VALID)

    assert_resumes(script, tmp_path)

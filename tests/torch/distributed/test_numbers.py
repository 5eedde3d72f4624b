"""Gradients and metrics over several processes."""

import ast
from pathlib import Path

import pytest
import torch

from tests.support import compare


@pytest.mark.parametrize(("samples", "size"), [(101, 1), (101, 2), (101, 3), (101, 4), (2, 3)])
def test_every_sample_counts_once_and_in_order(launch, samples, size):
    script = """
        import sys, numpy as np, torch, treadle

        def measure(y):
            class Joined(treadle.Metric):
                def __init__(self, values):
                    self.values = values
                def merge(self, other):
                    return Joined(torch.cat([self.values, other.values]))
                def compute(self):
                    return self.values.tolist()

            return {
                "mean": y.double().mean(),
                "sum": treadle.Sum(y).map(lambda total: 2 * total),
                "collected": treadle.Collect(y).map(np.ndarray.tolist),
                "reduced": treadle.Reduce(y, lambda values: torch.cat(values).tolist()),
                "class": Joined(y),
            }

        data = treadle.Batches(torch.arange(int(sys.argv[1])), 8, shuffle=False)
        run = treadle.Run(measure, data, data, sinks=[])
        replies = run.validate(), run.validate(), run.train(len(data))
        print([{name.split("/")[1]: v for name, v in r.metrics.items()} for r in replies])
    """
    order = list(range(samples))
    expected = {"mean": (samples - 1) / 2, "sum": 2 * sum(order), "samples": samples}
    expected |= {"collected": order, "reduced": order, "class": order}
    for printed in launch.job(size, script, samples):
        for metrics in ast.literal_eval(printed):
            assert {name: metrics[name] for name in expected} == expected


def test_a_metric_of_one_process_can_be_read_on_another_alone(launch):
    script = """
        import numpy as np, torch, treadle
        data = treadle.Batches(np.arange(8.0), 4, shuffle=False)
        run = treadle.Run(lambda y: {"late": y.mean()} if y[0] % 4 else {}, data, sinks=[])
        if run.is_main:
            run.on("step")(lambda run: print(run.metrics["train/late"]))
        print(run.train(2).metrics["train/late"])
        ticks = iter([0, 2])
        throughput = treadle.Throughput(clock=lambda: next(ticks))
        throughput.update(100 if run.is_main else 50)
        print(throughput.compute())
    """
    assert launch.job(2, script) == ["2.5\n6.5\n4.5\n75.0\n", "4.5\n75.0\n"]


AWKWARD = """
    import sys, torch, treadle, treadle.torch
    from torch import nn
    from torch.utils.checkpoint import checkpoint

    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(7, 600, sparse=True)
            self.rare, self.never = nn.Linear(600, 1), nn.Linear(1, 1)
            self.twice = nn.Linear(600, 600)  # large enough for a bucket of its own
            self.register_buffer("running_list", torch.zeros(0))

        def forward(self, index):
            self.running_list = torch.cat([self.running_list, index[index > 3]])
            x = self.table(index)
            for _ in range(2):
                x = checkpoint(self.twice, x, use_reentrant=True).tanh()
            return x.mean(1) + (self.rare(x)[:, 0] if 5 in index else 0)

    def loss_fn(model, index):
        weights = (index > 1) * index  # The first micro-batch has weight 0, and a mean of NaN.
        return treadle.Loss((model(index) ** 2 * weights).sum() / weights.sum(), weights.sum())

    torch.manual_seed(0)
    model = Awkward()
    rest = [p for name, p in model.named_parameters() if "table" not in name]
    SGD = torch.optim.SGD
    optimizers = [SGD(model.table.parameters(), 0.1), SGD(rest, 0.01, 0.9, weight_decay=0.1)]
    data = treadle.Batches(torch.arange(7), 6, micro_batch_size=2, shuffle=False)
    learner = treadle.torch.Learner(model, optimizers, loss_fn)
    treadle.Run(learner, data, directory=sys.argv[1], exact=sys.argv[2] == "exact").fit(epochs=3)
    print(model.table.weight.grad.is_sparse, model.never.weight.grad, model.running_list.tolist())
    print(model.twice.weight.sum().item())
"""


@pytest.mark.parametrize("mode", ["plain", "exact"])
def test_idle_processes_unused_parameters_and_weight_0_give_the_right_update(
    tmp_path, launch, mode
):
    launch.job(1, AWKWARD, tmp_path / "1", mode)
    for size in (2, 4):
        (printed,) = set(launch.job(size, AWKWARD, tmp_path / str(size), mode))
        assert printed.startswith("True None [6.0, 6.0, 6.0]\n")
        one, many = tmp_path / "1", tmp_path / str(size)
        # Unless the run is exact, a buffer holds only what the first process saw.
        weights = [compare.newest_weights(each) | {"running_list": 0} for each in (many, one)]
        torch.testing.assert_close(*weights)
        (compare.assert_same_run if mode == "exact" else compare.assert_close_runs)(one, many)


def test_the_weights_are_those_of_a_ddp_loop_whether_or_not_ddp_wraps_the_model(tmp_path, launch):
    script = """
        import sys, torch, treadle, treadle.torch
        from torch.nn.parallel import DistributedDataParallel as DDP
        from tests.support.models import classify, network, points

        treadle.torch.setup()
        x, y = points(24)

        def build():
            model = network()
            model[3] = torch.nn.Identity()
            return model, torch.optim.Adam(model.parameters(), 0.01)

        for steps, wrap in ((2, DDP), (4, lambda model: model), (6, DDP)):
            model, optimizer = build()
            learner = treadle.torch.Learner(wrap(model), optimizer, classify)
            run = treadle.Run(learner, treadle.Batches((x, y), 8), directory=sys.argv[1])
            run.fit(steps=steps)

        expected, optimizer = build()
        wrapped = DDP(expected)
        for step in range(1, 7):
            rows = run.samples(step)[torch.distributed.get_rank()]
            optimizer.zero_grad()
            classify(wrapped, (x[rows], y[rows])).value.backward()
            optimizer.step()
        if run.is_main:
            torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    """
    launch.job(2, script, tmp_path / "run")
    assert "0.weight" in compare.newest_weights(tmp_path / "run")


def test_gradients_are_reduced_once_a_step_beginning_during_the_backward_pass(launch):
    script = """
        import torch, treadle, treadle.torch
        from torch import distributed as dist, nn

        seen = []

        class Watch(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
                if "allreduce" in str(operation) and args[0][0].dtype == torch.float32:
                    seen.append(args[0][0].numel())
                return operation(*args, **(kwargs or {}))

        model = nn.Sequential(nn.Linear(2, 600, bias=False), nn.Linear(600, 600, bias=False))
        model[0].weight.register_hook(lambda gradient: seen.append("first layer"))
        optimizer = torch.optim.SGD(model.parameters())
        learner = treadle.torch.Learner(model, optimizer, lambda model, x: model(x).mean())
        run = treadle.Run(learner, treadle.Batches(torch.ones(4, 2), 4, micro_batch_size=1))
        with Watch():
            run.train(1)
        print(seen)
    """
    assert set(launch.job(2, script)) == {"['first layer', 360000, 'first layer', 1200]\n"}


def test_alternating_learners_and_fp16_stay_the_same_on_every_process(tmp_path, launch):
    script = """
        import sys, torch, treadle, treadle.torch
        from tests.support.models import Augmented, network

        critic, generator = network(), torch.nn.Linear(4, 4)
        judge = lambda model, batch: critic(generator(batch[0])).float().square().mean()
        learners = {
            name: treadle.torch.Learner(
                model, torch.optim.Adam(model.parameters()), judge, precision="fp16"
            )
            for name, model in (("d", critic), ("g", generator))
        }
        data = treadle.Batches(Augmented(20), 6, micro_batch_size=2)
        run = treadle.Run(treadle.Alternate(learners), data, directory=sys.argv[1], exact=True)
        run.fit(epochs=2)
        print(critic.state_dict(), generator.state_dict())
    """
    assert (
        len({text for size in (1, 2) for text in launch.job(size, script, tmp_path / str(size))})
        == 1
    )
    compare.assert_same_run(tmp_path / "1", tmp_path / "2")


@pytest.mark.parametrize("way", ["plain", "exact", "sharded"])
def test_weights_sums_buffers_and_unused_parameters_are_those_of_one_pass(launch, way):
    launch.job(2, Path(__file__).with_name("weighing.py"), way)

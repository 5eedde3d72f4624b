"""CASE: in which process 0 waits for process 1, or meets it in another call."""

import sys
import threading
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import treadle
import treadle.torch
from treadle.core import waiting

case = sys.argv[1]
waiting.PATIENCE_SECONDS = 0.3
if case == "the script's own timeout":
    dist.init_process_group("gloo", timeout=timedelta(hours=5))
    made = dist.new_group
    dist.new_group = lambda **options: print(options["timeout"]) or made(**options)
treadle.torch.setup()


def loss_fn(model, batch):
    if run.step == 1 and not run.is_main and case.startswith("step"):
        threading.Event().wait()  # in the loss
    if run.step == 1 and case == "step with a timeout":
        treadle.torch.setup(timeout=0.5)
    if case == "uneven" and not model.training:
        dist.all_reduce(torch.ones(1))  # in a collective
    return model(batch).mean()


model = torch.nn.Linear(2, 1)
if case == "step under FSDP":
    fully_shard(model)
data = treadle.Batches(torch.ones(8, 2), 4)
learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters()), loss_fn)
run = treadle.Run(learner, data, directory="run", sinks=[])
run.train(1)
if case == "timeout" and run.is_main:
    treadle.torch.setup(timeout=0.5)

if case.startswith("step"):
    run.train(1)
elif case == "uneven":
    run.evaluate(treadle.Batches(torch.ones(5, 2), 4))
elif case == "other calls":
    run.on("step", once=2)(lambda run: run.checkpoint() if run.is_main else None)
    calls = [
        lambda: run.evaluate(data, name="own" if run.is_main else "test"),
        lambda: run.checkpoint() if run.is_main else run.evaluate(data),
        lambda: run.group.add_up([1.0]) if run.is_main else run.group.gather(1.0),
        lambda: run.evaluate(treadle.Batches(torch.ones(4, 2), 4) if run.is_main else data),
        lambda: print(run.evaluate(data)["test/samples"]),
        lambda: run.fit(steps=3),
    ]
    for call in calls:
        try:
            call()
        except treadle.UsageError as error:
            print(str(error).partition(". ")[0])
elif case != "the script's own timeout":
    if run.is_main:
        run.evaluate(data)  # alone
    elif case != "ended":
        threading.Event().wait()  # in the script

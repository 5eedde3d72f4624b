"""A task that needs no framework: noisy gradient descent on x squared, which diverges past lr 1."""

import os
import signal
import time

import numpy as np

import treadle

# Trials that shared a process would each get another start.
STARTS = np.random.default_rng(0)


class Point:
    def __init__(self):
        self.x, self.steps = 1 + STARTS.random(), 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def parabola(lr: float, fault: str = "none", stream=False):
    if fault == "raises" or os.path.exists("broken"):
        raise OSError("the task is broken")
    point = Point()

    def step(batch):
        point.steps += 1
        if os.environ.get("HANG_AT") == str(point.steps):
            print("hanging", flush=True)
            while not os.path.exists("go-on"):
                time.sleep(0.01)
        if fault == "crash" and point.steps > 7:
            os.kill(os.getpid(), signal.SIGKILL)
        point.x -= lr * (2 * point.x + np.random.normal(0, 0.001))
        if fault == "late" and point.steps > 12:
            point.x = float("nan")
        return {"x": point.x}

    def evaluate(batch):
        is_undefined = fault == "early" and point.steps == 1
        return {"loss": float("nan") if is_undefined else point.x * point.x}

    train = treadle.Batches(np.arange(64), 1)
    if stream:
        print("GPUs", os.environ.get("CUDA_VISIBLE_DEVICES"), flush=True)
        train = treadle.Stream(lambda epoch: iter(range(2)), batch_size=1)
    learner = treadle.Function(step, eval_fn=evaluate)
    return treadle.Task(learner, train, treadle.Batches(np.arange(1), 1))


def late_import():
    import torch

    print(torch.rand(1).item())
    return parabola(0.1)

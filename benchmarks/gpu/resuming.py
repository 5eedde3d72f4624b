"""Resuming after SIGKILL and after an fp16 overflow, under deterministic kernels."""

import json
import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor

import torch

import treadle
import treadle.torch
from benchmarks.gpu import expect
from benchmarks.gpu.model import TINY, build, loss_fn, sequences
from benchmarks.timing import scratch

# A process that has used CUDA cannot be forked.
_SPAWN = multiprocessing.get_context("spawn")


def _in_a_new_process(function, *arguments):
    """So that nothing is left on the card, or in its libraries, for the benchmark."""
    with ProcessPoolExecutor(1, _SPAWN) as pool:
        return pool.submit(function, *arguments).result()


def _stored(directory):
    """The history without its clock times, and the newest checkpoint's tensors."""
    rows = [
        {name: value for name, value in row.items() if not name.startswith("time/")}
        for row in treadle.history(directory)
    ]
    newest = max(directory.glob("checkpoints/step-*"))
    tensors = {file.name: file.read_bytes() for file in newest.glob("*.safetensors")}
    return json.dumps(rows, sort_keys=True), tensors


def _expect_the_same(whole, resumed):
    for what, one, other in zip(
        ("history", "state"), _stored(whole), _stored(resumed), strict=True
    ):
        expect(one and one == other, f"The resumed run's {what} differs from the unbroken one's.")


def _fit(device, directory, kill_at=None):
    """Ten steps an epoch, with dropout and accumulation. Returns the step that it began at."""
    model, optimizer = build(TINY, device)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    options = {"scheduler": scheduler, "clip_norm": 1.0, "precision": "bf16", "ema": 0.9}
    data = treadle.Batches(sequences(TINY, 78), 8, micro_batch_size=4)
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **options)
    run = treadle.Run(learner, data, data, directory=directory, deterministic=True, sinks=[])
    if kill_at:
        run.on("step", once=kill_at)(lambda run: os.kill(os.getpid(), signal.SIGKILL))
    begun = run.step
    run.fit(epochs=3, checkpoint=treadle.every(steps=4))
    return begun


def kill_and_resume(device):
    with scratch() as folder:
        victim = _SPAWN.Process(target=_fit, args=(device, folder / "killed", 18))
        victim.start()
        victim.join()
        expect(victim.exitcode == -signal.SIGKILL, f"The run ended with {victim.exitcode}.")
        begun = _in_a_new_process(_fit, device, folder / "killed")
        expect(begun, "The run began again instead of resuming.")
        _in_a_new_process(_fit, device, folder / "whole")
        _expect_the_same(folder / "whole", folder / "killed")
    return f"killed at step 18, went on from step {begun} to the same bits"


def _overflowing(device, directory, fused):
    """A run whose third step has a finite loss, and a gradient too large for 16 bits."""
    model, optimizer = build(TINY, device, fused=fused)
    factors = torch.tensor([0.01, 0.01, 1e6, 0.01, 0.01, 0.01]).repeat_interleave(4)
    data = treadle.Batches((sequences(TINY, len(factors)), factors), 4, shuffle=False)

    def scaled_loss(model, batch):
        return loss_fn(model, batch[0]) * batch[1].mean()

    learner = treadle.torch.Learner(model, optimizer, scaled_loss, precision="fp16")
    return treadle.Run(learner, data, directory=directory, deterministic=True, sinks=[]), model


def _overflow(device, fused):
    with scratch() as folder:
        run, model = _overflowing(device, folder / "parts", fused)
        run.train(2)
        before = [each.detach().clone() for each in model.parameters()]
        run.fit(steps=3)
        expect(all(map(torch.equal, before, model.parameters())), "The overflow moved a weight.")
        for name, step in (("parts", 3), ("whole", 0)):
            run, _ = _overflowing(device, folder / name, fused)
            expect(run.step == step, f"A run began at step {run.step}, not {step}.")
            run.fit(steps=6)
        _expect_the_same(folder / "whole", folder / "parts")
        rows = treadle.history(folder / "parts")
    skipped, scales = ([row[f"train/{name}"] for row in rows] for name in ("skipped", "loss_scale"))
    expect(skipped == [0, 0, 1, 0, 0, 0], f"The steps' train/skipped is {skipped}.")
    expect(scales == [scales[0]] * 3 + [scales[0] / 2] * 3, f"The steps' scales are {scales}.")
    return f"{scales[0]:.0f} to {scales[-1]:.0f}"


def fp16_overflow(device):
    scales = {_in_a_new_process(_overflow, device, fused) for fused in (False, True)}
    return f"skipped, scale {' and '.join(scales)}, resumed to the same bits, fused or not"

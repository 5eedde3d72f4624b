"""Digits on PyTorch with a fused optimizer, and compiled.

A loop keeps its model and what it has compiled from round to round. Each round puts the weights
and the optimizer back to their start, and gives Treadle a new `Run` in a new directory.
"""

import copy
from functools import partial

import torch

import treadle.torch
from benchmarks.speed import digits
from benchmarks.speed.torch_loops import IMAGES, LABELS, bare, loss_fn, model_and_optimizer
from benchmarks.timing import Times, interleave, scratch, seconds


def plain(model, optimizer):
    return partial(bare, model, optimizer)


def compiled(model, optimizer):
    return partial(bare, model, optimizer, loss_fn=torch.compile(loss_fn, dynamic=False))


def one_graph(model, optimizer):
    """What `compile="step"` does, written by hand."""
    parameters = list(model.parameters())

    @torch.compile(dynamic=False, fullgraph=True, options={"cpp_wrapper": True})
    def gradients(batch):
        return torch.autograd.grad(loss_fn(model, batch), parameters)

    @torch._dynamo.config.patch(trace_autograd_ops=True)
    def train(epochs, directory):
        for _ in range(epochs):
            for rows in torch.randperm(len(LABELS)).split(digits.BATCH):
                found = gradients((IMAGES[rows], LABELS[rows]))
                for parameter, gradient in zip(parameters, found, strict=True):
                    parameter.grad = gradient.contiguous()
                optimizer.step()

    return train


def with_treadle(model, optimizer, **options):
    learner = treadle.torch.Learner(model, optimizer, loss_fn, **options)
    return lambda epochs, directory: digits.fitter(learner, directory, (IMAGES, LABELS))(epochs)


def repeatable(make, **adam):
    """A function that gives the seconds for so many epochs from the start."""
    model, optimizer = model_and_optimizer(**adam)
    initial, train = copy.deepcopy(model.state_dict()), make(model, optimizer)

    def timed(epochs):
        model.load_state_dict(initial)
        for state in optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()
        with scratch() as directory:
            taken = seconds(train, epochs, directory)
        digits.check_steps(optimizer.state[model[0].weight]["step"], epochs)
        return taken

    return timed


FASTEST = 'Treadle, fused, `compile="step"`'
FUSED = {"Bare loop, fused": plain, "Treadle, fused": with_treadle}
COMPILED = {
    "Bare loop, fused, `torch.compile`": compiled,
    "Treadle, fused, `compile=True`": partial(with_treadle, compile=True),
    "Bare loop, fused, as one graph": one_graph,
    FASTEST: partial(with_treadle, compile="step"),
}


def measure(quick):
    epochs, rounds = (2, 2) if quick else (digits.EPOCHS, 9)
    loops = {"Bare loop": repeatable(plain)}
    loops |= {name: repeatable(make, fused=True) for name, make in (FUSED | COMPILED).items()}
    if not quick:
        # The compiler's own start is nobody's time.
        for options in (None, {"cpp_wrapper": True}):
            torch.compile(lambda x: x.sin() + 1, options=options)(torch.ones(8))
    # No loop may find kernels on the disk that another, or an earlier run, has left there.
    with torch.compiler.config.patch(force_disable_caches=not quick):
        first = {name: [loop(1)] for name, loop in loops.items()}
    measures = {name: partial(loop, epochs) for name, loop in loops.items()}
    with torch.compiler.set_stance("fail_on_recompile"):
        times = Times(f"Digits, fastest settings, {epochs} epochs", interleave(measures, rounds))
    yield times
    yield Times("Compiling for that, with one epoch", {name: first[name] for name in COMPILED})
    yield times.at_most(0.75, "Digits, fastest settings, once compiled", FASTEST)

"""Peak memory of a step with `exact=True`, as the number of micro-batches grows.

    python benchmarks/exact_memory.py
    torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 4 benchmarks/exact_memory.py

The model is one large parameter, so the memory that a step adds is copies of its gradient.
"""

import resource

import torch

import treadle
import treadle.torch

ELEMENTS = 10_000_000


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main():
    model = torch.nn.ParameterList([torch.ones(ELEMENTS)])
    optimizer = torch.optim.SGD(model.parameters())
    learner = treadle.torch.Learner(model, optimizer, lambda model, x: model[0].sum() * x.mean())
    before = peak_bytes()
    # A process's peak never falls, so the counts rise.
    for count in (4, 16, 64, 256):
        data = treadle.Batches(torch.ones(count), count, micro_batch_size=1)
        run = treadle.Run(learner, data, exact=True, sinks=[])
        run.train(1)
        if run.is_main:
            copies = (peak_bytes() - before) / model[0].nbytes
            print(f"{count:3} micro-batches: {copies:.1f} times the gradient")


if __name__ == "__main__":
    main()

"""The improved model: an ensemble whose settings each fold chooses among its own training rows."""

import ensemble
import features
import numpy as np
import splitting
import torch

import treadle
import treadle.torch

BATCH = 128
INNER_FOLDS = 3
MEMBERS = {"tried": 4, "final": 8}
CANDIDATES = {
    "coarse-light": {"bins": 16, "source": 0.2},
    "coarse-heavy": {"bins": 16, "source": 0.5},
    "fine-light": {"bins": 64, "source": 0.2},
    "fine-none": {"bins": 64, "source": 0.0},
}
"""How many bins each number is cut into, and the weight of the source among the inputs."""


def train_fold(fold, kernels, *, epochs, grouped):
    """Give each test row's probability of the GPU, and say which candidate was chosen."""
    groups = kernels.group[fold.train] if grouped else np.arange(len(fold.train))
    chosen = next(iter(CANDIDATES))
    if len(set(groups)) >= INNER_FOLDS:  # Otherwise there is too little to choose by.
        inner = splitting.split(kernels.gpu[fold.train], groups if grouped else None, INNER_FOLDS)
        train, valid = (fold.train[rows] for rows in inner[0])
        tried = _fit(fold, "tried", kernels, train, valid, CANDIDATES, epochs)
        chosen = min(tried, key=lambda name: tried[name]["test/brier"])
    final = _fit(fold, "final", kernels, fold.train, fold.test, [chosen], epochs)
    return {**final[chosen], "chosen": chosen}


def _fit(fold, stage, kernels, train, test, candidates, epochs):
    """Train each candidate on `train`, and measure it on `test`."""
    numbers = features.numbers(kernels)
    scaled, bag = features.scaled(numbers, train), features.bag(kernels, train)
    gpu = kernels.gpu.astype(np.float32)
    # Only training rows' runtimes are read. They tell a near tie from a clear win.
    on_cpu, on_gpu = kernels.runtimes[train].T
    margin = np.arcsinh(np.log(on_cpu / on_gpu)).astype(np.float32)

    def fit(name, bins, source):
        ramps = features.ramps(numbers, train, bins)
        inputs = np.hstack([scaled, ramps, source * bag]).astype(np.float32)
        data = treadle.Batches(
            {"inputs": inputs[train], "gpu": gpu[train], "margin": margin}, BATCH
        )
        treadle.seed(fold.seed)
        model = ensemble.Ensemble(inputs.shape[1], MEMBERS[stage])
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, weight_decay=1.0, fused=True)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, data.total_steps(epochs))
        learner = treadle.torch.Learner(
            model, optimizer, ensemble.loss_fn, eval_fn=ensemble.eval_fn, scheduler=scheduler
        )
        directory = fold.directory / f"{stage}-{name}"
        run = treadle.Run(learner, data, directory=directory, seed=fold.seed, keep=1, sinks=[])
        run.fit(epochs=epochs)
        return run.evaluate(treadle.Batches({"inputs": inputs[test], "gpu": gpu[test]}, BATCH))

    return {name: fit(name, **CANDIDATES[name]) for name in candidates}

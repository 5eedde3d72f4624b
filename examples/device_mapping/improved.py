"""The improved model: networks and trees, set up by each fold on its own training rows."""

import ensemble
import features
import numpy as np
import splitting
import torch
from sklearn.ensemble import ExtraTreesRegressor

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
SHARES = (0.5, 0.0)
"""The weight of the trees in the answer."""


def train_fold(fold, kernels, *, epochs, grouped):
    """Give each test row's probability of the GPU, and say what was chosen."""
    groups = kernels.group[fold.train] if grouped else np.arange(len(fold.train))
    chosen, share = next(iter(CANDIDATES)), SHARES[0]
    if len(set(groups)) >= INNER_FOLDS:  # Otherwise there is too little to choose by.
        inner = splitting.split(kernels.gpu[fold.train], groups if grouped else None, INNER_FOLDS)
        train, valid = (fold.train[rows] for rows in inner[0])
        networks, trees = _fit(fold, "tried", kernels, train, valid, CANDIDATES, epochs)

        def error(name, share):
            return np.mean((_blend(networks[name], trees, share) - kernels.gpu[valid]) ** 2)

        chosen = min(CANDIDATES, key=lambda name: error(name, 0))
        share = min(SHARES, key=lambda share: error(chosen, share))
    networks, trees = _fit(fold, "final", kernels, fold.train, fold.test, [chosen], epochs)
    p_gpu = _blend(networks[chosen], trees, share)
    return {
        "test/accuracy": np.mean((p_gpu > 0.5) == kernels.gpu[fold.test]),
        "test/p_gpu": p_gpu,
        "test/p_networks": networks[chosen],
        "chosen": chosen,
        "share": share,
    }


def _blend(networks, trees, share):
    return (1 - share) * networks + share * trees


def _fit(fold, stage, kernels, train, test, candidates, epochs):
    """Train on `train`, and give each candidate's probabilities on `test`, and the trees'."""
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
        return run.evaluate(treadle.Batches(inputs[test], BATCH))["test/p_gpu"]

    columns = np.hstack([scaled, bag[:, :8]])
    # On targets of 0 and 1 a regressor splits as a classifier does, and it accepts one class.
    trees = ExtraTreesRegressor(200, max_features=0.5, random_state=fold.seed)
    trees.fit(columns[train], gpu[train])
    networks = {name: fit(name, **CANDIDATES[name]) for name in candidates}
    return networks, trees.predict(columns[test])

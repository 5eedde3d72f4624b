"""JAX with and without PyTorch, and beside loader workers."""

import warnings
from importlib.util import find_spec
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import treadle

from tests.jax.problems import one_variable
from tests.support.processes import TIMEOUT

needs_pytorch = pytest.mark.skipif(not find_spec("torch"), reason="PyTorch is not installed")


def test_jax_needs_no_pytorch(launch):
    weight = launch.fresh("without_torch.py")
    assert float(weight) == pytest.approx(1 - 0.8**4)


@needs_pytorch
def test_pytorch_needs_no_jax_and_is_not_changed_by_it(launch):
    without, beside = (
        launch("torch_and_jax.py", which).succeeds().stdout for which in ("without", "beside")
    )
    assert without == beside
    assert "'torch'" in without


def total(params, batch, key):
    return treadle.Loss(params["w"], metrics={"sum": treadle.Sum(batch)})


@needs_pytorch
def test_a_pytorch_loader_feeds_jax():
    from torch import arange
    from torch.utils.data import DataLoader, TensorDataset

    loader = DataLoader(TensorDataset(arange(10)), 5)
    assert one_variable(total, train=loader)[0].train(2).metrics["train/sum"] == 45


def test_workers_load_with_numpy_once_jax_is_running():
    def collate(items):
        return np.stack([x for (x,) in items]) + np.random.rand()

    sums = []
    for workers in (0, 2):
        data = treadle.Batches((jnp.arange(12.0),), 4, collate=collate, workers=workers)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run, _ = one_variable(total, train=data)
            run.fit(epochs=2, validate=None)
        assert not [each for each in caught if "JAX" in str(each.message)]
        sums.append(run.epoch_metrics["train/sum"])
    assert sums[0] == sums[1] > 66


@pytest.mark.timeout(TIMEOUT // 4)
@pytest.mark.parametrize("compiled_before", [False, True])
def test_jax_in_a_worker_is_an_error_and_not_a_hang(compiled_before):
    def collate(items):
        return jnp.array(items) * 2

    if compiled_before:
        collate([0, 1, 2, 3, 4])
    data = treadle.Batches(list(range(10)), 5, collate=collate, workers=1)
    with pytest.raises(treadle.UsageError, match="A loader worker cannot compute with JAX"):
        one_variable(total, train=data)[0].fit(epochs=1)


@needs_pytorch
def test_a_run_loads_no_learner_of_a_framework_that_is_merely_imported(launch):
    job = Path(__file__).with_name("unused_backends_job.py")
    loaded = set(launch(job).succeeds().stdout.split())
    assert {"treadle.jax.adapter", "treadle.torch.adapter"} <= loaded
    for name in ("treadle.jax.learner", "treadle.jax.step", "treadle.torch.learner", "optax"):
        assert name not in loaded

"""The host goes on while the device works, and nothing but the time may show it."""

from types import SimpleNamespace

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.array import ArrayImpl

import treadle
from treadle.jax import async_dispatch

from tests.jax.problems import one_variable, squared_error

ONES = treadle.Batches((np.ones(400, np.float32),) * 2, 1)


@pytest.fixture(autouse=True)
def time_stands_still(monkeypatch):
    monkeypatch.setattr("treadle.engine.recorder._MOST_SECONDS", 1e6)


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_nothing_is_read_from_the_device_between_settlings(monkeypatch, micro_batch_size):
    reads, so_far = [], []

    def counted(original):
        return lambda array, *more, **options: reads.append(1) or original(array, *more, **options)

    data = treadle.Batches((np.ones(400, np.float32),) * 2, 2, micro_batch_size=micro_batch_size)
    run, _ = one_variable(learner={"clip_norm": 1, "ema": 0.5}, train=data)
    run.train(1)
    run.on("step")(lambda run: so_far.append(len(reads)))
    # `_value` is behind `float`, `bool` and `item`. NumPy can look into a CPU's memory without it.
    monkeypatch.setattr(ArrayImpl, "_value", property(counted(ArrayImpl._value.fget)))
    for name in ("array", "asarray"):
        convert = getattr(np, name)

        def noting(value, *more, convert=convert, **options):
            reads.extend([1] * isinstance(value, ArrayImpl))
            return convert(value, *more, **options)

        monkeypatch.setattr(np, name, noting)
    run.train(100)
    assert so_far == [0] * 100
    # The update's numbers, and each micro-batch's loss.
    assert len(reads) == (200 if micro_batch_size is None else 300)


def test_the_host_is_two_long_steps_ahead_and_waits_for_short_ones_together(monkeypatch):
    device = SimpleNamespace(now=0.0, free_at=0.0, finished=0, sleeps=0)
    monkeypatch.setattr(async_dispatch, "time", SimpleNamespace(monotonic=lambda: device.now))
    monkeypatch.setattr(async_dispatch, "_in_flight", async_dispatch._InFlight())

    def steps_ahead(step, seconds):
        ends = device.free_at = max(device.now, device.free_at) + seconds

        def wait():
            if ends > device.now:
                device.now, device.finished, device.sleeps = ends, step, device.sleeps + 1

        async_dispatch.dispatched(SimpleNamespace(block_until_ready=wait, is_ready=None), None)
        return step - device.finished

    assert max(steps_ahead(step, 1) for step in range(1, 21)) == 2
    device.sleeps = 0
    assert max(steps_ahead(step, 1e-4) for step in range(21, 341)) == 17
    assert device.sleeps < 320 / 16 + 8
    assert [steps_ahead(step, 1) for step in range(341, 381)][20:] == [2] * 20


def test_a_batch_is_read_before_its_loader_writes_to_it_again():
    memory = np.zeros(64, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:16]  # Aligned, so that JAX need not copy it.

    def collate(items):
        buffer[:] = items
        return buffer

    def loss_fn(params, batch, key):
        slow = jnp.linalg.matrix_power(jnp.eye(200) + params["w"], 3).mean()
        return treadle.Loss(slow * 0, metrics={"seen": batch[:1]})

    data = treadle.Batches(list(range(40)), 1, shuffle=False, collate=collate)
    run, _ = one_variable(loss_fn, train=data)
    assert run.train(40).metrics["train/seen"].tolist() == list(range(40))


def test_a_failing_callback_names_its_own_step():
    def check(x):
        if x == 2:
            raise ValueError("Not two.")

    def loss_fn(params, batch, key):
        jax.experimental.io_callback(check, None, batch[0])
        return params["w"]

    data = treadle.Batches(np.arange(8, dtype=np.float32), 1, shuffle=False)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)Not two.* in step 3\b"):
        one_variable(loss_fn, train=data)[0].train(8)


def test_a_mistake_that_a_new_shape_shows_leaves_the_steps_before_it():
    def loss_fn(params, batch, key):
        return squared_error(params, batch, key) + 0 * batch[0].reshape(2).sum()

    data = treadle.Batches((np.ones(41, np.float32),) * 2, 2)
    run, learner = one_variable(loss_fn, train=data)
    with pytest.raises(TypeError, match="raised in step 21"):
        run.train(30)
    assert (run.step, learner.params["w"]) == (20, pytest.approx(1 - 0.998**20, rel=1e-5))


def test_rows_are_published_in_order_while_the_device_is_still_at_work(monkeypatch):
    """This device is always 40 steps behind the host."""

    class Late(async_dispatch._PendingUpdate):
        def __init__(self, read, is_ready):
            step = run.step
            super().__init__(read, lambda: step < run.step - 40)

    class Lags(treadle.Sink):
        def write(self, row):
            lags[row["step"]] = run.step - row["step"]

    lags = {}
    monkeypatch.setattr(async_dispatch, "_PendingUpdate", Late)
    run, _ = one_variable(train=ONES, sinks=[Lags()])
    losses = [row["train/loss"] for row in run.train(390).per_step]
    assert losses == pytest.approx([0.998 ** (2 * step) for step in range(390)], rel=1e-3)
    assert list(lags) == list(range(1, 391))
    assert all(40 <= lags[step] < 200 for step in range(1, 200))

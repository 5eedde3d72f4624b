"""Small steps are made several to a call, and nothing but the time may show it."""

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax._src.array import ArrayImpl
from jax_backend.problems import bits, noisy, one_variable, points, squared_error

import treadle
from treadle.jax import grouping

from support.compare import assert_same_run

ONES = treadle.Batches((np.ones(400, np.float32),) * 2, 1)


@pytest.fixture
def calls(monkeypatch):
    """The number of steps in each call of a compiled loop, on a machine where time stands still."""
    counts, send = [], grouping.Grouper._send

    def counting(self, **options):
        counts.append(self._open.count)
        send(self, **options)

    monkeypatch.setattr(grouping.Grouper, "_send", counting)
    monkeypatch.setattr(grouping, "_MOST_SECONDS", 1e6)
    monkeypatch.setattr("treadle.ledger._MOST_SECONDS", 1e6)
    return counts


def test_the_bits_do_not_depend_on_grouping(tmp_path, calls, monkeypatch, optimized):
    """With dropout, a running mean, clipping, an average, skips and a short last batch."""
    x, y = points(62)
    x[17] = np.nan

    def train(name, *, looking=False):
        calls.clear()
        data = treadle.Batches((x, y), 6)
        run, learner = noisy(tmp_path / name, optimizer=optax.adam(0.01), train=data, valid=None)
        if looking:
            run.on("step")(lambda run: learner.params)
        run.fit(epochs=3)
        assert run.epoch_metrics["train/skipped"] == 1
        return max(calls, default=0)

    assert train("grouped") == 10
    assert train("watched", looking=True) == 1
    monkeypatch.setattr(grouping, "_MOST_PARAMETERS", 0)
    assert train("no loop") == 0
    assert_same_run(tmp_path / "grouped", tmp_path / "watched")
    assert_same_run(tmp_path / "grouped", tmp_path / "no loop")


@pytest.mark.parametrize("micro_batch_size", [None, 1])
def test_nothing_is_read_from_the_device_between_settlings(calls, monkeypatch, micro_batch_size):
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
    calls.clear()
    run.train(100)
    assert so_far == [0] * 100
    # The update's numbers and the loss: of each group, or of each step and micro-batch.
    assert len(reads) == (2 * len(calls) if micro_batch_size is None else 300)
    assert len(calls) < 10


def test_a_handler_sees_the_parameters_of_its_own_step_even_while_it_traces(calls):
    run, learner = one_variable(train=ONES)
    seen = []
    run.on("step", every=30)(lambda run: seen.append(jax.jit(lambda: learner.params["w"])()))
    run.train(100)
    assert max(calls) > 1
    assert seen == pytest.approx([1 - 0.998**step for step in (30, 60, 90)], rel=1e-5)


@pytest.mark.parametrize("options", [jax.disable_jit, lambda: jax.threefry_partitionable(False)])
def test_the_options_of_a_handler_that_reads_do_not_reach_the_waiting_steps(calls, options):
    def loss_fn(params, batch, key):
        return params["w"] * jax.random.normal(key, (4,)).sum()

    (plain, alone), (run, learner) = (one_variable(loss_fn, train=ONES) for _ in range(2))

    @run.on("step", every=7)
    def look(run):
        with options():
            assert learner.params["w"].shape == ()

    assert plain.train(30).step == run.train(30).step
    assert max(calls) > 1
    assert bits(learner.params) == bits(alone.params)


def test_a_batch_is_copied_before_its_loader_writes_to_it_again(calls):
    buffer = np.zeros(1, np.float32)

    def collate(items):
        buffer[:] = items
        return buffer

    def loss_fn(params, batch, key):
        return treadle.Loss(params["w"], metrics={"seen": batch})

    data = treadle.Batches(list(range(40)), 1, shuffle=False, collate=collate)
    run, _ = one_variable(loss_fn, train=data)
    assert run.train(40).metrics["train/seen"].tolist() == list(range(40))
    assert max(calls) > 1


def test_each_step_of_a_group_has_its_own_key(calls):
    def loss_fn(params, batch, key):
        return treadle.Loss(params["w"], metrics={"key": treadle.Reduce(key, list)})

    keys = one_variable(loss_fn, train=ONES)[0].train(12).metrics["train/key"]
    assert len({tuple(jax.random.key_data(key).tolist()) for key in keys}) == 12
    assert max(calls) > 1


def test_slow_steps_go_one_at_a_time(calls, monkeypatch):
    monkeypatch.setattr(grouping, "_MOST_SECONDS", 0)
    one_variable(train=ONES)[0].train(20)
    assert calls == [1] * 20


def test_large_batches_and_convolutions_are_not_staged(calls):
    def convolving(params, batch, key):
        return jnp.convolve(batch[0] * params["w"], batch[1]).sum()

    large = treadle.Batches((np.ones((2, 1 << 16), np.float32),) * 2, 1)
    assert one_variable(train=large)[0].train(4).step == 4
    assert one_variable(convolving)[0].train(4).step == 4
    assert calls == []


def test_a_failing_callback_names_its_own_step(calls):
    def check(x):
        if x == 2:
            raise ValueError("Not two.")

    def loss_fn(params, batch, key):
        jax.experimental.io_callback(check, None, batch[0])
        return params["w"]

    data = treadle.Batches(np.arange(8, dtype=np.float32), 1, shuffle=False)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)Not two.* in step 3\b"):
        one_variable(loss_fn, train=data)[0].train(8)


def test_a_mistake_that_a_new_shape_shows_leaves_the_steps_before_it(calls):
    def loss_fn(params, batch, key):
        return squared_error(params, batch, key) + 0 * batch[0].reshape(2).sum()

    data = treadle.Batches((np.ones(41, np.float32),) * 2, 2)
    run, learner = one_variable(loss_fn, train=data)
    with pytest.raises(TypeError, match="raised in step 21"):
        run.train(30)
    assert (run.step, learner.params["w"]) == (20, pytest.approx(1 - 0.998**20, rel=1e-5))


def test_a_run_whose_staged_steps_were_lost_cannot_be_saved(tmp_path, calls):
    def out_of_memory(*_):
        raise MemoryError

    run, learner = one_variable(train=ONES, directory=tmp_path)
    run.train(20)
    saved = bits(learner.params)
    run.checkpoint()
    kinds = learner._programs._grouper._kinds
    kinds |= {key: kind._replace(program=out_of_memory) for key, kind in kinds.items()}
    with pytest.raises(MemoryError, match="steps 21 to 23"):
        run.train(3)
    with pytest.raises(treadle.UsageError, match="cannot go on or be saved"):
        run.checkpoint()
    assert bits(one_variable(train=ONES, directory=tmp_path)[1].params) == saved


def test_rows_are_published_in_order_while_the_device_is_still_at_work(calls, monkeypatch):
    """This device is always 40 steps behind the host."""
    run, learner = one_variable(train=ONES)
    grouper, lags = learner._programs._grouper, []
    monkeypatch.setattr(
        grouping._Group, "is_ready", lambda group: group.first + group.count < run.step - 40
    )
    publish = run._executor.ledger._publish

    def noting(rows):
        lags.append((run.step - rows[-1][1]["step"], grouper._open is not None))
        publish(rows)

    monkeypatch.setattr(run._executor.ledger, "_publish", noting)
    losses = [row["train/loss"] for row in run.train(390).per_step]
    assert losses == pytest.approx([0.998 ** (2 * step) for step in range(390)], rel=1e-3)
    assert len(lags) == 4
    assert all(lag > 40 and staged for lag, staged in lags[:-1])
    assert lags[-1] == (0, False)

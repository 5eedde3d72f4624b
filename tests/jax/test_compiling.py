"""What goes into a compiled step, what comes out, and how often it is compiled."""

import dataclasses
import functools
import math
from collections import UserDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import treadle
import treadle.text

from tests.jax.problems import one_variable

LABELS = np.arange(10, dtype=np.float32)


def counting(shapes):
    def loss_fn(params, batch, key):
        shapes.append(batch.shape)
        return params["w"] * batch.mean()

    return loss_fn


class Spread(treadle.Metric):
    def __init__(self, values):
        self.ends = {"low": values.min(), "high": values.max()}

    def merge(self, other):
        self.ends["low"] = min(self.ends["low"], other.ends["low"])
        self.ends["high"] = max(self.ends["high"], other.ends["high"])
        return self

    def compute(self):
        return self.ends["high"] - self.ends["low"]


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_every_reducer_works_from_inside_jit(micro_batch_size):
    def loss_fn(params, y, key):
        treadle.log("logged", y.mean())
        metrics = {
            "plain": y.mean(),
            "constant": 3,
            "nested": {"half": y.mean() / 2},
            "masked": treadle.Mean(y, y >= 8),
            "mapped": treadle.Mean(y).map(math.exp),
            "sum": treadle.Sum(y.astype(jnp.bfloat16)),
            "counts": treadle.Sum(jnp.bincount(y.astype(int) % 3, length=3), elementwise=True),
            "min": treadle.Min(y),
            "max": treadle.Max(y),
            "last": treadle.Last(y[-1]),
            "median": treadle.Reduce(y, lambda parts: np.median(np.concatenate(parts))),
            "spread": Spread(y).map(lambda spread: -spread),
            "all": y,
            "items": treadle.Rate(y.sum()),
        }
        return treadle.Loss(params["w"], metrics=metrics)

    data = treadle.Batches(LABELS, 4, micro_batch_size=micro_batch_size, shuffle=False)
    run, _ = one_variable(loss_fn, train=data, valid=data)
    expected = {
        "logged": 4.5, "plain": 4.5, "constant": 3, "nested/half": 2.25, "masked": 8.5,
        "mapped": math.exp(4.5), "sum": 45, "counts": [4, 3, 3], "min": 0, "max": 9, "last": 9,
        "median": 4.5, "spread": -9, "all": LABELS,
    }  # fmt: skip
    for kind, reply in (("train", run.train(3)), ("valid", run.validate())):
        for name, value in expected.items():
            assert reply.metrics[f"{kind}/{name}"] == pytest.approx(value), name
    assert run.metrics["time/items"] > 0


def test_an_aggregate_hears_each_call_and_not_the_trace():
    def loss_fn(params, y, key):
        treadle.log("sum", treadle.Sum(y))
        with treadle.aggregate(isolated=True):
            treadle.log("hidden", y.mean())
        return treadle.Loss(params["w"], metrics={"returned": y.mean()})

    run, _ = one_variable(loss_fn, train=treadle.Batches(LABELS, 5))
    with treadle.aggregate() as seen:
        run.train(4)
    assert dict(seen) == {"sum": 90}
    assert "train/hidden" not in run.metrics


def test_logging_from_an_inner_transformation_is_explained():
    def loss_fn(params, batch, key):
        jax.jit(lambda w: treadle.log("inner", 2 * w))(params["w"])
        return params["w"]

    with pytest.raises(jax.errors.UnexpectedTracerError, match="log it outside"):
        one_variable(loss_fn)[0].train(1)


@pytest.mark.parametrize(
    ("micro_batch_size", "expected"), [(None, [(4,), (2,)]), (2, [(2,)]), (3, [(3,), (1,), (2,)])]
)
def test_each_shape_is_traced_once_over_epochs_validations_and_checkpoints(
    tmp_path, micro_batch_size, expected
):
    trained, checked = [], []
    data = treadle.Batches(LABELS, 4, micro_batch_size=micro_batch_size)
    options = {"eval_fn": counting(checked), "ema": 0.5}
    run, _ = one_variable(
        counting(trained), learner=options, train=data, valid=data, directory=tmp_path
    )
    run.fit(epochs=3, best=treadle.minimize("valid/loss"))
    with run.best_weights():
        run.validate()
    run.fit(epochs=4)
    assert checked == expected
    # A last step of a single micro-batch is compiled together with its update.
    assert trained == expected + [(2,)] * (micro_batch_size == 2)


def test_nothing_is_compiled_after_the_first_epoch():
    compiled = []

    def listener(event, seconds, **_):
        compiled.extend([event] * event.startswith("/jax/core/compile"))

    data = treadle.Batches(jnp.arange(10.0), 4, micro_batch_size=3)
    options = {"ema": 0.5, "diagnostics": treadle.Diagnostics()}
    run, _ = one_variable(counting([]), learner=options, train=data, valid=data)
    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        run.fit(epochs=1)
        first = len(compiled)
        run.fit(epochs=4)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert len(compiled) == first > 0


def test_token_batches_of_rounded_lengths_have_two_shapes_per_width_at_most():
    lengths = np.random.default_rng(0).integers(1, 49, 400)
    data = treadle.TokenBatches(
        [np.ones(length, np.float32) for length in lengths],
        -(-lengths // 16) * 16,
        max_tokens=192,
        collate=functools.partial(treadle.text.pad, multiple_of=16),
    )
    shapes = []
    run, _ = one_variable(counting(shapes), train=data, valid=None)
    run.fit(epochs=3)
    assert run.step > 150
    assert len(shapes) <= 2 * 3


def test_many_shapes_get_one_notice(monkeypatch):
    class Notes(treadle.Sink):
        def write(self, row):
            pass

        def note(self, text):
            notes.append(text)

    notes = []
    monkeypatch.setattr("treadle.jax.step._MANY_SHAPES", 3)
    data = treadle.Batches([np.ones(n, np.float32) for n in range(1, 6)], None)
    one_variable(counting([]), train=data, sinks=[Notes()])[0].train(5)
    assert sum("compiled for 3 kinds of batch" in note for note in notes) == 1


@dataclasses.dataclass(frozen=True)
class Batch:
    fields: UserDict
    names: list
    task: str


def named_batches():
    def collate(items):
        return Batch(UserDict(y=np.float32(items)), [f"n{item}" for item in items], "double")

    return treadle.Batches(list(range(6)), 2, collate=collate, shuffle=False)


def test_strings_pass_round_the_compiled_function():
    traces = []

    def loss_fn(params, batch, key):
        traces.append(batch.task)
        y = batch.fields["y"] * (2 if batch.task == "double" else 1)
        return treadle.Loss(params["w"], metrics={"names": batch.names, "y": y})

    metrics = one_variable(loss_fn, train=named_batches())[0].train(3).metrics
    assert metrics["train/names"] == [f"n{number}" for number in range(6)]
    assert metrics["train/y"].tolist() == [0, 2, 4, 6, 8, 10]
    assert traces == ["double"]


def test_reading_a_batchs_strings_is_an_error():
    run, _ = one_variable(lambda p, batch, k: p["w"] * len(batch.names[0]), train=named_batches())
    with pytest.raises(treadle.UsageError, match="cannot read a batch's strings"):
        run.train(1)

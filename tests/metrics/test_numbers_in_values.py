"""Numbers that are reported inside dicts and arrays."""

import numpy as np
import pytest
import torch
import torchmetrics

import treadle

X = np.arange(5.0)


def make_run(fn, directory=None, sinks=(), size=2, **options):
    data = treadle.Batches(X, size, shuffle=False, **options)
    return treadle.Run(fn, data, data, directory=directory, sinks=list(sinks))


def column(directory, name):
    return [row.get(name) for row in treadle.history(directory) if "train/samples" in row]


def span(low, high):
    return {"low": low, "ends": {"high": torch.tensor(high), "unit": "m"}}


class Span(treadle.Metric):
    def __init__(self, batch):
        self.low, self.high = batch.min(), batch.max()

    def merge(self, other):
        return Span(np.array([self.low, self.high, other.low, other.high]))

    def compute(self):
        return span(self.low, self.high)


class TorchSpan(torchmetrics.CatMetric):
    def compute(self):
        values = super().compute()
        return span(values.min().item(), values.max().item())


def in_a_collection(batch):
    metrics = torchmetrics.MetricCollection({"span": TorchSpan()})
    metrics.update(torch.tensor(batch))
    return {"all": metrics}


def span_of(values):
    return span(min(values), max(values))


DICTS = {
    "reduce": lambda x: {"all/span": treadle.Reduce(x, lambda v: span_of(np.concatenate(v)))},
    "subclass": lambda x: {"all/span": Span(x)},
    "mapped": lambda x: {"all": {"span": treadle.Collect(x).map(span_of), "seen": x}},
    "torchmetrics": in_a_collection,
}


@pytest.mark.parametrize("kind", DICTS)
def test_each_number_in_a_reducers_dict_is_a_metric_and_the_dict_stays(tmp_path, kind):
    run = make_run(DICTS[kind], tmp_path)
    trained = run.train(3).metrics
    assert run.fit(epochs=1, best=treadle.maximize("valid/all/span/ends/high")).best.value == 4
    assert column(tmp_path, "train/all/span/ends/high") == [1, 3, 4]
    assert treadle.history(tmp_path)[-1]["valid/all/span/low"] == 0
    tested = run.evaluate(treadle.Batches(X, 3))
    for name, metrics in (("train", trained), ("valid", run.metrics), ("test", tested)):
        assert metrics[f"{name}/all/span"] == span(0, 4)
        assert metrics[f"{name}/all/span/ends/high"] == 4


def test_sinks_aggregates_and_the_learner_get_the_numbers_of_a_dict():
    class Listening(treadle.Function, treadle.Sink):
        def validated(self, metrics, names):
            heard.append(metrics["valid/span/ends/high"])

        def write(self, row):
            heard.extend(value for name, value in row.items() if name.endswith("high"))

    heard, both = [], Listening(lambda batch: treadle.log("span", Span(batch)))
    with treadle.aggregate() as seen:
        make_run(both, sinks=[both]).fit(epochs=1)
    assert heard == [1, 3, 4, 4, 4] and dict(seen)["span/ends/high"] == 4


def test_numbers_nested_or_beside_predictions_are_means(tmp_path):
    run = make_run(lambda x: {"a": {"b": {"c": x.mean()}}, "d": {"e": x.mean(), "f": x}}, tmp_path)
    run.fit(epochs=1)
    assert run.metrics["valid/a/b/c"] == run.metrics["valid/d/e"] == 2
    assert run.metrics["valid/d"]["f"].tolist() == X.tolist()
    assert column(tmp_path, "train/d/e") == column(tmp_path, "train/a/b/c") == [0.5, 2.5, 4]


def test_a_dicts_entry_cannot_hide_another_metric():
    run = make_run(lambda batch: {"span": Span(batch), "span/low": 7})
    with pytest.raises(treadle.UsageError, match="Two metrics are called 'valid/span/low'"):
        run.validate()


@pytest.mark.parametrize(
    ("options", "means"),
    [
        ({}, [0.5, 2.5, 4]),
        ({"micro_batch_size": 1}, [0.5, 2.5, 4]),
        ({"size": 1}, [0, 1, 2, 3, 4]),
        ({"size": 5, "micro_batch_size": 3}, [2]),
    ],
)
def test_an_array_of_one_number_is_in_every_steps_row(tmp_path, options, means):
    def report(batch):
        boxed = torch.tensor(batch).mean(0, keepdim=True)
        return {"bare": boxed, "in": {"dict": boxed[None]}, "last": treadle.Last(boxed * 0)}

    run = make_run(report, tmp_path, **options)
    run.train(len(means))
    assert column(tmp_path, "train/bare") == column(tmp_path, "train/in/dict") == means
    assert column(tmp_path, "train/last") == [0] * len(means)
    assert run.epoch_metrics["train/bare"] == 2


def test_an_array_of_one_number_takes_the_losss_weight():
    run = make_run(lambda x: treadle.Loss(x.mean(), x.sum(), {"same": x.mean(keepdims=True)}))
    assert run.train(3).metrics["train/same"] == run.validate().metrics["valid/same"] == 2.9


@pytest.mark.parametrize("first_launch", [0, 2])
def test_predictions_for_a_last_batch_of_one_sample_stay_predictions(tmp_path, first_launch):
    def report(x):
        kinds = {"bare": x, "dict": {"x": x}, "joined": treadle.Reduce(x, np.concatenate)}
        return {"boxed": x.mean(keepdims=True), "seen": treadle.Collect(x), **kinds}

    make_run(report, tmp_path).fit(steps=first_launch, validate=None)
    last = make_run(report, tmp_path).train(3 - first_launch).per_step[-1]
    assert [last[f"train/{name}"].tolist() for name in ("bare", "joined", "seen")] == [[4]] * 3
    names = {name for row in treadle.history(tmp_path) for name in row if "train/" in name}
    assert names == {"train/boxed", "train/samples", "train/skipped"}
    assert column(tmp_path, "train/boxed") == [0.5, 2.5, 4]

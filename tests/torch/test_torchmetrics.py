"""Expected values come from scikit-learn and NumPy, over all the data at once."""

import json
import math

import numpy as np
import pytest
import torch
import torchmetrics as tm
from sklearn import metrics as sk
from torchmetrics.classification import BinaryAUROC, BinaryF1Score, BinaryPrecision, BinaryRecall

import treadle
import treadle.torch

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.random(50).astype(np.float32)
LABELS = (SCORES + RANDOM.normal(0, 0.4, 50) > 0.5).astype(np.int64)
GUESSES = SCORES > 0.5

pytestmark = pytest.mark.filterwarnings("ignore:No (positive|negative) samples")


def run_with(report, batch_size=16, micro_batch_size=3, **options):
    """`report(scores, labels)` gives the metrics. Validation has the first 20 samples."""

    def loss_fn(model, batch):
        return treadle.Loss(model(batch[0][:, None]).mean(), metrics=report(*batch))

    model = torch.nn.Linear(1, 1)
    return treadle.Run(
        treadle.torch.Learner(model, torch.optim.SGD(model.parameters(), 0.1), loss_fn),
        treadle.Batches((SCORES, LABELS), batch_size, micro_batch_size=micro_batch_size),
        valid=treadle.Batches((SCORES[:20], LABELS[:20]), 7),
        sinks=[],
        **options,
    )


def updated(metric, *arguments):
    metric.update(*arguments)
    return metric


@pytest.mark.parametrize("style", ["kept", "fresh", "called", "logged"])
def test_steps_replies_and_validations_are_each_exact(style):
    kept = {"auroc": BinaryAUROC(), "f1": BinaryF1Score()}

    def report(scores, labels):
        metrics = {"auroc": BinaryAUROC(), "f1": BinaryF1Score()} if style == "fresh" else kept
        for name, metric in metrics.items():
            (metric if style == "called" else metric.update)(scores, labels)
            if style == "logged":
                treadle.log(name, metric)
        return {} if style == "logged" else metrics

    run = run_with(report)
    for _ in range(2):
        trained, checked = run.train(4), run.validate().metrics
        assert trained.metrics["train/auroc"] == pytest.approx(sk.roc_auc_score(LABELS, SCORES))
        assert trained.metrics["train/f1"] == pytest.approx(sk.f1_score(LABELS, GUESSES))
        own = np.concatenate(run.samples(run.step - 2))
        expected = sk.roc_auc_score(LABELS[own], SCORES[own])
        assert trained.per_step[1]["train/auroc"] == pytest.approx(expected)
        assert checked["valid/auroc"] == pytest.approx(sk.roc_auc_score(LABELS[:20], SCORES[:20]))
        assert checked["valid/f1"] == pytest.approx(sk.f1_score(LABELS[:20], GUESSES[:20]))


def test_a_collection_gives_a_metric_per_member_that_can_be_watched(tmp_path):
    both = tm.MetricCollection({"p": BinaryPrecision(), "r": BinaryRecall()}, prefix="b_")
    run = run_with(lambda *batch: {"m": updated(both, *batch)}, directory=tmp_path)
    best = run.fit(epochs=2, best=treadle.maximize("valid/m/b_r")).best
    assert best.value == pytest.approx(sk.recall_score(LABELS[:20], GUESSES[:20]))
    expected = sk.precision_score(LABELS[:20], GUESSES[:20])
    assert treadle.history(tmp_path)[-1]["valid/m/b_p"] == pytest.approx(expected)


class FromTen(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("count", torch.tensor(10), "sum")

    def update(self, scores, labels):
        self.count += len(labels)

    def compute(self):
        return self.count


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        (tm.PearsonCorrCoef(), np.corrcoef(SCORES, LABELS)[0, 1]),
        (tm.R2Score(), sk.r2_score(LABELS, SCORES)),
        (tm.MeanAbsoluteError() * 2, 2 * sk.mean_absolute_error(LABELS, SCORES)),
        (tm.ConfusionMatrix("binary"), sk.confusion_matrix(LABELS, GUESSES)),
        (FromTen(), 60),
    ],
    ids=["stacked", "summed", "composed", "array", "default"],
)
@pytest.mark.filterwarnings("ignore:The variance of predictions")
def test_each_kind_of_state_merges(metric, expected):
    run = run_with(lambda scores, labels: {"m": updated(metric, scores, labels.float())}, 25)
    assert np.asarray(run.train(2).metrics["train/m"]) == pytest.approx(expected, rel=1e-5)


def test_a_metric_that_computes_a_dict_gives_one_per_key():
    each = tm.ClasswiseWrapper(tm.F1Score("multiclass", num_classes=2, average=None), prefix="c")
    run = run_with(lambda scores, labels: {"f1": updated(each, (scores > 0.5).long(), labels)})
    found = run.train(4).metrics
    expected = sk.f1_score(LABELS, GUESSES, average=None)
    assert [found["train/f1/c0"], found["train/f1/c1"]] == pytest.approx(expected)


def test_an_eval_fn_may_return_them_in_a_dict_and_one_not_updated_reports_nothing():
    def measure(model, batch):
        return {"by": {"f1": updated(BinaryF1Score(), *batch), "unused": BinaryF1Score()}}

    data = treadle.Batches((SCORES, LABELS), 1)
    found = run_with(lambda *batch: {}).evaluate(data, fn=measure)
    assert found == {"test/by/f1": pytest.approx(sk.f1_score(LABELS, GUESSES)), "test/samples": 50}


def test_a_step_with_too_few_samples_is_nan_and_still_counts_in_the_whole():
    run = run_with(lambda scores, labels: {"r2": updated(tm.R2Score(), scores, labels.float())}, 7)
    with pytest.warns(treadle.TreadleWarning, match="R2Score could not be computed"):
        trained = run.train(8)
    assert math.isnan(trained.per_step[-1]["train/r2"])
    assert trained.metrics["train/r2"] == pytest.approx(sk.r2_score(LABELS, SCORES), rel=1e-5)


def test_a_metric_that_remembers_earlier_batches_is_refused():
    running = tm.wrappers.Running(tm.SumMetric(), window=2)
    with pytest.raises(treadle.UsageError, match="'m': this Running remembers earlier batches"):
        run_with(lambda scores, labels: {"m": updated(running, scores)}).train(1)


def test_a_metric_that_torchmetrics_merges_wrongly_is_refused():
    with pytest.raises(treadle.UsageError, match="Report MeanSquaredError"):
        run_with(lambda *batch: {"m": updated(tm.NormalizedRootMeanSquaredError(), *batch)}).train(
            1
        )


def test_one_name_cannot_have_two_kinds_of_metric():
    kinds = iter([BinaryF1Score, BinaryRecall])
    with pytest.raises(treadle.UsageError, match="BinaryF1Score cannot be merged with a BinaryRec"):
        run_with(lambda *batch: {"m": updated(next(kinds)(), *batch)}, 6).train(1)


def test_processes_with_unequal_shares_agree_on_the_exact_value(launch, tmp_path):
    np.savez(tmp_path / "data.npz", scores=SCORES, labels=LABELS)
    for found in map(json.loads, launch.job(2, "unequal_shares.py")):
        for name in ("train", "valid"):
            assert found[f"{name}/m/auroc"] == pytest.approx(sk.roc_auc_score(LABELS, SCORES))
            assert found[f"{name}/m/f1"] == pytest.approx(sk.f1_score(LABELS, GUESSES))

"""Wrong arguments get an error that says what to write."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import treadle
import treadle.torch
from treadle import every, minimize

from tests.support.models import Augmented, classify, network, noisy, points


def fit(**options):
    noisy()[0].fit(**options)


def train_on(loss_fn):
    noisy(loss_fn=loss_fn)[0].train(1)


def learner(**options):
    noisy(learner=options)


def plateau_on(name):
    def make(optimizer):
        return {"scheduler": treadle.on_metric(lr_scheduler.ReduceLROnPlateau(optimizer), name)}

    noisy(learner=make)[0].fit(epochs=1)


def foreign_optimizer():
    treadle.torch.Learner(network(), torch.optim.SGD(network().parameters()), classify)


MISTAKES = [
    (lambda: noisy(train=Augmented()), r"treadle.Batches\(data, batch_size"),
    (lambda: noisy(valid=points()), r"valid must be a data source.*treadle.Batches"),
    (lambda: noisy(valid={"train": treadle.Batches([1], 1)}), "Choose another name"),
    (lambda: noisy(sinks=treadle.Console()), r"\[treadle.Console\(\)\]"),
    (lambda: noisy(keep=0), "keep must be a whole number of at least 1"),
    (lambda: noisy(directory="s4://bucket/run"), "knows no s4://"),
    (lambda: treadle.Run(network(), treadle.Batches([1], 1)), "treadle.torch.Learner"),
    (lambda: treadle.Batches([], 4), "empty"),
    (lambda: treadle.Batches((np.zeros((0, 2)), np.zeros(0)), 4), "empty"),
    (lambda: treadle.Batches((np.zeros(3), np.zeros(4)), 4), r"different lengths: \[3, 4\]"),
    (lambda: treadle.Batches(iter([1]), 4), "treadle.Stream"),
    (lambda: treadle.Batches([1], 0), "batch_size must be a whole number"),
    (lambda: treadle.Batches([1, 2], 1, weights=[1]), "1 values for 2 samples"),
    (lambda: treadle.Batches([1, 2], 1, weights=[1, -1]), "none negative"),
    (lambda: noisy(train=treadle.Batches([1], 2, drop_last=True)), "leaves nothing"),
    (lambda: train_on(lambda model, batch: model(batch[0])), r"shape \(6, 2\).*loss.mean\(\)"),
    (lambda: train_on(lambda model, batch: (model(batch[0]).sum(), {})), r"treadle.Loss\(loss"),
    (lambda: train_on(lambda model, batch: None), "must return the loss"),
    (lambda: train_on(lambda model, batch: model(batch[0]).sum().item()), r"\.item\(\)"),
    (lambda: train_on(lambda m, b: treadle.Loss(m(b[0]).sum(), {"a": 1})), "metrics="),
    (lambda: train_on(lambda m, b: treadle.Loss(m(b[0]).sum(), -1)), "0 or more"),
    (lambda: train_on(nn.CrossEntropyLoss()), r"gets \(model, batch\)"),
    (lambda: train_on(lambda batch: 0), r"def loss_fn\(model, batch\)"),
    (lambda: learner(precision="half"), "'bf16', 'fp16'"),
    (lambda: learner(skip=["nan"]), "nonfinite"),
    (lambda: learner(ema=1.5), "below 1"),
    (lambda: learner(eval_fn={"vaild": classify}), "Did you mean 'valid'"),
    (
        lambda: noisy(learner=lambda o: {"scheduler": lr_scheduler.ReduceLROnPlateau(o)}),
        "on_metric",
    ),
    (foreign_optimizer, "none of the model's parameters"),
    (lambda: plateau_on("valid/los"), "Did you mean 'valid/loss'"),
    (lambda: plateau_on("loss"), "as in valid/loss"),
    (lambda: fit(), "no limit"),
    (lambda: fit(best=minimize("valid/loss")), "no limit"),
    (lambda: fit(epochs=1, best=minimize("valid/acuracy")), "'valid/accuracy'.*valid/loss"),
    (lambda: fit(epochs=1, best=minimize("val/accuracy")), "valid/accuracy, valid/loss"),
    (lambda: fit(epochs=1, best="valid/loss"), "treadle.minimize"),
    (lambda: fit(epochs=1, best=minimize("valid/loss"), validate=None), "turns that set off"),
    (lambda: fit(epochs=1, validate=100), r"treadle.every\(steps=100\)"),
    (lambda: fit(epochs=1, validate=every(minutes=1)), "cannot follow the clock"),
    (lambda: fit(epochs=1, validate={"val": every(steps=1)}), "Did you mean 'valid'"),
    (lambda: fit(epochs=1.5), "whole number"),
    (lambda: noisy()[0].checkpoint(), r"Run\(directory=\)"),
    (lambda: noisy(valid=None)[0].validate(), r"Run\(valid=\)"),
    (lambda: noisy()[0].execute([treadle.Validate]), "not a workload"),
    (lambda: noisy()[0].execute(lambda run: []), r"plan\(run\)"),
    (lambda: noisy()[0].on(print), r'@run.on\("step"\)'),
    (lambda: noisy()[0].on("step")(lambda: None), "takes the run"),
    (lambda: noisy()[0].track("count", 3), "state_dict"),
    (lambda: noisy()[0].samples(0), "counted from 1"),
    (lambda: noisy()[0].best_weights().__enter__(), "best=treadle.minimize"),
    (lambda: treadle.Train(1, until=2), "not both"),
]


@pytest.mark.parametrize(("mistake", "advice"), MISTAKES, ids=[advice for _, advice in MISTAKES])
def test_the_error_says_what_to_write(mistake, advice):
    with pytest.raises(treadle.UsageError, match=advice):
        mistake()


def test_a_misspelt_metric_names_the_right_one():
    run, _ = noisy()
    reply = run.train(1)
    for metrics in (run.metrics, reply.metrics, reply.per_step[0]):
        with pytest.raises(KeyError, match="Did you mean 'train/accuracy'"):
            metrics["train/acuracy"]


def test_a_run_whose_metric_raised_refuses_to_save_a_history_with_a_gap(tmp_path):
    data = treadle.Batches([1], 1)
    run = treadle.Run(lambda _: {"x": treadle.Reduce(1, lambda _: 1 / 0)}, data, directory=tmp_path)
    with pytest.raises(ZeroDivisionError):
        run.train(1)
    with pytest.raises(treadle.UsageError, match="Make a new Run"):
        run.checkpoint()

"""Treadle, on PyTorch."""

from torch.nn.functional import mse_loss

import treadle
import treadle.torch
from benchmarks.correctness import problem

_EXACT = "`micro_batch_size=4` and `exact=True`"
OPT_INS = {"tokens": "`Loss(value, weight=tokens)`", "two": _EXACT, "two-noisy": _EXACT}


def make_run(model, data, valid=None, loss_fn=None, **options):
    loss_fn = loss_fn or (lambda model, batch: mse_loss(model(batch[0]), batch[1]))
    learner = treadle.torch.Learner(model, problem.sgd(model), loss_fn)
    return treadle.Run(learner, data, valid, sinks=[], **options)


def train(job, after_step):
    treadle.torch.setup()
    model = problem.network(job.noisy)
    points = problem.Points(problem.SAMPLES, job.noisy)
    data = treadle.Batches(points, problem.BATCH, micro_batch_size=4 if job.careful else None)
    valid = treadle.Batches(problem.VALID, problem.VALID_BATCH)
    run = make_run(model, data, valid, directory=job.directory, exact=job.careful)
    run.on("step")(lambda run: after_step(problem.weights(model)))
    run.fit(
        epochs=problem.EPOCHS,
        validate=job.validate_every and treadle.every(epochs=job.validate_every),
        checkpoint=job.save_every and treadle.every(steps=job.save_every),
    )
    return problem.weights(model)


def validate(careful):
    treadle.torch.setup()
    data = treadle.Batches(problem.VALID, problem.VALID_BATCH)
    run = make_run(problem.network(), treadle.Batches(problem.VALID, problem.BATCH), data)
    return run.validate().metrics["valid/loss"]


def accumulate(careful):
    def loss_fn(model, batch):
        inputs, targets = batch
        tokens = (targets != problem.IGNORED).sum() if careful else None
        return treadle.Loss(problem.token_loss(model(inputs), targets), weight=tokens)

    model = problem.bigram()
    data = treadle.Batches(problem.TOKENS, 2, micro_batch_size=1)
    make_run(model, data, loss_fn=loss_fn).train(1)
    return problem.weights(model)

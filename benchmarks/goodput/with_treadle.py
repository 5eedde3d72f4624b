"""FOLDER SEED [CHECKPOINT]: the run, or its replay from a checkpoint."""

import json
import sys
from pathlib import Path

import treadle
import treadle.torch
from benchmarks.goodput.faults import SIZE, STALL_SECONDS, STEPS, STEPS_PER_SAVE, Faults
from examples import language_model as example


def main(folder, seed, replayed=None):
    def loss_fn(model, batch):
        if model.training:
            batch = faults.before_pass(run.step + 1, batch)
        return example.loss_fn(model, batch)

    treadle.torch.setup()
    treadle.seed(0)
    faults, (train, valid) = Faults(folder, seed), example.read_corpora(SIZE)
    run = treadle.Run(
        example.make_learner(example.Transformer(SIZE), SIZE, loss_fn),
        treadle.Mix(train, example.WEIGHTS, SIZE.batch_size, micro_batch_size="auto"),
        treadle.Batches(valid["modules"], SIZE.batch_size),
        directory=Path(folder, "run"),
        start_from=replayed,
        keep=treadle.Keep(every=STEPS),  # That keeps step 0, for the replay.
        stall_timeout=STALL_SECONDS,
    )
    result = run.fit(
        steps=STEPS,
        validate=treadle.every(steps=STEPS),
        checkpoint=treadle.every(steps=STEPS_PER_SAVE),
        recover=None if replayed else treadle.Rollback(),
    )
    if run.is_main:
        Path(folder, "loss.json").write_text(json.dumps(result.metrics["valid/loss"]))


if __name__ == "__main__":
    main(*sys.argv[1:])

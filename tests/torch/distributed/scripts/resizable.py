"""DIRECTORY MODE STEP: trains, and is killed at that step, or never for 0.

It has BatchNorm, dropout, augmentation, clipping, an average, and a short last step.
"""

import os
import signal
import sys

import torch

import treadle

from tests.support.models import Augmented, network, noisy

directory, exact, kill_at = sys.argv[1], sys.argv[2] == "exact", int(sys.argv[3])
# Each process starts otherwise: the main one's weights and one thread must win.
rank = int(os.environ["RANK"])
torch.set_num_threads(1 + rank % 2 * exact)
model = network(seed=rank)
model[0].bias.requires_grad_(False)  # BatchNorm makes its gradient mere rounding error.
if not exact:  # The running statistics would be the first process's.
    model[1] = torch.nn.BatchNorm1d(8, track_running_stats=False)
run, _ = noisy(
    directory,
    model=model,
    train=treadle.Batches(Augmented(48), 21, micro_batch_size=3),
    valid=treadle.Batches(Augmented(11, seed=1), 4, micro_batch_size=None if exact else 4),
    learner={"clip_norm": 0.5, "ema": 0.9},
    exact=exact,
)
run.on("checkpoint")(lambda run: None)
if kill_at:
    run.on("step", once=kill_at)(lambda run: os.kill(os.getpid(), signal.SIGKILL))
goal = treadle.minimize("valid/loss")
result = run.fit(epochs=4, checkpoint=treadle.every(steps=2), best=goal)
with run.best_weights():
    print(result.best.value, run.validate().metrics)

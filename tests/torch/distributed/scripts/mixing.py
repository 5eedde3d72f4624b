"""Train on a mixture of packed streams. Run with a directory, the last step and the workers."""

import random
import sys

import torch
from torch import nn

import treadle
import treadle.text
import treadle.torch


def document():
    return [random.randrange(1, 30) for _ in range(random.randint(1, 12))]


class Endless:
    def __init__(self):
        self.count = 0

    def __iter__(self):
        while True:
            self.count += 1
            yield [self.count % 30, *document()]

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def loss(model, batch):
    logits = model(batch["input_ids"][:, :-1]).flatten(0, 1)
    return nn.functional.cross_entropy(logits, batch["labels"][:, 1:].flatten())


treadle.torch.setup()
treadle.seed(0)
model = nn.Sequential(nn.Embedding(30, 8), nn.Dropout(0.1), nn.Linear(8, 30))
corpora = {
    "cut": treadle.text.Packed(Endless(), 16),
    "whole": treadle.text.Packed(lambda epoch: (document() for _ in range(25)), 16, split=False),
}
mix = treadle.Mix(
    corpora,
    lambda step: {"cut": 3, "whole": 1 + step % 4},
    7,
    micro_batch_size=2,
    workers=int(sys.argv[3]),
)
learner = treadle.torch.Learner(model, torch.optim.AdamW(model.parameters()), loss)
run = treadle.Run(learner, mix, directory=sys.argv[1], exact=True, steps_per_epoch=5, sinks=[])
run.fit(steps=int(sys.argv[2]), checkpoint=treadle.every(steps=3))

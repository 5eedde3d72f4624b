"""DIRECTORY: trains two learners in turn in fp16, and prints their weights."""

import sys

import torch

import treadle
import treadle.torch

from tests.support.models import Augmented, network

critic, generator = network(), torch.nn.Linear(4, 4)


def judge(model, batch):
    return critic(generator(batch[0])).float().square().mean()


learners = {
    name: treadle.torch.Learner(
        model, torch.optim.Adam(model.parameters()), judge, precision="fp16"
    )
    for name, model in (("d", critic), ("g", generator))
}
data = treadle.Batches(Augmented(20), 6, micro_batch_size=2)
run = treadle.Run(treadle.Alternate(learners), data, directory=sys.argv[1], exact=True)
run.fit(epochs=2)
print(critic.state_dict(), generator.state_dict())

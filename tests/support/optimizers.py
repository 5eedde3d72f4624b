"""Small optimizers that ask of a loop what well-known ones do."""

import torch


class SharpnessAware(torch.optim.SGD):
    """Climbs along the gradient that it finds, and descends along the one up there."""

    def step(self, closure=None):
        assert closure is not None, "This optimizer requires a closure"
        weights = self.param_groups[0]["params"]
        before = [weight.data.clone() for weight in weights]
        for weight in weights:
            weight.data += 0.5 * weight.grad
        self.zero_grad()
        closure()
        for weight, old in zip(weights, before, strict=True):
            weight.data.copy_(old)
        super().step()


class AskingFirst(SharpnessAware):
    def step(self, closure):
        self.zero_grad()
        self.loss = closure().detach()
        super().step(closure)


class ScheduleFree:
    """A wrapper that trains at a point between the iterate and the iterates' mean.

    It is no Optimizer, keeps its mode outside its state, and changes mode with rounding.
    """

    def __init__(self, model, lr=0.3):
        self.base, self.training = torch.optim.SGD(model.parameters(), lr), False
        self.state_dict, self.load_state_dict = self.base.state_dict, self.base.load_state_dict

    param_groups = property(lambda self: self.base.param_groups)
    state = property(lambda self: self.base.state)

    def _switch(self, training, share):
        for weight in self.param_groups[0]["params"] if training != self.training else ():
            if "iterate" in self.state[weight]:
                weight.data.lerp_(self.state[weight]["iterate"], share)
        self.training = training

    def train(self):
        self._switch(True, 0.1)

    def eval(self):
        self._switch(False, 1 - 1 / 0.9)

    def step(self):
        assert self.training
        self.eval()
        (group,) = self.param_groups
        group["count"] = group.get("count", 0) + 1
        for weight in group["params"]:
            iterate = self.state[weight].setdefault("iterate", weight.data.clone())
            weight.data.lerp_(iterate.sub_(group["lr"] * weight.grad), 1 / group["count"])
        self.train()

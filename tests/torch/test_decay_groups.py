"""Which parameters `decay_groups` spares."""

import pytest
from torch import nn

import treadle
import treadle.torch

from tests.support.hugging_face import llama, t5


def grouped(model):
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    groups = treadle.torch.decay_groups(model, 0.1)
    assert [group["weight_decay"] for group in groups] == [0.1, 0.0]
    return [[names[id(parameter)] for parameter in group["params"]] for group in groups]


def test_biases_and_norms_are_spared_whatever_they_are_called():
    layers = {
        "norm": nn.Linear(2, 2),
        "a": nn.BatchNorm1d(2),
        "b": nn.LayerNorm((2, 2), bias=False),
    }
    model = nn.ModuleDict({**layers, "c": nn.RNN(2, 2), "d": nn.PReLU(), "e": nn.Linear(2, 2)})
    model["e"].requires_grad_(False)
    assert grouped(model) == [
        ["norm.weight", "c.weight_ih_l0", "c.weight_hh_l0", "d.weight"],
        ["norm.bias", "a.weight", "a.bias", "b.weight", "c.bias_ih_l0", "c.bias_hh_l0"],
    ]


@pytest.mark.parametrize("make", [t5, lambda: llama(tie_word_embeddings=True)])
def test_transformers_own_norms_are_spared_and_tied_weights_come_once(make):
    model = make()
    names = [name for name, _ in model.named_parameters()]
    spared = [name for name in names if "norm" in name or "bias" in name]
    assert grouped(model) == [[name for name in names if name not in spared], spared]


def test_parameters_in_place_of_the_model_and_a_negative_decay_are_refused():
    with pytest.raises(treadle.UsageError, match="the model itself"):
        treadle.torch.decay_groups(nn.Linear(1, 1).parameters(), 0.1)
    with pytest.raises(treadle.UsageError, match="weight_decay must be"):
        treadle.torch.decay_groups(nn.Linear(1, 1), -1)

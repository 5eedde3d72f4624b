"""The contract's network in NumPy, in 64 bits, with its gradient derived by hand."""

from itertools import pairwise

import numpy as np


def network(*widths, seed=0):
    random = np.random.default_rng(seed)
    return [
        (_floats(random.normal(size=(m, n)) / np.sqrt(m)), _floats(random.normal(size=n) / 4))
        for m, n in pairwise(widths)
    ]


def points(*shape, seed=1):
    """Three inputs and two outputs."""
    x = np.random.default_rng(seed).normal(size=(*shape, 3))
    return _floats(x), _floats(np.stack([np.sin(x[..., 0]), x[..., 1] * x[..., 2] / 2], -1))


def _floats(array):
    return array.astype(np.float32)


def flat(layers):
    return [each for layer in layers for each in layer if each is not None]


def activations(layers, x):
    """The input of each layer, and then the output."""
    values = [x.astype(np.float64)]
    for place, (kernel, bias) in enumerate(layers, 1):
        output = values[-1] @ kernel + bias
        values.append(output if place == len(layers) else np.tanh(output))
    return values


def loss_and_gradient(layers, x, y):
    *inputs, output = activations(layers, x)
    gradient, slope = [], 2 * (output - y) / y.size
    for (kernel, _), values in zip(reversed(layers), reversed(inputs), strict=True):
        gradient.insert(0, (values.T @ slope, slope.sum(0)))
        slope = slope @ kernel.T * (1 - values**2)
    return np.mean((output - y) ** 2), gradient


def descended(layers, gradient, rate):
    pairs = zip(layers, gradient, strict=True)
    return [(kernel - rate * dk, bias - rate * db) for (kernel, bias), (dk, db) in pairs]


def squared_norm(layers):
    return sum(np.sum(np.square(array, dtype=np.float64)) for array in flat(layers))

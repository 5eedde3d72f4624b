"""GPT-2's architecture, with random tokens to train it on."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    context: int
    width: int
    heads: int
    layers: int
    dropout: float


GPT2 = Shape(50_304, 1024, 768, 12, 12, dropout=0.0)
"""124 million parameters, with the vocabulary rounded up to a multiple of 64."""
TINY = Shape(128, 32, 64, 2, 2, dropout=0.1)


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, width = shape, shape.width
        self.queries_keys_values = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.dense = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU("tanh"),
            nn.Linear(4 * width, width),
            nn.Dropout(shape.dropout),
        )

    def forward(self, x):
        heads = self.queries_keys_values(x).unflatten(-1, (3, self.shape.heads, -1))
        attended = nn.functional.scaled_dot_product_attention(
            *heads.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.dense(x)


class GPT(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(shape.vocabulary, shape.width))
        self.places = nn.Parameter(0.02 * torch.randn(shape.context, shape.width))
        blocks = [Block(shape) for _ in range(shape.layers)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(shape.width))

    def forward(self, tokens):
        embedded = nn.functional.embedding(tokens, self.tokens) + self.places
        return nn.functional.linear(self.blocks(embedded), self.tokens)


def build(shape, device, *, fused=True):
    torch.manual_seed(0)
    model = GPT(shape).to(device)
    return model, torch.optim.AdamW(model.parameters(), lr=3e-4, fused=fused)


def sequences(shape, count):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(shape.vocabulary, (count, shape.context + 1), generator=generator)


def loss_fn(model, tokens):
    return nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())

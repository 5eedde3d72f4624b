"""Train code search on Python's standard library: given a docstring, find its function.

    python examples/code_search.py
    torchrun --nproc-per-node 2 examples/code_search.py

The loss contrasts each docstring with all 512 functions of a step, though the model holds the
activations of only 128. Kill it at any time and run it again, on any number of processes: it goes
on, to the same bits.
"""

import argparse
import math
import re
import zlib
from dataclasses import dataclass

import torch
from standard_library import documented_functions, modules, split_of
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import treadle
import treadle.torch

QUERY, NAME, BODY = range(3)
"""Where a word stands. The model learns how much each place counts."""


@dataclass(frozen=True)
class Size:
    files: str
    buckets: int
    width: int
    batch_size: int
    micro_batch_size: int
    epochs: int


FULL = Size("**/*.py", 1 << 15, 512, 512, 128, epochs=5)
TINY = Size("[b-g]*.py", 1 << 12, 64, 64, 16, epochs=2)


def words(text):
    """As in "HTTPServer.get_headers": http, server, get, headers."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)]


def worded_functions(source):
    """The words of each documented function's first paragraph, name and code."""
    for texts in documented_functions(source):
        query, name, code = (tuple(words(text)) for text in texts)
        if len(query) >= 3:
            yield query, name, code


def read_library(pattern):
    """Training, validation and test pairs. No two share a package, a docstring or their code."""
    splits, seen = {"train": [], "valid": [], "test": []}, set()
    for package, source in modules(pattern):
        for query, name, code in worded_functions(source):
            if seen.isdisjoint((query, code)):
                splits[split_of(package)].append((query, name, code))
            seen.update((query, code))
    return splits


def bag(fields, buckets, length):
    """The distinct words and their first four letters, hashed, each with its place. 0 pads."""
    places = {}
    for place, field in fields.items():
        for term in (term for word in field for term in (word, word[:4] + "-")):
            places.setdefault(1 + zlib.crc32(term.encode()) % (buckets - 1), place)
    return [*places.items(), *[(0, 0)] * length][:length]


def as_tensors(pairs, buckets):
    queries = [bag({QUERY: query}, buckets, 48) for query, _, _ in pairs]
    functions = [bag({NAME: name, BODY: code}, buckets, 160) for _, name, code in pairs]
    return torch.tensor(queries), torch.tensor(functions)


def inverse_frequencies(train, buckets):
    counts = sum(side[..., 0].flatten().bincount(minlength=buckets) for side in train)
    return ((1 + 2 * len(train[0])) / (1 + counts)).log().clamp(min=0.01)


class Encoder(nn.Module):
    """A weighted sum of word vectors. Both sides share them, so unseen words still match."""

    def __init__(self, weights, width):
        super().__init__()
        self.vectors = nn.EmbeddingBag(len(weights), width, mode="sum", padding_idx=0)
        self.word_weights = nn.Parameter(weights.log())
        self.place_weights = nn.Parameter(torch.zeros(3))
        self.dropout = nn.Dropout(0.1)
        self.log_scale = nn.Parameter(torch.tensor(math.log(15)))

    def forward(self, bags):
        terms, places = bags.unbind(-1)
        weights = self.dropout((self.word_weights[terms] + self.place_weights[places]).exp())
        return normalize(self.vectors(terms, per_sample_weights=weights))


def encode(model, batch):
    """It sees one micro-batch."""
    return model(batch[0]), model(batch[1])


def loss_fn(model, encoded):
    """It sees the whole batch, from all processes."""
    queries, functions = encoded
    scores = queries @ functions.T * model.log_scale.exp()
    right = torch.arange(len(scores), device=scores.device)
    loss = (cross_entropy(scores, right) + cross_entropy(scores.T, right)) / 2
    return treadle.Loss(loss, metrics={"mrr": mean_reciprocal_rank(scores)})


def mean_reciprocal_rank(scores):
    """The right answers are on the diagonal. A tie counts against them."""
    return (1 / (scores >= scores.diagonal()[:, None]).sum(1)).mean()


def tf_idf_scores(test, weights):
    """The baseline: the cosine of the same bags, with each word weighted by its rarity."""
    terms = [side[..., 0] for side in test]
    rows = [torch.zeros(len(t), len(weights)).scatter_(1, t, weights[t] * (t > 0)) for t in terms]
    return normalize(rows[0]) @ normalize(rows[1]).T


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--directory", default="runs/code-search")
    parser.add_argument("--tiny", action="store_true", help="a few modules, in a few seconds")
    args = parser.parse_args()
    size, device = TINY if args.tiny else FULL, treadle.torch.setup()
    data = {k: as_tensors(pairs, size.buckets) for k, pairs in read_library(size.files).items()}

    def as_one_batch(name):
        """So that each docstring is ranked against all of the set's functions."""
        count = len(data[name][0])
        return treadle.Batches(data[name], count, micro_batch_size=size.micro_batch_size)

    treadle.seed(0)
    weights = inverse_frequencies(data["train"], size.buckets)
    model = Encoder(weights, size.width).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2, fused=True)
    learner = treadle.torch.Learner(model, optimizer, loss_fn, encode=encode)
    train = treadle.Batches(data["train"], size.batch_size, micro_batch_size=size.micro_batch_size)
    run = treadle.Run(learner, train, as_one_batch("valid"), directory=args.directory, exact=True)
    run.fit(epochs=size.epochs, best=treadle.maximize("valid/mrr"))
    with run.best_weights():
        found = run.evaluate(as_one_batch("test"))["test/mrr"]
    if run.is_main:
        baseline = mean_reciprocal_rank(tf_idf_scores(data["test"], weights))
        print(
            f"Mean reciprocal rank among {len(data['test'][0]):,} functions of unseen packages: "
            f"{found:.3f}. TF-IDF gets {baseline:.3f}."
        )


if __name__ == "__main__":
    main()

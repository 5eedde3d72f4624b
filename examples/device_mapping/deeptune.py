"""DeepTune: two LSTM layers over a kernel's tokens, joined with two numbers about its launch."""

import numpy as np
import tokeniser
import torch
from sklearn.preprocessing import StandardScaler
from torch import nn

import treadle
import treadle.torch

BATCH = 64
WIDTH = 64
CHUNK = 64


def last_output(embedding, lstm, tokens, chunk=CHUNK):
    """`lstm(embedding(tokens))[0][:, -1]`, with the work that rows have in common done once.

    Rows that agree up to a position have the same state there. Many do, because sources repeat
    and all padding is on the left. So time is cut into chunks, and of the rows that agree up to
    a chunk's end only one is run.
    """
    rows, places = torch.unique(tokens, dim=0, return_inverse=True)
    # The rows are sorted, so each shares its longest beginning with the one before it.
    parts_at = (rows[1:] != rows[:-1]).int().argmax(dim=1)
    parts_at = torch.cat([parts_at.new_zeros(1), parts_at])
    state = stand_ins = None
    for start in range(0, rows.shape[1], chunk):
        running = parts_at < start + chunk
        if state is not None:
            state = tuple(part.index_select(1, stand_ins[running]) for part in state)
        _, state = lstm(embedding(rows[running, start : start + chunk].T), state)
        stand_ins = running.cumsum(0) - 1
    return state[0][-1].index_select(0, places)


class DeepTune(nn.Module):
    """The published model, which starts as Keras starts it."""

    def __init__(self, symbols):
        super().__init__()
        self.embedding = nn.Embedding(symbols, WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH, num_layers=2)
        self.source_head = nn.Linear(WIDTH, 2)
        self.norm = nn.BatchNorm1d(2 + WIDTH, eps=1e-3, momentum=0.01)
        self.head = nn.Sequential(nn.Linear(2 + WIDTH, 32), nn.ReLU(), nn.Linear(32, 2))

        nn.init.uniform_(self.embedding.weight, -0.05, 0.05)
        for dense in (self.source_head, self.head[0], self.head[2]):
            nn.init.xavier_uniform_(dense.weight)
            nn.init.zeros_(dense.bias)
        for kernel, recurrent, bias, second_bias in self.lstm.all_weights:
            nn.init.xavier_uniform_(kernel)
            nn.init.orthogonal_(recurrent)
            nn.init.zeros_(bias)
            nn.init.ones_(bias[WIDTH : 2 * WIDTH])  # The forget gate.
            # Keras has one bias. Training two would double its learning rate.
            nn.init.zeros_(second_bias).requires_grad_(False)

    def forward(self, tokens, launch):
        """Both heads' logits. Their softmax is the sigmoids scaled to sum to 1, as in Keras."""
        source = last_output(self.embedding, self.lstm, tokens)
        # An epoch's last batch may be one row, which has no statistics of its own.
        self.norm.train(self.training and len(tokens) > 1)
        joined = self.norm(torch.cat([launch, source], dim=1))
        outputs = self.head(joined), self.source_head(source)
        return [nn.functional.logsigmoid(output) for output in outputs]


def loss_fn(model, batch):
    logits, source_logits = model(batch["tokens"], batch["launch"])
    loss = nn.functional.cross_entropy(logits, batch["gpu"])
    loss = loss + 0.2 * nn.functional.cross_entropy(source_logits, batch["gpu"])
    accuracy = (logits.argmax(-1) == batch["gpu"]).float().mean()
    return treadle.Loss(loss, metrics={"accuracy": accuracy})


def eval_fn(model, batch):
    logits, _ = model(batch["tokens"], batch["launch"])
    return {
        "accuracy": (logits.argmax(-1) == batch["gpu"]).float().mean(),
        "p_gpu": treadle.Collect(logits.softmax(-1)[:, 1]),
    }


def train_fold(fold, kernels, *, epochs=50, scaled=False, progress="auto"):
    """Train on the fold's training rows, and give each test row's probability of the GPU."""
    dictionary = tokeniser.make_dictionary(kernels.source[fold.train])
    dictionary.save(fold.directory / "dict.jsonl")
    launch = kernels.launch
    if scaled:
        launch = np.log1p(launch)
        launch = StandardScaler().fit(launch[fold.train]).transform(launch)

    def batches(rows):
        columns = {
            "tokens": tokeniser.encode(kernels.source[rows], dictionary),
            "launch": launch[rows].astype(np.float32),
            "gpu": kernels.gpu[rows].astype(np.int64),
        }
        return treadle.Batches(columns, batch_size=BATCH)

    treadle.seed(fold.seed)
    model = DeepTune(len(dictionary))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    learner = treadle.torch.Learner(model, optimizer, loss_fn, eval_fn=eval_fn)
    run = treadle.Run(
        learner,
        batches(fold.train),
        directory=fold.directory,
        seed=fold.seed,
        keep=1,
        sinks=[treadle.Console(progress)],
    )
    run.fit(epochs=epochs, checkpoint=treadle.every(minutes=1))
    return run.evaluate(batches(fold.test))

"""Trains on steps of two micro-batches, whatever the number of processes."""

import torch

import treadle

data = treadle.Batches(torch.ones(8), 4, micro_batch_size=2)
treadle.Run(lambda batch: {}, data).train(2)

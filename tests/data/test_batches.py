import collections
import dataclasses
import os
import signal

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

import treadle
import treadle.torch
from treadle import Batches
from treadle.data import order

from tests.support import compare
from tests.support.models import Augmented, noisy


def batches_of(source, steps, **options):
    seen = []
    run = treadle.Run(seen.append, source, sinks=[], **options)
    run.train(steps)
    return seen, run


def test_the_order_is_pinned():
    assert order.shuffled(1, 10)(0, 10).tolist() == [8, 4, 3, 7, 0, 1, 5, 9, 6, 2]
    assert order.shuffled(1, 10**12)(5, 7).tolist() == [344267171205, 625827403629]
    assert order.drawn(1, np.cumsum([1.0, 2, 3]), 8)(0, 8).tolist() == [2, 2, 2, 1, 1, 2, 2, 2]
    assert batches_of(Batches(np.arange(8), 8), 0)[1].samples(2) == [[3, 5, 1, 0, 6, 2, 7, 4]]


@given(st.integers(0, 2**64 - 1), st.integers(1, 20_000))
def test_the_shuffle_is_a_permutation_however_it_is_read(key, length):
    whole = order.shuffled(key, length)(0, length)
    assert np.array_equal(np.sort(whole), np.arange(length))
    assert np.array_equal(order.shuffled(key, length)(length // 2, length), whole[length // 2 :])


@pytest.mark.parametrize("length", [10, 5000])
def test_every_sample_is_as_likely_to_come_first(length):
    firsts = [order.shuffled(key, length)(0, 1)[0] * 10 // length for key in range(500)]
    # 27.9 is the 99.9th percentile of chi-squared with 9 degrees of freedom.
    assert ((np.bincount(firsts) - 50) ** 2 / 50).sum() < 27.9


def test_each_epoch_has_every_sample_once_in_a_new_order_that_samples_foretells():
    source = Batches(np.arange(10), 4, micro_batch_size=3)
    foretold = [part for step in range(1, 7) for part in batches_of(source, 0)[1].samples(step)]
    seen, run = batches_of(source, 6)
    assert [part.tolist() for part in seen] == foretold
    assert [part for step in range(1, 7) for part in run.samples(step)] == foretold
    assert [len(part) for part in seen] == [3, 1, 3, 1, 2] * 2
    first, second = np.concatenate(seen).reshape(2, 10).tolist()
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert batches_of(source, 0, seed=1)[1].samples(1) != run.samples(1)


def test_lists_give_each_epoch_its_own_size_and_order():
    source = Batches(np.arange(12), [6, 4], shuffle=[False, False, True])
    seen, _ = batches_of(source, 11)
    epochs = np.concatenate(seen).reshape(4, 12).tolist()
    assert [len(batch) for batch in seen] == [6, 6] + [4] * 9 and source.total_steps(4) == 11
    assert [epoch == sorted(epoch) for epoch in epochs] == [True, True, False, False]


def test_a_function_gives_each_epoch_its_own_data(tmp_path):
    shards = [np.arange(2), np.arange(10, 15)]
    for expected in ([0, 1, 10, 11, 12, 13, 14], []):
        seen = []
        source = Batches(lambda epoch: shards[epoch], 2, shuffle=False)
        treadle.Run(seen.extend, source, directory=tmp_path, sinks=[]).fit(epochs=2)
        assert seen == expected
    assert source.total_steps(2) == 4


def test_validation_never_shuffles_drops_or_draws():
    source = Batches(np.arange(10), 4, drop_last=True, weights=[1] + [0] * 9)
    run = treadle.Run(lambda batch: {"seen": batch}, source, source, sinks=[])
    assert run.train(2).metrics["train/seen"].tolist() == [0] * 8 and run.epoch == 1
    assert run.validate().metrics["valid/seen"].tolist() == list(range(10))


def test_weights_draw_in_proportion():
    seen, _ = batches_of(Batches(np.arange(3000) % 3, 3000, weights=[1, 0, 3] * 1000), 4)
    assert np.bincount(np.concatenate(seen)) / 12000 == pytest.approx([0.25, 0, 0.75], abs=0.02)


def test_with_no_batch_size_each_item_is_a_batch():
    seen, run = batches_of(Batches([np.zeros(3), np.zeros(5)], None, shuffle=False), 2)
    assert [len(batch) for batch in seen] == [3, 5] and run.totals["samples"] == 8


@dataclasses.dataclass(frozen=True)
class Example:
    image: np.ndarray
    name: str


Pair = collections.namedtuple("Pair", "example rest")


def test_batches_reach_the_loss_as_tensors_inside_any_container():
    rest = {"label": 1, "score": 0.5, "ids": [1, 2, 3], "note": None}
    data = [Pair(Example(np.ones(4, "float32"), "a"), rest)] * 2
    seen = []

    def loss_fn(model, batch):
        seen.append(batch)
        return model(batch.example.image).sum()

    noisy(train=Batches(data, 2), loss_fn=loss_fn)[0].train(1)
    example, rest = seen[0]
    assert (example.name, rest["note"], rest["ids"].shape) == (["a", "a"], [None, None], (2, 3))
    assert (rest["label"].dtype, rest["score"].dtype) == (torch.int64, torch.float32)


def test_a_dict_of_columns_may_hold_text():
    columns = {"x": torch.arange(3), "text": ["a", "b", "c"]}
    (batch,), _ = batches_of(Batches(columns, 3), 1)
    assert batch["text"] == ["abc"[index] for index in batch["x"]]


def test_ragged_samples_ask_for_collate():
    ragged = [np.zeros(2), np.zeros(3)]
    with pytest.raises(treadle.UsageError, match="collate="):
        batches_of(Batches(ragged, 2), 1)
    assert len(batches_of(Batches(ragged, 2, collate=np.concatenate), 1)[0][0]) == 5


class Calling:
    def __init__(self, fn):
        self.fn = fn

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.fn(index)


def test_workers_are_other_processes_and_see_what_epoch_start_changed():
    offset, seen = [0], []
    source = Batches(Calling(lambda index: (os.getpid(), offset[0])), 2, workers=2)
    run = treadle.Run(seen.append, source, sinks=[])
    run.on("epoch_start")(lambda run: offset.__setitem__(0, run.epoch))
    run.fit(epochs=2)
    assert [batch[1][0] for batch in seen] == [0] * 4 + [1] * 4
    pids = {int(batch[0][0]) for batch in seen}
    assert len(pids) == 4 and not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_a_large_sum_in_a_dataset_has_the_same_bits_with_and_without_workers():
    dataset, threads = Calling(lambda _: torch.randn(200_000).sum()), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        here, there = (batches_of(Batches(dataset, 8, workers=n), 1)[0][0] for n in (0, 1))
    finally:
        torch.set_num_threads(threads)
    assert here.equal(there)


def test_a_workers_error_or_death_reaches_the_loop():
    with pytest.raises(ZeroDivisionError, match="loader worker"):
        batches_of(Batches(Calling(lambda index: 1 // index), 2, workers=2), 4)
    with pytest.raises(treadle.StepError, match="died with status -9"):
        batches_of(
            Batches(Calling(lambda _: os.kill(os.getpid(), signal.SIGKILL)), 2, workers=1), 1
        )


def test_a_data_loader_is_read_as_the_batches_it_describes(tmp_path):
    loaders = {
        "train": DataLoader(Augmented(), 6, shuffle=True, num_workers=1),
        "valid": DataLoader(Augmented(11, seed=1), 4),
    }
    noisy(tmp_path / "loaders", **loaders)[0].fit(epochs=2)
    noisy(tmp_path / "batches")[0].fit(epochs=2)
    compare.assert_same_run(tmp_path / "loaders", tmp_path / "batches")


@pytest.mark.parametrize(
    ("options", "epoch"),
    [
        ({"drop_last": True}, [0, 1, 2, 3]),
        ({"sampler": torch_data.SubsetRandomSampler([4, 1, 2])}, [1, 2, 4]),
        ({"sampler": torch_data.WeightedRandomSampler([0, 0, 1, 0, 0], 7)}, [2] * 7),
        ({"sampler": torch_data.DistributedSampler(range(5), 2, 0)}, [0, 1, 2, 3, 4]),
    ],
)
def test_stock_samplers_have_their_equals(options, epoch):
    seen = []
    loader = DataLoader(torch_data.TensorDataset(torch.arange(5)), 2, **options)
    treadle.Run(lambda batch: seen.extend(batch[0].tolist()), loader, sinks=[]).fit(epochs=1)
    assert sorted(seen) == epoch


def test_any_sized_column_serves_and_a_tuple_of_tuples_is_refused():
    (batch,), _ = batches_of(Batches((Calling(float), np.arange(8)), 8), 1)
    assert batch[0].tolist() == batch[1].tolist()
    with pytest.raises(treadle.UsageError, match="samples or columns"):
        Batches(((1, 2, 3), (4, 5, 6)), 2)


def test_plain_labels_beside_tensors_become_tensors():
    (batch,), _ = batches_of(Batches([(torch.ones(2), 1)] * 2, 2), 1)
    assert batch[1].equal(torch.tensor([1, 1]))

"""A resumed stream is the one that the run has read, or is refused."""

import itertools
import math
import random
import types

import datasets
import numpy as np
import pytest
import torch
import webdataset
from torchdata.stateful_dataloader import StatefulDataLoader

import treadle
from treadle import Stream, UsageError
from treadle.data.streaming import verify


def launch(data, directory=None, handler=None, **limits):
    """The batches that training is given."""
    seen = []
    run = treadle.Run(
        lambda batch: seen.append(batch.tolist()), data, directory=directory, sinks=[]
    )
    if handler:
        run.on("epoch_start")(handler)
    run.fit(validate=None, **limits)
    return seen


def flat(batches):
    return [item for batch in batches for item in batch]


def refused(match="not those that this run has read"):
    return pytest.raises(UsageError, match=match)


class Resumable:
    def __init__(self, items):
        self.items, self.at = items, 0

    def __iter__(self):
        while self.at < len(self.items):
            self.at += 1
            yield self.items[self.at - 1]

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def table(items, files=1):
    return datasets.Dataset.from_dict({"id": items}).to_iterable_dataset(files)


def ids(rows):
    return np.array([row["id"] if isinstance(row, dict) else row for row in rows])


KINDS = {
    "list": list,
    "function": lambda items: lambda epoch: (item for item in items),
    "stateful": Resumable,
    "Hugging Face": table,
    "list iterator": iter,
    "generator": lambda items: (item for item in items),
    "paths": lambda items: [f"/data/{item}.jpg" for item in items],
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("workers", [0, 1])
def test_shards_in_another_order_are_refused_and_lose_nothing(kind, workers, tmp_path):
    def stream(firsts):
        shards = [KINDS[kind]([*range(first, first + 12)]) for first in firsts]
        collate = np.array if kind == "paths" else ids
        return Stream(*shards, batch_size=5, collate=collate, workers=workers)

    seen = launch(stream([0, 20]), tmp_path, steps=3)
    with refused("shard 0.*same order"):
        launch(stream([20, 0]), tmp_path, epochs=1)
    seen += launch(stream([0, 20]), tmp_path, epochs=1)
    assert len(flat(seen)) == len({*flat(seen)}) == 24


@pytest.mark.parametrize("kind", ["list", "function", "stateful", "Hugging Face"])
def test_an_item_that_was_put_in_behind_the_first_ones_is_noticed(kind, tmp_path):
    def stream(items):
        return Stream(KINDS[kind](items), batch_size=4, collate=ids)

    launch(stream([*range(40)]), tmp_path, steps=5)
    with refused():
        launch(stream([*range(10), 99, *range(10, 40)]), tmp_path, steps=6)


@pytest.mark.parametrize("kind", ["list", "function", "Hugging Face"])
def test_other_data_is_refused_between_two_epochs(kind, tmp_path):
    def stream(first):
        return Stream(KINDS[kind]([*range(first, first + 8)]), batch_size=4, collate=ids)

    launch(stream(0), tmp_path, epochs=1)
    with refused():
        launch(stream(50), tmp_path, epochs=2)
    assert flat(launch(stream(0), tmp_path, epochs=2)) == [*range(8)]


def test_data_may_follow_the_epoch_or_a_handler(tmp_path):
    def rewrite(run):
        (tmp_path / "items").write_bytes(bytes(range(run.epoch * 4, run.epoch * 4 + 4)))

    shuffled, rewritten = [], []
    for epochs in (1, 2, 3):
        data = Stream(lambda epoch: np.random.permutation(8) + 8 * epoch, batch_size=4)
        shuffled += launch(data, tmp_path / "shuffled", epochs=epochs)
        data = Stream(lambda epoch: [*(tmp_path / "items").read_bytes()], batch_size=4)
        rewritten += launch(data, tmp_path / "rewritten", rewrite, epochs=epochs)
    assert sorted(flat(shuffled)) == [*range(24)]
    assert flat(rewritten) == [*range(12)]


@pytest.fixture
def entropy():
    """Stands for the system's: a generator that no launch and no reading has had before."""
    seeds = itertools.count()
    return lambda: np.random.default_rng(next(seeds))


@pytest.mark.parametrize("kind", ["function", "ready-made batches", "generator"])
def test_an_order_that_differs_at_each_reading_is_refused(kind, entropy, tmp_path):
    def stream():
        if kind == "ready-made batches":
            return Stream(lambda epoch: entropy().permutation(200).reshape(20, 10), batch_size=None)
        if kind == "generator":
            return Stream((item for item in entropy().permutation(200)), batch_size=10)
        return Stream(lambda epoch: entropy().permutation(200), batch_size=10)

    launch(stream(), tmp_path, steps=12)
    with refused("seed|Seed"):
        launch(stream(), tmp_path, epochs=1)


@pytest.mark.parametrize("once", [False, True])
@pytest.mark.parametrize("labelled", [False, True])
def test_unseeded_augmentation_is_no_difference(once, labelled, entropy, tmp_path):
    def augmented(epoch):
        for number in range(40):
            image = number + entropy().random(2)
            yield (image, number) if labelled else (image,)

    seen = []
    for steps in (3, 7, 10):
        shard = augmented(0) if once else augmented
        data = Stream(shard, batch_size=4, collate=lambda rows: np.array([r[0][0] for r in rows]))
        seen += launch(data, tmp_path, steps=steps)
    assert [int(value) for value in flat(seen)] == [*range(40)]


@pytest.mark.parametrize("kind", ["many samples", "blank lines", "files", "endless"])
def test_an_unseeded_shuffle_of_any_shape_is_refused(kind, entropy, monkeypatch, tmp_path):
    monkeypatch.setattr(verify, "_SECONDS_TO_REREAD", math.inf)
    monkeypatch.setattr(verify, "_MOST_REREAD", 4096)
    shard = {
        "many samples": lambda epoch: entropy().permutation(50_000),
        "blank lines": lambda epoch: entropy().permutation(20_000).clip(7000),
        "files": lambda epoch: entropy().permutation(np.arange(4000).reshape(10, -1)).ravel(),
        "endless": lambda epoch: (n for _ in itertools.count() for n in entropy().permutation(500)),
    }[kind]
    launch(Stream(shard, batch_size=10), tmp_path, steps=2)
    with refused("differs each time"):
        launch(Stream(shard, batch_size=10), tmp_path, steps=3)


@pytest.mark.parametrize("parts", [1, 50])
def test_documents_drawn_at_random_are_no_shuffle(parts, entropy, monkeypatch, tmp_path):
    monkeypatch.setattr(verify, "_SECONDS_TO_REREAD", math.inf)
    monkeypatch.setattr(verify, "_MOST_REREAD", 1024)

    def shard(epoch):
        generator = entropy()
        while True:
            yield from generator.integers(10_000 // parts) * parts + np.arange(parts)

    for steps in range(1, 9):
        assert len(launch(Stream(shard, batch_size=4), tmp_path, steps=steps)) == 1


def firsts(rows):
    return np.array([row[0] for row in rows])


def test_a_rare_augmentation_is_no_difference(tmp_path):
    readings = itertools.count()

    def shard(epoch):
        # The first reading happens to flip both of the items that are compared at the checkpoint.
        flipped = (8, 9) if (reading := next(readings)) == 0 else (20 + reading,)
        return ((n, np.array([1.0, 0])[:: -1 if n in flipped else 1]) for n in range(60))

    seen = [launch(Stream(shard, batch_size=4, collate=firsts), tmp_path, steps=n) for n in (2, 15)]
    assert flat(flat(seen)) == [*range(60)]


def test_a_clock_that_ticked_among_the_first_items_is_no_difference(tmp_path):
    def stream(clock):
        return Stream(lambda epoch: enumerate(clock), batch_size=4, collate=firsts)

    seen = launch(stream([7] * 2 + [8] * 10), tmp_path, steps=1)
    seen += launch(stream([60] * 12), tmp_path, epochs=1)
    assert flat(seen) == [*range(12)]


@pytest.mark.parametrize("kind", ["list", "function", "stateful"])
@pytest.mark.parametrize(("buffer", "at"), [(100, 40), (100, 30), (20, 15)])
def test_an_item_that_was_put_into_a_shuffle_buffer_is_noticed(kind, buffer, at, tmp_path):
    def stream(items):
        return Stream(KINDS[kind](items), batch_size=4, shuffle_buffer=buffer)

    seen = launch(stream([*range(40)]), tmp_path, steps=2)
    with refused():
        launch(stream([*range(at), 99, *range(at, 40)]), tmp_path, epochs=1)
    seen += launch(stream([*range(40)]), tmp_path, epochs=1)
    assert sorted(flat(seen)) == [*range(40)]


@pytest.mark.parametrize("holds", [None, torch.nn.Identity(), torch.nn.Linear(1, 1)])
def test_swapped_shards_that_differ_only_in_a_label_are_refused(holds, tmp_path):
    def stream(*labels):
        def shard(label):
            return lambda epoch: ((n, label, holds is None) for n in range(12))

        return Stream(*map(shard, labels), batch_size=4, collate=firsts)

    launch(stream("cat", "dog"), tmp_path, steps=2)
    with refused():
        launch(stream("dog", "cat"), tmp_path, steps=3)


def test_a_transform_that_is_a_module_does_not_excuse_other_items(tmp_path):
    def stream(first):
        transform = torch.nn.Sequential(torch.nn.Identity())
        return Stream(lambda epoch: map(transform, range(first, 40)), batch_size=4)

    launch(stream(0), tmp_path, steps=2)
    with refused():
        launch(stream(5), tmp_path, steps=3)


class LateState(Resumable):
    def __iter__(self):
        for item in self.items[self.at :]:
            yield item
            self.at += 1


class ForgetsItsGenerator(Resumable):
    def __iter__(self):
        generator = random.Random(0)
        return (item + 100 * generator.randrange(1000) for item in super().__iter__())


@pytest.mark.parametrize("kind", [LateState, ForgetsItsGenerator])
def test_a_shard_whose_state_misses_something_is_read_forward(kind, tmp_path):
    streams = (Stream(kind([*range(24)]), batch_size=4) for _ in range(3))
    seen = [launch(data, tmp_path, steps=n) for data, n in zip(streams, (2, 4, 6), strict=True)]
    assert flat(flat(seen)) == [*kind([*range(24)])]


class CountsItsEpochs:
    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(8), 8))


class StoresItsEpoch(Resumable):
    epoch = 0

    def __iter__(self):
        self.items = random.Random(self.epoch).sample(range(8), 8)
        yield from super().__iter__()
        self.at, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"at": self.at, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("make", [CountsItsEpochs, lambda: StoresItsEpoch([])])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_shard_that_counts_its_epochs_goes_on_as_in_a_plain_loop(make, workers, tmp_path):
    streams = (Stream(make(), batch_size=2, workers=workers) for _ in range(4))
    seen = [launch(d, tmp_path, steps=n) for d, n in zip(streams, (4, 5, 7, 12), strict=True)]
    plain = make()
    assert flat(flat(seen)) == [*plain, *plain, *plain]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_shuffles_anew_each_epoch_and_resumes(workers, tmp_path):
    def stream(seed):
        torch.manual_seed(seed)
        loader = StatefulDataLoader(torch.arange(12), 4, shuffle=True)
        return Stream(loader, batch_size=None, workers=workers)

    whole = launch(stream(0), steps=9)
    epochs = [flat(whole[first : first + 3]) for first in (0, 3, 6)]
    assert [*map(sorted, epochs)] == [[*range(12)]] * 3
    assert len({*map(tuple, epochs)}) == 3
    parts = [launch(stream(n), tmp_path, steps=steps) for n, steps in enumerate((1, 3, 5, 9))]
    assert flat(parts) == whole


@pytest.mark.parametrize(
    "make",
    [
        lambda: table([*range(12)], 3).shuffle(buffer_size=4),
        lambda: lambda epoch: table([*range(12)]).shuffle(buffer_size=4),
    ],
)
def test_an_unseeded_hugging_face_shuffle_is_refused_at_once_in_a_stored_run(make, tmp_path):
    with refused(r"shuffle\(\.\.\., seed=0\)"):
        launch(Stream(make(), batch_size=4, collate=ids), tmp_path, steps=1)
    assert sorted(flat(launch(Stream(make(), batch_size=4, collate=ids), epochs=1))) == [*range(12)]


@pytest.fixture
def tars(tmp_path):
    paths = [str(tmp_path / f"{number}.tar") for number in range(4)]
    for number, path in enumerate(paths):
        with webdataset.TarWriter(path) as file:
            for sample in range(3 * number, 3 * number + 3):
                file.write({"__key__": f"sample{sample}", "id": str(sample)})
    return paths


@pytest.mark.parametrize("detshuffle", [False, True])
def test_a_webdataset_keeps_the_seed_that_it_drew_at_the_first_launch(detshuffle, tars, tmp_path):
    def stream(seed, workers):
        random.seed(seed)
        dataset = webdataset.WebDataset(tars, shardshuffle=4, detshuffle=detshuffle).decode()
        return Stream(dataset, batch_size=4, collate=ids, workers=workers)

    stops = enumerate((1, 3, 5, 9))
    parts = [launch(stream(n, n % 2), tmp_path / "run", steps=steps) for n, steps in stops]
    assert flat(parts) == launch(stream(0, 0), steps=9)
    assert sorted(flat(flat(parts))) == sorted([*range(12)] * 3)


@pytest.mark.parametrize(("resampled", "match"), [(False, "shuffle_buffer"), (True, "resampled")])
def test_a_webdataset_that_is_seeded_from_the_clock_is_refused(resampled, match, tars, tmp_path):
    dataset = webdataset.WebDataset(tars, shardshuffle=False, resampled=resampled)
    with refused(match):
        launch(Stream(dataset.shuffle(4), batch_size=4), tmp_path / "run", steps=1)


@pytest.mark.parametrize(
    ("make", "holder"),
    [
        (lambda: np.zeros(1), lambda buffer: buffer),
        (lambda: torch.zeros(1), lambda buffer: {"x": buffer}),
        (lambda: [0], lambda buffer: (buffer,)),
        (lambda: bytearray(1), lambda buffer: types.SimpleNamespace(x=buffer)),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_buffer_that_is_filled_again_gives_each_item(make, holder, workers):
    def items(epoch):
        item = holder(buffer := make())
        for number in range(8):
            buffer[0] = number
            yield item

    def value(item):
        item = item["x"] if isinstance(item, dict) else getattr(item, "x", item)
        return int(item[0][0] if isinstance(item, tuple) else item[0])

    options = {"shuffle_buffer": 4, "collate": lambda rows: np.array([*map(value, rows)])}
    seen = launch(Stream(items, batch_size=4, workers=workers, **options), epochs=1)
    assert sorted(flat(seen)) == [*range(8)]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_steps_before_an_error_are_kept_and_the_mended_stream_goes_on(workers, tmp_path):
    def stream(bad):
        return Stream(
            lambda epoch: (n + 0 // (n - bad) for n in range(16)), batch_size=4, workers=workers
        )

    with pytest.raises(ZeroDivisionError):
        launch(stream(9), tmp_path, epochs=1)
    assert flat(launch(stream(99), tmp_path, epochs=1)) == [*range(8, 16)]


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_keeps_its_type_and_names_its_shard_and_item(workers):
    data = Stream(
        range(20), lambda epoch: (1 // (9 - n) for n in range(20)), batch_size=4, workers=workers
    )
    with pytest.raises(ZeroDivisionError, match="item 9 of shard 1, in epoch 0"):
        launch(data, epochs=1)

"""A `DataLoader` gives what it gives in a plain loop, and resumes or is refused."""

import dataclasses
import itertools
import os
import queue
import random
import threading

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import treadle
import treadle.torch
from treadle import Batches, UsageError
from treadle.core import trees


def plain(batch):
    return trees.map_leaves(lambda leaf: np.asarray(leaf).tolist(), batch)


def launch(data, directory=None, **options):
    batches = []
    learn = lambda batch: batches.append(plain(batch))  # noqa: E731
    return treadle.Run(learn, data, directory=directory, sinks=[], **options), batches


def seen(data, directory=None, **limits):
    run, batches = launch(data, directory)
    run.fit(validate=None, **limits)
    return batches


def resumed(make, directory, stops):
    return [batch for stop in stops for batch in seen(make(), directory, steps=stop)]


class Backwards(torch_data.Sampler):
    def __iter__(self):
        return iter(range(6, -1, -1))


class Sizes:
    def __getitem__(self, key):
        return torch.full((key[1],), key[0])


class Scaled(DataLoader):
    def __iter__(self):
        return (batch / 2 for batch in super().__iter__() if batch[0] != 2)


class OneBuffer(DataLoader):
    def __iter__(self):
        buffer = torch.empty(1)
        return (buffer.fill_(value) for value in self.sampler)


class Twice(StatefulDataLoader):
    def __iter__(self):
        for _ in range(2):
            yield from super().__iter__()


class Threaded(DataLoader):
    def __iter__(self):
        batches, waiting = super().__iter__(), queue.Queue(2)
        work = lambda: [*map(waiting.put, itertools.chain(batches, [self]))]  # noqa: E731
        threading.Thread(target=work, daemon=True).start()
        while (batch := waiting.get()) is not self:
            yield batch


class Shares(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, self.count, info.num_workers))


class Span(IterableDataset):
    start, stop = 0, 9

    def __iter__(self):
        return iter(range(self.start, self.stop))


def take_a_part(number):
    dataset = get_worker_info().dataset
    dataset.start, dataset.stop = [(0, 2), (2, 9)][number]


class Who:
    greeting = None

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index, get_worker_info().id, get_worker_info().num_workers, self.greeting


def greet(number):
    get_worker_info().dataset.greeting = 10 * number


NUMBERS = torch.arange(7)
LOADERS = {
    "a sampler": lambda: DataLoader(NUMBERS, 3, sampler=Backwards(), drop_last=True),
    "a list of batches": lambda: DataLoader(NUMBERS, batch_sampler=[[5], [0, 1, 1]], num_workers=1),
    "other keys": lambda: DataLoader(Sizes(), batch_sampler=[[(1, 2), (3, 2)], [(4, 5)]]),
    "whole batches by a sampler": lambda: DataLoader(
        NUMBERS, None, sampler=torch_data.BatchSampler(Backwards(), 3, False)
    ),
    "no batch size": lambda: DataLoader([(np.ones(2), np.zeros(2))] * 2, None),
    "tensors": lambda: DataLoader(TensorDataset(NUMBERS, NUMBERS), 4),
    "rows of tensors": lambda: DataLoader(TensorDataset(*torch.arange(12).view(2, 3, 2)), None),
    "tensors by a sampler": lambda: DataLoader(
        TensorDataset(NUMBERS, NUMBERS), None, sampler=[[4, 0], [2]]
    ),
    "a tuple of samples": lambda: DataLoader(([1, 2], [3, 4], [5, 6]), 2),
    "an own __iter__": lambda: Scaled(NUMBERS, 2, num_workers=1, persistent_workers=True),
    "one buffer": lambda: OneBuffer(NUMBERS),
    "two passes": lambda: Twice(NUMBERS, 4, sampler=Backwards()),
    "a thread": lambda: Threaded(NUMBERS, 2),
    "workers that are set up": lambda: DataLoader(Who(), 2, num_workers=2, worker_init_fn=greet),
    "an iterable": lambda: DataLoader(Shares(9), 2, num_workers=2),
    "a worker with nothing": lambda: DataLoader(Shares(1), 2, num_workers=2),
    "an iterable set up": lambda: DataLoader(Span(), 2, num_workers=2, worker_init_fn=take_a_part),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=list(LOADERS))
def test_a_loader_gives_a_plain_loops_batches_in_training_and_after_a_resume(make, tmp_path):
    expected = [plain(batch) for batch in make()] * 2
    assert resumed(make, tmp_path, [1, len(expected)]) == expected
    assert launch(make(), tmp_path)[0].epoch == 2


@pytest.mark.parametrize("name", ["a sampler", "two passes", "an iterable"])
def test_validation_follows_a_loader_and_drops_nothing(name):
    run, _ = launch(Batches([0], 1))
    expected = {"a sampler": 7, "two passes": 14, "an iterable": 9}[name]
    assert run.evaluate(LOADERS[name]())["test/samples"] == expected


def test_an_iterable_that_does_not_share_itself_out_gives_each_sample_once():
    assert seen(DataLoader(Span(), 5, num_workers=2), epochs=1) == [[0, 1, 2, 3, 4], [5, 6, 7, 8]]


def test_an_epoch_ends_with_the_workers_that_it_began_with(tmp_path):
    first = seen(DataLoader(Shares(8), 2, num_workers=2), tmp_path, steps=1)
    rest = seen(DataLoader(Shares(8), 2, num_workers=1), tmp_path, steps=5)
    assert first + rest == [[0, 2], [1, 3], [4, 6], [5, 7], [0, 1]]


def test_a_loader_keeps_pytorchs_floats_and_batches_take_the_default_type():
    def dtype(data):
        batches = []
        treadle.Run(batches.append, data, sinks=[]).train(1)
        return torch.as_tensor(batches[0]).dtype

    assert dtype(DataLoader([0.1], 1)) == torch.float64
    try:
        for kind in (torch.float64, torch.bfloat16, torch.float32):
            torch.set_default_dtype(kind)
            assert dtype(Batches([0.1], 1)) == kind
    finally:
        torch.set_default_dtype(torch.float32)


def test_the_seed_of_a_loaders_generator_counts_and_the_first_launchs_holds(tmp_path):
    def make(seed):
        return DataLoader(range(20), 5, True, generator=torch.Generator().manual_seed(seed))

    whole = seen(make(1), epochs=2)
    assert whole != seen(make(2), epochs=2) and whole[:4] != whole[4:]
    assert seen(make(1), tmp_path, steps=3) + seen(make(2), tmp_path, epochs=2) == whole


class Told:
    """A dataset or a sampler. `set_epoch` turns its list in place."""

    def __init__(self):
        self.order = [0, 1, 2]

    def set_epoch(self, epoch):
        self.order[:] = self.order[epoch:] + self.order[:epoch]

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return self.order[index]

    def __iter__(self):
        return iter(self.order)


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(torch_data.Subset(Told(), range(3)), 2, num_workers=1),
        lambda: DataLoader(range(3), 2, sampler=Told()),
        lambda: Scaled(2 * torch.arange(3) + 4, 2, sampler=Told()),
        lambda: Batches(Told(), 2, shuffle=False),
    ],
)
def test_set_epoch_is_called_once_for_each_epoch_also_after_a_resume(make, tmp_path):
    numbers = np.concatenate(resumed(make, tmp_path, [3, 4, 6]))
    assert (numbers - numbers.min()).tolist() == [0, 1, 2, 1, 2, 0, 0, 1, 2]


def test_an_endless_sampler_goes_on_across_workloads_and_launches(tmp_path):
    def make():
        class Endless:
            def __iter__(self):
                while True:
                    yield from torch.randperm(7).tolist()

        return DataLoader(NUMBERS, 2, sampler=Endless(), num_workers=1)

    run, whole = launch(make())
    foretold = run.samples(4)
    for _ in range(3):
        run.execute([treadle.Train(2)])
    assert [whole[3]] == foretold == run.samples(4)
    for stop in (2, 6):
        run, batches = launch(make(), tmp_path)
        run.execute([treadle.Train(until=stop), treadle.Checkpoint()])
    assert batches == whole[2:]


def test_a_sampler_that_no_resume_could_follow_is_refused_before_the_first_step(tmp_path):
    class Unseeded:
        def __iter__(self):
            return iter(np.random.default_rng().permutation(100))

    with pytest.raises(UsageError, match="Unseeded gives another order"):
        seen(DataLoader(range(100), 4, sampler=Unseeded()), tmp_path, steps=1)
    assert len(seen(DataLoader(range(100), 4, sampler=Unseeded()), epochs=1)) == 25


def test_a_sampler_that_has_changed_is_refused_in_mid_epoch_unless_that_is_allowed(tmp_path):
    seen(DataLoader(NUMBERS, 2, sampler=Backwards()), tmp_path, steps=2)
    with pytest.raises(UsageError, match="does not begin this epoch as it did"):
        seen(DataLoader(NUMBERS, 2, sampler=[*range(7)]), tmp_path, epochs=1)
    run, batches = launch(DataLoader(NUMBERS, 3, sampler=Backwards()), tmp_path, allow_changes=True)
    run.fit(epochs=1)
    assert batches == [[2, 1], [0]]


def test_the_steps_before_a_samplers_error_are_trained():
    def sampler():
        yield from range(5)
        raise KeyError("no such bucket")

    run, batches = launch(DataLoader(NUMBERS, 1, sampler=sampler(), num_workers=1))
    with pytest.raises(KeyError):
        run.train(9)
    assert batches == [[0], [1], [2], [3], [4]]


def test_a_step_that_failed_gets_the_same_batch_again():
    class Reshuffled(list):
        def __iter__(self):
            random.shuffle(self)
            return super().__iter__()

    def learn(batch):
        batches.append(batch.item())
        assert len(batches) not in (1, 8)

    batches = []
    run = treadle.Run(learn, DataLoader(NUMBERS, sampler=Reshuffled(range(7))), sinks=[])
    for _ in range(2):
        with pytest.raises(AssertionError):
            run.fit(epochs=1)
    run.fit(epochs=1)
    assert (batches[0], batches[7]) == (batches[1], batches[8]) and len(set(batches)) == 7


def test_a_handler_may_replace_a_stock_samplers_weights(tmp_path):
    batches = []
    for stop in (2, 3, 4):
        sampler = torch_data.WeightedRandomSampler([1] + [0] * 99, 2)
        run, own = launch(DataLoader(range(100), sampler=sampler), tmp_path)
        run.on("epoch")(lambda run, s=sampler: setattr(s, "weights", s.weights.roll(5)))
        run.fit(steps=stop)
        batches += own
    assert batches == [[0], [0], [5], [5]]


class Hardest:
    def __init__(self):
        self.weights, self.count = torch.arange(40.0), 3

    def __iter__(self):
        return iter(self.weights.topk(self.count).indices.tolist())


def rolled(sampler):
    sampler.weights.copy_(sampler.weights.roll(1))


def fewer(sampler):
    sampler.count, sampler.weights = 2, sampler.weights.roll(1)


STEERED = {
    "weights": (
        lambda: torch_data.WeightedRandomSampler([1] + [0] * 39, 3),
        rolled,
        [0, 0, 0, 3, 3],
    ),
    "indices": (
        lambda: torch_data.SubsetRandomSampler([0] * 3),
        lambda sampler: setattr(sampler, "indices", [sampler.indices[0] + 1] * 3),
        [0, 0, 0, 3, 3],
    ),
    "scores in place": (Hardest, rolled, [39, 38, 37, 2, 1]),
    "scores and a number": (Hardest, fewer, [39, 38, 37, 2, 1]),
}


@pytest.mark.parametrize(("make", "change", "expected"), STEERED.values(), ids=list(STEERED))
def test_an_epoch_keeps_the_order_that_its_sampler_began_with(make, change, expected, tmp_path):
    batches = []

    def launch_until(stop):
        sampler = make()

        def learn(batch):
            batches.append(int(batch))
            change(sampler)

        loader = DataLoader(range(40), sampler=sampler)
        treadle.Run(learn, loader, directory=tmp_path, sinks=[]).fit(steps=stop)

    for stop in (1, 3, 4, 5):
        launch_until(stop)
    assert batches == expected


def test_an_iterable_that_shuffles_by_its_workers_seed_resumes_between_epochs(tmp_path):
    class Seeded(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            order = random.Random(info.seed - info.id).sample(range(12), 12)
            return iter(order[info.id :: info.num_workers])

    batches = resumed(lambda: DataLoader(Seeded(), 6, num_workers=2), tmp_path, [2, 4])
    first, second = batches[0] + batches[1], batches[2] + batches[3]
    assert first != second and sorted(first) == sorted(second) == [*range(12)]


def test_a_wrapper_around_a_loader_is_told_how_to_be_a_source():
    class OnDevice:
        def __iter__(self):
            return iter(DataLoader(NUMBERS))

    with pytest.raises(UsageError, match=r"Stream\(data, batch_size=None\)"):
        launch(OnDevice())


def test_a_collate_that_sorts_and_filters_counts_what_it_kept():
    def collate(rows):
        kept = sorted((row for row in rows if len(row) > 1), key=len, reverse=True)
        return nn.utils.rnn.pad_sequence(kept, batch_first=True)

    loader = DataLoader([torch.arange(1, n + 1) for n in (2, 1, 3, 1)], 4, collate_fn=collate)
    assert launch(Batches([0], 1))[0].evaluate(loader)["test/samples"] == 2


def test_a_batch_of_which_nothing_was_left_is_passed_over():
    def collate(rows):
        return None if rows[0] is None else torch.tensor([rows])

    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1, momentum=0.5)
    learner = treadle.torch.Learner(model, optimizer, lambda model, x: model(x).mean())
    loader = DataLoader([2.0, None, 4.0], collate_fn=collate)
    run = treadle.Run(learner, loader, sinks=[])
    run.train(3)
    assert model.weight.item() == -2 - (1 + 4)
    measured = run.evaluate(loader)
    assert (measured["test/samples"], measured["test/loss"]) == (2, -7 * 3)


def test_a_dataset_may_grow_between_epochs(tmp_path):
    class Growing:
        size = 2

        def set_epoch(self, epoch):
            self.size = 2 + 2 * epoch

        def __len__(self):
            return self.size

        def __getitem__(self, index):
            return index

    expected = [[0, 1], [0, 1], [2, 3], [0, 1], [2, 3], [4, 5]]
    assert resumed(lambda: DataLoader(Growing(), 2), tmp_path, [2, 3, 6]) == expected


def test_a_masking_collator_with_a_seed_draws_alike_with_any_workers():
    words = {word: n for n, word in enumerate(["[PAD]", "[MASK]", "[UNK]", *"abcdefgh"])}
    tokenizer = transformers.BertTokenizer(vocab=words)

    def make(workers):
        masking = transformers.DataCollatorForLanguageModeling(tokenizer, seed=3)
        rows = [{"input_ids": [*range(3, 11)] * 8}] * 4
        return DataLoader(rows, 1, collate_fn=masking, num_workers=workers)

    alone, helped = ([b["labels"] for b in seen(make(n), epochs=2)] for n in (0, 2))
    assert alone == helped and len(set(map(str, alone))) == 8


def test_a_batch_is_moved_by_its_own_method():
    @dataclasses.dataclass
    class Graph:
        rows: list
        device: object = None

        def to(self, device):
            return Graph(self.rows, device)

    model, devices = nn.Linear(1, 1), []
    loss = lambda model, batch: devices.append(batch[0].device) or model.bias.sum()  # noqa: E731
    learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters()), loss)
    treadle.Run(learner, Batches([1], 1, collate=lambda rows: [Graph(rows)]), sinks=[]).train(1)
    assert devices == [torch.device("cpu")]


def test_a_summed_loss_adds_up_the_samples_that_a_collate_kept():
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    rows = [1.0, None, None, 1.0, 1.0, 1.0]
    keep = lambda rows: torch.tensor([[row] for row in rows if row is not None])  # noqa: E731

    def loss(model, x):
        return nn.functional.cross_entropy(model(x), torch.zeros(len(x)).long(), reduction="sum")

    learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters(), 1.0), loss)
    data = Batches(rows, 6, micro_batch_size=3, shuffle=False, collate=keep)
    trained = treadle.Run(learner, data, sinks=[]).train(1)
    assert model.weight.flatten().tolist() == pytest.approx([2, -2])
    assert trained.metrics["train/loss"] == pytest.approx(4 * np.log(2))


class Wrapped:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def rollouts(directory, stop, wrap=lambda rows: rows, *, tracked=False):
    model, store = nn.Linear(1, 1, bias=False), nn.Module()
    nn.init.zeros_(model.weight)
    store.register_buffer("rows", torch.zeros(4, 1))
    play = lambda: torch.arange(4.0)[:, None] + model.weight.item()  # noqa: E731
    data = Batches((lambda _: wrap(store.rows)) if tracked else (lambda _: wrap(play())), 1)
    loss = lambda model, x: -model(1 + x).mean()  # noqa: E731
    learner = treadle.torch.Learner(model, torch.optim.SGD(model.parameters(), 0.1), loss)
    run = treadle.Run(learner, data, directory=directory, sinks=[])
    if tracked:
        run.track("rollouts", store)
        run.on("epoch_start")(lambda run: setattr(store, "rows", play()))
    run.fit(steps=stop)
    return model.weight.item()


@pytest.mark.parametrize("options", [{}, {"wrap": Wrapped, "tracked": True}])
def test_an_epoch_that_the_model_made_resumes(options, tmp_path):
    *_, weight = [rollouts(tmp_path, stop, **options) for stop in (2, 4, 6, 9)]
    assert weight == rollouts(None, 9, **options)


def test_an_epoch_that_the_model_made_and_no_checkpoint_holds_is_refused(tmp_path):
    rollouts(tmp_path, 6, Wrapped)
    with pytest.raises(UsageError, match="run.track"):
        rollouts(tmp_path, 8, Wrapped)


class Labelled:
    def __init__(self, size):
        self.labels, self.scale = np.zeros(size, np.int64), 1
        self.one, self.two = (lambda x: x), (lambda x: x + 1)
        self.transform = self.one

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return os.getpid(), self.transform(self.labels[77 + index] + self.scale)


CHANGES = {
    "an attribute": lambda data: lambda run: setattr(data, "scale", 2),
    "a transform": lambda data: lambda run: setattr(data, "transform", data.two),
    "an array": lambda data: lambda run: data.labels[77:79].fill(1),
    "a view": lambda data: lambda run, view=torch.from_numpy(data.labels)[77:79]: view.fill_(1),  # noqa: B008
}


@pytest.mark.parametrize("size", [100, 1_000_000])
@pytest.mark.parametrize("change", CHANGES.values(), ids=list(CHANGES))
def test_workers_see_what_changed_between_epochs(change, size):
    run, batches = launch(Batches(data := Labelled(size), 2, workers=1))
    run.on("epoch")(change(data))
    run.fit(epochs=2)
    assert [labels for _, labels in batches] == [[1, 1], [2, 2]]


@pytest.mark.parametrize("size", [100, 1_000_000])
def test_workers_serve_every_epoch_while_nothing_changes_and_end_with_the_work(size):
    run, batches = launch(DataLoader(Labelled(size), 2, num_workers=1))
    run.on("epoch")(lambda run: batches.sort())
    run.fit(epochs=3)
    (pid,) = {pids[0] for pids, _ in batches}
    assert pid != os.getpid() and not os.path.exists(f"/proc/{pid}")


class Configured:
    shift = 0

    def __init__(self):
        self.config, self.sizes, self.extra = {"gain": 0, "steps": 0}, np.zeros(1, int), 0
        self.transforms = [nn.Threshold(1e9, 0)]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        own = self.shift + self.config["gain"] + self.sizes[0] + self.extra
        return os.getpid(), int(own + self.transforms[0](torch.zeros(())))


SETTINGS = {
    "an attribute": lambda data: setattr(data, "extra", 1),
    "a class's default": lambda data: setattr(data, "shift", 1),
    "a key": lambda data: data.config.update(gain=1),
    "an array": lambda data: data.sizes.fill(1),
    "a library's transform": lambda data: setattr(data.transforms[0], "value", 1),
}


@pytest.mark.parametrize("change", SETTINGS.values(), ids=list(SETTINGS))
def test_workers_see_a_change_in_mid_epoch_from_the_next_step_on(change):
    run, batches = launch(DataLoader(data := Configured(), num_workers=1))
    run.on("step", once=2)(lambda run: change(data))
    run.fit(epochs=1)
    assert [value for _, (value,) in batches] == [0, 0, 1, 1, 1, 1]


def test_workers_go_on_while_the_script_changes_nothing_that_the_data_reads():
    run, batches = launch(DataLoader(data := Configured(), num_workers=1))
    run.on("step")(lambda run: data.config.update(steps=run.step, gain=int("0")))
    run.fit(epochs=1)
    assert len({pid for (pid,), _ in batches}) == 1


def test_a_change_at_every_step_is_followed_and_said_to_be_slow():
    run, batches = launch(DataLoader(data := Configured(), num_workers=1))
    run.on("step")(lambda run: setattr(data, "extra", run.step))
    with pytest.warns(treadle.TreadleWarning, match="workers-restarting"):
        run.fit(epochs=1)
    assert [value for _, (value,) in batches] == [*range(6)]


def test_a_worker_that_has_changed_its_data_serves_no_further_epoch():
    class InPlace(Wrapped):
        def __getitem__(self, index):
            self.rows[index]["x"] += 1
            return self.rows[index]["x"]

    assert seen(Batches(InPlace([{"x": 0}]), 1, workers=1), epochs=2) == [[1], [1]]

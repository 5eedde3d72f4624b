"""Generators that the script made itself, and the seed of a run."""

import copy
import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

import treadle

from tests.support.compare import assert_same_weights
from tests.support.models import squared_error
from tests.support.resuming import X, Y, assert_resumes, batches_of, mlp, run_for

KINDS = {
    "python": (random.Random, lambda g: g.random()),
    "numpy": (np.random.default_rng, lambda g: g.random()),
    "philox": (lambda n: np.random.Generator(np.random.Philox(n)), lambda g: g.random()),
    "legacy": (np.random.RandomState, lambda g: g.rand()),
    "torch": (torch.Generator, lambda g: torch.rand((), generator=g).item()),
}


def made(kind, seed):
    make, draw = KINDS[kind]
    return (make().manual_seed(seed) if kind == "torch" else make(seed)), draw


class Draws:
    def __init__(self, read):
        self.read = read

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.read(index)


@pytest.mark.parametrize("kind", KINDS)
def test_a_datasets_generator_gives_fresh_draws_with_any_workers_and_after_a_resume(tmp_path, kind):
    def data(seed=5, workers=0):
        generator, draw = made(kind, seed)
        return treadle.Batches(Draws(lambda index: draw(generator)), 3, workers=workers)

    whole = batches_of(data(), steps=8)
    assert len({value for batch in whole for value in batch}) == 24
    assert whole == batches_of(data(workers=2), steps=8) != batches_of(data(seed=6), steps=8)
    assert batches_of(data(), tmp_path, steps=5) + batches_of(data(), tmp_path, steps=8) == whole


def test_generators_that_start_equal_stay_equal():
    image, mask = np.random.default_rng(1), np.random.default_rng(1)
    data = treadle.Batches(Draws(lambda index: np.array([image.random(), mask.random()])), 3)
    pairs = [pair for batch in batches_of(data, epochs=2) for pair in batch]
    assert all(a == b for a, b in pairs) and len({a for a, _ in pairs}) == 24


def test_an_unseeded_generator_keeps_the_first_launchs_key(tmp_path):
    def launch(directory, steps, **options):
        generator = np.random.default_rng()
        data = treadle.Batches(Draws(lambda index: generator.random()), 3)
        return batches_of(data, directory, steps=steps, run=options)

    launch(tmp_path / "a", 2)
    assert launch(tmp_path / "b", 6, start_from=tmp_path / "a") == launch(tmp_path / "a", 6)


def test_a_generator_that_is_only_copied_keeps_its_choice():
    chooser = np.random.default_rng(3)
    order = copy.deepcopy(chooser).permutation(24)
    data = Draws(lambda index: copy.deepcopy(chooser).permutation(24)[index])
    assert batches_of(treadle.Batches(data, 12, shuffle=False), epochs=2) == [[*order[:12]]] * 2


def test_a_generator_that_a_dataset_makes_at_first_use_is_seeded_too(tmp_path):
    class Lazy(Draws):
        generator = None

        def __getitem__(self, index):
            self.generator = self.generator or np.random.default_rng(0)
            return self.generator.random()

    whole = batches_of(treadle.Batches(Lazy(None), 3), steps=8)
    assert len({value for batch in whole for value in batch}) == 24
    parts = [
        batches_of(treadle.Batches(Lazy(None), 3, workers=2), tmp_path, steps=n) for n in (5, 8)
    ]
    assert parts[0] + parts[1] == whole


NOISE = np.random.default_rng(0)


def with_global_noise(model, batch):
    return squared_error(model, (batch[0] + NOISE.random(), batch[1]))


class Noise(nn.Module):
    def __init__(self, lazy):
        super().__init__()
        self.generator = None if lazy else torch.Generator().manual_seed(1)

    def forward(self, x):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        return x + torch.rand(x.shape, generator=self.generator)


@pytest.mark.parametrize("where", ["global", "layer", "lazy layer", "handler"])
def test_other_generators_resume_however_often_the_run_validates(tmp_path, where):
    def script(directory):
        model = mlp(*[Noise(lazy=where != "layer")] * ("layer" in where))
        loss = with_global_noise if where == "global" else squared_error
        run, own = (
            run_for(model, directory, loss, valid=treadle.Batches((X, Y), 7)),
            random.Random(2),
        )
        if where == "handler":
            run.on("step")(lambda run: model[0].bias.data.add_(own.random()))
        return model, run

    assert_resumes(script, tmp_path)


def test_a_tracked_generator_is_left_alone():
    class Keeper:
        generator = random.Random(4)

        def state_dict(self):
            return {"state": self.generator.getstate()}

        def load_state_dict(self, state):
            self.generator.setstate(state["state"])

    keeper, draws, plain = Keeper(), [], random.Random(4)
    run = treadle.Run(lambda batch: draws.append(keeper.generator.random()), treadle.Batches(X, 5))
    run.track("keeper", keeper)
    run.train(3)
    assert draws == [plain.random() for _ in range(3)]


class Shuffled:
    def __init__(self, generator):
        self.generator = generator

    def __iter__(self):
        return iter(self.generator.permutation(8))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_shards_generator_goes_on_from_epoch_to_epoch_as_in_a_plain_loop(tmp_path, workers):
    def stream():
        return treadle.Stream(Shuffled(np.random.default_rng(2)), batch_size=4, workers=workers)

    plain = Shuffled(np.random.default_rng(2))
    parts = [batches_of(stream(), tmp_path, steps=steps) for steps in (2, 3, 6)]
    assert [i for part in parts for batch in part for i in batch] == [*plain, *plain, *plain]


def test_an_unseeded_shard_gives_each_sample_once_across_launches(tmp_path):
    streams = (treadle.Stream(Shuffled(np.random.default_rng()), batch_size=2) for _ in range(3))
    parts = [
        batches_of(data, tmp_path, steps=n) for data, n in zip(streams, (1, 2, 4), strict=True)
    ]
    assert sorted(i for part in parts for batch in part for i in batch) == [*range(8)]


def test_shards_that_share_a_generator_do_not_repeat_each_others_draws():
    generator = random.Random(0)
    shards = [lambda epoch: (generator.random() for _ in range(8)) for _ in range(2)]
    steps = batches_of(treadle.Stream(*shards, batch_size=2), epochs=1)
    assert len({value for batch in steps[2:] for value in batch}) == 12


@pytest.mark.parametrize("seed_with", [treadle.seed, torch.manual_seed])
def test_a_new_run_takes_the_scripts_last_seed_and_a_stored_one_keeps_its_own(tmp_path, seed_with):
    def order(script_seed, directory=None, steps=4, **options):
        treadle.seed(99)
        seed_with(script_seed)
        return batches_of(treadle.Batches(np.arange(40), 4), directory, steps=steps, run=options)

    assert order(1) == order(2, seed=1) != order(2)
    assert order(1, tmp_path, 2) + order(2, tmp_path) == order(1)
    with pytest.raises(treadle.UsageError, match="seed was 1 and is now 3"):
        order(1, tmp_path, seed=3)


def test_a_run_leaves_the_scripts_generators_as_they_were():
    generator = random.Random(1)
    treadle.Run(lambda batch: {"draw": generator.random()}, treadle.Batches(X, 5)).train(2)
    assert generator.random() == random.Random(1).random()


def test_a_run_on_another_thread_is_refused_while_one_works():
    errors, model, expected = [], mlp(nn.Dropout()), mlp(nn.Dropout())
    run, other = run_for(model), run_for(mlp())

    def intrude():
        with pytest.raises(treadle.UsageError, match="Another thread") as caught:
            other.train(1)
        errors.append(caught.value)

    @run.on("step", once=1)
    def meanwhile(run):
        (thread := threading.Thread(target=intrude)).start()
        thread.join()

    run.train(3)
    run_for(expected).train(3)
    assert len(errors) == 1 and other.train(1).step == 1
    assert_same_weights(model, expected)


def test_a_shard_with_a_state_goes_on_drawing_where_it_was(tmp_path):
    class Noisy:
        def __init__(self):
            self.at, self.generator = 0, random.Random(0)

        def __iter__(self):
            while True:
                self.at += 1
                yield self.at + self.generator.randrange(1000)

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    parts = [
        batches_of(treadle.Stream(Noisy(), batch_size=2), tmp_path, steps=n) for n in (1, 4, 6)
    ]
    plain = iter(Noisy())
    assert [batch for part in parts for batch in part] == [
        [next(plain), next(plain)] for _ in range(6)
    ]


def test_a_datasets_generator_that_only_a_handler_draws_from_resumes(tmp_path):
    def script(directory):
        data = Draws(lambda index: (X[index] * data.scale, Y[index]))
        data.generator, data.scale = np.random.default_rng(0), 1.0
        run = run_for(model := mlp(), directory, train=treadle.Batches(data, 3))
        run.on("epoch_start")(lambda run: setattr(data, "scale", data.generator.random()))
        return model, run

    assert_resumes(script, tmp_path)

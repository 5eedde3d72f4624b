"""What a new Run finds, and takes."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.optim import lr_scheduler

import treadle
from treadle.protocol import State

from tests.support import compare
from tests.support.models import Augmented, Counter, network, noisy


@pytest.fixture
def other(tmp_path):
    """A run at step 6 that was restarted once, and its model."""
    noisy(tmp_path / "other")[0].fit(steps=2)
    run, model = noisy(tmp_path / "other")
    run.track("counter", Counter(7))
    run.fit(steps=6)
    return run, model


def test_with_nothing_found_a_run_is_fresh(tmp_path):
    run, model = noisy(tmp_path)
    assert (run.step, run.epoch, run.resumed, run.restarts) == (0, 0, False, 0)
    assert (run.is_main, run.directory) == (True, tmp_path)
    compare.assert_same_weights(model, network())


@pytest.mark.parametrize("inner", [".", "checkpoints/step-000000006"])
def test_start_from_carries_on_as_the_other_run_would(tmp_path, other, inner):
    first, expected = other
    run, model = noisy(tmp_path / "new", start_from=first.directory / inner)
    assert (run.step, run.epoch, run.resumed, run.restarts) == (6, 1, False, 1)
    assert (run.totals, run.track("counter", Counter()).value) == (first.totals, 7)
    assert run.samples(2) == first.samples(2)
    for each in (first, run):
        each.fit(steps=12)
    compare.assert_same_weights(model, expected)
    assert compare.step_rows(run.directory) == compare.step_rows(first.directory)[6:]


@pytest.mark.parametrize("inner", [".", "checkpoints/step-000000006/model.safetensors"])
def test_weights_take_the_weights_and_nothing_else(other, inner):
    first, expected = other
    run, model = noisy(start_from=treadle.weights(first.directory / inner))
    assert (run.step, run.resumed, run.restarts, run.totals["samples"]) == (0, False, 0, 0)
    assert run.track("counter", Counter()).value == 0
    compare.assert_same_weights(model, expected)
    assert run.train(1).metrics["train/lr"] == 0.01


def test_weights_read_a_file_of_the_safetensors_library(tmp_path):
    save_file(network(seed=3).state_dict(), tmp_path / "w.safetensors")
    _, model = noisy(start_from=treadle.weights(tmp_path / "w.safetensors"))
    compare.assert_same_weights(model, network(seed=3))
    torch.save({}, tmp_path / "w.pt")
    with pytest.raises(treadle.UsageError, match="no pickle"):
        noisy(start_from=treadle.weights(tmp_path / "w.pt"))


def test_the_directorys_own_checkpoint_wins_over_start_from(other):
    first, expected = other
    run, model = noisy(first.directory, start_from="gone/by/now")
    assert (run.step, run.resumed, run.restarts) == (6, True, 2)
    assert (run.totals, run.metrics) == (first.totals, first.metrics)
    compare.assert_same_weights(model, expected)


def test_tracked_state_survives_a_launch_that_does_not_claim_it(other):
    directory = other[0].directory
    noisy(directory)[0].fit(steps=8)
    assert noisy(directory)[0].track("counter", Counter()).value == 7


def test_state_that_needs_pickle_is_refused_when_it_is_registered():
    with pytest.raises(treadle.UsageError, match=r"'mine'\['value'\]\[1\] is a object"):
        noisy()[0].track("mine", Counter([1, object()]))


def step_lr(size):
    return lambda optimizer: {
        "scheduler": lr_scheduler.StepLR(optimizer, size, 0.5),
        "clip_norm": 1,
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 9}, "seed was 0 and is now 9"),
        ({"train": treadle.Batches(Augmented(), 5)}, "batch_size was 6 and is now 5"),
        ({"train": treadle.Batches(Augmented(30), 6)}, "data length was 22 and is now 30"),
        ({"model": network(width=9)}, r"shape of 0.weight was \[8, 4\] and is now \[9, 4\]"),
        ({"lr": 0.5}, r"learning rate \(lr\) was 0.01 and is now 0.5"),
        ({"learner": step_lr(7)}, "rate at step 6 was 0.005 and is now 0.01"),
    ],
)
def test_other_settings_are_refused_and_nothing_on_disk_changes(other, change, message):
    run = other[0]
    run.train(2)
    before = compare.contents(run.directory)
    with pytest.raises(treadle.UsageError, match=f"{message}.*new directory.*allow_changes"):
        noisy(run.directory, **change)
    assert compare.contents(run.directory) == before


def test_with_start_from_the_scripts_rate_and_schedule_win(other):
    run, _ = noisy(start_from=other[0].directory, lr=0.08, learner=step_lr(2))
    rates = [each["train/lr"] for each in run.train(3).per_step]
    assert rates == [0.08 / 8, 0.08 / 8, 0.08 / 16]
    run, _ = noisy(start_from=other[0].directory, lr=0.08, learner={})
    assert run.train(1).metrics["train/lr"] == 0.08


def test_with_start_from_another_batch_size_goes_on_from_the_samples_consumed(tmp_path, other):
    first = other[0]
    options = {"start_from": first.directory, "train": treadle.Batches(Augmented(), 5)}
    run, _ = noisy(tmp_path / "new", **options)
    left = first.samples(7)[0] + first.samples(8)[0]
    assert run.fit(epochs=2).step == 8
    run, _ = noisy(tmp_path / "new", **options)
    assert (run.samples(7), run.samples(8)) == ([left[:5]], [left[5:]])
    with pytest.raises(treadle.UsageError, match="from 7 on"):
        run.samples(6)


def test_a_missing_start_from_is_an_error(tmp_path):
    with pytest.raises(treadle.StorageError, match="does not exist"):
        noisy(start_from=tmp_path / "typo")


def test_with_start_from_the_scripts_schedule_function_holds_from_the_first_step(tmp_path):
    def decay(steps):
        return lambda o: {"scheduler": lr_scheduler.LambdaLR(o, lambda step: 1 - step / steps)}

    assert noisy(tmp_path, learner=decay(4))[0].fit(min_lr=0).step == 4
    run, _ = noisy(start_from=tmp_path, learner=decay(8))
    assert run.train(1).metrics["train/lr"] == 0.005 and run.fit(min_lr=0).step == 8


def test_a_checkpoint_from_a_validations_handler_does_not_answer_for_other_data(tmp_path):
    run, _ = noisy()
    run.on("validation")(lambda run: run.checkpoint(tmp_path / "mine"))
    run.validate()
    other, _ = noisy(start_from=tmp_path / "mine", valid=treadle.Batches(Augmented(5), 4))
    assert other.validate().metrics["valid/samples"] == 5


def test_an_unseeded_random_split_is_noticed(tmp_path):
    def launch(seed):
        torch.manual_seed(seed)
        part, _ = torch.utils.data.random_split(Augmented(), [18, 4])
        return noisy(tmp_path, train=treadle.Batches(part, 6))[0]

    launch(0).fit(steps=1)
    assert launch(0).resumed
    with pytest.raises(treadle.UsageError, match="checksum of the split"):
        launch(1)


def test_a_bare_file_is_read_as_the_learners_own_arrays_whatever_else_is_imported(tmp_path):
    class Plain(treadle.Function):
        def snapshot(self):
            return State({"w": np.zeros(2)})

        def load_weights(self, weights):
            loaded.update(weights)

    loaded = {}
    save_file({"w": torch.ones(2, dtype=torch.float64)}, tmp_path / "w.safetensors")
    start = treadle.weights(tmp_path / "w.safetensors")
    treadle.Run(Plain(dict), treadle.Batches([1], 1), start_from=start, sinks=[])
    assert type(loaded["w"]) is np.ndarray and loaded["w"].tolist() == [1, 1]

"""Stopping anywhere, and going on."""

import shutil

import pytest
import torch
from torch.optim import lr_scheduler

import treadle
import treadle.torch
from treadle import every

from tests.support import compare
from tests.support.models import Augmented, Counter, Recorder, classify, network, noisy


def fit_in_parts(directory, pauses, make):
    for place, step in enumerate([*pauses, None]):
        run, _ = make(directory, place)
        if step is not None:
            run.on("step", once=step)(lambda run: run.pause())
        result = run.fit(epochs=3, best=treadle.minimize("valid/loss"))
        assert (result.step, result.finished) == (step or 12, step is None)
    return run


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    directory = tmp_path_factory.mktemp("whole")
    fit_in_parts(directory, [], lambda directory, _: noisy(directory))
    return directory


@pytest.mark.parametrize("step", range(1, 13))
def test_pausing_at_any_step_changes_nothing(tmp_path, whole, step):
    run = fit_in_parts(tmp_path, [step], lambda directory, _: noisy(directory))
    compare.assert_same_run(tmp_path, whole)
    assert run.totals["samples"] == 66
    assert run.totals["loss"] == sum(row["train/loss"] for row in compare.step_rows(whole))


@pytest.mark.parametrize("step", range(1, 13))
def test_crashing_at_any_step_changes_nothing(tmp_path, whole, step):
    run, _ = noisy(tmp_path)
    run.on("step", once=step)(lambda run: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run.fit(epochs=3, checkpoint=every(steps=3))
    noisy(tmp_path)[0].fit(epochs=3)
    compare.assert_same_run(tmp_path, whole)


@pytest.mark.parametrize("pauses", [[5, 6], [1, 4], [7, 8]])
def test_resuming_twice_with_other_worker_counts_changes_nothing(tmp_path, whole, pauses):
    def make(directory, place):
        workers = [2, 0, 3][place]
        return noisy(
            directory,
            train=treadle.Batches(Augmented(), batch_size=6, workers=workers),
            valid=treadle.Batches(Augmented(11, seed=1), batch_size=4, workers=workers),
        )

    assert fit_in_parts(tmp_path, pauses, make).restarts == 2
    compare.assert_same_run(tmp_path, whole)


def test_resuming_at_step_one_million_loads_no_earlier_sample(tmp_path):
    class Huge:
        def __init__(self):
            self.loaded = []

        def __len__(self):
            return 10**12

        def __getitem__(self, index):
            self.loaded.append(index)
            return index

    def make(data):
        return treadle.Run(lambda batch: {}, treadle.Batches(data, 4), directory=tmp_path, sinks=[])

    # A million steps would take minutes, so the run is put where they would leave it.
    run = make(Huge())
    expected = run.samples(10**6 + 1)
    run._state.step = 10**6
    run._state.position = type(run._state.position)(0, 4 * 10**6, 10**6)
    run.checkpoint()
    data = Huge()
    assert make(data).train(1).step == 10**6 + 1
    assert [data.loaded] == expected


def test_a_kill_between_a_validation_and_its_checkpoint_moves_everything_once(tmp_path, launch):
    assert launch("kill_after_validation.py", tmp_path / "killed", 12).wait() == -9
    for name in ("killed", "whole"):
        assert (
            launch("kill_after_validation.py", tmp_path / name, -1).succeeds().stdout
            == "24 4 0.0001\n"
        )
    compare.assert_same_run(tmp_path / "killed", tmp_path / "whole")


def test_a_moved_directory_goes_on_and_finds_its_best(tmp_path, whole):
    goal = treadle.minimize("valid/samples")
    run, model = noisy(tmp_path / "old")
    run.fit(epochs=1, best=goal)
    shutil.move(tmp_path / "old", tmp_path / "new")
    run, moved = noisy(tmp_path / "new")
    assert run.fit(epochs=3, best=goal).best.path == tmp_path / "new/checkpoints/step-000000004"
    compare.assert_same_run(tmp_path / "new", whole)
    with run.best_weights():
        compare.assert_same_weights(moved, model)


def test_layers_unfrozen_by_a_handler_stay_so(tmp_path):
    def fit(directory, steps):
        model = network()
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.01)
        scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        learner = treadle.torch.Learner(model, optimizer, classify, scheduler=scheduler, ema=0.5)
        run = treadle.Run(learner, treadle.Batches(Augmented(), 6), directory=directory, sinks=[])

        @run.on("step", once=5)
        def unfreeze(run):
            model[0].requires_grad_(True)
            model[1].eval()
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.001})

        run.fit(steps=steps)
        return model, optimizer

    fit(tmp_path / "parts", 8)
    model, optimizer = fit(tmp_path / "parts", 12)
    assert model[0].weight.requires_grad and not model[1].training
    assert optimizer.param_groups[1]["params"][0] is model[0].weight
    assert optimizer.param_groups[1]["lr"] == pytest.approx(0.001 * 0.9**12)
    compare.assert_same_weights(model, fit(tmp_path / "whole", 12)[0])
    compare.assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_a_handlers_random_numbers_are_the_same_after_a_resume(tmp_path):
    def fit(directory, steps):
        run, _ = noisy(directory)
        drawn = run.track("drawn", Counter([]))
        run.on("epoch_start", "step", "validation")(lambda run: drawn.value.append(torch.rand(1)))
        run.fit(steps=steps)
        return drawn.value

    fit(tmp_path, 4)
    drawn = fit(tmp_path, 8)
    assert drawn == fit(None, 8) and len({value.item() for value in drawn}) == 12


def test_a_changed_environment_is_said_in_one_line(tmp_path):
    noisy(tmp_path)[0].fit(steps=2)
    sink, threads = Recorder(), torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        noisy(tmp_path, sinks=[sink])[0].fit(steps=3)
    finally:
        torch.set_num_threads(threads)
    assert sum(f"threads was {threads} and is now {threads + 1}" in n for n in sink.notes) == 1


def test_a_notebook_cell_can_be_run_again_with_the_same_objects(tmp_path, whole):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = lr_scheduler.StepLR(optimizer, 5, 0.5)
    runs = []
    for epochs in (2, 3):
        learner = treadle.torch.Learner(
            model, optimizer, classify, scheduler=scheduler, clip_norm=1
        )
        train, valid = treadle.Batches(Augmented(), 6), treadle.Batches(Augmented(11, seed=1), 4)
        runs.append(treadle.Run(learner, train, valid, directory=tmp_path, sinks=[]))
        runs[-1].fit(epochs=epochs)
    compare.assert_same_run(tmp_path, whole)
    with pytest.raises(treadle.StorageError, match="Make a new Run"):
        runs[0].fit(epochs=4)

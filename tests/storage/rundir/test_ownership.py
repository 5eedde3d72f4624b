"""Directories that are copied, linked, moved and replaced, also during training."""

import os
import shutil

import pytest

import treadle
from treadle.storage.fs import files

from tests.support import compare
from tests.support.models import noisy
from tests.support.stores import summing

EACH_STEP = treadle.every(steps=1)


def total_after(steps, **options):
    run, total = summing(None, **options)
    run.fit(steps=steps)
    return total.value.tolist()


def hard_linked(source, target):
    return shutil.copytree(source, target, copy_function=os.link)


def replace(path):
    shutil.rmtree(path)
    summing(path.with_name("other"), seed=5)[0].fit(steps=3, checkpoint=EACH_STEP)
    path.with_name("other").rename(path)


def restore_a_backup(path):
    shutil.copytree(path, path.with_name("backup"))
    path.rename(path.with_name("old"))
    path.with_name("backup").rename(path)


@pytest.mark.parametrize("checkpoint", [None, EACH_STEP])
@pytest.mark.parametrize(
    "mishap",
    [replace, restore_a_backup, shutil.rmtree, lambda path: path.rename(path.with_name("moved"))],
)
def test_a_launch_that_loses_its_directory_touches_nothing_and_saves_beside_it(
    tmp_path, mishap, checkpoint
):
    run, _ = summing(tmp_path / "run", keep=1)
    left = {}

    @run.on("step", once=5)
    def happen(run):
        run.checkpoint()
        mishap(tmp_path / "run")
        left.update(compare.contents(tmp_path))

    with pytest.raises(treadle.StorageError, match="moved, deleted or replaced.*is saved in"):
        run.fit(steps=9, checkpoint=checkpoint)
    (rescued,) = tmp_path.glob("run-rescued-*")
    assert compare.contents(tmp_path) == left | compare.contents(rescued)
    assert (tmp_path / "run").exists() == (mishap in (replace, restore_a_backup))
    assert total_after(12, start_from=rescued) == total_after(12)
    with pytest.raises(treadle.StorageError, match="Make a new Run"):
        run.fit(steps=12)


def test_a_rescued_checkpoint_carries_the_moved_run_on_with_its_policy_and_rows(tmp_path):
    run, _ = summing(tmp_path / "run", keep=None)
    run.fit(steps=4, checkpoint=EACH_STEP)
    run.on("step", once=6)(lambda run: (tmp_path / "run").rename(tmp_path / "moved"))
    with pytest.raises(treadle.StorageError, match="move it into"):
        run.fit(steps=8)
    next(tmp_path.glob("run-rescued-*")).rename(tmp_path / f"moved/checkpoints/step-{run.step:09}")
    summing(tmp_path / "moved")[0].fit(steps=9)
    assert compare.saved_steps(tmp_path / "moved") == [1, 2, 3, 4, run.step, 9]
    assert [row["step"] for row in treadle.history(tmp_path / "moved")] == [*range(1, 10)]


def test_a_directory_that_is_moved_in_the_middle_of_a_save_loses_no_step(tmp_path, monkeypatch):
    def move_first(path, rename=os.rename):
        monkeypatch.undo()
        described = files.describe(path)
        rename(tmp_path / "run", tmp_path / "moved")
        return described

    run, _ = summing(tmp_path / "run")
    run.train(2)
    monkeypatch.setattr(files, "describe", move_first)
    with pytest.raises(treadle.StorageError, match="Step 2 is saved in"):
        run.checkpoint()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("mishap", [replace, shutil.rmtree])
def test_a_run_that_lost_its_directory_between_fits_can_save_elsewhere(tmp_path, mishap):
    run, _ = summing(tmp_path / "run")
    run.fit(steps=3)
    mishap(tmp_path / "run")
    left = compare.contents(tmp_path / "run")
    with pytest.raises(treadle.StorageError, match=r"run.checkpoint\(another_path\)"):
        run.fit(steps=5)
    run.checkpoint(tmp_path / "kept")
    assert compare.contents(tmp_path / "run") == left
    assert total_after(5, start_from=tmp_path / "kept") == total_after(5)


def test_best_weights_are_never_another_runs(tmp_path):
    runs = [noisy(tmp_path / name)[0] for name in "ab"]
    for run in runs:
        run.fit(steps=1, best=treadle.minimize("valid/loss"))
    shutil.rmtree(tmp_path / "a")
    (tmp_path / "b").rename(tmp_path / "a")
    with pytest.raises(treadle.StorageError, match="of another run"), runs[0].best_weights():
        pass


@pytest.mark.parametrize("copy", [shutil.copytree, hard_linked])
def test_a_copy_and_its_original_go_on_apart(tmp_path, copy):
    run, _ = summing(tmp_path / "a", keep=1)
    run.execute([treadle.Train(2), treadle.Checkpoint(), treadle.Train(2)])
    copy(tmp_path / "a", tmp_path / "b")
    before = compare.contents(tmp_path / "a")
    summing(tmp_path / "b")[0].fit(steps=3)
    assert compare.contents(tmp_path / "a") == before
    before = compare.contents(tmp_path / "b")
    run.fit(steps=6)
    assert compare.contents(tmp_path / "b") == before


def test_a_hard_linked_copy_of_a_live_run_is_left_as_it_was_and_can_work(tmp_path):
    run, _ = summing(tmp_path / "a")

    @run.on("step", once=2)
    def back_up(run):
        run.checkpoint()
        for name in "bc":
            hard_linked(tmp_path / "a", tmp_path / name)
        assert summing(tmp_path / "c")[0].step == 2
        with pytest.raises(treadle.StorageError, match="already working"):
            summing(tmp_path / "a")

    run.fit(steps=5)
    assert [len(treadle.history(tmp_path / name)) for name in "ab"] == [5, 2]


def test_checkpoints_on_another_disk_belong_to_one_run_which_may_move(tmp_path):
    for name in ("disk", "a"):
        (tmp_path / name).mkdir()
    (tmp_path / "a/checkpoints").symlink_to(tmp_path / "disk")
    summing(tmp_path / "a", keep=1)[0].fit(steps=2)
    shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=True)
    with pytest.raises(treadle.StorageError, match="checkpoints of another run.*cp -rL"):
        summing(tmp_path / "b")
    (tmp_path / "a").rename(tmp_path / "c")
    summing(tmp_path / "c")[0].fit(steps=3)
    assert compare.saved_steps(tmp_path / "c") == [3]
    with pytest.raises(treadle.StorageError, match="checkpoints of another run"):
        summing(tmp_path / "b")


@pytest.mark.parametrize("mark", ["names a folder that has moved", "missing"])
def test_linked_checkpoints_that_a_copy_cannot_prove_to_be_its_own_stay(tmp_path, mark):
    for name in ("disk", "a"):
        (tmp_path / name).mkdir()
    (tmp_path / "a/checkpoints").symlink_to(tmp_path / "disk")
    summing(tmp_path / "a")[0].fit(steps=2, checkpoint=EACH_STEP)
    shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=True)
    if mark == "missing":
        (tmp_path / "disk/.owner").unlink()
    else:
        (tmp_path / "a").rename(tmp_path / "c")
    for steps in (4, 6):
        summing(tmp_path / "b", keep=1)[0].fit(steps=steps, checkpoint=EACH_STEP)
    assert compare.saved_steps(tmp_path / "b") == [1, 2, 6]


@pytest.fixture
def others(tmp_path):
    summing(tmp_path / "other", keep=None, seed=5)[0].fit(steps=9, checkpoint=EACH_STEP)
    return compare.checkpoints(tmp_path / "other")


def test_another_runs_checkpoints_are_not_deleted_counted_or_replaced(tmp_path, others):
    run, _ = summing(tmp_path / "run", keep=2)

    @run.on("step", once=3)
    def bring(run):
        for each in (others[0], others[5], others[6], others[8]):
            shutil.copytree(each, tmp_path / "run/checkpoints" / each.name)

    with pytest.warns(treadle.TreadleWarning, match="step-000000006.*is not this run's"):
        run.fit(steps=8, checkpoint=treadle.every(steps=2))
    assert compare.saved_steps(tmp_path / "run") == [1, 6, 7, 8, 9]
    assert (tmp_path / "run/checkpoints/earlier-step-000000006/manifest.json").exists()
    with pytest.raises(treadle.StorageError, match="step-000000009 is a checkpoint of another run"):
        summing(tmp_path / "run")


def test_an_old_folder_that_only_looks_like_a_checkpoint_stays(tmp_path):
    summing(tmp_path, keep=1)[0].fit(steps=2)
    (mine := tmp_path / "checkpoints/step-000000001/model.safetensors").parent.mkdir()
    mine.write_text("mine")
    summing(tmp_path)[0].fit(steps=3)
    assert mine.read_text() == "mine" and compare.saved_steps(tmp_path) == [1, 3]


@pytest.mark.parametrize("during_training", [False, True])
def test_a_file_with_a_checkpoints_name_stays(tmp_path, during_training):
    run, _ = summing(tmp_path)
    (mine := tmp_path / "checkpoints/step-000000002").write_text("mine")
    with pytest.raises(treadle.StorageError, match="step-000000002 is not a checkpoint"):
        run.fit(steps=2) if during_training else summing(tmp_path)
    assert mine.read_text() == "mine"


def test_checkpoints_that_are_deleted_by_hand_do_not_count_as_kept(tmp_path):
    run, _ = summing(tmp_path, keep=3)
    run.on("checkpoint", once=3)(lambda run: shutil.rmtree(compare.checkpoints(tmp_path)[1]))
    run.fit(steps=4, checkpoint=EACH_STEP)
    assert compare.saved_steps(tmp_path) == [1, 3, 4]


def test_opening_a_run_changes_nothing(tmp_path):
    run, _ = summing(tmp_path, keep=None)
    run.execute([treadle.Train(1), treadle.Checkpoint()] * 3 + [treadle.Train(2)])
    before = compare.contents(tmp_path)
    opened, _ = summing(tmp_path, keep=1)
    opened.evaluate(treadle.Batches([1.0], 1), fn=lambda batch: {"x": 1})
    assert opened.step == 3 and compare.contents(tmp_path) == before
    run.train(1)
    assert len(treadle.history(tmp_path)) == 6

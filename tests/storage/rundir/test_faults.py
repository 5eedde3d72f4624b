"""Kills, damage, full disks and second launches."""

import errno
import os
import signal
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

import treadle
from treadle import every

from tests.support import compare
from tests.support.models import noisy
from tests.support.processes import wait_until
from tests.support.stores import summing

FILES = ["manifest.json", "model.safetensors", "state.safetensors"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    directory = tmp_path_factory.mktemp("whole")
    noisy(directory)[0].fit(steps=8)
    return directory


def test_a_kill_at_any_file_operation_leaves_a_whole_checkpoint(tmp_path, launch):
    unbroken, expected = summing(tmp_path / "whole")
    unbroken.fit(steps=8)
    steps = []
    for operation in range(int(launch("kill_at_each_operation.py").succeeds().stdout)):
        directory = tmp_path / str(operation)
        run, total = summing(directory, keep=1)
        steps.append(run.step)
        run.fit(steps=8)
        assert compare.rows(directory) == compare.rows(unbroken.directory)
        assert total.value.tolist() == expected.value.tolist()
        assert os.listdir(directory / "checkpoints") == ["step-000000008"]
        names = {".lock", ".owner", "checkpoints", "metrics.jsonl", "run.json"}
        assert {*os.listdir(directory)} - {"dropped"} == names
    assert steps == sorted(steps) and steps.count(1) > 10 and steps.count(2) > 10


def truncate(path):
    os.truncate(path, path.stat().st_size - 1)


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", [truncate, flip, Path.unlink])
def test_a_damaged_checkpoint_is_named_and_set_aside(tmp_path, whole, name, damage):
    noisy(tmp_path)[0].fit(steps=6, checkpoint=every(steps=3))
    damage(compare.checkpoints(tmp_path)[-1] / name)
    with pytest.warns(treadle.TreadleWarning, match=f"step-000000006/{name}"):
        run, _ = noisy(tmp_path)
    assert run.step == 3 and (tmp_path / "checkpoints/damaged-step-000000006").is_dir()
    run.fit(steps=8)
    compare.assert_same_run(tmp_path, whole)


def test_with_all_damaged_or_gone_a_run_never_starts_afresh(tmp_path):
    noisy(tmp_path)[0].fit(steps=6, checkpoint=every(steps=3))
    for checkpoint in compare.checkpoints(tmp_path):
        flip(checkpoint / "model.safetensors")
    before = compare.contents(tmp_path)
    for _ in range(2):
        with pytest.raises(treadle.StorageError, match="Every checkpoint.*000006.*000003"):
            noisy(tmp_path)
    assert compare.contents(tmp_path) == before
    (tmp_path / "checkpoints").rename(tmp_path / "elsewhere")
    with pytest.raises(treadle.StorageError, match="they are gone"):
        noisy(tmp_path)


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("Mounting a small file system needs root.")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_is_a_clear_error_and_older_checkpoints_stay(small_disk, whole):
    directory, ballast = small_disk / "run", small_disk / "ballast"
    run, _ = noisy(directory, keep=1)
    run.execute([treadle.Train(2), treadle.Checkpoint()])
    free = os.statvfs(small_disk)
    ballast.write_bytes(bytes(free.f_bavail * free.f_frsize - 8192))
    with pytest.raises(treadle.StorageError, match="No space left.*Free some disk space"):
        run.fit(steps=10**6, checkpoint=every(steps=1))
    assert run.step <= 4 and os.listdir(directory / "checkpoints") == ["step-000000002"]
    ballast.unlink()
    noisy(directory)[0].fit(steps=8)
    compare.assert_same_run(directory, whole)


def test_a_file_size_limit_is_a_clear_error_too(tmp_path, launch):
    child = launch("file_size_limit.py", tmp_path / "run")
    assert child.wait() == 1 and "Could not write the checkpoint" in child.stderr
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-000000000"]


def test_training_goes_on_during_a_slow_save_which_holds_its_own_step(tmp_path, launch):
    launch("slow_save.py", tmp_path / "slow").succeeds()
    noisy(tmp_path / "short")[0].fit(steps=4)
    slow, short = (compare.checkpoints(tmp_path / name)[0] for name in ("slow", "short"))
    for name in FILES[1:]:
        assert (slow / name).read_bytes() == (short / name).read_bytes()


def test_only_our_own_files_are_deleted_wherever_the_temporary_folder_is(tmp_path, launch):
    directory = tmp_path / "run"
    noisy(directory)[0].checkpoint()
    names = [
        *("notes.txt", "checkpoints/best.pt", "checkpoints/step-1/a", "checkpoints/.x.partial/b"),
        *("checkpoints/step-000000000/card.md", "checkpoints/step-000000001-copy/c", "frozen/d"),
    ]
    for name in names:
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(name)
    launch("keep_one.py", directory, env={"TMPDIR": "/dev/shm"}).succeeds()
    assert [(directory / name).read_text() for name in names] == names
    assert not (directory / "checkpoints/step-000000003").exists()


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json"])
def test_someone_elses_file_is_not_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}\n')
    with pytest.raises(treadle.UsageError, match=name):
        noisy(tmp_path)
    assert (tmp_path / name).read_text() == '{"mine": 1}\n'


def test_saving_to_a_path_replaces_only_a_checkpoint(tmp_path):
    run, _ = noisy()
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("kept")
    for _ in range(2):
        run.train(1)
        run.checkpoint(tmp_path / "mine")
    assert noisy(start_from=tmp_path / "mine")[0].step == 2
    assert (tmp_path / "mine/notes.txt").read_text() == "kept"
    (tmp_path / "mine/manifest.json").unlink()
    for path in ("mine", "mine/notes.txt"):
        with pytest.raises(treadle.UsageError, match="not a checkpoint"):
            run.checkpoint(tmp_path / path)


@pytest.mark.parametrize("path", ["link", "disk", "link/run/checkpoints", "disk/run/frozen"])
def test_saving_to_a_path_never_moves_a_folder_that_holds_the_runs_checkpoints(tmp_path, path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    with pytest.raises(treadle.UsageError, match="belongs to the run"):
        summing(tmp_path / "link/run")[0].checkpoint(tmp_path / path)


def test_an_old_file_that_a_reader_keeps_open_on_nfs_is_left_for_later(tmp_path, monkeypatch):
    def busy(path, *, dir_fd=None, unlink=os.unlink):
        if str(path).endswith("model.safetensors"):
            raise OSError(errno.EBUSY, os.strerror(errno.EBUSY))
        unlink(path, dir_fd=dir_fd)

    run, _ = summing(tmp_path, keep=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", busy)
        run.execute([treadle.Checkpoint(), treadle.Checkpoint(), treadle.Train(1)] * 2)
    assert len(os.listdir(tmp_path / "checkpoints")) == 4
    run.checkpoint()
    assert os.listdir(tmp_path / "checkpoints") == ["step-000000002"]


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_without_flock_a_refusal_names_the_lock_that_a_kill_may_have_left(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", unsupported)
    (tmp_path / ".lock").write_text("1\nanother-machine\n")
    with pytest.raises(treadle.StorageError, match=r"already working.*delete .*\.lock"):
        summing(tmp_path)
    (tmp_path / ".lock").unlink()
    assert summing(tmp_path)[0].fit(steps=1).step == 1


def test_a_second_launch_is_refused_and_a_killed_one_leaves_no_lock(tmp_path, launch):
    child = launch("hang_in_a_worker.py", tmp_path / "run")
    child.wait_for_output("loading")
    with pytest.raises(treadle.StorageError, match="already working"):
        noisy(tmp_path / "run")
    os.kill(child.pid, signal.SIGKILL)
    wait_until(lambda: not child.process.is_alive())
    # Its loader worker, a fork, is still alive.
    assert noisy(tmp_path / "run")[0].fit(steps=2).step == 2


def test_an_unwritable_directory_is_an_error_before_training(tmp_path):
    (tmp_path / "file").touch()
    for directory in (tmp_path / "file", tmp_path / "file/run", "/proc/treadle"):
        with pytest.raises(treadle.StorageError, match="may write to"):
            noisy(directory)


def test_a_half_written_row_is_harmless(tmp_path, whole):
    noisy(tmp_path)[0].fit(steps=4)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "epo')
    assert len(treadle.history(tmp_path)) == 5
    noisy(tmp_path)[0].fit(steps=8)
    compare.assert_same_run(tmp_path, whole)


def test_a_lost_history_is_a_warning(tmp_path):
    noisy(tmp_path)[0].fit(steps=4)
    (tmp_path / "metrics.jsonl").unlink()
    run, model = noisy(tmp_path)
    with pytest.warns(treadle.TreadleWarning, match="rows are missing"):
        run.fit(steps=6)
    saved = load_file(compare.checkpoints(tmp_path)[-1] / FILES[1])
    assert [row["step"] for row in compare.step_rows(tmp_path)] == [5, 6]
    assert saved["0.weight"].equal(model[0].weight)


def test_a_best_whose_save_failed_does_not_cost_the_best_before_it(small_disk):
    run, _ = noisy(small_disk / "run", keep=1)
    options = {"validate": every(steps=1), "best": treadle.minimize("valid/loss")}
    run.fit(steps=1, **options)
    free = os.statvfs(small_disk)
    (small_disk / "ballast").write_bytes(bytes(free.f_bavail * free.f_frsize - 8192))
    with pytest.raises(treadle.StorageError, match="No space left"):
        run.fit(steps=10**6, **options)
    (small_disk / "ballast").unlink()
    run.execute([treadle.Train(1), treadle.Checkpoint()])
    assert compare.saved_steps(small_disk / "run") == [1, run.step]

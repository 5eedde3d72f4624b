"""The lock between machines. Time passes only as the launch looks at the other's heartbeat."""

import os
import time
from types import SimpleNamespace

import filelock
import pytest

import treadle
from treadle.storage.fs import file_io, heartbeat

from tests.support.processes import wait_until
from tests.support.stores import summing


@pytest.fixture
def other(tmp_path, monkeypatch):
    """Another machine's heartbeat. Each look at it takes 20 s, and calls `other.act`."""
    other = SimpleNamespace(file=tmp_path / ".heartbeat-other", seconds=0, act=lambda: None)
    other.file.touch()
    look = heartbeat._others

    def slow_look(folder):
        other.seconds += 20
        other.act()
        return look(folder)

    clock = SimpleNamespace(time=time.time, monotonic=lambda: other.seconds, sleep=lambda _: None)
    monkeypatch.setattr(heartbeat, "time", clock)
    monkeypatch.setattr(heartbeat, "_others", slow_look)
    monkeypatch.setattr(heartbeat, "_LOOK_SECONDS", 0)
    return other


@pytest.mark.parametrize("lock_is_shared", [False, True])
def test_a_live_launch_on_another_machine_is_refused_at_its_first_beat(
    tmp_path, other, lock_is_shared
):
    other.act = lambda: os.utime(other.file, (0, time.time() + other.seconds))
    with filelock.FileLock(tmp_path / (".lock" if lock_is_shared else ".lock-of-its-own")):
        with pytest.raises(treadle.StorageError, match="already working"):
            summing(tmp_path)
        assert other.seconds == 40 and file_io.is_locked(tmp_path)


def test_a_silent_machine_is_given_a_minute_even_if_the_lock_is_free(tmp_path, other):
    with file_io.locked(tmp_path, "busy"):
        assert other.seconds >= 60 and not other.file.exists()


def test_a_lost_machines_lock_is_waited_for_but_not_for_ever(tmp_path, other):
    with filelock.FileLock(tmp_path / ".lock") as lock:
        with pytest.raises(treadle.StorageError, match=r"gone silent.*delete .*\.lock"):
            summing(tmp_path)
        other.seconds, other.act = 0, lambda: other.seconds > 120 and lock.release()
        assert summing(tmp_path)[0].fit(steps=1).step == 1


def test_a_launch_beats_while_it_works_and_never_waits_for_its_own_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "_is_shared", lambda device: True)
    monkeypatch.setattr(heartbeat, "_term", lambda: 0.1)
    monkeypatch.setattr(heartbeat, "time", SimpleNamespace(monotonic=time.monotonic))
    left_by_a_kill = tmp_path / heartbeat._own_name()
    left_by_a_kill.touch()
    with file_io.locked(tmp_path, "busy"):
        with pytest.raises(treadle.StorageError, match="busy"), file_io.locked(tmp_path, "busy"):
            pass
        os.utime(left_by_a_kill, (0, 0))
        wait_until(lambda: left_by_a_kill.stat().st_mtime > 0)
    assert not left_by_a_kill.exists()

"""Keeping two launches apart, and several processes together."""

import json
import os
import signal
import threading

import fsspec
import numpy as np
import pytest
import torch

import treadle
from treadle.storage.fs import file_io
from treadle.storage.fs.locations import as_location

from tests.support import compare, stores
from tests.support.models import Augmented, noisy
from tests.support.processes import wait_until
from tests.support.stores import Strict, summing

RUN = "strict://run"


def test_a_live_launch_turns_a_second_away_and_a_killed_one_does_not(launch_on_store, cli):
    child = launch_on_store("endless.py", 600)
    child.wait_for_output("working")
    with pytest.raises(treadle.StorageError, match="already working"):
        summing(RUN)
    assert cli.json("status", RUN)["status"] == "running"
    os.kill(child.pid, signal.SIGKILL)
    child.wait()
    assert cli.json("status", RUN, status=1)["status"] == "dead"
    # Its lease has ten minutes left, which is more than a test may take.
    assert summing(RUN)[0].step == 2


def test_a_silent_launch_on_another_machine_loses_the_run_and_writes_no_more(
    store, launch_on_store, whole
):
    child = launch_on_store("endless.py", 3, "elsewhere")
    child.wait_for_output("working")
    with pytest.raises(treadle.StorageError, match="already working"):
        summing(RUN)
    os.kill(child.pid, signal.SIGSTOP)
    run, total = summing(RUN)
    run.fit(steps=8)
    before = {name: (store / "run" / name).read_bytes() for name in stores.names(store / "run")}
    os.kill(child.pid, signal.SIGCONT)
    assert child.wait() == 1 and "has lost its lock on strict://run" in child.stderr
    assert before == {n: (store / "run" / n).read_bytes() for n in stores.names(store / "run")}
    assert (compare.rows(RUN), total.value.tolist()) == whole


def test_a_launch_that_loses_its_lease_during_an_upload_commits_nothing(store, monkeypatch):
    run, _ = summing(RUN, keep=1)
    run.checkpoint()

    def take_over(operation, path):
        if operation == "put" and path.endswith("state.safetensors"):
            (store / "run/.lease/000000000099.json").write_text("{}")

    monkeypatch.setattr(Strict, "before", staticmethod(take_over))
    with pytest.raises(treadle.StorageError, match="lost its lock"):
        run.execute([treadle.Train(1), treadle.Checkpoint()])
    assert summing(None, start_from=RUN)[0].step == 0 and treadle.history(RUN) == []


def test_the_lease_is_renewed_while_a_large_upload_fills_a_clients_connections(store, monkeypatch):
    put, renewed, waited = Strict.pipe_file, threading.Event(), []

    def with_one_connection(self, path, value, **options):
        with vars(self).setdefault("connection", threading.Lock()):
            if path.endswith("state.safetensors"):
                renewed.clear()
                waited.append(renewed.wait(10))
            put(self, path, value, **options)
            if ".lease" in path:
                renewed.set()

    monkeypatch.setitem(fsspec.config.conf, "treadle", {"lease": 0.5})
    monkeypatch.setattr(Strict, "async_impl", True)
    monkeypatch.setattr(Strict, "pipe_file", with_one_connection)
    run, total = summing(RUN)
    total.value = np.zeros(9 << 20, np.uint8)
    run.checkpoint()
    assert waited == [True]


def test_of_launches_that_start_together_one_gets_the_lock(store, monkeypatch):
    together, refused, held = threading.Barrier(4), [], []

    def meet(operation, path):
        if operation == "put" and not held:
            together.wait(60)

    def attempt():
        try:
            with file_io.locked(as_location("directory", RUN), "busy"):
                held.append(1)
                wait_until(lambda: len(refused) + len(held) == 4)
        except treadle.StorageError as error:
            refused.append(str(error))

    monkeypatch.setattr(Strict, "before", staticmethod(meet))
    threads = [threading.Thread(target=attempt) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (held, refused) == ([1], ["busy"] * 3)


def test_a_store_without_conditional_writes_still_has_a_lock(store, monkeypatch):
    conditional = Strict.pipe_file
    monkeypatch.setattr(Strict, "pipe_file", lambda self, path, v: conditional(self, path, v))
    run, _ = summing(RUN)

    @run.on("step")
    def launch_again(run):
        with pytest.raises(treadle.StorageError, match="already working"):
            summing(RUN)

    assert run.fit(steps=1).step == summing(RUN)[0].step == 1


def test_an_old_run_object_goes_on_only_if_no_other_has_worked(store):
    old, _ = summing(RUN)
    old.fit(steps=2)
    newer, _ = summing(RUN)
    old.train(0)
    newer.fit(steps=4)
    with pytest.raises(treadle.StorageError, match="has changed since"):
        old.train(1)


def test_loader_workers_are_forked_while_the_lease_is_held(store, tmp_path):
    for directory, workers in ((RUN, 1), (tmp_path / "local", 0)):
        data = treadle.Batches(Augmented(), batch_size=6, workers=workers)
        noisy(directory, train=data)[0].fit(steps=5)
    assert compare.rows(RUN) == compare.rows(tmp_path / "local")


def test_two_processes_that_share_no_disk_save_shards_and_resume(s3, launch, tmp_path):
    for printed in launch.job(
        2, "shards_without_a_shared_disk.py", s3.address, tmp_path / "local", json.dumps(s3.env)
    ):
        _, resumed, unbroken = (line.split(" ", 1) for line in printed.splitlines())
        assert resumed == ["True", unbroken[1]]
    assert compare.rows(s3.address) == compare.rows(tmp_path / "local")
    shards = s3.client().ls(f"{s3.address}/checkpoints/step-000000008")
    assert sum("shard-" in name for name in shards) == 2
    assert len(s3.client().ls(f"{s3.address}/frozen")) == 2
    model = torch.nn.Sequential(torch.nn.Linear(4, 7), torch.nn.Linear(7, 2))
    model.table = torch.nn.Parameter(torch.zeros(129, 128), requires_grad=False)
    assert noisy(s3.address, model=model)[0].step == 8
    torch.testing.assert_close(model.state_dict(), torch.load(tmp_path / "local0"), rtol=0, atol=0)

"""Kills, and a store that fails, hangs or is slow."""

import asyncio
import itertools
import signal
import threading

import fsspec
import pytest
from fsspec.asyn import AsyncFileSystem

import treadle
from treadle import every
from treadle.storage.fs import drivers, objects
from treadle.storage.fs.locations import as_location

from tests.support import compare, stores
from tests.support.stores import Strict, summing

RUN = "strict://run"


def test_a_kill_before_any_write_or_delete_loses_no_checkpoint(
    store, launch_on_store, whole, tmp_path
):
    (scratch := tmp_path / "scratch").mkdir()
    printed = launch_on_store("kill_at_each_request.py", TMPDIR=scratch).succeeds().stdout
    replied = dict(map(int, line.split()) for line in printed.splitlines())
    steps = []
    for number in range(max(replied) + 1):
        run, total = summing(f"strict://{number}", keep=1)
        steps.append(run.step)
        assert run.step >= replied.get(number, 0)
        run.fit(steps=8)
        assert (compare.rows(run.directory), total.value.tolist()) == whole
        left = {name.rpartition("/")[0] for name in stores.names(store / str(number))}
        assert left - {"dropped"} == {"", "history", "checkpoints/step-000000008"}
    assert steps == sorted(steps) and min(map(steps.count, (0, 1, 2))) > 3 and len(steps) > 30
    assert not list(scratch.iterdir())


def test_the_manifest_goes_up_last_and_the_old_checkpoint_goes_after_it(store, monkeypatch):
    run, _ = summing(RUN, keep=1)
    run.checkpoint()
    seen = stores.watch(monkeypatch)
    run.execute([treadle.Train(1), treadle.Checkpoint()])
    changes = [
        (operation, path.rpartition("/")[2] if "step-" in path else "history")
        for operation, path in seen
        if operation in ("put", "delete") and ("step-" in path or "history" in path)
    ]
    arrays = ["model.safetensors", "state.safetensors"]
    assert changes == [
        *(("put", name) for name in (*arrays, "history", "manifest.json")),
        *(("delete", name) for name in ("manifest.json", *arrays)),
    ]


def test_training_goes_on_during_an_upload(store, monkeypatch):
    trained, waited = threading.Event(), []

    def slow(operation, path):
        if operation == "put" and path.endswith("state.safetensors"):
            waited.append(trained.wait(20))

    monkeypatch.setattr(Strict, "before", staticmethod(slow))
    run, _ = summing(RUN)
    run.on("step", once=7)(lambda run: trained.set())
    run.fit(steps=8, checkpoint=every(steps=4))
    assert waited == [True, True]


def test_sigterm_uploads_before_the_exit(launch_on_store):
    assert launch_on_store("sigterm_at_step_3.py").wait() == 128 + signal.SIGTERM
    assert summing(RUN)[0].step == len(treadle.history(RUN)) == 3


def test_a_signal_while_a_call_takes_or_gives_up_its_lease_loses_no_step(launch_on_store):
    """The moments are the writes of the lease and the status, at its start and at its end."""
    reached = [
        *map(int, launch_on_store("signal_at_each_lease_write.py").succeeds().stdout.split())
    ]
    assert [summing(f"strict://{moment}")[0].step for moment in range(4)] == reached


def test_a_failure_that_passes_changes_nothing(store, whole, monkeypatch):
    monkeypatch.setattr(drivers, "_PAUSES", (0,) * 5)
    requests = itertools.count()

    def flaky(operation, path):
        if next(requests) % 7 == 0:
            raise ConnectionResetError("reset by peer")

    monkeypatch.setattr(Strict, "before", staticmethod(flaky))
    for steps in (4, 8):
        run, total = summing(RUN, keep=1)
        assert run.step == steps - 4
        run.fit(steps=steps, checkpoint=every(steps=2))
    assert (compare.rows(RUN), total.value.tolist()) == whole


def test_a_listing_that_fails_is_not_taken_for_an_empty_store(store, monkeypatch):
    monkeypatch.setattr(drivers, "_PAUSES", (0,) * 5)
    summing(RUN)[0].fit(steps=2)
    before = stores.names(store / "run")

    def broken(operation, path):
        if "checkpoints" in path:
            raise OSError("try again later")

    monkeypatch.setattr(Strict, "before", staticmethod(broken))
    with pytest.raises(treadle.StorageError, match="Could not list strict://run/checkpoints"):
        summing(RUN)
    assert stores.names(store / "run") == before


@pytest.mark.filterwarnings(r"ignore:\[store-outage\]")
@pytest.mark.parametrize("how", ["fails", "hangs"])
def test_an_upload_is_given_up_with_a_clear_error_and_the_run_can_go_on(
    store, whole, monkeypatch, how
):
    over = threading.Event()

    def broken(operation, path):
        if operation == "put" and path.endswith("state.safetensors") and not over.is_set():
            over.wait(None if how == "hangs" else 0)
            raise ConnectionError("no route")

    run, total = summing(RUN, keep=1)
    run.fit(steps=2)
    monkeypatch.setattr(Strict, "before", staticmethod(broken))
    monkeypatch.setattr(drivers, "_PAUSES", (0,) * 5)
    monkeypatch.setitem(fsspec.config.conf, "treadle", limits := {})
    run.on("step", once=4)(lambda run: limits.update(timeout=2, outage=0.1))
    try:
        with pytest.raises(treadle.StorageError, match="(no route|in time).*intact.*Step 4 is not"):
            run.execute([treadle.Train(2), treadle.Checkpoint()])
        limits.clear()
        assert summing(None, start_from=RUN)[0].step == 2
    finally:
        over.set()
    run.fit(steps=8)
    assert (compare.rows(RUN), total.value.tolist()) == whole
    assert not stores.names(store / "run/checkpoints/step-000000004")


def test_a_write_that_is_given_up_is_cancelled_so_that_it_cannot_land_later(monkeypatch):
    begun, cancelled = threading.Event(), threading.Event()

    class Retrying(AsyncFileSystem):
        async def _pipe_file(self, path, value, **options):
            try:
                begun.set()
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                cancelled.set()
                raise

    fsspec.register_implementation("retrying", Retrying, clobber=True)
    monkeypatch.setitem(fsspec.config.conf, "treadle", {"timeout": 0.5})
    # On a busy machine, the time may be up before the write has begun.
    while not begun.is_set():
        with pytest.raises(treadle.StorageError, match="did not answer in time"):
            objects.write(as_location("directory", "retrying://run") / "run.json", b"{}")
    assert cancelled.wait(50)

"""What the drivers of real stores do differently, and how many requests they are sent."""

import itertools
import json
import os
import random
import sys
import time
from collections import defaultdict
from pathlib import Path
from types import ModuleType, SimpleNamespace

import fsspec
import pytest

import treadle
from treadle import every
from treadle.storage.fs import connections, drivers, lease, objects
from treadle.storage.fs.locations import as_location
from treadle.storage.rundir import object_store

from tests.support import compare, stores
from tests.support.processes import wait_until
from tests.support.stores import Strict, summing

RUN = "strict://run"


def from_google(status):
    """As gcsfs raises them."""
    if status == 401:
        raise type("HttpError", (Exception,), {"code": status})("No, 401")
    raise OSError("Forbidden: b/bucket") if status == 403 else ValueError("Bad: invalid_grant")


def from_amazon(code):
    translate = pytest.importorskip("s3fs.errors").translate_boto_error
    answer = {"Error": {"Code": code, "Message": "No"}}
    raise translate(pytest.importorskip("botocore.exceptions").ClientError(answer, "PutObject"))


def from_azure(status):
    raise type("HttpResponseError", (Exception,), {"status_code": status})("No")


@pytest.mark.parametrize(
    ("refuse", "arguments"),
    [
        (from_google, (403,)),
        (from_google, (401,)),
        (from_google, (400,)),
        (from_amazon, ("ExpiredToken",)),
        (from_amazon, ("InvalidToken",)),
        (from_amazon, ("TokenRefreshRequired",)),
        (from_azure, (403,)),
    ],
)
def test_each_drivers_refusal_is_tried_once_more_and_then_blamed_on_the_credentials(
    store, monkeypatch, refuse, arguments
):
    tries = []
    monkeypatch.setattr(Strict, "before", lambda *request: tries.append(1) or refuse(*arguments))
    with pytest.raises(treadle.StorageError, match="Check the credentials"):
        summing(RUN)
    assert len(tries) == 2


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_token_that_is_renewed_in_fsspecs_own_file_is_taken_up(
    store, whole, tmp_path, monkeypatch, asynchronous
):
    file, issued = Strict._file, {}

    def checking(self, operation, path):
        if self.storage_options != {"token": issued["token"], "region": "the script's"}:
            raise PermissionError("The token has expired")
        return file(self, operation, path)

    def issue(token):
        issued.update(token=token, region=f"that of {token}")
        (tmp_path / "strict.json").write_text(json.dumps({"strict": issued}))

    issue("first")
    monkeypatch.setattr(fsspec.config, "conf_dir", str(tmp_path))
    monkeypatch.setattr(connections, "_in_files", {})
    monkeypatch.setitem(fsspec.config.conf, "strict", {"token": "first", "region": "the script's"})
    monkeypatch.setattr(Strict, "async_impl", asynchronous)
    monkeypatch.setattr(Strict, "_file", checking)
    run, total = summing(RUN)
    run.on("step", once=3)(lambda run: issue("second"))
    run.fit(steps=8)
    assert (compare.rows(RUN), total.value.tolist()) == whole


def test_googles_pause_before_a_retry_draws_no_number_from_a_step(store, monkeypatch):
    retry = ModuleType("google.api_core.retry.retry_base")
    retry.random = random
    monkeypatch.setitem(sys.modules, retry.__name__, retry)
    summing(RUN)
    before = random.getstate()
    assert retry.random.uniform(0, 1) != retry.random.uniform(0, 1)
    assert random.getstate() == before


def test_googles_store_gets_no_two_changes_to_an_object_in_quick_succession(store, monkeypatch):
    writes = defaultdict(list)

    def note(operation, path):
        writes[path] += [time.monotonic()] * (operation in ("put", "delete"))

    monkeypatch.setattr(objects, "_SECONDS_BETWEEN_WRITES_ON_GOOGLE", 0.2)
    monkeypatch.setattr(Strict, "protocol", ("strict", "gs"))
    monkeypatch.setattr(Strict, "before", staticmethod(note))
    summing(RUN)[0].checkpoint()
    gaps = [b - a for times in writes.values() for a, b in itertools.pairwise(times)]
    assert len(gaps) >= 3 and min(gaps) >= 0.2


def test_work_does_not_wait_until_its_status_may_be_written(store, monkeypatch):
    def status():
        return json.loads((store / "run/run.json").read_text())

    run, _ = summing(RUN)
    run.train(1)
    seen = stores.watch(monkeypatch)
    monkeypatch.setattr(objects, "seconds_until_writable", lambda address: 600)
    run.train(1)
    assert seen.count(("put", "run/run.json")) == 1 and status()["step"] == 2
    monkeypatch.setattr(objects, "seconds_until_writable", lambda address: 0.01)
    run.on("step")(lambda run: wait_until(lambda: status()["status"] == "running"))
    run.train(1)
    assert (status()["status"], status()["step"]) == ("idle", 3)
    assert len([*(store / "run/.lease").iterdir()]) == 1


class Lake(Strict):
    """As adlfs on a Data Lake: folders are real, and only `rm_file` removes an empty one."""

    protocol = "lake"
    async_impl = True

    def _entry(self, file):
        if file.is_dir():
            name = str(file.relative_to(os.environ[stores.VARIABLE]))
            return {"name": name, "size": 0, "type": "directory"}
        return super()._entry(file)

    def ls(self, path, detail=True, **options):
        folder = self._file("list", path)
        if not folder.exists():
            raise FileNotFoundError(path)
        return [*filter(None, map(self._entry, folder.glob("*")))]

    def rm_file(self, path):
        file = self._file("delete", path)
        (Path.rmdir if file.is_dir() else Path.unlink)(file)


fsspec.register_implementation("lake", Lake, clobber=True)


def test_no_emptied_folder_stays_where_folders_are_real(store):
    for name in ("step-000000000/.next", "step-000000099", "mine"):
        (store / "run/checkpoints" / name).mkdir(parents=True)
    run, _ = summing("lake://run", keep=1)
    run.fit(steps=3, checkpoint=every(steps=1))
    run.checkpoint()
    found = [path.name for path in (store / "run/checkpoints").rglob("*") if path.is_dir()]
    assert sorted(found) == ["mine", "step-000000003"]


def test_a_listing_of_many_folders_may_take_longer_than_one_request(store, monkeypatch):
    for step in range(48):
        (store / f"run/{step}").mkdir(parents=True)
    clock = [time.monotonic()]

    def slow(operation, path):
        clock.append(clock[-1] + 1)

    # On one thread, so that no request's time passes during another.
    monkeypatch.setattr(objects, "_LISTERS", 1)
    monkeypatch.setattr(drivers, "time", SimpleNamespace(monotonic=lambda: clock[-1]))
    monkeypatch.setattr(Strict, "before", staticmethod(slow))
    assert len(objects.tree(as_location("directory", "lake://run"), depth=3)) == 48


def test_a_save_makes_as_many_requests_with_many_checkpoints_as_with_few(store, monkeypatch):
    run, _ = summing(RUN, keep=None)
    seen, counts = stores.watch(monkeypatch), []
    for _ in range(8):
        run.train(1)
        seen.clear()
        run.checkpoint()
        counts.append(sum("checkpoints" in path for _, path in seen))
    assert len(set(counts)) == 1


def test_a_day_between_two_saves_takes_under_twenty_thousand_requests(store, monkeypatch):
    jobs = []

    def keep(pause, job):
        jobs.append((pause, job))
        return monkeypatch.context()

    for module in (object_store, lease):
        monkeypatch.setattr(module, "repeating", keep)
    monkeypatch.setattr("treadle.storage.rundir.mailbox.STORE_POLL_SECONDS", 0)
    run, _ = summing(RUN)
    jobs.clear()
    seen, rates = stores.watch(monkeypatch), []

    def plan():
        yield treadle.Train(1)
        for pause, job in jobs:
            seen.clear()
            job()
            rates.append(len(seen) / max(pause() for _ in range(10)))

    run.execute(plan())
    assert len(rates) == 3 and min(rates) > 0 and sum(rates) * 86_400 < 20_000

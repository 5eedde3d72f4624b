"""A run in a store is deleted, replaced or copied while a launch works in it."""

import itertools
import shutil

import fsspec
import pytest

import treadle
from treadle.storage.fs import drivers

from tests.support import compare, stores
from tests.support.stores import Strict, summing

RUN = "strict://run"
SAVES = [treadle.Train(1), treadle.Checkpoint()] * 2


def contents(folder):
    return compare.contents(folder) if folder.exists() else None


@pytest.fixture
def another(store):
    """A run whose lease has the number that a first launch's work gets."""
    summing("strict://another", seed=1)[0].execute(SAVES)
    return store / "another"


@pytest.mark.filterwarnings("ignore::treadle.TreadleWarning")
def test_nothing_is_written_or_deleted_after_any_write_at_which_the_run_is_lost(
    store, another, monkeypatch
):
    def then_lost(change):
        def changing(self, path, *arguments, **options):
            change(self, path, *arguments, **options)
            if ".lease" not in path and next(left) == 0:
                shutil.rmtree(folder)
                expected.append(contents(shutil.copytree(another, folder)) if moment % 2 else None)

        return changing

    for name in ("pipe_file", "rm_file"):
        monkeypatch.setattr(Strict, name, then_lost(getattr(Strict, name)))
    for moment in itertools.count():
        folder, expected, left = store / f"bucket/{moment}", [], itertools.count(moment, -1)
        run, _ = summing(f"strict://bucket/{moment}", keep=1, sinks=[treadle.TensorBoard()])
        try:
            run.execute(SAVES)
        except treadle.StorageError as error:
            assert "deleted or replaced" in str(error)
        if not expected:
            break
        assert [contents(folder)] == expected
    assert moment > 12


def test_the_state_of_a_run_that_is_deleted_is_saved_beside_it(store, whole):
    run, _ = summing("strict://bucket/run")
    run.on("step", once=3)(lambda run: shutil.rmtree(store / "bucket/run"))
    with pytest.raises(
        treadle.StorageError, match="Step 4 is saved in strict://bucket/run-rescued"
    ):
        run.fit(steps=4)
    (rescued,) = (store / "bucket").iterdir()
    run, total = summing(None, start_from=f"strict://bucket/{rescued.name}")
    run.train(4)
    assert total.value.tolist() == whole[1]


def test_a_write_that_is_tried_again_asks_the_lease_again(store, monkeypatch):
    def taken_over_meanwhile(operation, path):
        if operation == "put" and path.endswith("manifest.json"):
            monkeypatch.setattr(Strict, "before", lambda *request: None)
            (store / "run/.lease/000000000099.json").write_text("{}")
            raise ConnectionError("no route")

    run, _ = summing(RUN)
    monkeypatch.setattr(drivers, "_PAUSES", (0,) * 5)
    monkeypatch.setattr(Strict, "before", taken_over_meanwhile)
    with pytest.raises(treadle.StorageError, match="lost its lock"):
        run.checkpoint()
    assert not [name for name in stores.names(store / "run") if "manifest" in name]


def test_a_run_that_is_replaced_between_two_calls_is_left_alone(store, another):
    run, _ = summing(RUN, keep=1)
    run.execute(SAVES[:2])
    shutil.rmtree(store / "run")
    shutil.copytree(another, store / "run")
    with pytest.raises(treadle.StorageError, match="has changed since"):
        run.execute(SAVES)
    names = stores.names(another)
    assert stores.names(store / "run") == names
    assert all((store / "run" / n).read_bytes() == (another / n).read_bytes() for n in names)


def test_a_replacement_that_has_got_just_as_far_is_told_by_its_identity(store):
    run, _ = summing(RUN)
    run.checkpoint()
    shutil.rmtree(store / "run")
    summing(RUN)[0].checkpoint()
    with pytest.raises(treadle.StorageError, match="has changed since"):
        run.train(1)


def test_a_copy_of_a_live_run_is_not_locked_by_the_original(store, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "treadle", {"lease": 1})

    def plan():
        yield treadle.Train(2)
        yield treadle.Checkpoint()
        shutil.copytree(store / "run", store / "copy")
        assert summing("strict://copy")[0].step == 2

    summing(RUN)[0].execute(plan())

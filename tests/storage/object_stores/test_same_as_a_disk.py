"""A run at an address does all that one on a disk does."""

import pickle
import shutil
import sys
from pathlib import Path

import fsspec
import pytest
from safetensors.torch import save_file
from tensorboard.compat.proto.event_pb2 import Event

import treadle
from treadle import every

from tests.support import compare, stores
from tests.support.models import network, noisy
from tests.support.stores import Strict, summing

RUN = "strict://run"
BEST = {"validate": every(steps=2), "best": treadle.maximize("valid/loss")}


def step(number):
    return f"checkpoints/step-{number:09d}"


@pytest.mark.parametrize("prefix", ["strict://", "memory://", "simplecache::strict://", "file://"])
def test_a_resume_cuts_the_history_back_and_ends_as_an_unbroken_run(store, whole, prefix):
    address = prefix + (str(store / "run") if prefix == "file://" else store.parent.name)
    summing(address)[0].execute([treadle.Train(3), treadle.Checkpoint(), treadle.Train(2)])
    assert len(treadle.history(address)) == 5
    run, total = summing(address)
    run.train(0)
    assert run.resumed and run.step == len(treadle.history(address)) == 3
    run.train(5)
    assert (compare.rows(run.directory), total.value.tolist()) == whole
    assert isinstance(run.directory, Path) == (prefix == "file://")


def test_the_newest_and_the_best_are_kept_and_their_paths_are_addresses(store, tmp_path):
    local, expected = noisy(tmp_path / "local", keep=1)
    best = local.fit(steps=8, **BEST).best.step
    noisy(RUN, keep=1)[0].fit(steps=8, **BEST)
    run, model = noisy(RUN, keep=1)
    result = run.fit(steps=8, **BEST)
    assert best < 8 and result.best.path == f"{RUN}/{step(best)}"
    kept = {name.rpartition("/")[0] for name in stores.names(store / "run")}
    assert kept == {"", "history", step(best), step(8)}
    with run.best_weights(), local.best_weights():
        compare.assert_same_weights(model, expected)
        compare.assert_same_weights(noisy(start_from=treadle.weights(result.best.path))[1], model)
    assert noisy(start_from=str(result.best.path))[0].step == best
    assert noisy(start_from=pickle.loads(pickle.dumps(run.directory)))[0].step == 8
    assert compare.rows(run.checkpoint().path.parent.parent) == compare.rows(local.directory)


def test_frozen_weights_go_up_once_and_go_when_nothing_refers_to_them(store, monkeypatch):
    def adapted(seed):
        model = network(seed, width=5000)
        model[0].requires_grad_(False)
        return noisy(RUN, model=model, keep=1, valid=None)

    seen = stores.watch(monkeypatch)
    first, expected = adapted(0)
    first.fit(steps=2, checkpoint=every(steps=1))
    run, model = adapted(1)
    compare.assert_same_weights(model, expected)
    run.fit(steps=3)
    (old,) = [path for operation, path in seen if operation == "put" and "frozen" in path]
    model[0].weight.data += 1
    saved = run.checkpoint()
    (new,) = (store / "run/frozen").iterdir()
    assert new != store / old
    started = noisy(model=network(2, width=5000), start_from=treadle.weights(saved.path))[1]
    compare.assert_same_weights(started, model)


def test_a_checkpoint_at_an_address_replaces_only_a_checkpoint(store, monkeypatch):
    run, _ = summing(RUN)
    for name in ("mine/notes.txt", "theirs/model.safetensors"):
        Strict().pipe_file(name, b"kept")

    def failing(operation, path):
        if operation == "put" and path.endswith("manifest.json"):
            raise PermissionError("not today")

    with monkeypatch.context() as patch, pytest.raises(treadle.StorageError, match="credentials"):
        patch.setattr(Strict, "before", staticmethod(failing))
        run.checkpoint("strict://mine")
    for _ in range(2):
        run.train(1)
        saved = run.checkpoint("strict://mine")
    assert summing(None, start_from=saved.path)[0].step == 2
    own = ["manifest.json", "model.safetensors", "notes.txt", "state.safetensors"]
    assert stores.names(store / "mine") == own
    for address in ("strict://theirs", "strict://mine/notes.txt"):
        with pytest.raises(treadle.UsageError, match="not a checkpoint"):
            run.checkpoint(address)
    for address in (RUN, f"{RUN}/{step(7)}"):
        with pytest.raises(treadle.UsageError, match="belongs to the run"):
            run.checkpoint(address)


def test_weights_come_from_a_bare_file_at_an_address(store):
    save_file(network(5).state_dict(), store / "w.safetensors")
    model = noisy(start_from=treadle.weights("strict://w.safetensors"))[1]
    compare.assert_same_weights(model, network(5))
    with pytest.raises(treadle.StorageError, match="strict://nothing does not exist"):
        noisy(start_from="strict://nothing")


@pytest.mark.parametrize("name", ["manifest.json", "state.safetensors"])
@pytest.mark.parametrize("content", [None, b"", b"x"])
def test_a_damaged_checkpoint_is_named_and_set_aside(store, whole, name, content):
    summing(RUN)[0].fit(steps=6, checkpoint=every(steps=3))
    damaged = store / "run" / step(6) / name
    damaged.unlink() if content is None else damaged.write_bytes(content)
    with pytest.warns(treadle.TreadleWarning, match=f"{RUN}/{step(6)}/{name}"):
        run, total = summing(RUN)
    assert run.step == 3 and (store / "run/checkpoints/damaged-step-000000006").is_dir()
    run.fit(steps=8)
    assert (compare.rows(RUN), total.value.tolist()) == whole


def test_with_all_damaged_or_gone_a_run_never_starts_afresh(store):
    summing(RUN)[0].fit(steps=3)
    (store / "run" / step(3) / "state.safetensors").write_bytes(b"x")
    with pytest.raises(treadle.StorageError, match="Every checkpoint"):
        summing(RUN)
    shutil.rmtree(store / "run/checkpoints")
    with pytest.raises(treadle.StorageError, match="they are gone"):
        summing(RUN)


def test_only_our_own_objects_are_deleted(store):
    summing(RUN)[0].checkpoint()
    names = [
        *("notes.txt", "checkpoints/best.pt", "checkpoints/step-1/model.safetensors", "frozen/a"),
        *(f"{step(0)}/card.md", f"{step(9)}/card.md", "history/b", "requests/c", ".lease/d"),
        "checkpoints/step-0000000004/manifest.json",
    ]
    for name in [*names, f"{step(9)}/model.safetensors"]:
        Strict().pipe_file(f"run/{name}", name.encode())
    summing(RUN, keep=1)[0].fit(steps=4, checkpoint=every(steps=1))
    assert [(store / "run" / name).read_text() for name in names] == names
    assert stores.names(store / "run" / step(9)) == ["card.md"]
    assert not stores.names(store / "run" / step(3)) and stores.names(store / "run" / step(0))[1:]


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json", f"{step(1)}/model.safetensors"])
def test_someone_elses_object_is_not_overwritten(store, name):
    Strict().pipe_file(f"run/{name}", b"{}")
    with pytest.raises(treadle.TreadleError, match="not part of a Treadle run|is damaged"):
        summing(RUN)
    assert stores.names(store / "run") == [name]


def test_a_listed_name_that_leads_out_of_the_run_is_ignored(store, monkeypatch):
    summing(RUN)[0].checkpoint()
    listed = Strict.ls

    def ls(self, path, **options):
        names = (f"{path}/../../outside", f"{path}/..", "outside", f"{path}/a\\..\\b")
        strays = [{"name": n, "size": 1, "type": t} for n in names for t in ("file", "directory")]
        return [*listed(self, path, **options), *strays]

    monkeypatch.setattr(Strict, "ls", ls)
    seen = stores.watch(monkeypatch)
    summing(RUN, keep=1)[0].fit(steps=2, checkpoint=every(steps=1))
    assert all(path.split("/")[0] == "run" and ".." not in path for _, path in seen)
    assert not stores.names(store / "run" / step(0))


def test_no_byte_of_history_goes_up_more_than_twice_and_its_objects_stay_few(store, monkeypatch):
    seen = stores.watch(monkeypatch)
    summing(RUN, keep=1)[0].execute([treadle.Train(1), treadle.Checkpoint()] * 34)
    put = [Path(path).stem.split("-") for how, path in seen if how == "put" and "history" in path]
    size = max(int(end) for _, end in put)
    assert size < sum(int(end) - int(start) for start, end in put) <= 2 * size
    assert len(stores.names(store / "run/history")) == 3
    assert [row["step"] for row in treadle.history(RUN)] == list(range(1, 35))


def test_a_resume_downloads_only_the_end_of_the_history(store, monkeypatch):
    monkeypatch.setattr("treadle.storage.rundir.history._LOOK_BACK_BYTES", 1000)
    summing(RUN)[0].execute([treadle.Train(10), treadle.Checkpoint()] * 3)
    last, seen = max((store / "run/history").iterdir()), stores.watch(monkeypatch)
    summing(RUN)[0].train(1)
    read = {path for operation, path in seen if operation == "get" and "history" in path}
    assert read == {f"run/history/{last.name}"}


def test_a_resume_warns_of_a_hole_in_the_history(store):
    summing(RUN)[0].execute([treadle.Train(1), treadle.Checkpoint()] * 3)
    sorted((store / "run/history").iterdir())[1].unlink()
    with pytest.warns(treadle.TreadleWarning, match="rows are missing"):
        summing(RUN)[0].fit(steps=4)
    assert [row["step"] for row in treadle.history(RUN)] == [1, 3, 4]


@pytest.mark.parametrize("unsaved", [0, 1])
@pytest.mark.parametrize("back", ["first", "new"])
def test_a_run_can_be_copied_into_a_store_and_out_again(store, tmp_path, whole, unsaved, back):
    plan = [treadle.Train(2), treadle.Checkpoint(), treadle.Train(unsaved)]
    summing(tmp_path / "first")[0].execute(plan)
    shutil.copytree(tmp_path / "first", store / "run")
    summing(RUN)[0].execute(plan)
    last = shutil.copytree(store / "run", tmp_path / back, dirs_exist_ok=True)
    assert compare.rows(last) == whole[0][: 4 + unsaved]
    run, total = summing(last)
    run.train(4)
    assert (compare.rows(last), total.value.tolist()) == whole


def test_tensorboard_has_each_step_once_after_a_resume(store):
    plan = [treadle.Train(2), treadle.Checkpoint(), treadle.Train(2)]
    for _ in range(3):
        summing(RUN, sinks=[treadle.TensorBoard()])[0].execute(plan)
    # TensorBoard's own reader would import TensorFlow. A record is a length, 4 bytes, an event, 4.
    content = b"".join(map(Path.read_bytes, sorted((store / "run/tensorboard").iterdir())))
    steps = []
    while content:
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12:end]), content[end + 4 :]
        steps += [event.step] * any(each.tag == "train/samples" for each in event.summary.value)
    assert steps == list(range(1, 9))


def test_credentials_reach_the_driver_and_no_message_or_object(store, monkeypatch, capsys):
    given = []
    monkeypatch.setattr(
        Strict, "_get_kwargs_from_urls", staticmethod(lambda u: given.append(u) or {})
    )
    address = "strict://someone:hunter/2%21@run"
    for steps in (1, 2):
        run, _ = summing(address, sinks=[treadle.Console()])
        saved = run.fit(steps=steps) and run.checkpoint()
    summing(None, start_from=saved.path)
    assert set(given) == {address}

    def refuse(operation, path):
        raise PermissionError(f"{address} is refused, for someone with hunter/2!")

    monkeypatch.setattr(Strict, "before", staticmethod(refuse))
    with pytest.raises(treadle.StorageError) as caught:
        treadle.history(run.directory)
    stored = b"".join(compare.contents(store).values()).decode(errors="ignore")
    shown = f"{caught.getrepr(style='native').reprtraceback} {run!r} {saved} {capsys.readouterr()}"
    assert "Resumed strict://run" in shown
    assert not [word for word in ("someone", "hunter") if word in shown + stored]


def test_mistaken_addresses_and_settings_say_what_to_do(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3", raising=False)
    for address, message in (
        ("s3://bucket/run", "`s3` extra"),
        (Path("s3://bucket/run"), "as a string"),
        ("s3://", "name a bucket"),
    ):
        with pytest.raises(treadle.UsageError, match=message):
            summing(address)
    monkeypatch.setitem(fsspec.config.conf, "treadle", {"lease": "soon"})
    with pytest.raises(treadle.UsageError, match="FSSPEC_TREADLE_LEASE"):
        summing("memory://run")


def test_a_run_on_a_disk_does_not_import_fsspec(launch):
    assert launch.fresh("on_a_disk.py") == "1 False\n"

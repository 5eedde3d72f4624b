"""Each tracker is read back with its own reader."""

import io
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import types
from collections import defaultdict
from pathlib import Path

import filelock
import numpy as np
import PIL.Image
import pytest

import treadle
import treadle.protocol
from treadle.sinks.trackers import wandb
from treadle.sinks.trackers.tracker import Points, run_id
from treadle.sinks.trackers.uploader import TrackedRun

from tests.support import compare
from tests.support.processes import TIMEOUT, Launcher, wait_until


@pytest.fixture(scope="module")
def survivor(tmp_path_factory, offline):
    """A run that was killed with the trackers ahead of its checkpoint, then behind, then moved."""
    folder = tmp_path_factory.mktemp("killed")
    with Launcher(folder, Path(__file__).with_name("scripts")) as launch:
        for step in (17, 22):
            child = launch("all_trackers.py", folder / "run", step, env=offline)
            assert child.wait() == -signal.SIGKILL, child.stderr
        moved = (folder / "run").rename(folder / "moved")
        assert (
            "TreadleWarning"
            not in launch("all_trackers.py", moved, 0, env=offline).succeeds().stderr
        )
    assert [step for step, _ in curves(moved)["train/loss"]] == list(range(1, 31))
    assert [step for step, _ in curves(moved)["valid/loss"]] == list(range(5, 31, 5))
    return moved


def curves(directory, kind=float):
    found = defaultdict(list)
    for row in treadle.history(directory):
        for name in ("train/loss", "valid/loss"):
            if name in row:
                found[name].append((row["step"], kind(row[name])))
    return dict(found)


def tensorboard_reader(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder), {"images": 0}).Reload()


def tensorboard_curves(reader):
    names = {"train/loss", "valid/loss"} & set(reader.Tags()["scalars"])
    return {name: [(event.step, event.value) for event in reader.Scalars(name)] for name in names}


def leet(*arguments):
    command = [sys.executable, "-m", "wandb", "leet", *map(str, arguments)]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def wandb_curves(directory):
    (folder,) = directory.glob("wandb/offline-run-*")
    answer = leet("history", folder, "--keys", "train/loss,valid/loss", "--limit", 1000)
    found = defaultdict(list)
    for row in answer["rows"]:
        for name in {"train/loss", "valid/loss"} & set(row):
            found[name].append((row[answer["axes"][name]], row[name]))
    return dict(found)


def small_run(directory, *sinks, shift=0):
    def measure(batch):
        return {"loss": batch.mean() + random.random() + shift}

    data = treadle.Batches(np.arange(32.0), batch_size=4)
    learner = treadle.Function(measure, eval_fn=measure)
    return treadle.Run(learner, data, valid=data, directory=directory, sinks=list(sinks))


@pytest.fixture(scope="module", autouse=True)
def tensorboard_reads_without_tensorflow():
    """TensorBoard's own switch. Its reader would otherwise spend seconds importing TensorFlow."""
    with pytest.MonkeyPatch.context() as patch:
        name = "tensorboard.compat.notf"
        patch.setitem(sys.modules, name, types.ModuleType(name))
        yield


def test_tensorboard_has_every_step_once_after_kills_and_a_move(survivor):
    shown = tensorboard_curves(tensorboard_reader(survivor / "tensorboard"))
    assert shown == curves(survivor, np.float32)


def test_mlflow_has_every_step_once_in_one_run_after_kills_and_a_move(survivor):
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{survivor}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    for name, expected in curves(survivor).items():
        points = client.get_metric_history(run.info.run_id, name)
        assert sorted((point.step, point.value) for point in points) == expected
    assert (run.info.status, run.info.run_name) == ("FINISHED", "run")
    assert (run.data.params["width"], run.data.params["seed"]) == ("8", "0")
    assert run.data.metrics["train/top_1"] == 1


def test_wandb_has_every_step_once_in_one_run_after_kills_and_a_move(survivor):
    assert wandb_curves(survivor) == curves(survivor)


def shade(png):
    return PIL.Image.open(io.BytesIO(png)).convert("L").getpixel((0, 0))


def test_each_tracker_has_the_config_and_every_sample_once_after_kills_and_a_move(survivor):
    from mlflow import MlflowClient
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    steps = [*range(5, 31, 5)]
    reader = tensorboard_reader(survivor / "tensorboard")
    images = [(e.step, shade(e.encoded_image_string)) for e in reader.Images("valid/seen")]
    assert images == [(step, step) for step in steps]
    texts = [event.tensor_proto.string_val[0] for event in reader.Tensors("valid/seen/text")]
    assert texts == [b"    <%d>" % step for step in steps]
    (session,) = reader.PluginTagToContent("hparams").values()
    assert parse_session_start_info_plugin_data(session).hparams["lr"].number_value == 0.5

    client = MlflowClient(f"sqlite:///{survivor}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("tests").experiment_id])
    listed = [each.path for each in client.list_artifacts(run.info.run_id, "valid/seen/text")]
    assert listed == [f"valid/seen/text/step-{step:09d}-00.txt" for step in steps]
    assert [shade(f.read_bytes()) for f in sorted(survivor.glob("mlruns/**/*.png"))] == steps
    assert run.data.params["lr"] == "0.5" and not survivor.with_name("run").exists()

    (media,) = survivor.glob("wandb/offline-run-*/files/media")
    assert sorted(shade(file.read_bytes()) for file in media.rglob("*.png")) == steps
    pages = [file.read_text() for file in media.rglob("*.html")]
    assert len(pages) == len(steps) and any("&lt;30&gt;" in page for page in pages)


def test_wandb_online_gets_only_the_rows_that_the_server_lacks(monkeypatch):
    logged = []
    # The server has step 10's own row, number 1000, and not its validation.
    resumed = types.SimpleNamespace(
        step=1001,
        offline=False,
        define_metric=lambda *_, **__: None,
        log=lambda values, **_: logged.append(values),
    )
    library = types.SimpleNamespace(init=lambda **_: resumed, Settings=dict)
    monkeypatch.setitem(sys.modules, "wandb", library)
    rows = [Points(9, 0, {"a": 1}), Points(10, 0, {"a": 2}), Points(10, 1, {"b": 3})]
    wandb.WandBConnection(TrackedRun("id", None, {}, {"config": {}})).add(
        [*rows, Points(11, 0, {"a": 4})]
    )
    assert logged == [{"step": 10, "b": 3}, {"step": 11, "a": 4}]


def test_a_tracker_that_is_held_up_warns_and_gets_its_rows_later(tmp_path):
    sink = treadle.WandB(timeout=0.2)
    run = small_run(tmp_path, sink)
    with filelock.FileLock(tmp_path / ".wandb.lock"), pytest.warns(treadle.TreadleWarning) as seen:
        assert run.fit(steps=4).step == 4
        sink.close()
    assert "WandB may not have sent all rows" in str(seen[-1].message)
    sink = treadle.WandB(timeout=100)
    small_run(tmp_path, sink).fit(steps=4)
    sink.close()
    assert wandb_curves(tmp_path) == curves(tmp_path)


def test_a_trackers_error_is_a_warning_and_training_goes_on(tmp_path):
    sink = treadle.WandB(no_such_option=1, timeout=100)
    with pytest.warns(treadle.TreadleWarning, match="WandB failed.*no_such_option"):
        assert small_run(tmp_path, sink).fit(steps=4).step == 4
    with pytest.warns(treadle.TreadleWarning, match="may not have sent all rows.*no_such_option"):
        sink.close()


def test_a_run_that_starts_again_with_other_numbers_is_a_new_run_in_the_tracker(tmp_path):
    for shift in (0, 1):
        sink = treadle.WandB(timeout=100)
        run = small_run(tmp_path, sink, shift=shift)
        for _ in range(3):
            run.train(2)
        sink.close()
    folders = list(tmp_path.glob("wandb/offline-run-*"))
    assert len({folder.name.rpartition("-")[2] for folder in folders}) == len(folders) == 2


def test_sigterm_to_the_whole_job_still_lets_the_rows_be_sent(launch, tmp_path, offline):
    assert launch("wandb_sigterm.py", env=offline).wait() == 128 + signal.SIGTERM
    assert wandb_curves(tmp_path / "run") == curves(tmp_path / "run") != {}


def test_when_only_the_trainer_is_killed_its_rows_are_still_sent(launch, tmp_path, offline):
    assert launch("wandb_sigkill.py", env=offline).wait() == -signal.SIGKILL
    wait_until((tmp_path / "run/wandb.json").exists)
    with filelock.FileLock(tmp_path / "run/.wandb.lock", timeout=TIMEOUT):
        assert wandb_curves(tmp_path / "run") == curves(tmp_path / "run") != {}


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_tensorboard_that_is_watching_forgets_the_steps_that_are_redone(tmp_path, elsewhere):
    folder = tmp_path / ("events" if elsewhere else "run/tensorboard")
    first = small_run(tmp_path / "run", treadle.TensorBoard(folder))
    first.execute([treadle.Train(3), treadle.Checkpoint(), treadle.Validate(), treadle.Train(4)])
    watching = tensorboard_reader(folder)
    assert len(watching.Scalars("train/loss")) == 7
    small_run(tmp_path / "run", treadle.TensorBoard(folder), shift=1).execute(
        [treadle.Validate(), treadle.Train(2)]
    )
    for reader in (watching.Reload(), tensorboard_reader(folder)):
        assert tensorboard_curves(reader) == curves(tmp_path / "run", np.float32)


@pytest.mark.parametrize("kept", [0, 0.5, 0.99, None])
def test_the_history_makes_up_what_the_event_files_have_lost(tmp_path, kept):
    small_run(tmp_path, treadle.TensorBoard()).fit(steps=10)
    (path,) = tmp_path.glob("tensorboard/*")
    if kept is None:
        shutil.rmtree(path.parent)
    else:
        path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    small_run(tmp_path, treadle.TensorBoard()).fit(steps=12)
    assert tensorboard_curves(tensorboard_reader(path.parent)) == curves(tmp_path, np.float32)


def test_a_hard_linked_copy_that_goes_on_leaves_the_originals_events_alone(tmp_path):
    first, copy = tmp_path / "first", tmp_path / "copy"
    work = [treadle.Train(3), treadle.Checkpoint(), treadle.Train(4)]
    small_run(first, treadle.TensorBoard()).execute(work)
    shutil.copytree(first, copy, ignore=shutil.ignore_patterns("tensorboard"))
    shutil.copytree(first / "tensorboard", copy / "tensorboard", copy_function=os.link)
    small_run(copy, treadle.TensorBoard(), shift=1).train(2)
    for run in (first, copy):
        shown = tensorboard_curves(tensorboard_reader(run / "tensorboard"))
        assert shown == curves(run, np.float32)


def test_sinks_change_nothing_once_another_run_has_taken_the_directory(tmp_path):
    path, theirs = tmp_path / "run", {}
    run = small_run(path, treadle.TensorBoard(), treadle.MLflow(timeout=100))
    run.fit(steps=1)

    @run.on("start")
    def replace(run):
        for entry in path.iterdir():
            entry.rename(tmp_path / entry.name)
        shutil.copytree(tmp_path / "other", path, dirs_exist_ok=True)
        theirs.update(compare.contents(path))

    small_run(tmp_path / "other", treadle.TensorBoard(), shift=1).fit(steps=6)
    with (
        pytest.warns(treadle.TreadleWarning, match="MLflow may not have sent all rows.*was moved"),
        pytest.raises(treadle.StorageError, match="rescued"),
    ):
        run.fit(steps=4)
    run.checkpoint(tmp_path / "elsewhere")
    assert compare.contents(path) == theirs


def test_a_tracker_that_connects_late_does_not_bring_back_a_directory_that_has_gone(tmp_path):
    (path := tmp_path / "run").mkdir()
    sink = treadle.WandB(timeout=100)
    sink.start(treadle.protocol.Stretch(0, None, path))
    sink.end()
    path.rmdir()
    sink.write({"step": 1, "loss": 1})
    with pytest.warns(treadle.TreadleWarning, match="run was moved, deleted or replaced"):
        sink.close()
    assert not path.exists()


def test_a_moved_run_keeps_its_id_in_the_tracker_and_a_copy_gets_its_own(tmp_path):
    (first := tmp_path / "first").mkdir()
    identity, _ = run_id(first, "wandb", {"step": 1})
    moved = first.rename(tmp_path / "moved")
    (link := tmp_path / "link").symlink_to(moved)
    for same in (moved, link):
        assert run_id(same, "wandb", {"step": 1}) == (identity, True)
    copy = shutil.copytree(moved, tmp_path / "copy", copy_function=os.link)
    assert run_id(copy, "wandb", {"step": 1})[0] != identity
    assert run_id(moved, "wandb", {"step": 1}) == (identity, True)


def test_a_users_file_with_the_name_of_the_id_file_stays(tmp_path):
    (tmp_path / "mlflow.json").write_text('{"id": "mine"}')
    with pytest.raises(treadle.UsageError, match="is left as it is"):
        run_id(tmp_path, "mlflow", {"step": 1})


def test_many_stretches_share_one_event_file_and_a_step_has_one_point(tmp_path):
    run = small_run(tmp_path, treadle.TensorBoard(), shift=math.inf)
    for _ in range(3):
        run.train(1), run.validate(), run.validate()
    (path,) = tmp_path.glob("tensorboard/*")
    points = [(step, math.inf) for step in (1, 2, 3)]
    assert tensorboard_curves(tensorboard_reader(path.parent))["valid/loss"] == points


def test_tensorboard_with_nowhere_to_write_says_so():
    with pytest.warns(treadle.TreadleWarning, match="nowhere to write"):
        assert small_run(None, treadle.TensorBoard()).train(2).step == 2


def test_tensorboard_needs_no_framework_and_the_other_libraries_stay_unloaded(tmp_path, launch):
    launch.fresh("tensorboard_alone.py")
    reader = tensorboard_reader(tmp_path / "run/tensorboard")
    assert tensorboard_curves(reader) == {"train/loss": [(1, 1.5)]}


@pytest.mark.parametrize("sink", ["TensorBoard", "MLflow", "WandB"])
def test_a_missing_library_names_its_extra(sink, monkeypatch):
    monkeypatch.setitem(sys.modules, sink.lower(), None)
    with pytest.raises(ModuleNotFoundError, match=f"`{sink.lower()}` extra"):
        getattr(treadle, sink)()


@pytest.mark.parametrize(
    ("sink", "options", "message"),
    [
        (treadle.WandB, {"resume": "must"}, "sets resume= itself"),
        (treadle.WandB, {"config": [1]}, "config must be a dict"),
        (treadle.MLflow, {"params": {(1, 2): 3}}, "only plain values"),
        (treadle.MLflow, {"timeout": 0}, "timeout must be a number"),
    ],
)
def test_wrong_arguments_are_refused_at_once(sink, options, message):
    with pytest.raises(treadle.UsageError, match=message):
        sink(**options)

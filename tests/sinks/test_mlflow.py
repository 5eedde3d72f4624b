"""MLflow beside the script's own use of it, on a real store."""

import http.server
import os
import shutil
import threading
from pathlib import Path
from unittest import mock

import fsspec
import numpy as np
import pytest

import treadle
from treadle.sinks.trackers._compat import move_mlflow_artifacts
from treadle.sinks.trackers.mlflow import MLflowConnection
from treadle.sinks.trackers.tracker import Points, run_id
from treadle.sinks.trackers.uploader import TrackedRun

from tests.support.commands import Commands

DRIVER = "tests.support.noisy_driver.Guarded"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def mlflow(store, tmp_path, monkeypatch):
    import mlflow

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    with mock.patch.dict(os.environ):
        mlflow.set_tracking_uri(store)
        yield mlflow
        mlflow.set_tracking_uri(None)


def fit(sink, directory=None, **options):
    data = treadle.Batches(np.arange(4.0), 2, shuffle=False)
    step = lambda batch: {"loss": batch.mean()}  # noqa: E731
    treadle.Run(step, data, directory=directory, sinks=[sink], **options).fit(steps=2)
    sink.close()


def deliver(sink, identity, *rows):
    """What the sink's process does, without the seconds that it takes to start one."""
    sink._joined = sink._script_run()
    connection = MLflowConnection(TrackedRun(identity, None, {}, sink._options_now()))
    connection.add([Points(step, 0, values) for step, values in enumerate(rows, 1)])
    connection.mark("finished")


def run_of(mlflow, identity):
    query = f"tags.`treadle.id` = '{identity}'"
    (run,) = mlflow.search_runs(None, query, search_all_experiments=True, output_format="list")
    return run


def curve(mlflow, run, name):
    points = mlflow.MlflowClient().get_metric_history(run.info.run_id, name)
    return sorted((point.step, point.value) for point in points)


def test_the_scripts_own_run_gets_the_history_and_no_secret_and_stays_open(mlflow, tmp_path):
    secrets = {"data": "https://me:hunter2@host/a", "api_key": "hunter2"}
    sink = treadle.MLflow(params=secrets, tags=secrets, timeout=100)
    experiment = mlflow.set_experiment("own").experiment_id
    with mlflow.start_run():
        fit(sink, tmp_path / "run", config=secrets)
        mlflow.log_param("seed", "the script's")
        (run,) = mlflow.search_runs([experiment], output_format="list")
    assert run.info.status == "RUNNING"
    assert curve(mlflow, run, "train/loss") == [(1, 0.5), (2, 2.5)]
    assert run.data.params["data"] == run.data.tags["data"] == "https://***@host/a"
    assert "treadle.data" in run.data.params and "hunter2" not in str(run.data)


def test_a_run_with_no_directory_sends_its_config_and_its_samples(mlflow):
    def step(batch):
        return {"said": treadle.Text("see https://me:hunter2@host")}

    sink = treadle.MLflow(experiment="bare", timeout=100)
    config = {"batch_size": "auto", "model": {"depth": 2}}
    treadle.Run(step, treadle.Batches([0], 1), sinks=[sink], config=config).fit(steps=1)
    sink.close()
    (run,) = mlflow.search_runs(experiment_names=["bare"], output_format="list")
    expected = {"batch_size": "auto", "treadle.batch_size": "1", "model.depth": "2"}
    assert expected.items() <= run.data.params.items()
    file = f"{run.info.artifact_uri}/train/said/step-000000001-00.txt"
    assert mlflow.artifacts.load_text(file) == "see https://***@host"


def test_moving_a_store_leaves_the_artifacts_of_the_users_own_runs(mlflow, store, tmp_path):
    client, tags = mlflow.MlflowClient(), {"treadle.id": "moved"}
    local = client.create_experiment("local")
    remote = client.create_experiment("remote", "memory://bucket/elsewhere")
    runs = [client.create_run(local, tags=tags), client.create_run(local)]
    runs.append(client.create_run(remote, tags=tags))
    copy = Path(shutil.copy(store.removeprefix("sqlite:///"), tmp_path / "copy.db"))
    move_mlflow_artifacts(copy, folder := tmp_path / "new" / "mlruns", "treadle.id")
    moved = mlflow.MlflowClient(f"sqlite:///{copy}")
    assert [moved.get_run(run.info.run_id).info.artifact_uri for run in runs] == [
        f"{folder.as_uri()}/{local}/{runs[0].info.run_id}/artifacts",
        *(run.info.artifact_uri for run in runs[1:]),
    ]
    assert moved.get_experiment(local).artifact_location == f"{folder.as_uri()}/{local}"
    assert moved.get_experiment(remote).artifact_location == "memory://bucket/elsewhere"


def test_set_experiment_counts_unless_the_sink_names_one(mlflow):
    sinks = {"set": treadle.MLflow(), "named": treadle.MLflow(experiment="named")}
    mlflow.set_experiment("set")
    for name, sink in sinks.items():
        deliver(sink, name, {"a": 1})
        assert mlflow.get_experiment(run_of(mlflow, name).info.experiment_id).name == name


def test_a_second_run_inside_the_scripts_becomes_its_child(mlflow):
    with mlflow.start_run() as parent:
        for value, identity in enumerate(["first", "second"]):
            deliver(treadle.MLflow(), identity, {"a": value})
    child = run_of(mlflow, "second")
    assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
    assert [curve(mlflow, run, "a") for run in (parent, child)] == [[(1, 0)], [(1, 1)]]


def test_distinct_names_stay_distinct_over_launches(mlflow):
    names = ["acc>0.5", "acc<0.5", "acc_0.5", "a//b", "a/_/b", "x" * 300, "x" * 301]
    row = {name: float(place) for place, name in enumerate(names)}
    for rows in ([row], [row, dict(reversed(row.items()))]):
        deliver(treadle.MLflow(params=row), "names", *rows)
    run = run_of(mlflow, "names")
    curves = sorted(curve(mlflow, run, key) for key in run.data.metrics)
    assert curves == [[(1, value), (2, value)] for value in row.values()]
    assert run.data.metrics["acc_0.5"] == row["acc_0.5"] and len(run.data.params) == len(names)
    (key,) = [key for key, value in run.data.metrics.items() if value == row["acc<0.5"]]
    assert run.data.tags[f"treadle.name.{key}"] == "acc<0.5"


def test_a_deleted_run_is_made_again_and_a_deleted_experiment_is_named(mlflow):
    sink = treadle.MLflow(experiment="doomed")
    deliver(sink, "deleted", {"a": 1})
    mlflow.delete_run(run_of(mlflow, "deleted").info.run_id)
    deliver(sink, "deleted", {"a": 1}, {"a": 2})
    run = run_of(mlflow, "deleted")
    assert curve(mlflow, run, "a") == [(1, 1), (2, 2)]
    mlflow.delete_experiment(run.info.experiment_id)
    with pytest.raises(treadle.UsageError, match="'doomed' was deleted"):
        deliver(sink, "deleted", {"a": 1})


def test_after_a_rewind_and_its_undo_the_trackers_show_each_step_once_as_it_now_is(
    mlflow, tmp_path
):
    def shown():
        """Train to the end, and say at which steps each tracker has a loss."""
        data, sinks = treadle.Batches(np.arange(6.0), 1), [treadle.TensorBoard()]
        run = treadle.Run(lambda x: {"loss": x.mean()}, data, directory=folder, sinks=sinks)
        run.fit(steps=5, checkpoint=treadle.every(steps=2))
        rows = treadle.history(folder)
        target = TrackedRun(
            "rewound", folder, {}, treadle.MLflow(mlflow.get_tracking_uri())._options_now()
        )
        MLflowConnection(target).add([Points(row["step"], 0, row) for row in rows])
        points = curve(mlflow, run_of(mlflow, "rewound"), "train/loss")
        events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("train/loss")
        assert points == [(each.step, each.value) for each in events]
        return [step for step, _ in points], run_id(folder, "wandb", rows[0])[1]

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    folder = tmp_path / "run"
    assert [shown(), shown()] == [([1, 2, 3, 4, 5], False), ([1, 2, 3, 4, 5], True)]
    Commands()("rewind", folder, "--to", 2, "--skip", "3:3")
    assert [shown(), shown()] == [([1, 2, 4, 5], False), ([1, 2, 4, 5], True)]
    Commands()("rewind", folder, "--undo")
    assert shown() == ([1, 2, 3, 4, 5], False)


def test_the_trackers_process_gets_the_credentials_and_shows_none(tmp_path, monkeypatch, capfd):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(400, "No user me with the password hunter2")

        def log_message(self, *_):
            pass

    # The sink's process finds the driver as an installed one.
    (installed := tmp_path / "guarded-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: guarded\n")
    (installed / "entry_points.txt").write_text(f"[fsspec.specs]\nguarded = {DRIVER}\n")
    monkeypatch.syspath_prepend(tmp_path)
    fsspec.register_implementation("guarded", DRIVER, clobber=True)
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "swordfish")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        sink = treadle.MLflow(f"http://me:hunter2@127.0.0.1:{server.server_port}", timeout=100)
        with pytest.warns(treadle.TreadleWarning) as seen:
            fit(sink, f"guarded://you:opensesame@{tmp_path}/run")
        server.shutdown()
    shown = " ".join([*(str(each.message) for each in seen), *capfd.readouterr()])
    assert "No user *** with the password ***" in shown and "Opening guarded://" in shown
    assert not [word for word in ("hunter2", "opensesame", "swordfish", "\x1b") if word in shown]

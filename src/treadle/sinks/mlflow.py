"""Runs in MLflow."""

import os
import re
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.addresses import Address
from treadle.errors import UsageError
from treadle.sinks.courier import Target
from treadle.sinks.points import Points
from treadle.sinks.remote import Remote
from treadle.sinks.tracker import require

_DATABASE = "mlflow.db"
_ID_TAG = "treadle.id"
_MOST_METRICS = 1000
_LONGEST_NAME = 250
_STATUSES = {"finished": "FINISHED", "idle": "FINISHED", "failed": "FAILED"}


class MLflow(Remote):
    """Logs the history to one MLflow run, over all launches, from a process of its own.

    The store is `tracking_uri`, else the one that MLflow has been told to use, else `mlflow.db` in
    the run's directory. `name` defaults to that directory's. `params` are logged beside the run's
    settings. `timeout` is the most seconds to wait for the store, when `fit` finishes and at exit.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        experiment: str | None = None,
        name: str | None = None,
        params: Mapping[str, Any] | None = None,
        tags: Mapping[str, Any] | None = None,
        timeout: float = 30,
    ) -> None:
        require("MLflow", "mlflow", "mlflow")
        for argument, value in (("params", params), ("tags", tags)):
            if not isinstance(value, Mapping | None):
                raise UsageError(f"{argument} must be a dict such as {{'a': 1}}, not {value!r}.")
        imported = sys.modules.get("mlflow")
        if tracking_uri is None and imported is not None and imported.is_tracking_uri_set():
            tracking_uri = imported.get_tracking_uri()
        options = {
            "uri": tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or None,
            "experiment": experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "Default",
            "name": name,
            "params": dict(params or {}),
            "tags": dict(tags or {}),
        }
        super().__init__("mlflow", options, timeout)


class Connection:
    """The courier's side. MLflow cannot delete a point, so it gets only those after its last."""

    def __init__(self, target: Target) -> None:
        # The courier tries again by itself, and first lets the user know.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        uri = target.options["uri"]
        if uri is None and isinstance(target.directory, Address):
            raise UsageError(
                "MLflow's database cannot be in an object store. Pass MLflow(tracking_uri)."
            )
        if uri is None and isinstance(target.directory, Path):
            uri = _own_store(target.directory)
        self._client: Any = MlflowClient(uri)
        run = self._find_or_create(target)
        self._id, self._status = run.info.run_id, run.info.status
        self._last = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        given = target.settings | target.options["params"]
        # A parameter cannot be changed once it is logged.
        params = {_allowed(key): str(value) for key, value in given.items()}
        if new := [
            Param(key, value) for key, value in params.items() if key not in run.data.params
        ]:
            self._client.log_batch(self._id, params=new, synchronous=True)

    def _find_or_create(self, target: Target) -> Any:
        client, options = self._client, target.options
        found = client.get_experiment_by_name(options["experiment"])
        experiment = (
            found.experiment_id if found else client.create_experiment(options["experiment"])
        )
        # Found by a tag, since a kill could come before MLflow's own id had been written down.
        for run in client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{target.id}'"):
            return client.get_run(run.info.run_id)
        tags = {key: str(value) for key, value in options["tags"].items()} | {_ID_TAG: target.id}
        name = options["name"] or (target.directory and target.directory.name)
        return client.create_run(experiment, tags=tags, run_name=name)

    def add(self, rows: Sequence[Points]) -> None:
        from mlflow.entities import Metric

        now, metrics = int(time.time() * 1000), []
        for row in rows:
            for name, value in row.values.items():
                if row.step > self._last.get(key := _allowed(name), -1):
                    self._last[key] = row.step
                    metrics.append(Metric(key, value, now, row.step))
        if metrics and self._status != "RUNNING":
            self._client.update_run(self._id, status="RUNNING")
            self._status = "RUNNING"
        for start in range(0, len(metrics), _MOST_METRICS):
            batch = metrics[start : start + _MOST_METRICS]
            self._client.log_batch(self._id, metrics=batch, synchronous=True)

    def mark(self, status: str) -> None:
        if (wanted := _STATUSES.get(status, "KILLED")) != self._status:
            self._client.set_terminated(self._id, wanted)
            self._status = wanted

    def close(self) -> None:
        """Every call has waited for its answer, so nothing is left to send."""


def _own_store(directory: Path) -> str:
    from mlflow import MlflowClient

    # A relative path spares the directory's name from being read as part of a URI.
    os.chdir(directory)
    if not Path(_DATABASE).exists():
        # MLflow cannot open a database whose tables a kill left half made.
        for leftover in Path().glob(f".{_DATABASE}.*"):
            leftover.unlink()
        partial = f".{_DATABASE}.{time.time_ns()}"
        MlflowClient(f"sqlite:///{partial}").search_experiments()
        os.replace(partial, _DATABASE)
    return f"sqlite:///{_DATABASE}"


def _allowed(name: str) -> str:
    """`name` as MLflow accepts it: a plain relative path. One bad name fails a whole batch."""
    parts = re.sub(r"[^\w/.\- :]", "_", name[:_LONGEST_NAME]).split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)[:_LONGEST_NAME]

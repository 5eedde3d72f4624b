"""Runs in Weights & Biases."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from treadle.errors import UsageError
from treadle.sinks.courier import Target
from treadle.sinks.points import Points
from treadle.sinks.remote import Remote
from treadle.sinks.tracker import require

# W&B cannot add to a row that it has stored, and a validation may come a launch later than its
# step. So each row has a number of its own, from which a resume can tell where to go on.
_ROWS_PER_STEP = 100

_DECIDED_HERE = ("id", "resume", "resume_from", "fork_from", "reinit")


class WandB(Remote):
    """Logs the history to one Weights & Biases run, over all launches, from a process of its own.

    `name` defaults to that of the run's directory, where W&B's files go. `config` is logged beside
    the run's settings. `timeout` is the most seconds to wait for W&B, when `fit` finishes and at
    exit. Other `options`, such as `entity`, `tags` and `mode`, go to `wandb.init` as plain values.
    """

    def __init__(
        self,
        project: str | None = None,
        *,
        name: str | None = None,
        config: Mapping[str, Any] | None = None,
        timeout: float = 30,
        **options: Any,
    ) -> None:
        require("WandB", "wandb", "wandb")
        if taken := [key for key in _DECIDED_HERE if key in options]:
            raise UsageError(
                f"WandB sets {taken[0]}= itself, so that each launch continues the same run. "
                "Leave it out."
            )
        for argument, value in (("config", config), ("settings", options.get("settings"))):
            if not isinstance(value, Mapping | None):
                raise UsageError(f"{argument} must be a dict such as {{'a': 1}}, not {value!r}.")
        options |= {"project": project, "name": name, "config": dict(config or {})}
        super().__init__("wandb", options, timeout)


class Connection:
    """The courier's side. A server says which row it wants next, and offline that is the first."""

    def __init__(self, target: Target) -> None:
        import wandb

        options = dict(target.options)
        if target.directory is not None:
            options["name"] = options["name"] or target.directory.name
        if isinstance(target.directory, Path):
            options.setdefault("dir", str(target.directory))
        options["config"] = target.settings | options["config"]
        # The console and the code that W&B would record are the courier's, not the user's.
        own: dict[str, Any] = {"console": "off", "quiet": True, "save_code": False}
        options["settings"] = wandb.Settings(**own | (options.get("settings") or {}))
        self._run: Any = wandb.init(id=target.id, resume="allow", reinit="create_new", **options)
        self._exit_code = 1
        self._next = self._run.step
        self._run.define_metric("step", hidden=True)
        self._run.define_metric("*", step_metric="step")
        if self._run.offline:
            self._remove_earlier_copies(target.id)

    def _remove_earlier_copies(self, identity: str) -> None:
        """Offline, W&B cannot continue a folder. The new one gets the whole history instead."""
        current = Path(self._run.settings.sync_dir)
        for folder in current.parent.glob(f"offline-run-*-{identity}*"):
            if folder != current:
                shutil.rmtree(folder)

    def add(self, rows: Sequence[Points]) -> None:
        for row in rows:
            number = row.step * _ROWS_PER_STEP + row.place
            if number >= self._next:
                self._run.log({"step": row.step, **row.values}, step=number, commit=True)

    def mark(self, status: str) -> None:
        self._exit_code = int(status in ("failed", "running"))

    def close(self) -> None:
        self._run.finish(exit_code=self._exit_code)

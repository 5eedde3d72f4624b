"""`treadle verify`: whether every checkpoint is as it was written."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import asdict

from treadle.cli import output, weights
from treadle.cli.runs import is_checkpoint, newest_state, open_run
from treadle.errors import counted
from treadle.storage.checkpoint import manifest
from treadle.storage.checkpoint.manifest import Damaged
from treadle.storage.checkpoint.reader import FrozenCache
from treadle.storage.fs import file_io
from treadle.storage.fs.locations import Location
from treadle.storage.rundir import history
from treadle.storage.rundir.directory import RunDirectory


class CheckpointHealth(Struct, frozen=True):
    name: str
    damage: str | None


def show(path: Location, *, as_json: bool) -> bool:
    """Check a run's checkpoints, or just one, print the verdicts, and say whether all are sound."""
    if is_checkpoint(path):
        verdicts, problems, aside = [_verdict(path, {})], [], []
    else:
        run = open_run(path)
        verdicts = _verdicts(run)
        problems = list(_problems(run, verdicts))
        aside = [n for n in file_io.names(path / manifest.CHECKPOINTS) if n.startswith("damaged-")]
    sound = not problems and not any(verdict.damage for verdict in verdicts)
    if as_json:
        listed = [{**asdict(verdict), "sound": verdict.damage is None} for verdict in verdicts]
        output.print_json(
            {"sound": sound, "checkpoints": listed, "problems": problems, "set_aside": aside}
        )
    else:
        output.say([*_lines(verdicts, aside), *problems])
    return sound


def _verdict(path: Location, cache: FrozenCache) -> CheckpointHealth:
    try:
        weights.read(path, cache, everything=True)
    except Damaged as damage:
        return CheckpointHealth(path.name, str(damage))
    return CheckpointHealth(path.name, None)


def _verdicts(run: RunDirectory) -> list[CheckpointHealth]:
    """A checkpoint that a live run deletes meanwhile is left out."""
    cache: FrozenCache = {}
    for _ in range(weights.ATTEMPTS):
        steps, verdicts = run.steps(), []
        for step in steps:
            try:
                verdicts.append(_verdict(run.checkpoint_path(step), cache))
            except weights.CheckpointVanished:
                continue
        if verdicts or not steps:
            return verdicts
    raise weights.too_fast_error()


def _problems(run: RunDirectory, verdicts: list[CheckpointHealth]) -> Iterator[str]:
    if not verdicts:
        gone = run.status().get("saved")
        yield "The run had checkpoints, and they are gone." if gone else "There is no checkpoint."
    # In this order, because a live run's history grows before its next checkpoint appears.
    position = newest_state(run, "step", "history_rows", "history_bytes").values()
    if position and history.lacks_rows(run.path, history.HistoryPosition(*position)):
        yield f"The run can resume, but rows are missing from {run.history.path}."


def _lines(verdicts: list[CheckpointHealth], aside: list[str]) -> Iterator[str]:
    for verdict in verdicts:
        yield f"{verdict.name}  {f'DAMAGED: {verdict.damage}' if verdict.damage else 'sound'}"
    for name in aside:
        yield f"{name}  set aside by an earlier launch, and not checked"
    sound = [verdict.name for verdict in verdicts if not verdict.damage]
    if len(sound) < len(verdicts):
        advice = f"The newest sound one is {sound[-1]}" if sound else "Bring one back from a backup"
        damaged = len(verdicts) - len(sound)
        yield f"Damaged: {damaged} of {counted(len(verdicts), 'checkpoint')}. {advice}."
    elif verdicts:
        yield f"No damage in {counted(len(verdicts), 'checkpoint')}."

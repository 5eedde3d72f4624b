"""`journal.json`: the decisions that a run obeys beside its script."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from treadle.errors import StorageError
from treadle.storage.checkpoint.reader import StoredCheckpoint
from treadle.storage.fs import file_io, files, untrusted
from treadle.storage.fs.locations import Location

NAME = "journal.json"
MOST_BYTES = 16 << 20

LAST_STEP = (1 << 62) - 1
_Step = Annotated[int, Meta(ge=0, le=LAST_STEP)]
_WHO = {
    "script": "the script",
    "command": "treadle send",
    "rewind": "treadle rewind",
    "rollback": "Rollback",
    "allow_changes": "allow_changes",
}


class _Decision(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind"):
    step: _Step
    """The first for which it holds."""
    by: str
    made: _Step = 0
    """The run's step when it was made. For a rollback, that of the alarm."""
    place: str = ""
    """Where the script made it, by which a later launch knows the same call."""
    reason: str = ""

    def describe(self) -> str:
        who = f" by {_WHO[self.by]}" if self.by in _WHO else ""
        return self._what() + who + (f": {self.reason}" if self.reason else "")

    def _what(self) -> str:
        raise NotImplementedError


class Skip(_Decision, tag="skip", frozen=True, kw_only=True):
    last: _Step

    def _what(self) -> str:
        return f"{named_steps(self.step, self.last).capitalize()} skipped"


class ScaleLr(_Decision, tag="scale_lr", frozen=True, kw_only=True):
    factor: Annotated[float, Meta(gt=0)]

    def _what(self) -> str:
        return f"From step {self.step:,}, the learning rate multiplied by {self.factor:g}"


class MicroBatchSize(_Decision, tag="micro_batch_size", frozen=True, kw_only=True):
    size: Annotated[int, Meta(gt=0, le=LAST_STEP)]
    data: str
    """The name of the source."""

    def _what(self) -> str:
        return f"From step {self.step:,}, {self.data!r} in micro-batches of {self.size:,}"


class SettingChange(_Decision, tag="change", frozen=True, kw_only=True):
    """What `allow_changes` took up. The `reason` says what it was."""

    name: str
    group: str
    values: tuple[Any, Any] | None = None
    """The old and the new one, if the learner can be given them while it runs."""

    def _what(self) -> str:
        return f"From step {self.step:,}, a change taken up"


class LossShift(_Decision, tag="loss_shift", frozen=True, kw_only=True):
    """The data got harder here, and the higher loss is no spike."""

    def _what(self) -> str:
        return f"From step {self.step:,}, a higher loss accepted"


Decision = Skip | ScaleLr | MicroBatchSize | SettingChange | LossShift


_RowsFile = Annotated[str, Meta(pattern=r"\Aafter-step-[0-9]+-[0-9a-f]+\.jsonl\Z")]


class Rewind(Struct, frozen=True, kw_only=True):
    """The last `treadle rewind`: what it takes to finish it, and to undo it."""

    number: _Step
    position: tuple[_Step, _Step | None, _Step, _Step | None]
    """The `HistoryPosition` that it goes back to."""
    old_rows: _RowsFile | None
    old_decisions: list[Decision]
    old_status: dict[str, Any]
    status: dict[str, Any]
    undoes: tuple[_Step, _RowsFile | None] | None
    """The number and the rows of the rewind that it undoes."""
    stage: Literal["setting aside", "bringing back", "done"]


class JournalFile(Struct, frozen=True, omit_defaults=True):
    decisions: list[Decision]
    rewind: Rewind | None = None


def named_steps(first: int, last: int) -> str:
    return f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"


def read(run: Location) -> JournalFile | None:
    """None if the run has none."""
    path = run / NAME
    if (size := file_io.size(path)) is None:
        return None
    try:
        if size > MOST_BYTES:
            raise ValueError(f"it is over the limit of {MOST_BYTES >> 20} MiB")
        return msgspec.convert(untrusted.loads(file_io.read(path) or b""), JournalFile)
    except ValueError as error:
        raise StorageError(
            f"{path} is not a run's journal: {error}. Repair it, or move it away to go on with "
            "the decisions that the newest checkpoint has."
        ) from None


def write(run: Location, journal: JournalFile) -> None:
    with files.explained(f"write to {run}"):
        text = json.dumps(msgspec.to_builtins(journal), indent=1)
        file_io.write(run / NAME, f"{text}\n".encode())


def read_journal(run: Location) -> list[Decision]:
    """A run's decisions, by step."""
    found = read(run)
    return sorted(found.decisions, key=lambda each: each.step) if found else []


def as_plain(decisions: Iterable[Decision]) -> list[dict[str, Any]]:
    """For other programs: each one's fields, and its `text`."""
    return [msgspec.to_builtins(each) | {"text": each.describe()} for each in decisions]


def as_field(decisions: Sequence[Decision]) -> dict[str, str]:
    """A checkpoint's copy, which serves when the checkpoint is taken out of its run."""
    return {"journal": json.dumps(msgspec.to_builtins(decisions))} if decisions else {}


def of_checkpoint(stored: StoredCheckpoint) -> list[Decision]:
    """Those that were known when it was saved."""
    with stored.explain_errors():
        text = stored.fields.get("journal", "[]")
        return msgspec.convert(untrusted.loads(text.encode()), list[Decision])


def with_skip(decisions: Iterable[Decision], skip: Skip) -> list[Decision]:
    """After skipping steps that were made. What handlers decided since, they will decide anew."""
    kept = [each for each in decisions if each.place not in IN_WORK or each.made < skip.step]
    return [*kept, skip]


IN_WORK = ("handler", "rows")
"""The places from which the script decides again whenever a step is done again."""

"""Where a run starts: its own directory, what `start_from` names, or nothing."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from treadle.core.distributed import Group
from treadle.data.source import Position
from treadle.engine import starting
from treadle.engine.contents import Contents
from treadle.engine.description import DATA
from treadle.engine.settings import Allowed, Change, changes, listed, names_to_allow
from treadle.engine.starting import StartFrom, Weights
from treadle.errors import UsageError
from treadle.learners.protocol import State
from treadle.storage.checkpoint.reader import StoredCheckpoint
from treadle.storage.fs import file_io
from treadle.storage.fs.locations import Location, as_location
from treadle.storage.rundir import discovery
from treadle.storage.rundir.directory import Rejected, RunDirectory


@dataclass(frozen=True)
class Restorer:
    """Loads the contents that a `Saver` saves."""

    directory: RunDirectory | None
    contents: Contents
    group: Group
    note: Callable[[str], None]
    allowed: Allowed
    seed_given: bool

    def restore(self, start_from: Any) -> bool:
        """Restore, and say whether it was from the run's own directory."""
        if not isinstance(start_from, Weights | None):
            start_from = as_location("start_from", start_from)
        if (directory := self.directory) is None:
            self._start(start_from)
            return False
        rejected: Rejected = []

        def open_directory() -> StoredCheckpoint | None:
            stack.enter_context(directory.locked())
            found, rejected[:] = directory.open()
            return found

        def go_back() -> None:
            if stored is None and file_io.exists(directory.history.path):
                self.note(f"{directory.path} has no checkpoint, so the run starts again.")
            directory.roll_back_to(stored, rejected)

        with ExitStack() as stack:
            if (stored := discovery.broadcast_checkpoint(open_directory, self.group)) is None:
                self._start(start_from)
            else:
                self._resume(stored, directory.path, start_from)
            directory.adopt(stored, self.contents.description.state_dict()["id"])
            # Only once every process has loaded is it certain that the run will go on, so only
            # then may what is stored change.
            self.group.gather(None)
            self.group.from_main(go_back)
        return stored is not None

    def _describe(self, stored: StoredCheckpoint | None, *, own: bool = False) -> list[Change]:
        """Describe this launch, and say how it differs from a stored one."""
        description, script = self.contents.description, self.contents.script
        if stored is None:
            description.take(wanted=self.directory is not None)
            description.check_same_everywhere(Position())
            return []
        fields = {name: stored.read(name) for name in ("settings", "launch")}
        # Only its generators are needed yet, and it may hold a whole teacher.
        inventory = stored.read("inventory", lazily=True)
        with stored.explain_errors():
            position, step = Position(**stored.read("progress")["position"]), stored.read("step")
            script.take_generators(inventory)
            if own and not self.seed_given:
                description.feed.context.seeds.value = fields["settings"]["data"]["seed"]
        if own:
            script.inventory.restore_initial_settings()
        description.take(wanted=True)
        description.check_same_everywhere(position)
        description.settings(position)  # What the data raises is no fault of the checkpoint's.
        with stored.explain_errors():
            return description.changes(fields, position, step)

    def _resume(self, stored: StoredCheckpoint, path: Location, start_from: StartFrom) -> None:
        contents, description = self.contents, self.contents.description
        found, launch = self._describe(stored, own=True), stored.read("launch")
        origin = self.group.from_main(lambda: starting.other_origin(launch, start_from))
        if origin is not None:
            was = launch.get("start_from", {}).get("name")
            text = f"start_from was {was!r} and is now {origin['name']!r}"
            found.append(Change("start_from", "", text))
        if refused := [each for each in found if not self.allowed(each.name, each.group)]:
            raise UsageError(
                f"The run in {path} cannot resume with other settings: {listed(refused)}. Put them "
                "back, or use a new directory. To go on in this one with the new values, pass "
                f"Run(allow_changes={names_to_allow(refused)})."
            )
        contents.load(stored)
        step = contents.progress.step
        with stored.explain_errors():
            description.take_up(launch, found, step)
            contents.gaps.load(launch, None if found else self._stored_state, own=True)
        contents.script.inventory.allow_changes(self.allowed)
        if origin is not None:
            description.record("start_from", origin)
        if any(each.group == DATA for each in found):
            contents.adopt_position()
        for name in [each.name for each in found if each.group == "valid"]:
            contents.validate_afresh(name)
        self.note(f"Resumed {path} at step {step:,}.")
        if found:
            self.note(f"From here on, as allow_changes permits: {listed(found)}.")
        with contents.learner.working():
            old, new = stored.read("environment"), description.environment()
        with stored.explain_errors():
            differences = listed(changes(old, new, ""))
        if differences:
            self.note(f"The bits may differ from an unbroken run's: {differences}.")

    def _stored_state(self) -> State:
        assert self.directory is not None
        path = self.directory.saved_path(self.contents.progress.step)
        assert path is not None
        return self.contents.learner_state(StoredCheckpoint(path))

    def _start(self, start_from: StartFrom) -> None:
        contents, learner = self.contents, self.contents.learner
        if start_from is None or isinstance(start_from, Weights):
            self._describe(None)
        if isinstance(start_from, Weights):
            learner.load_weights(
                discovery.read_weights(
                    start_from.path,
                    self.group,
                    lambda: learner.snapshot().weights,
                    lazily=learner.sharded,
                )
            )
            self.note(f"Starting from the weights of {start_from.path}.")
        elif start_from is not None:
            self._carry_on(stored := discovery.find_checkpoint(start_from, self.group))
            self.note(f"Carrying on from {stored.path} at step {contents.progress.step:,}.")
        if start_from is not None and self.directory is not None:
            origin = self.group.from_main(lambda: starting.origin(start_from))
            contents.description.record("start_from", origin)

    def _carry_on(self, stored: StoredCheckpoint) -> None:
        """Load another run's checkpoint, whose data and goal may have been others."""
        contents, found = self.contents, self._describe(stored)
        contents.load(stored)
        contents.script.inventory.allow_changes(lambda path: True)
        contents.progress.cut_short = None
        with stored.explain_errors():
            contents.gaps.load(stored.read("launch"), None, own=False)
        origin = contents.progress.origin
        # A stream is not sampled, so it may be another though nothing is found.
        contents.adopt_position()
        if not any(each.group == DATA for each in found):
            contents.progress.origin = origin
        contents.memory.start_afresh(
            contents.progress.step, contents.gaps.fits, differs=bool(found)
        )
        # A validation that was under way there may have been of other data.
        contents.parts["validation"].load_state_dict({"open": None})

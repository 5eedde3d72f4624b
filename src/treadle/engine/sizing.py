"""`micro_batch_size="auto"`: the sizes that were found, and what to do when memory runs out."""

import gc
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from treadle.core.distributed import Group
from treadle.engine.journal import Journal
from treadle.engine.session import Session
from treadle.errors import StepError, is_out_of_memory
from treadle.storage.fs import file_io
from treadle.storage.rundir.journal import MicroBatchSize

T = TypeVar("T")

_LEFT = re.compile(r"\.micro-batch-size-\d+\.json")
_MOST_BYTES = 1 << 12


@dataclass
class Sizer:
    """The journal has the sizes. A process that cannot write to it leaves a file for one that can.

    Every process must make the same calls, but for `give_up`.
    """

    journal: Journal
    session: Session
    _unrecorded: list[MicroBatchSize] | None = None
    """Those from outside the directory's lock, once the files have been read."""
    _files: list[str] = field(default_factory=list)

    def size(self, data: str, step: int) -> int | None:
        """The most that a micro-batch of that source may hold, if there is a limit yet."""
        if self._unrecorded is None:
            self._unrecorded = self.session.group.from_main(self._read_left)
        if self._unrecorded and self._can_record():
            self._record(self._unrecorded)
        own = [each.size for each in self._unrecorded if each.data == data and each.step <= step]
        return min(filter(None, [*own, self.journal.micro_batch_size(data, step)]), default=None)

    def keep(self, data: str, step: int, size: int) -> None:
        """Record a size with which the work has succeeded."""
        decision = self._decision(data, step, size)
        if self.session.active:
            self.journal.record(decision)
        else:
            self._unrecorded = [*(self._unrecorded or ()), decision]
        self.session.sinks.note(f"{decision.describe()}.")

    def give_up(self, data: str, step: int, size: int | None, error: BaseException) -> StepError:
        """The error for work that cannot be done again here. `size` is the next to try, if any."""
        group, directory = self.session.group, self.session.directory
        who = f"Process {group.rank}" if group.size > 1 else "The run"
        problem = f"{who} ran out of memory on {data!r} at step {step:,}"
        cause = f"It said: {error.__cause__ or error}"
        if size is None:
            return StepError(
                f"{problem}, with micro-batches of one sample. Use shorter samples, a smaller "
                f"model, a lower precision or activation checkpointing. {cause}"
            )
        problem += ", and cannot do that work again in this launch"
        if directory is None:
            return StepError(
                f"{problem}. Pass Run(directory=), so that the next launch knows to try "
                f"micro-batches of {size:,}, or choose a smaller size yourself. {cause}"
            )
        decision = self._decision(data, step, size)
        if group.rank == 0 and self._can_record():
            self.journal.record(decision)
        else:
            # The main process may be waiting in a collective, and will never hear of this.
            name = f".micro-batch-size-{group.rank}.json"
            file_io.write(directory.path / name, msgspec.json.encode(decision))
        return StepError(
            f"{problem}. Run the same command again, as torchrun --max-restarts does: it will use "
            f"micro-batches of {size:,} from there on. {cause}"
        )

    def _decision(self, data: str, step: int, size: int) -> MicroBatchSize:
        made, reason = self.session.state.step, "memory ran out"
        return MicroBatchSize(step=step, size=size, data=data, by="auto", made=made, reason=reason)

    def _can_record(self) -> bool:
        return self.session.active and not self.session.state.on_trial

    def _read_left(self) -> list[MicroBatchSize]:
        found, directory = [], self.session.directory
        if directory is not None:
            self._files = [*file_io.file_sizes(directory.path, _LEFT)]
            for name in self._files:
                # Without it the memory runs out once more, and it is written anew.
                with suppress(ValueError):
                    content = file_io.read(directory.path / name, first=_MOST_BYTES) or b""
                    found.append(msgspec.json.decode(content, type=MicroBatchSize))
        return found

    def _record(self, decisions: list[MicroBatchSize]) -> None:
        for each in sorted(decisions, key=lambda each: (each.step, each.size)):
            known = self.journal.micro_batch_size(each.data, each.step)
            if known is None or each.size < known:
                self.journal.record(each)
        decisions.clear()
        while self._files and self.session.directory is not None:
            file_io.delete(self.session.directory.path / self._files.pop())


@dataclass
class PassGuard:
    """Lets a process that ran out of memory in a validation go on to where all can hear of it.

    Only then is it `agreed`. Unless the guard is `active`, the error is raised where it arises.
    """

    group: Group
    active: bool
    agreed: bool = False
    smaller: int | None = None
    """The size to try next, given the batches so far."""
    _failure: str | None = None

    def note(self, smaller: int | None) -> None:
        self.smaller = max(filter(None, (self.smaller, smaller)), default=None)

    def attempt(self, work: Callable[[], list[T]]) -> list[T]:
        try:
            return work() if self._failure is None else []
        except Exception as error:
            if not (self.active and is_out_of_memory(error)):
                raise
            self._failure = f"{error} (on process {self.group.rank})"
        gc.collect()
        return []

    def check(self) -> None:
        """Every process must call it."""
        if self.active and (failure := next(filter(None, self.group.gather(self._failure)), None)):
            self.agreed = True
            raise MemoryError(failure)

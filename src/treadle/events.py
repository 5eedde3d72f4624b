"""Events, their handlers and their filters."""

import difflib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.arguments import check_callable, optional_whole_number
from treadle.errors import UsageError

BUILT_IN = ("start", "epoch_start", "step", "epoch", "validation", "checkpoint", "end")

_OTHER_NAMES = {
    "begin": "start", "started": "start", "train_start": "start", "fit_start": "start",
    "epoch_begin": "epoch_start", "epoch_started": "epoch_start",
    "iteration": "step", "iteration_completed": "step", "step_end": "step", "batch_end": "step",
    "epoch_end": "epoch", "epoch_completed": "epoch",
    "valid": "validation", "validate": "validation", "validation_end": "validation",
    "completed": "end", "train_end": "end", "fit_end": "end",
}  # fmt: skip

Handler = Callable[[Any], object]


@dataclass(frozen=True)
class Filter:
    """Which occurrences of an event a handler wants, counted from 1."""

    every: int | None = None
    once: int | None = None
    after: int | None = None
    before: int | None = None

    def __post_init__(self) -> None:
        for name in ("every", "once", "after", "before"):
            optional_whole_number(name, getattr(self, name), least=0 if name == "after" else 1)

    def passes(self, count: int) -> bool:
        return (
            (self.every is None or count % self.every == 0)
            and (self.once is None or count == self.once)
            and (self.after is None or count > self.after)
            and (self.before is None or count < self.before)
        )


@dataclass(frozen=True, eq=False)
class _Entry:
    handler: Handler
    filter: Filter
    when: Handler | None


class Events:
    """Calls handlers, and remembers those that it still owes a call.

    A handler may save a checkpoint. The calls owed at that moment are saved too, and made on
    resuming, so that none is skipped.
    """

    def __init__(self, subject: Any, prepare: Callable[[str, int], None]) -> None:
        self._subject = subject
        self._prepare = prepare
        self._entries: dict[str, list[_Entry]] = {}
        self._owed: list[list[Any]] = []
        self.counts: Counter[str] = Counter()

    def add(
        self, names: Sequence[str], handler: Handler, wanted: Filter, when: Handler | None
    ) -> None:
        check_callable(handler, 1, "A handler takes the run: def handler(run): ...")
        if when is not None:
            check_callable(when, 1, "when= takes the run: when=lambda run: ...")
        for name in dict.fromkeys(names):
            self._entries[name] = [*self._entries.get(name, []), _Entry(handler, wanted, when)]

    def remove(self, handler: Handler) -> None:
        kept = {
            name: [entry for entry in entries if entry.handler != handler]
            for name, entries in self._entries.items()
        }
        if kept == self._entries:
            raise UsageError(
                f"{handler!r} is not a handler of this run. Pass what run.on was given."
            )
        self._entries = kept

    def has_handlers(self, name: str) -> bool:
        return bool(self._entries.get(name))

    def filters(self, name: str) -> list[Filter]:
        return [entry.filter for entry in self._entries.get(name, ())]

    def count(self, name: str) -> int:
        """Count an occurrence, and return its number."""
        self.counts[name] += 1
        return self.counts[name]

    def emit(self, name: str) -> None:
        self.fire([(name, self.count(name))])

    def fire(self, occurrences: Sequence[tuple[str, int]]) -> None:
        """Call the handlers of each (name, number) in turn."""
        depth = len(self._owed)
        self._owed += [[name, count, 0] for name, count in reversed(occurrences)]
        self.pay(depth)

    def pay(self, depth: int = 0) -> None:
        """Make the calls that are owed."""
        while len(self._owed) > depth:
            debt = self._owed[-1]
            name, count, done = debt
            for entry in self._entries.get(name, ())[done:]:
                debt[2] += 1
                if not entry.filter.passes(count) or entry not in self._entries[name]:
                    continue
                # For each handler, so that adding one changes no other's random numbers.
                self._prepare(name, count)
                if entry.when is None or entry.when(self._subject):
                    entry.handler(self._subject)
            self._owed.pop()

    def state_dict(self) -> dict[str, Any]:
        return {"counts": dict(self.counts), "owed": self._owed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = Counter(state["counts"])
        self._owed = state["owed"]


def check_name(name: Any) -> None:
    """Refuse a name that is most likely a slip for a built-in event."""
    if not isinstance(name, str) or not name:
        raise UsageError(f'Name an event, as in @run.on("step"). Got {name!r}.')
    if name in BUILT_IN:
        return
    plain = name.strip().lower().replace("-", "_").replace(" ", "_").removeprefix("on_")
    near = difflib.get_close_matches(plain, BUILT_IN, n=1, cutoff=0.8)
    near = [known for known in near if abs(len(known) - len(plain)) <= 1]
    near += [known for known in BUILT_IN if sorted(known) == sorted(plain)]
    if meant := _OTHER_NAMES.get(plain) or next(iter(near), None):
        raise UsageError(
            f"There is no event {name!r}. Did you mean {meant!r}? The built-in events are "
            f"{', '.join(BUILT_IN)}. Give an event of your own a name less like them."
        )

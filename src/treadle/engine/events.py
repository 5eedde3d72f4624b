"""Events, their handlers and their filters."""

import contextlib
import difflib
import functools
import hashlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass
from pathlib import PurePath
from typing import Any

from treadle.core.arguments import check_callable, optional_whole_number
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

Key = list[str]
"""How a later launch finds a handler: its name, a digest of its code, and one of its values."""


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
    key: Key


@dataclass
class _Pending:
    """An occurrence of an event whose handlers have not all been called. Stored in this order."""

    name: str
    count: int
    done: int = 0
    handlers: list[Key] | None = None
    """Those that it had when its turn came, of which the first `done` have been called."""


class Events:
    """Calls handlers, and remembers the calls that are pending.

    A handler may save a checkpoint. The calls pending at that moment are saved too, by the
    handlers' names, and made on resuming, so that none is skipped or repeated.
    """

    def __init__(
        self,
        subject: Any,
        prepare: Callable[[str, int], None],
        around: Callable[[str], contextlib.AbstractContextManager[None]],
    ) -> None:
        """`prepare` is called before each handler, and `around` is entered for each occurrence."""
        self._around = around
        self._subject = subject
        self._prepare = prepare
        self._entries: dict[str, list[_Entry]] = {}
        self._pending: list[_Pending] = []
        self.counts: Counter[str] = Counter()

    def add(
        self, names: Sequence[str], handler: Handler, wanted: Filter, when: Handler | None
    ) -> None:
        check_callable(handler, 1, "A handler takes the run: def handler(run): ...")
        if when is not None:
            check_callable(when, 1, "when= takes the run: when=lambda run: ...")
        entry = _Entry(handler, wanted, when, _key(handler, wanted, when))
        for name in dict.fromkeys(names):
            self._entries[name] = [*self._entries.get(name, []), entry]

    def handlers(self) -> dict[str, Handler]:
        """Each once, under a name that another launch gives it too."""
        found: dict[str, Handler] = {}
        for entry in (entry for entries in self._entries.values() for entry in entries):
            if not any(entry.handler is each for each in found.values()):
                name = f"handler {entry.key[0]}"
                found[name if name not in found else f"{name} {entry.key[1]}{entry.key[2]}"] = (
                    entry.handler
                )
        return found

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

    def is_firing(self) -> bool:
        return bool(self._pending)

    def has_pending_calls(self) -> bool:
        """Whether a resume from here would begin by calling a handler."""
        return any(
            each.passes(pending.count)
            for pending in self._pending
            for each in self.filters(pending.name)[pending.done :]
        )

    def count(self, name: str) -> int:
        """Count an occurrence, and return its number."""
        self.counts[name] += 1
        return self.counts[name]

    def emit(self, name: str) -> None:
        self.fire([(name, self.count(name))])

    def fire(self, occurrences: Sequence[tuple[str, int]]) -> None:
        """Call the handlers of each (name, number) in turn."""
        depth = len(self._pending)
        self._pending += [_Pending(name, count) for name, count in reversed(occurrences)]
        self.pay(depth)

    def pay(self, depth: int = 0) -> None:
        """Make the calls that are pending."""
        while len(self._pending) > depth:
            pending = self._pending[-1]
            name, count = pending.name, pending.count
            present = self._entries.get(name, [])
            entries: Sequence[_Entry | None] = present
            if pending.handlers is None:
                pending.handlers = [entry.key for entry in present]
            else:
                entries = _matched(pending.handlers, present)
            with self._around(name):
                for entry in entries[pending.done :]:
                    pending.done += 1
                    if not (entry and entry.filter.passes(count) and entry in self._entries[name]):
                        continue
                    # For each handler, so that adding one changes no other's random numbers.
                    self._prepare(name, count)
                    if entry.when is None or entry.when(self._subject):
                        entry.handler(self._subject)
            self._pending.pop()

    def state_dict(self) -> dict[str, Any]:
        return {"counts": dict(self.counts), "pending": [[*astuple(p)] for p in self._pending]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.counts = Counter(state["counts"])
        self._pending = [_Pending(*each) for each in state["pending"]]


def _matched(keys: Sequence[Key], entries: Sequence[_Entry]) -> list[_Entry | None]:
    """For each key, the entry that is its handler now, or None if that is gone.

    Handlers of one name, such as lambdas, are told apart by their code, then by their values, and
    last by their order.
    """
    now = [entry.key for entry in entries]
    # An unchanged script's values may depend on where it resumed, and so pass for each other's.
    if [key[:2] for key in now] == [key[:2] for key in keys] and sorted(now) != sorted(keys):
        return list(entries)
    found: dict[int, _Entry] = {}
    for length in (3, 2, 1):
        for place, key in enumerate(keys):
            for entry in entries:
                if entry.key[:length] == key[:length] and entry not in found.values():
                    found.setdefault(place, entry)
    return [found.get(place) for place in range(len(keys))]


def _key(handler: Handler, wanted: Filter, when: Handler | None) -> Key:
    name, code, values = _traits(handler)
    values = [values, astuple(wanted), when is not None and _traits(when)]
    return [name, *(hashlib.sha256(repr(each).encode()).hexdigest()[:8] for each in (code, values))]


def _traits(handler: Any) -> tuple[str, list[Any], list[Any]]:
    """A callable's name, what its code says, and the plain values that it was made with."""
    if isinstance(handler, functools.partial):
        name, code, values = _traits(handler.func)
        return name, code, values + _plain([*handler.args, *handler.keywords.values()])
    function = handler if inspect.isroutine(handler) else type(handler).__call__
    owner = handler.__self__ if inspect.ismethod(handler) else handler
    code, held = [], [*getattr(owner, "__dict__", {}).values()]
    if inspect.isfunction(function := getattr(function, "__func__", function)):
        own = function.__code__
        code = [own.co_code, own.co_names, own.co_freevars, _plain(own.co_consts)]
        held += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                held.append(cell.cell_contents)
    return _name(handler), code, _plain(held)


def _name(handler: Any) -> str:
    """Without the function around it, so that moving a handler does not rename it."""
    name: str = getattr(handler, "__qualname__", type(handler).__qualname__)
    return name.rpartition("<locals>.")[2]


def _plain(values: Iterable[Any]) -> list[Any]:
    """Those that read the same in every process, with functions by name."""
    named = (_name(value) if inspect.isroutine(value) else value for value in values)
    return [value for value in named if isinstance(value, int | float | str | PurePath)]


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

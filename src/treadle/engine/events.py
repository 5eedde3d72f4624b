"""The one dispatcher, for handlers and callbacks."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import astuple, dataclass
from pathlib import PurePath
from typing import Any

from treadle.core.arguments import check_callable, optional_whole_number
from treadle.core.bytecode import closure
from treadle.core.distributed import Group, post_flags
from treadle.core.seeds import Seeds, generators_kept
from treadle.engine.callback import (
    BUILT_IN,
    BuiltinCallback,
    Callback,
    has_state,
    is_synchronous,
    methods_of,
)
from treadle.engine.recorder import Recorder
from treadle.engine.state import HandlerKey, PendingEvent, Row, RunState
from treadle.errors import UsageError

Handler = Callable[..., object]
Occurrence = tuple[str, int]
"""An event's name, and the number that its filters see."""

_IN_LOOP = ("epoch_start", "before_step", "step", "epoch")
_firing_in_loop: ContextVar["Events | None"] = ContextVar("treadle_firing_in_loop", default=None)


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
class _Subscription:
    handler: Handler
    filter: Filter
    when: Handler | None
    key: HandlerKey
    synchronous: bool = True
    callback: Callback | None = None


class Events:
    """Calls handlers, and keeps in the run's state which calls are pending.

    A handler may save a checkpoint. The calls pending at that moment are saved too, by the
    handlers' names, and made on resuming, so that none is skipped or repeated.
    """

    def __init__(
        self, run: Any, state: RunState, seeds: Seeds, recorder: Recorder, group: Group
    ) -> None:
        """`run` is only handed to the handlers."""
        self._run, self._state, self._seeds = run, state, seeds
        self._recorder, self._group = recorder, group
        self._subscriptions: dict[str, list[_Subscription]] = {}
        self._builtins: dict[str, list[Handler]] = {}
        self._callbacks: list[Callback] = []
        self._captures: dict[str, Callable[[], AbstractContextManager[None]]] = {}
        self._synchronous: dict[str, list[Filter]] = {}
        """For each event of the loop, the filters for which all processes must meet."""
        self._shared: dict[str, list[Filter]] | None = None
        self._have_met = self.in_rows = False
        recorder.on_flush = self._fire_rows

    def capture_with(self, name: str, capture: Callable[[], AbstractContextManager[None]]) -> None:
        """Have `capture` take what this event's handlers log, in place of the recorder."""
        self._captures[name] = capture

    def add_handler(
        self, names: Sequence[str], handler: Handler, wanted: Filter, when: Handler | None
    ) -> None:
        for name in names:
            _check_handler(name, handler, when)
        subscription = _Subscription(handler, wanted, when, _key(handler, wanted, when))
        for name in dict.fromkeys(names):
            self._subscribe(name, subscription)

    def add_callback(
        self,
        callback: Callback,
        name: str,
        wanted: Filter,
        when: Handler | None,
        track: Callable[[str, Any], object],
    ) -> None:
        """`track` gets a callback that has a state. If anything is refused, nothing is added."""
        methods = methods_of(callback)
        for event, method in methods.items():
            _check_handler(event, method, when)
        if not isinstance(name, str) or not name:
            raise UsageError(f'Name a callback as in run.add(callback, name="ema"). Got {name!r}.')
        if self._has_callback(callback):
            raise UsageError(f"This {type(callback).__name__} has been added already.")
        if isinstance(callback, BuiltinCallback) and (wanted, when) != (Filter(), None):
            raise UsageError(f"{name} takes no filters. Choose its steps when you make it.")
        if has_state(callback):
            track(name, callback)
        self._callbacks.append(callback)
        for event, method in methods.items():
            if isinstance(callback, BuiltinCallback):
                self._builtins[event] = [*self._builtins.get(event, []), method]
                continue
            key = [f"{name}.on_{event}", *_key(method, wanted, when)[1:]]
            synchronous = is_synchronous(callback, method, when)
            self._subscribe(event, _Subscription(method, wanted, when, key, synchronous, callback))

    def _subscribe(self, name: str, subscription: _Subscription) -> None:
        # A new list, since a handler may be going through the old one.
        self._subscriptions[name] = [*self._subscriptions.get(name, []), subscription]

    def _has_callback(self, callback: Callback) -> bool:
        return any(each is callback for each in self._callbacks)

    def remove(self, given: Any) -> None:
        """Take out a handler, or all of a callback's."""
        kept = {
            name: [each for each in own if each.handler != given and each.callback is not given]
            for name, own in self._subscriptions.items()
        }
        if kept == self._subscriptions and not self._has_callback(given):
            raise UsageError(
                f"{given!r} is not a handler of this run. Pass what run.on or run.add was given."
            )
        self._subscriptions = kept
        self._callbacks = [each for each in self._callbacks if each is not given]
        if isinstance(given, BuiltinCallback):
            given.on_exit(self._run)
            for name, method in methods_of(given).items():
                self._builtins[name] = [each for each in self._builtins[name] if each != method]

    def handlers(self) -> dict[str, Handler]:
        """The script's, each once, under a name that another launch gives it too."""
        found: dict[str, Handler] = {}
        for each in (each for own in self._subscriptions.values() for each in own):
            if not any(each.handler is other for other in found.values()):
                name = f"handler {each.key[0]}"
                name = name if name not in found else f"{name} {each.key[1]}{each.key[2]}"
                found[name] = each.handler
        return found

    def has_handlers(self, name: str) -> bool:
        """Whether this process has any, or must meet another for the sake of that one's."""
        return bool(self._subscriptions.get(name) or self._synchronous.get(name))

    def filters(self, name: str) -> list[Filter]:
        return [each.filter for each in self._subscriptions.get(name, ())]

    def has_pending_calls(self) -> bool:
        """Whether a resume from here would begin by calling a handler."""
        return any(
            each.passes(pending.count)
            for pending in self._state.pending_events
            for each in self.filters(pending.name)[pending.done :]
        )

    def count(self, name: str) -> int:
        """Count an occurrence, and return its number."""
        self._state.event_counts[name] += 1
        return self._state.event_counts[name]

    def is_first(self, name: str, number: int) -> bool:
        """Count a `before_` event, unless it came at this step, before an attempt that failed."""
        counts, step = self._state.event_counts, self._state.step
        is_again = (counts[name], counts[f"{name} at step"]) == (number, step)
        counts[name], counts[f"{name} at step"] = number, step
        return not is_again

    def emit(self, name: str) -> None:
        if name in ("start", "end"):
            self.notify(name)
        self.fire([(name, self.count(name))])

    def notify(self, name: str) -> None:
        """Call the built-in callbacks."""
        for method in self._builtins.get(name, ()):
            method(self._run)

    def fire_before(self, name: str) -> None:
        before, number = f"before_{name}", self._state.event_counts[name] + 1
        if self.has_handlers(before) and self.is_first(before, number):
            self.fire([(before, number)])

    def fire(self, occurrences: Sequence[Occurrence]) -> None:
        """Call the handlers of each in turn."""
        pending = self._state.pending_events
        depth = len(pending)
        pending += [PendingEvent(name, count) for name, count in reversed(occurrences)]
        self.call_pending(depth)

    def call_pending(self, depth: int = 0) -> None:
        while len(self._state.pending_events) > depth:
            pending = self._state.pending_events[-1]
            name, count = pending.name, pending.count
            present = self._subscriptions.get(name, [])
            turns: Sequence[_Subscription | None] = present
            if pending.handlers is None:
                pending.handlers = [each.key for each in present]
            else:
                turns = _matched(pending.handlers, present)
            with self._around(name):
                for each in turns[pending.done :]:
                    pending.done += 1
                    if each and each.filter.passes(count) and each in self._subscriptions[name]:
                        self._call(each, name, count)
            self._state.pending_events.pop()

    def _fire_rows(self, rows: Sequence[Row]) -> None:
        """No handler of `rows` can save, so its calls are never pending."""
        for method in self._builtins.get("rows", ()):
            method(self._run, rows)
        for each in self._subscriptions.get("rows", ()):
            if wanted := [dict(row) for row in rows if each.filter.passes(row["step"])]:
                self.in_rows = True
                try:
                    with generators_kept(), self._around("rows"):
                        self._call(each, "rows", wanted[-1]["step"], wanted)
                finally:
                    self.in_rows = False

    def check_outside_rows(self) -> None:
        if self.in_rows:
            raise UsageError(
                "A handler of rows cannot train, validate or save, since when it is called depends "
                "on the clock. Have it set a flag, and act on that in a handler of step."
            )

    @contextmanager
    def _around(self, name: str) -> Iterator[None]:
        capture = self._captures.get(name)
        try:
            with self._recorder.capturing(name) if capture is None else capture():
                yield
        except BaseException:
            # Whatever emits a user's own event may well catch its errors.
            if name in BUILT_IN:
                self._state.inconsistent = f"a handler of the event {name!r} raised an error"
            raise

    def _call(self, subscription: _Subscription, name: str, count: int, *more: Any) -> None:
        # Seeded for each handler, so that adding one changes no other's random numbers. A user's
        # own event belongs to whatever emits it, and launches are no part of the result.
        if name in BUILT_IN:
            self._seeds.apply(f"event/{name}", 0 if name in ("start", "end") else count)
        with self._recorder.timing_handler(name) if name in BUILT_IN else nullcontext():
            if subscription.when is None or subscription.when(self._run):
                subscription.handler(self._run, *more)

    def fire_in_loop(self, occurrences: Sequence[Occurrence]) -> bool:
        """Say whether the processes met, so that what the handlers ask can hold from this step.

        Merging metrics takes all processes, and a handler may read them on one only. So on
        several, they are merged ahead of any process's synchronous handler.
        """
        if self._group.size == 1:
            self.fire(occurrences)
            return True
        filters = self._synchronous
        self._have_met = any(f.passes(count) for name, count in occurrences for f in filters[name])
        if self._have_met:
            self._recorder.sync()
        token = _firing_in_loop.set(self)
        try:
            self.fire(occurrences)
        finally:
            _firing_in_loop.reset(token)
        if self._have_met:
            self.share_filters()
        return self._have_met

    def share_filters(self) -> None:
        """Learn for which of the loop's events any process has a synchronous handler."""
        own = {
            name: [each.filter for each in self._subscriptions.get(name, ()) if each.synchronous]
            for name in _IN_LOOP
        }
        if self._group.size == 1:
            self._synchronous = {name: [] for name in own}
        elif post_flags(self._group, int(own != self._shared))():
            everyone, self._shared = self._group.gather(own), own
            self._synchronous = {n: [*{f for each in everyone for f in each[n]}] for n in own}

    def note_meeting(self) -> None:
        """A handler has begun work in which all processes take part."""
        self._have_met = True

    def check_met(self, what: str) -> None:
        """Refuse `what` where it would be stale or late, and so depend on the process count."""
        if _firing_in_loop.get() is self and not self._have_met:
            raise UsageError(
                f"A callback used {what}, for which all processes must meet, and its code did not "
                "show that. Set `synchronous = True` in its class."
            )


def _check_handler(event: str, handler: Handler, when: Handler | None) -> None:
    if event == "rows":
        check_callable(handler, 2, "A handler of rows takes both: def handler(run, rows): ...")
    else:
        check_callable(handler, 1, "A handler takes the run: def handler(run): ...")
    if when is not None:
        check_callable(when, 1, "when= takes the run: when=lambda run: ...")


def _matched(
    keys: Sequence[HandlerKey], present: Sequence[_Subscription]
) -> list[_Subscription | None]:
    """For each key, the subscription that is its handler now, or None if that is gone.

    Handlers of one name, such as lambdas, are told apart by their code, then by their values, and
    last by their order.
    """
    now = [each.key for each in present]
    # An unchanged script's values may depend on where it resumed, and so pass for each other's.
    if [key[:2] for key in now] == [key[:2] for key in keys] and sorted(now) != sorted(keys):
        return list(present)
    found: dict[int, _Subscription] = {}
    for length in (3, 2, 1):
        for place, key in enumerate(keys):
            for each in present:
                if each.key[:length] == key[:length] and each not in found.values():
                    found.setdefault(place, each)
    return [found.get(place) for place in range(len(keys))]


def _key(handler: Handler, wanted: Filter, when: Handler | None) -> HandlerKey:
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
        held += [value for _, value, _ in closure(function)]
    return _name(handler), code, _plain(held)


def _name(handler: Any) -> str:
    """Without the function around it, so that moving a handler does not rename it."""
    name: str = getattr(handler, "__qualname__", type(handler).__qualname__)
    return name.rpartition("<locals>.")[2]


def _plain(values: Iterable[Any]) -> list[Any]:
    """Those that read the same in every process, with functions by name."""
    named = (_name(value) if inspect.isroutine(value) else value for value in values)
    return [value for value in named if isinstance(value, int | float | str | PurePath)]

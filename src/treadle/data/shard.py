"""Opening a stream's shard: at the start of an epoch, or at a saved state."""

import copy
import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from typing import Any

from treadle.core.generators import generators_in
from treadle.core.holders import is_stateful
from treadle.core.walk import is_ours, is_users, walk
from treadle.data import hugging_face
from treadle.data.opened import Opened, used_up
from treadle.data.samples import is_indexed
from treadle.errors import UsageError, warn


class Shard:
    """An iterable, or a function of the epoch that gives one. Make it with `shard_of`."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._rewinds = _keeps_state(given) and not hugging_face.is_iterable_dataset(given)
        self._first_state = copy.deepcopy(given.state_dict()) if self._rewinds else None
        if self._rewinds:
            _warn_of_repeated_order(given)
        self._claimed = False
        own = is_users(type(given)) and not _keeps_state(given)
        self.settable = given if own else None
        """The object, if a handler may set its attributes and it has no state to hold them."""
        self._attributes = _attributes(given) if own else {}
        self._latest: Opened | None = None
        self.sized = isinstance(given, Sized)
        self.is_iterator = isinstance(given, Iterator) and not _keeps_state(given)
        """Whether reading the shard may use it up."""
        self.reader: object = None
        """Whoever opened the shard last."""
        found = (
            () if isinstance(given, list | tuple) else walk({"": given}, streams=True, most=2000)
        )
        self.generators = {each.path: (id(each.value), made) for each, made in generators_in(found)}
        self.first_states = {path: made.get() for path, (_, made) in self.generators.items()}

    @contextmanager
    def drawing(self, states: dict[str, Any]) -> Iterator[None]:
        """Give the shard's generators these states inside the block, and update them after it.

        They are never seeded by position: one that is only copied may decide a split of the data.
        """
        held = [(path, made, made.get()) for path, (_, made) in self.generators.items()]
        for path, generator, _ in held:
            generator.set(states[path])
        try:
            yield
        finally:
            for path, generator, before in held:
                states[path] = generator.get()
                generator.set(before)

    def follows_the_run(self) -> bool:
        """Whether it can reach the run or a model, or was changed, and so may give other items."""
        now = _attributes(self._given)
        if self.settable is not None and any(
            v is not self._attributes.get(k) for k, v in now.items()
        ):
            return True
        found = (each.value for each in walk({"": self._given}, streams=True, most=2000))
        return any(v is not self._given and (is_ours(v) or is_stateful(v)) for v in found)

    def claim(self) -> None:
        """Announce a pass. Called on the loop's process, as a worker uses up only a copy."""
        # A class written in Python may start afresh in `__iter__`, which only opening it shows.
        if self._claimed and self.is_iterator and not inspect.ismethod(self._given.__iter__):
            raise used_up(self._given)
        self._claimed = True

    def open(self, epoch: int, state: Any) -> Opened:
        """Start the epoch, or go on from `state` if that is not None."""
        self.rewind()
        iterable = self._given if _is_iterable(self._given) else self._called(epoch)
        trusted, replays = True, False
        if hugging_face.is_iterable_dataset(iterable):
            iterable = hugging_face.private_copy(iterable)
            trusted = not hugging_face.state_loses_samples(iterable)
            replays = hugging_face.state_replays(iterable)
        if callable(getattr(iterable, "set_epoch", None)):
            iterable.set_epoch(epoch)
        if trusted and _keeps_state(iterable):
            _load(iterable, state)
            iterator = iter(iterable)
            if iterator is iterable:
                # Its `__iter__` may have started afresh.
                _load(iterable, state)
            return Opened(iterator, iterable, iterable is self._given, replays)
        before = _attributes(iterable)
        iterator = iter(iterable)
        if _keeps_state(iterator):
            _load(iterator, state)
            return Opened(iterator, iterator, iterator is self._given)
        if state is not None:
            raise UsageError(
                f"The checkpoint holds a shard's state, and this {type(iterable).__name__} cannot "
                "load one. Pass the data that the run had, or start from treadle.weights(...)."
            )
        opened = Opened(iterator, None, iterator is self._given)
        if iterator is iterable:
            self._check_afresh(opened, before)
            self._latest = opened
        return opened

    def _check_afresh(self, opened: Opened, before: dict[str, Any]) -> None:
        """An iterator that comes a second time must show that it has started afresh.

        If it had ended, it must have items again. If not, `__iter__` must have set an attribute
        to something other than it was `before`.
        """
        last, iterator = self._latest, opened.iterator
        if last is not None and last.iterator is iterator:
            moved = any(v is not before.get(name) for name, v in _attributes(iterator).items())
            if not (last.ended or moved):
                raise used_up(iterator)
            opened.owes_items = last.gave_items or last.owes_items

    def rewind(self) -> None:
        """Put back the state that the iterable came with, so that no pass depends on another."""
        if self._rewinds:
            _load(self._given, self._first_state)

    def _called(self, epoch: int) -> Any:
        iterable = self._given(epoch)
        if not _is_iterable(iterable):
            raise UsageError(
                f"A shard's function returned a {type(iterable).__name__}. It must return an "
                "iterable of the epoch's samples, or yield them."
            )
        return iterable


_shards: "weakref.WeakValueDictionary[int, Shard]" = weakref.WeakValueDictionary()


def shard_of(given: Any) -> Shard:
    """The one `Shard` of an object, so that streams that share it know of each other."""
    if not (_is_iterable(given) or callable(given)):
        advice = " If these are splits, pass one of them." if isinstance(given, Mapping) else ""
        raise UsageError(
            "A shard must be an iterable of samples or a function epoch -> iterator, not a "
            f"{type(given).__name__}. Write treadle.Stream(samples, batch_size=32).{advice}"
        )
    return _shards.get(id(given)) or _shards.setdefault(id(given), Shard(given))


def _is_iterable(value: Any) -> bool:
    if isinstance(value, str | bytes | Mapping | type):
        return False
    return isinstance(value, Iterable) or is_indexed(value)


def _keeps_state(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return _is_iterable(value) and all(map(callable, methods))


def _load(keeper: Any, state: Any) -> None:
    if state is not None:
        keeper.load_state_dict(copy.deepcopy(state))


def _attributes(value: Any) -> dict[str, Any]:
    return dict(getattr(value, "__dict__", {}))


def _warn_of_repeated_order(given: Any) -> None:
    """As with a `StatefulDataLoader`, whose state holds its sampler's generator."""
    sampler = type(getattr(given, "sampler", None)).__name__
    if "Random" in sampler and not hasattr(given, "set_epoch"):
        kind = type(given).__name__
        warn(
            "same-order",
            f"The {kind} starts every epoch from the state that it has now, so its {sampler} "
            f"gives the same order each time. "
            f"Write treadle.Stream(lambda epoch: {kind}(...), ...).",
        )

"""Opening a stream's shard: at the start of an epoch, or at a saved state."""

import contextlib
import copy
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from treadle.data import hugging_face
from treadle.data.samples import is_indexed
from treadle.errors import UsageError

REUSE = (
    "To read it again, for another epoch, validation or Run, pass a function that makes a new "
    "iterator each time, as in treadle.Stream(lambda epoch: read_samples(), batch_size=32)."
)


@dataclass(frozen=True)
class Opened:
    """An iterator, and the object with its `state_dict` if there is one.

    `shared` says that opening the shard again moves this iterator too.
    """

    iterator: Iterator[Any]
    keeper: Any
    shared: bool

    def take(self, count: int) -> list[Any]:
        # `islice` would call `__iter__` again, and some iterators start afresh there.
        items = []
        with contextlib.suppress(StopIteration):
            for _ in range(count):
                items.append(next(self.iterator))
        return items

    def state(self) -> Any:
        return None if self.keeper is None else copy.deepcopy(self.keeper.state_dict())


class Shard:
    """An iterable, or a function of the epoch that gives one. Make it with `shard_of`."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self._rewinds = _keeps_state(given) and not hugging_face.is_iterable_dataset(given)
        self._first_state = copy.deepcopy(given.state_dict()) if self._rewinds else None
        self._claimed = False
        self._latest: Any = None
        self.one_shot = _is_one_shot(given)
        self.reader: object = None
        """Whoever opened the shard last."""

    def claim(self) -> None:
        """Announce a pass. Called on the loop's process, as a worker uses up only a copy."""
        if self.one_shot and self._claimed:
            raise _used_up(self._given)
        self._claimed = True

    def open(self, epoch: int, state: Any) -> Opened:
        """Start the epoch, or go on from `state` if that is not None."""
        self.rewind()
        iterable = self._given if _is_iterable(self._given) else self._called(epoch)
        trusted = True
        if hugging_face.is_iterable_dataset(iterable):
            iterable = hugging_face.private_copy(iterable)
            trusted = not hugging_face.state_loses_samples(iterable)
        if callable(getattr(iterable, "set_epoch", None)):
            iterable.set_epoch(epoch)
        if trusted and _keeps_state(iterable):
            _load(iterable, state)
            iterator = iter(iterable)
            if iterator is iterable:
                # Its `__iter__` may have started afresh.
                _load(iterable, state)
            return Opened(iterator, iterable, iterable is self._given)
        iterator = iter(iterable)
        if _keeps_state(iterator):
            _load(iterator, state)
            return Opened(iterator, iterator, iterator is self._given)
        if state is not None:
            raise UsageError(
                f"The checkpoint holds a shard's state, and this {type(iterable).__name__} cannot "
                "load one. Pass the data that the run had, or start from treadle.weights(...)."
            )
        return Opened(iterator, None, iterator is self._given)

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
        if isinstance(iterable, Iterator):
            if iterable is self._latest and _is_one_shot(iterable):
                raise _used_up(iterable)
            self._latest = iterable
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


def _is_one_shot(value: Any) -> bool:
    if not isinstance(value, Iterator) or _keeps_state(value):
        return False
    # A class may start afresh in `__iter__`, unless that names nothing and only returns self.
    code = getattr(type(value).__iter__, "__code__", None)
    return code is None or not code.co_names


def _used_up(iterator: Any) -> UsageError:
    return UsageError(
        f"The shard is a {type(iterator).__name__}, which can be read once, and has been. {REUSE}"
    )

"""Opening a stream's shard: at the start of an epoch, or at a saved state."""

import copy
import dataclasses
import dis
import functools
import inspect
import random
import re
import sys
import types
import weakref
from abc import ABC, abstractmethod
from collections import Counter, UserDict
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from treadle.core import frameworks
from treadle.core.generators import RandomGenerator, generators_in
from treadle.core.holders import is_stateful
from treadle.core.walk import SCALARS, FoundObject, is_ours, is_users, walk
from treadle.data import _compat
from treadle.data.samples import is_indexed
from treadle.errors import UsageError

REUSE = (
    "To read it again, for another epoch, validation or Run, pass a function that makes a new "
    "iterator each time, as in treadle.Stream(lambda epoch: read_samples(), batch_size=32)."
)
_DATA_LIBRARIES = ("datasets.", "torchdata.", "treadle.text.", "treadle.data.")
_CONTAINERS = (list, tuple, range, np.ndarray)
_PLAIN_ITERATORS = re.compile(r"(list|tuple|range)_iterator|TextIOWrapper|BufferedReader")


@dataclasses.dataclass
class OpenIterator:
    """An iterator, and the `stateful` object that has its `state_dict`, if any has."""

    iterator: Iterator[Any]
    stateful: Any
    shared: bool
    """Whether opening the shard again moves this iterator too."""
    replays: bool = False
    """Whether loading a state makes some earlier items again."""
    must_have_items: bool = False
    """Whether an earlier pass found items in this same iterator."""
    gave_items: bool = False
    ended: bool = False
    flaw: str | None = None
    """Why another launch could not read the same items, and what to write instead."""
    fresh: list[Any] | None = None
    """If its state has the next items in it, which prove nothing: what it first read after them."""
    inner: "OpenIterator | None" = None
    """That of the documents, if it gives packed blocks."""

    def take(self, count: int) -> Iterator[Any]:
        before = _global_generators() if self.replays else None
        # `islice` would call `__iter__` again, and some iterators start afresh there.
        for _ in range(count):
            try:
                item = next(self.iterator)
            except StopIteration:
                self.ended = True
                break
            self.gave_items = True
            yield item
        if self.replays and _global_generators() != before:
            # A replay would come under another block's seeds, and so draw other numbers.
            self.stateful, self.replays = None, False
        if self.must_have_items and not self.gave_items:
            raise _used_up(self.iterator)

    def state(self) -> Any:
        return None if self.stateful is None else copy.deepcopy(self.stateful.state_dict())

    def close(self) -> None:
        """A pass is over. Let go of an iterator that nobody else has, with its files and memory."""
        # Many iterators have no weak references. The two here are the attribute and the argument.
        if self.stateful is not None or sys.getrefcount(self.iterator) <= 2:
            self.iterator, self.stateful = iter(()), None
        if self.inner is not None:
            self.inner.close()


@dataclasses.dataclass
class _Usage:
    """Who has read a shard. All packings of the same documents share it."""

    reader: object = None
    """A token of whoever opened it last."""
    latest: OpenIterator | None = None
    claimed: bool = False


class Shard:
    """An iterable, or a function of the epoch that gives one. Make it with `shard_of`."""

    def __init__(self, given: Any) -> None:
        self._given = given
        self.usage = _Usage()
        self._packer: Packer | None = None
        self.packing: str | None = None
        """How `Packed` cuts it, which a place that is counted in blocks depends on."""
        self._rewinds = _keeps_state(given) and not _compat.is_hf_iterable(given)
        self.first_state = copy.deepcopy(given.state_dict()) if self._rewinds else None
        self.carries = self._rewinds and not hasattr(given, "set_epoch")
        """Whether only its state can tell it that another epoch has begun."""
        own = is_users(type(given)) and not _keeps_state(given)
        self.settable = given if own else None
        """The object, if a handler may set its attributes and it has no state to hold them."""
        self._attributes = _attributes(given) if own else {}
        self.sized = isinstance(given, Sized)
        self.is_iterator: bool = isinstance(given, Iterator) and not _keeps_state(given)
        """Whether reading the shard may use it up."""
        kind = type(given)
        self.is_plain = kind in _CONTAINERS or bool(_PLAIN_ITERATORS.fullmatch(kind.__name__))
        """Whether reading it runs none of the script's code."""
        found = [] if self.is_plain else [*self.parts()]
        self._tf_datasets = _compat.tf_datasets(found)
        self.forks: bool = not any(_compat.loads_in_parallel(each.value) for each in found)
        """Whether a worker can read it."""
        self.generators: dict[str, tuple[int, RandomGenerator]] = {
            **{each.path: (id(each.value), made) for each, made in generators_in(found)},
            **({} if _keeps_state(given) else dict(_pass_counters(found))),
            **dict(_compat.webdataset_seeds(found)),
        }
        self.first_states = {path: made.get() for path, (_, made) in self.generators.items()}

    def packed(self, packer: "Packer") -> "Shard":
        """This shard, with the same generators and state, read as the packer's blocks."""
        twin = copy.copy(self)
        twin._packer, twin.packing = packer, packer.packing
        twin.sized = twin.is_plain = False
        return twin

    @property
    def is_read_once(self) -> bool:
        """An iterator with an `__iter__` in Python may start afresh there."""
        return self.is_iterator and not inspect.ismethod(self._given.__iter__)

    def parts(self) -> Iterator[FoundObject]:
        return walk({"": self._given}, streams=True, most=2000)

    @contextmanager
    def drawing(self, states: dict[str, Any]) -> Iterator[None]:
        """Give the shard's generators these states inside the block, and update them after it.

        They are never seeded by position: one that is only copied may decide a split of the data.
        """
        held = [(path, made, made.get()) for path, (_, made) in self.generators.items()]
        for path, generator, _ in held:
            generator.set(states[path])
        attributes = _attributes(self.settable)
        try:
            yield
        finally:
            for path, generator, before in held:
                states[path] = generator.get()
                generator.set(before)
            # What it sets as it is read does not mean that the script has changed it.
            now = _attributes(self.settable).items()
            self._attributes |= {k: v for k, v in now if v is not attributes.get(k)}

    def set_first_states(self, states: Mapping[int, Any]) -> None:
        """Give its generators, by id, other states to begin with."""
        for path, (identity, _) in self.generators.items():
            self.first_states[path] = states.get(identity, self.first_states[path])

    def was_set(self) -> bool:
        """Whether the script has set one of its attributes."""
        return any(v is not self._attributes.get(k) for k, v in _attributes(self.settable).items())

    def depends_on_run(self) -> bool:
        """Whether it can reach the run or a model, or was changed, and so may give other items."""
        if self.was_set():
            return True
        own = {id(self._given), id(self.usage.latest and self.usage.latest.stateful)}
        found = (each.value for each in self.parts() if id(each.value) not in own)
        others = (v for v in found if not str(type(v).__module__).startswith(_DATA_LIBRARIES))
        return any(is_ours(v) or (is_stateful(v) and not _is_transform(v)) for v in others)

    def claim(self) -> None:
        """Announce a pass. Called on the loop's process, as a worker uses up only a copy."""
        if self.usage.claimed and self.is_read_once:
            raise _used_up(self._given)
        self.usage.claimed = True

    def open(self, epoch: int, state: Any) -> OpenIterator:
        """Start the epoch, or go on from `state` if that is not None."""
        if self._packer is not None:
            return self._packer.open(epoch, state, rewind=False)
        iterable = self._given if _is_iterable(self._given) else self._called(epoch)
        if isinstance(iterable, Packer):
            return iterable.open(epoch, state, rewind=True)
        restored = {identity for identity, _ in self.generators.values()}
        flaw, trusted, replays = _compat.flaw(iterable, self._tf_datasets, restored), True, False
        if _compat.is_hf_iterable(iterable):
            iterable = _compat.hf_private_copy(iterable)
            trusted = not _compat.hf_state_loses_samples(iterable)
            replays = _compat.hf_state_replays(iterable)
        if callable(getattr(iterable, "set_epoch", None)):
            iterable.set_epoch(epoch)
        if trusted and _keeps_state(iterable):
            _load(iterable, state)
            iterator = iter(iterable)
            if iterator is iterable:
                # Its `__iter__` may have started afresh.
                _load(iterable, state)
            opened = OpenIterator(iterator, iterable, iterable is self._given, replays)
        else:
            opened = self._iterated(iterable, state)
        opened.flaw, self.usage.latest = flaw, opened
        return opened

    def _iterated(self, iterable: Any, state: Any) -> OpenIterator:
        before = _attributes(iterable)
        iterator = iter(iterable)
        if _keeps_state(iterator):
            _load(iterator, state)
            return OpenIterator(iterator, iterator, iterator is self._given)
        if state is not None:
            raise UsageError(
                f"The checkpoint holds a shard's state, and this {type(iterable).__name__} cannot "
                "load one. Pass the data that the run had, with its shards in the same order, or "
                "start from treadle.weights(...)."
            )
        opened, last = OpenIterator(iterator, None, iterator is self._given), self.usage.latest
        if last is not None and last.iterator is iterator:
            # An iterator that comes a second time must show that it has started afresh. If it had
            # ended, it must have items again. If not, `__iter__` must have set an attribute.
            moved = any(v is not before.get(name) for name, v in _attributes(iterator).items())
            if not (last.ended or moved):
                raise _used_up(iterator)
            opened.must_have_items = last.gave_items or last.must_have_items
        return opened

    def rewind(self, state: Any = None) -> None:
        """Load a state in which an epoch began: by default, the one that the iterable came with."""
        if self._rewinds:
            _load(self._given, self.first_state if state is None else state)

    def carried(self, opened: OpenIterator) -> Any:
        """The state in which the next epoch begins, once this pass has ended."""
        return opened.state()["documents"] if self._packer else opened.state()

    def _called(self, epoch: int) -> Any:
        iterable = self._given(epoch)
        if not _is_iterable(iterable):
            raise UsageError(
                f"A shard's function returned a {type(iterable).__name__}. It must return an "
                "iterable of the epoch's samples, or yield them."
            )
        return iterable


class Packer(ABC):
    """An iterable of blocks that are made from the items of `documents`."""

    documents: Shard
    packing: str

    @abstractmethod
    def open(self, epoch: int, state: Any, *, rewind: bool) -> OpenIterator:
        """As `Shard.open`. `rewind` puts the documents back first."""


_shards: "weakref.WeakValueDictionary[int, Shard]" = weakref.WeakValueDictionary()


def shard_of(given: Any) -> Shard:
    """The one `Shard` of an object, so that streams that share it know of each other."""
    if not (_is_iterable(given) or callable(given)):
        advice = " If these are splits, pass one of them." if isinstance(given, Mapping) else ""
        raise UsageError(
            "A shard must be an iterable of samples or a function epoch -> iterator, not a "
            f"{type(given).__name__}. Write treadle.Stream(samples, batch_size=32).{advice}"
        )
    if (shard := _shards.get(id(given))) is None:
        shard = given.documents.packed(given) if isinstance(given, Packer) else Shard(given)
    return _shards.setdefault(id(given), shard)


def shared_generators(shards: Iterable[Shard]) -> Iterator[list[str]]:
    """For each shard, the paths of its generators that an earlier shard has too."""
    met: set[int] = set()
    for shard in shards:
        yield [path for path, (identity, _) in shard.generators.items() if identity in met]
        met |= {identity for identity, _ in shard.generators.values()}


def copy_item(item: Any, depth: int = 4) -> Any:
    """A copy of all that an iterator could fill again for its next item."""
    kind = type(item)
    if issubclass(kind, SCALARS) or not depth:
        return item
    if isinstance(item, np.ndarray):
        return item if isinstance(item, np.memmap) else item.copy("K")
    if frameworks.is_array(item):
        return item.clone() if hasattr(item, "clone") else item
    if kind is list and item and isinstance(item[0], SCALARS) and isinstance(item[-1], SCALARS):
        return item.copy()
    if kind in (list, tuple) or (isinstance(item, tuple) and hasattr(item, "_make")):
        return getattr(kind, "_make", kind)([copy_item(part, depth - 1) for part in item])
    if kind is dict:
        return {key: copy_item(part, depth - 1) for key, part in item.items()}
    if kind in (bytearray, memoryview):
        return kind(bytearray(item))
    if isinstance(item, dict | UserDict):
        twin = copy.copy(item)
        for key, part in [*item.items()]:
            twin[key] = copy_item(part, depth - 1)
        return twin
    if (kind is types.SimpleNamespace or is_users(kind)) and not hasattr(kind, "__del__"):
        with suppress(Exception):  # It may be anything, and need not have a way to be copied.
            twin = copy.copy(item)
            vars(twin).update({name: copy_item(part, 1) for name, part in vars(item).items()})
            return twin
    return item


def _pass_counters(found: list[FoundObject]) -> Iterator[tuple[str, tuple[int, RandomGenerator]]]:
    """An iterable may seed from its own count of passes, so that is kept as a generator is."""
    for each in found:
        owner = each.value
        kind: type = type(owner)
        for name in _counted_in(kind) if not isinstance(owner, SCALARS) else ():
            if type(getattr(owner, name, None)) is int:
                get, put = (functools.partial(fn, owner, name) for fn in (getattr, setattr))
                yield f"{each.path}.{name}", (id(owner), RandomGenerator("count", get, put, int))


@functools.lru_cache(maxsize=1024)
def _counted_in(kind: type) -> set[str]:
    # WebDataset's stages are iterated through `run`.
    methods = (inspect.getattr_static(kind, name, None) for name in ("__iter__", "run"))
    found = set()
    for method in () if hasattr(kind, "set_epoch") else methods:
        steps = [*dis.get_instructions(method)] if isinstance(method, types.FunctionType) else []
        loops = [range(s.argval, s.offset) for s in steps if "JUMP_BACKWARD" in s.opname]
        reads = Counter(step.argval for step in steps if step.opname == "LOAD_ATTR")
        for at, step in enumerate(steps):
            adds = any(each.argrepr in ("+", "+=") for each in steps[at - 2 : at])
            if step.opname == "STORE_ATTR" and adds:
                # One that moves with each item, or that nothing there reads, is a statistic.
                is_used = reads[step.argval] > 1 and not any(step.offset in each for each in loops)
                found |= {step.argval} if is_used or re.search("epoch|pass", step.argval) else set()
    return found


def _is_transform(value: Any) -> bool:
    """A PyTorch module that has nothing to learn, as torchvision's transforms are."""
    module = getattr(sys.modules.get("torch.nn"), "Module", ())
    return isinstance(value, module) and not [*value.parameters(), *value.buffers()]


def _used_up(iterator: Any) -> UsageError:
    return UsageError(
        f"The shard is a {type(iterator).__name__}, which can be read once, and has been. {REUSE}"
    )


def _global_generators() -> tuple[Any, ...]:
    """A value that changes with any draw from the global generators that loading code uses."""
    numpy_state: Any = np.random.get_state(legacy=False)
    words = [np.asarray(part).tobytes() for part in numpy_state["state"].values()]
    torch = sys.modules.get("torch")
    return random.getstate(), words, torch and torch.get_rng_state().numpy().tobytes()


def _is_iterable(value: Any) -> bool:
    if isinstance(value, str | bytes | Mapping | type):
        return False
    return isinstance(value, Iterable) or is_indexed(value)


def _keeps_state(value: Any) -> bool:
    methods = (getattr(value, name, None) for name in ("state_dict", "load_state_dict"))
    return _is_iterable(value) and all(map(callable, methods))


def _load(stateful: Any, state: Any) -> None:
    if state is not None:
        stateful.load_state_dict(copy.deepcopy(state))


def _attributes(value: Any) -> dict[str, Any]:
    return dict(getattr(value, "__dict__", {}))

"""An iteration that the script wrote, such as a sampler's, which can only run from its start."""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any

from treadle.core import frameworks
from treadle.core.changes import copy_of
from treadle.core.fingerprints import Sketch, differing, fingerprint
from treadle.core.generators import active_generators, generators_in
from treadle.core.holders import are_scores, fill_in_place
from treadle.core.mutations import DeepFingerprint
from treadle.core.seeds import Seeds
from treadle.core.walk import CONTAINERS, FoundObject, attributes, defines, is_ours, is_users, walk
from treadle.data.source import EmptyEpoch, ReadContext
from treadle.errors import UsageError, counted

_MOST_OWNERS = 8
_COUNTERS = (bool, int, float, str, type(None))

ReplayCursor = dict[str, Any]
"""A part of the stored format.

`proof` stands for the epoch's items so far. `counters` has, by path, the numbers that iterating
changes, as they were at the epoch's start. `carries` says that it changes more than numbers, so
that an epoch can be reached only through those before it. `inputs` has the other numbers and
scores that it began the epoch with, where the script had changed them.
"""


@dataclass(slots=True)
class ReplayItem:
    """What the iteration gave. It moves the epoch's offset from `start` to `stop`."""

    value: Any
    start: int
    stop: int
    cursor: ReplayCursor
    last: bool = False


@dataclass
class _OpenEpoch:
    """An epoch under way. `ahead` has the items that the run may still ask for."""

    epoch: int
    seeds: Seeds
    items: Iterator[ReplayItem]
    ahead: deque[ReplayItem] = field(default_factory=deque)


class Replay:
    """Runs `owner`'s iteration under seeds by position, and resumes it by reading forward.

    `name` is for messages, and `purpose` for seeds. `start(epoch, context)` gives the iterator, and
    `measure(value, proof)` a value's size and the proof after it. `skip()` has the ids of what
    `owner` holds and does not iterate with. With `keeps_inputs`, an epoch keeps the numbers and
    scores that it began with.
    """

    def __init__(
        self,
        owner: Any,
        name: str,
        purpose: str,
        start: Callable[[int, ReadContext], Iterator[Any]],
        measure: Callable[[Any, Sketch], tuple[int, Sketch]],
        skip: Callable[[], Container[int]] = tuple,
        *,
        keeps_inputs: bool = False,
    ) -> None:
        self._owner, self._start, self._measure, self._skip = owner, start, measure, skip
        self._name, self._purpose = name, purpose
        found = [*walk({"": owner}, skip(), streams=True, most=2000)]
        self._generators = {each.path: (each.value, made) for each, made in generators_in(found)}
        owners = [each for each in found if _iterates(each)][:_MOST_OWNERS]
        self._owners = {each.path: each.value for each in owners}
        self._given = self._attributes()
        self._counters: set[str] = set()
        self._first_inputs = self._inputs() if keeps_inputs else {}
        self.carries = False
        """Whether the first epoch would be another, if it were run again."""
        self._epochs_run = 0
        self._open: _OpenEpoch | None = None

    def objects(self, name: str) -> dict[str, Any]:
        """For the inventory, which does not look inside an iterable that has no length."""
        own = {name + path: value for path, (value, _) in self._generators.items()}
        return {name: self._owner, **own}

    def read(
        self, epoch: int, offset: int, cursor: ReplayCursor | None, context: ReadContext
    ) -> Iterator[ReplayItem]:
        """The epoch's items after `offset`. Those that `trained` has not covered are kept."""
        if not context.training:
            before = self._attributes()
            try:
                yield from self._compared(self._epoch(0, context), context)
            finally:
                # Every validation then sees the same, whichever launch makes it.
                self._assign({path: before.get(path) for path in self._counters})
            return
        now = self._open
        is_open = now is not None and (now.epoch, now.seeds) == (epoch, context.seeds)
        if not (now and is_open and any(offset in (i.start, i.stop) for i in now.ahead)):
            self._open = None
            items = self._resumed(epoch, offset, cursor or {}, context)
            now = _OpenEpoch(epoch, context.seeds, items)
        self._open = now
        yield from [item for item in now.ahead if item.start >= offset]
        while True:
            try:
                now.ahead.append(item := next(now.items))
            except StopIteration:
                return
            except BaseException:
                self._open = None
                raise
            yield item

    def trained(self, offset: int) -> None:
        """The run has reached `offset`, and will ask for nothing before it."""
        ahead = self._open.ahead if self._open else deque()
        while len(ahead) > 1 and ahead[0].stop <= offset:
            ahead.popleft()

    def _resumed(
        self, epoch: int, offset: int, cursor: ReplayCursor, context: ReadContext
    ) -> Iterator[ReplayItem]:
        if offset or epoch != self._epochs_run or not cursor:
            self._go_to(epoch, cursor, context)
        items, proof = self._epoch(epoch, context), cursor.get("proof") if offset else None
        items = self._compared(items, context)
        if offset:
            context.note(f"Running the {self._name} again, up to where the checkpoint was saved.")
            with self._with_inputs(cursor.get("inputs", {})):
                items = itertools.chain([next(items)], items)
        for item in items:
            if proof is not None and (item.stop >= offset or item.last):
                if item.stop != offset or item.last or differing(proof, item.cursor["proof"]):
                    self._refuse_other_items(context)
                proof = None
            if item.stop > offset:
                offset = -1
                yield item
        if offset > 0:  # The data has been changed, and this epoch is now shorter.
            yield from self._epoch(epoch + 1, context)

    def _go_to(self, epoch: int, cursor: ReplayCursor, context: ReadContext) -> None:
        self._assign({path: self._given.get(path) for path in self._counters})
        if cursor.get("carries") and self._epochs_run < epoch:
            context.note(
                f"Running the {self._name} through {counted(epoch, 'earlier epoch')}, as it keeps "
                "something from each for the next."
            )
            self._assign({path: self._given.get(path) for path in cursor["counters"]})
            with self._with_inputs({}):
                for earlier in range(epoch):
                    deque(self._epoch(earlier, context), maxlen=0)
        self.carries |= cursor.get("carries", False)
        self._counters |= {*cursor.get("counters", ())}
        self._assign(cursor.get("counters", {}))

    def _epoch(self, epoch: int, context: ReadContext) -> Iterator[ReplayItem]:
        """It reads one item ahead, to know which is the last."""
        seeds, begun = context.seeds.child(f"{self._purpose}/epoch {epoch}"), self._attributes()
        before = DeepFingerprint({"": self._owner}, self._skip())
        inputs = _differing(self._first_inputs, self._inputs()) if context.training else {}
        iterator = self._call(lambda: self._start(epoch, context), seeds, 0)
        held: ReplayItem | None = None
        for number in range(1, 1 << 62):
            try:
                value = self._call(lambda: next(iterator, _END), seeds, number)
                if value is _END:
                    break
                size, proof = self._measure(value, held.cursor["proof"] if held else {})
            except Exception:
                yield from [held] if held else ()
                raise
            if held is None:
                self._note_changes(before)
            offset = held.stop if held else 0
            cursor = self._cursor(begun, proof) | ({"inputs": inputs} if inputs else {})
            item = ReplayItem(value, offset, offset + size, cursor)
            yield from [held] if held else ()
            held = item
        if held is None:
            raise EmptyEpoch(
                f"The {self._name} gave nothing for epoch {epoch}, counted from 0. It is empty, or "
                "can be read only once: its __iter__ must start afresh each time."
            )
        self._note_changes(before, ended=True)
        self._epochs_run = epoch + 1 if context.training else self._epochs_run
        yield replace(held, cursor=self._cursor(self._attributes(), {}), last=True)

    def _call(self, work: Callable[[], Any], seeds: Seeds, number: int) -> Any:
        """Seed, do the work, and note which attributes it set."""
        seeds.apply("iterate", number)
        tracked = generators.ignored if (generators := active_generators.get()) else {}
        for path, (value, generator) in self._generators.items():
            if id(value) in tracked:  # Its saved state is of mid-epoch, too late to start from.
                generator.seed(seeds.derive(path, number))
        before = self._attributes()
        with frameworks.one_thread():
            result = work()
        for path, value in self._attributes().items():
            if value is before.get(path):
                continue
            if type(value) in _COUNTERS and type(self._given.get(path)) in _COUNTERS:
                self._counters.add(path)
            elif self._given.get(path) is not None:
                self.carries = True
        return result

    def _note_changes(self, before: DeepFingerprint, *, ended: bool = False) -> None:
        """Over a whole epoch the training changes things too, so less is put down to iterating."""
        roots, owners = {"": self._owner}, {*map(id, self._owners.values())}
        changed = {*map(id, before.changed(DeepFingerprint(roots, self._skip())))} - owners
        for found in walk(roots, self._skip(), streams=True, most=2000):
            value, own = found.value, found.owner is None or id(found.owner) in owners
            if ended and own:
                lasts = id(value) in before.values and value is not self._owner
                is_order = "int" in str(value.dtype) if frameworks.is_array(value) else True
                self.carries |= lasts and isinstance(value, Iterator)
                self.carries |= id(value) in changed and is_order
            elif id(value) in changed and not ended:
                is_function = isinstance(found.owner, FunctionType)
                self.carries |= own or is_users(found.owner if is_function else type(found.owner))

    def _cursor(self, values: dict[str, Any], proof: Sketch) -> ReplayCursor:
        counters = {path: values.get(path) for path in sorted(self._counters)}
        counters = {path: v for path, v in counters.items() if type(v) in _COUNTERS}
        return {"proof": proof, "counters": counters, "carries": self.carries}

    def _attributes(self) -> dict[str, Any]:
        skip = self._skip()
        return {
            f"{path}.{name}": value
            for path, owner in self._owners.items()
            if id(owner) not in skip
            for name, value in attributes(owner).items()
        }

    def _assign(self, counters: dict[str, Any]) -> None:
        for path, value in counters.items():
            owner, _, name = path.rpartition(".")
            if owner in self._owners and (value is not None or path in self._given):
                object.__setattr__(self._owners[owner], name, value)
            elif owner in self._owners:
                with contextlib.suppress(AttributeError):
                    object.__delattr__(self._owners[owner], name)

    def _inputs(self) -> dict[str, Any]:
        """Copies of the attributes by which the script may control the iteration."""
        held = {k: v for k, v in self._attributes().items() if k not in self._counters}
        return {k: copy_of(v) for k, v in held.items() if type(v) in (int, float) or are_scores(v)}

    @contextlib.contextmanager
    def _with_inputs(self, inputs: dict[str, Any]) -> Iterator[None]:
        """Inside the block, what training has changed since is as the iteration first found it."""

        def put(values: dict[str, Any]) -> None:
            held = self._attributes()
            self._assign(
                {k: copy_of(v) for k, v in values.items() if not fill_in_place(held[k], v)}
            )

        now, objects = self._inputs(), self._attributes()
        earlier = _differing(now, self._first_inputs | inputs)
        put(earlier)
        try:
            yield
        finally:
            moved = _differing(earlier, self._inputs())
            back = [path for path in earlier if path not in moved and path not in self._counters]
            self._assign({path: objects[path] for path in back})
            put({path: now[path] for path in back})

    def _compared(self, items: Iterator[ReplayItem], context: ReadContext) -> Iterator[ReplayItem]:
        """Refuse an iteration that differs between the processes, which would hang or miscount."""
        for item in items:
            if context.processes > 1 and not item.start:
                own = self._measure(item.value, {})[1] if item.last else item.cursor["proof"]
                (end, proof), *others = frameworks.group().gather(((item.stop, item.last), own))
                if any(at != end or differing(other, proof) for at, other in others):
                    raise UsageError(
                        f"The {self._name} of {context.name} gives other samples on each process. "
                        "Treadle deals each batch out itself, so make it alike everywhere, with "
                        "the batch size of all processes together: pass num_replicas=1, rank=0, "
                        "and seed what it draws from."
                    )
            yield item

    def _refuse_other_items(self, context: ReadContext) -> None:
        if not context.may_change:
            raise UsageError(
                f"The {self._name} does not begin this epoch as it did before the checkpoint, so "
                "samples would be repeated or lost. Seed what it draws from, and change what it "
                "reads only between epochs, in an object that is given to run.track. One that is "
                "made for a rank needs as many processes as before. To go on in its new order, "
                "pass Run(allow_changes=['data'])."
            )


_END = object()


def _differing(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in new.items() if k in old and fingerprint(v) != fingerprint(old[k])}


def _iterates(found: FoundObject) -> bool:
    """Whether it is the owner, or a part of it that may count as it iterates."""
    kind = type(found.value)
    if isinstance(found.value, (*CONTAINERS, type)) or frameworks.is_array(found.value):
        return False
    own = is_users(kind) and not found.loose and not defines(kind, "state_dict", "forward")
    return (own or defines(kind, "__iter__")) and not is_ours(found.value)

"""Which samples of a mixture come next, and fetching them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from treadle.core.generators import ScriptGenerators, active_generators
from treadle.core.seeds import Seeds, generators_kept
from treadle.data import order
from treadle.data.order import Order
from treadle.data.samples import Samples, epoch_listeners
from treadle.errors import UsageError


class Key(NamedTuple):
    """A sample: its place in its dataset's epoch or, from a stream, the item itself too."""

    name: str
    epoch: int
    place: int
    item: Any = None

    def __repr__(self) -> str:
        return f"{self.name}[{self.place}]"


class Mixture:
    """All the datasets as one, which keys index. Set `seeds` to the run's before loading."""

    def __init__(self, indexed: Mapping[str, Samples]) -> None:
        self.seeds = Seeds(0)
        self._indexed = indexed
        self._listeners = {name: epoch_listeners(each.given) for name, each in indexed.items()}
        self._told: dict[int, tuple[int, int]] = {}
        """By a listener's id, the epoch that it was told last, and the highest."""

    def __len__(self) -> int:
        return 1

    def __getitem__(self, key: Key) -> Any:
        if key.name not in self._indexed:
            return key.item
        for listener in self._listeners[key.name]:
            last, highest = self._told.get(id(listener), (-1, -1))
            if last != key.epoch:
                # `set_epoch` may build on the epoch before, as a shuffle in place does.
                for epoch in (*range(highest + 1, key.epoch), key.epoch):
                    self._tell(listener, key.name, epoch)
                self._told[id(listener)] = (key.epoch, max(highest, key.epoch))
        return self._indexed[key.name].item(key.place)

    def _tell(self, listener: Any, name: str, epoch: int) -> None:
        """Under seeds of its own, since each worker and launch gets here at another sample."""
        generators, samples = active_generators.get() or ScriptGenerators(), self._indexed[name]
        loading, generators.loading = generators.loading, False
        try:
            with generators_kept():
                self.seeds.apply(f"set_epoch {name}", epoch)
                listener.set_epoch(epoch)
        finally:
            generators.loading = loading
        if len(samples.given) != len(samples):
            raise UsageError(
                f"The dataset {name!r} had {len(samples):,} samples, and has "
                f"{len(samples.given):,} after set_epoch({epoch}). A Mix needs one length. Pass a "
                "function of the epoch that yields the epoch's samples."
            )

    @property
    def __wrapped__(self) -> Any:
        return {name: each.given for name, each in self._indexed.items()}


@dataclass
class Orders:
    """The shuffle of the epoch in which each indexed dataset stands."""

    seeds: Seeds
    _latest: dict[str, tuple[int, Order]] = field(default_factory=dict)

    def take(
        self, name: str, length: int | None, used: int, count: int
    ) -> tuple[list[int], list[int]]:
        """The epochs and places of the next samples. A stream's are counted through its epochs."""
        if length is None:
            return [0] * count, [*range(used, used + count)]
        epochs: list[int] = []
        places: list[int] = []
        while (left := count - len(places)) > 0:
            epoch, start = divmod(used + len(places), length)
            if name not in self._latest or self._latest[name][0] != epoch:
                key = self.seeds.key(f"shuffle {name}", epoch)
                self._latest[name] = (epoch, order.shuffled(key, length))
            places += self._latest[name][1](start, min(start + left, length)).tolist()
            epochs += [epoch] * (len(places) - len(epochs))
        return epochs, places

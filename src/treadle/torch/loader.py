"""A `DataLoader` as a data source.

Its dataset, samplers, collate and `worker_init_fn` are run as they are written, in workers of our
own that seed each batch. PyTorch's stock samplers become orders that resume at once.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils import data as torch_data

from treadle.core import frameworks
from treadle.data.batches import Batches, running_sum
from treadle.data.indexed import Loaded
from treadle.data.loading import Loading
from treadle.data.order import Order
from treadle.data.sampled import Sampled
from treadle.data.samples import Rows, Samples, digest
from treadle.data.source import Position, Reading, Source
from treadle.errors import UsageError
from treadle.torch import _compat
from treadle.torch.loader_subclass import OwnIteration, iterates_itself
from treadle.torch.loader_workers import ByWorker


def read_loader(loader: Any) -> Source:
    return OwnIteration(loader, _stock(loader)) if iterates_itself(loader) else _stock(loader)


def _stock(loader: Any) -> Source:
    """What `DataLoader.__iter__` would give."""
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return ByWorker(loader)
    source = _translated(loader) or _sampled(loader)
    context = loader.multiprocessing_context
    source._loading = Loading(
        loader.num_workers,
        loader.worker_init_fn,
        loader.persistent_workers,
        None if context is None else context.get_start_method(),
    )
    return source


def _translated(loader: Any) -> Loaded | None:
    sampler, size, drop_last = loader.sampler, loader.batch_size, loader.drop_last
    if (batcher := loader.batch_sampler) is not None:
        if _kind(batcher) is not torch_data.BatchSampler:
            return None
        sampler, size, drop_last = batcher.sampler, batcher.batch_size, batcher.drop_last
    kind, made = _kind(sampler), (loader, sampler, size, drop_last)
    if kind is torch_data.SubsetRandomSampler:
        return _Subset(*made) if _are_places(sampler.indices) else None
    if not hasattr(loader.dataset, "__len__"):
        return None
    length = len(loader.dataset)
    if kind is torch_data.DistributedSampler and len(sampler.dataset) == length:
        size = size and size * sampler.num_replicas
        return _Stock(loader, sampler, size, drop_last, shuffle=sampler.shuffle)
    if kind is torch_data.WeightedRandomSampler and len(sampler.weights) == length:
        return _Draws(*made, weights=sampler.weights) if sampler.replacement else None
    if kind is torch_data.RandomSampler and len(sampler.data_source) == length:
        if sampler.replacement:
            return _Draws(*made, weights=np.ones(length))
        return _Stock(*made) if sampler.num_samples == length else None
    if kind is torch_data.SequentialSampler and len(sampler) == length:
        return _Stock(*made, shuffle=False)
    return None


def _sampled(loader: Any) -> Loaded:
    batched = loader.batch_sampler is None
    sampler = whole = loader.sampler if batched else loader.batch_sampler
    if _kind(sampler) is torch_data.BatchSampler:
        whole = torch_data.BatchSampler(sampler.sampler, sampler.batch_size, drop_last=False)
    return Sampled(Rows(loader.dataset), sampler, whole, _collate(loader), batched=batched)


def _are_places(indices: Any) -> bool:
    return not len(indices) or frameworks.to_numpy(indices[0]).dtype.kind in "iu"


def _kind(sampler: Any) -> Any:
    """TorchData's samplers are PyTorch's with a state, for which a run has no need."""
    kind = type(sampler)
    if kind.__module__ != "torchdata.stateful_dataloader.sampler":
        return kind
    return getattr(torch_data, kind.__name__.removeprefix("Stateful"), kind)


def _collate(loader: Any) -> Callable[[Any], Any]:
    given: Callable[[Any], Any] = loader.collate_fn
    return _default_collate if given is torch_data.default_collate else given


def _default_collate(samples: Any) -> Any:
    """In a worker, PyTorch's would fill fresh shared memory, which is slower than our own."""
    with _compat.worker_info(None):
        return torch_data.default_collate(samples)


class _Tensors(Samples):
    """A `TensorDataset`, whose rows are taken all at once, in the list that PyTorch would give."""

    def load(self, indices: Any) -> tuple[Any, int]:
        batch, count = super().load(indices)
        return [*batch], count


class _Stock(Batches):
    """The batches of a stock sampler. The seed of a `generator=` at the first launch counts."""

    def __init__(
        self, loader: Any, sampler: Any, size: int | None, drop_last: bool, **options: Any
    ) -> None:
        dataset, collate = loader.dataset, _collate(loader)
        super().__init__(Rows(dataset), size, drop_last=drop_last, collate=collate, **options)
        if type(dataset) is torch_data.TensorDataset and size and collate is _default_collate:
            self._latest = (0, _Tensors(dataset, None))
        self._sampler = sampler
        # TorchData's sampler makes a generator of its own if it is given none.
        own = getattr(sampler, "generator", None) if type(sampler) is _kind(sampler) else None
        generator = own or (loader.generator if hasattr(sampler, "generator") else None)
        self._seed = generator.initial_seed() if generator else getattr(sampler, "seed", 0) or None
        self._first_inputs = self._inputs()
        self._take(**self._first_inputs)

    def _objects(self) -> dict[str, Any]:
        return super()._objects() | {"sampler": self._sampler}

    def _begin(self, start: Position, reading: Reading) -> dict[str, Any]:
        if start.epoch or start.offset:
            self._seed = (start.cursor or {}).get("generator")
        elif reading.processes > 1:
            self._seed = frameworks.group().gather(self._seed)[0]
        entries = super()._begin(start, reading)
        now = self._inputs()
        if start.offset and not reading.may_change:
            now = self._first_inputs | (start.cursor or {}).get("inputs", {})
        self._take(**now)
        if changed := {
            k: v for k, v in now.items() if not np.array_equal(v, self._first_inputs[k])
        }:
            entries["inputs"] = changed
        return entries if self._seed is None else entries | {"generator": self._seed}

    def _inputs(self) -> dict[str, Any]:
        """Copies of what the sampler draws from. An epoch keeps those that it began with."""
        return {}

    def _take(self, **inputs: Any) -> None:
        pass

    def _samples(self, start: Position, steps: int, reading: Reading) -> list[list[int]]:
        self._seed = (start.cursor or {}).get("generator", self._seed)
        return super()._samples(start, steps, reading)

    def _order(self, epoch: int, length: int, reading: Reading) -> Order:
        if self._seed is not None:
            reading = replace(reading, seeds=reading.seeds.child(f"generator {self._seed}"))
        return super()._order(epoch, length, reading)


class _Draws(_Stock):
    """Draws with replacement, with an epoch of any length."""

    def _inputs(self) -> dict[str, Any]:
        weights = getattr(self._sampler, "weights", None)
        weights = np.ones(len(self._sampler.data_source)) if weights is None else weights
        return {"weights": frameworks.to_numpy(weights).copy(), "draws": self._sampler.num_samples}

    def _take(self, **inputs: Any) -> None:
        self._cumulative, self._draws = running_sum(inputs["weights"]), inputs["draws"]

    def _epoch_length(self, epoch: int, reading: Reading) -> int:
        self._check_weights(length := len(self._data(epoch, reading)))
        return int(self._draws) if reading.training else length

    def _settings(self, position: Position, reading: Reading) -> dict[str, Any]:
        draws = self._first_inputs["draws"]
        return super()._settings(position, reading) | {"draws per epoch": draws}


class _Subset(_Stock):
    """Some samples of a dataset, shuffled, under the indices that they have in the whole."""

    def _inputs(self) -> dict[str, Any]:
        return {"indices": np.array(frameworks.to_numpy(self._sampler.indices), dtype=np.int64)}

    def _take(self, **inputs: Any) -> None:
        self._indices = inputs["indices"]
        if not len(self._indices):
            raise UsageError("The sampler's indices are empty. Pass at least one sample.")

    def _epoch_length(self, epoch: int, reading: Reading) -> int:
        return len(self._indices)

    def _order(self, epoch: int, length: int, reading: Reading) -> Order:
        order, indices = super()._order(epoch, length, reading), self._indices
        return lambda start, stop: indices[order(start, stop)]

    def _settings(self, position: Position, reading: Reading) -> dict[str, Any]:
        checksum = digest(self._first_inputs["indices"])
        return super()._settings(position, reading) | {"checksum of the subset": checksum}

"""Reading a `DataLoader` as the data source that it describes."""

from typing import Any

import numpy as np
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from treadle.data.batches import Batches
from treadle.data.order import Order
from treadle.data.samples import digest
from treadle.data.source import Position, Reading, Source
from treadle.data.streaming.stream import Stream
from treadle.errors import UsageError, warn


def read_loader(loader: Any) -> Source:
    if loader.worker_init_fn is not None:
        warn(
            "worker-init-fn",
            "The DataLoader's worker_init_fn is not called. Treadle seeds each micro-batch "
            "itself. Do any other set-up in the dataset, on first use.",
        )
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return _as_stream(loader)
    sampler, size, drop_last = loader.sampler, loader.batch_size, loader.drop_last
    if (batcher := loader.batch_sampler) is not None:
        if _kind(batcher) is not torch_data.BatchSampler:
            raise _refused(f"batch sampler {type(batcher).__name__}")
        sampler, size, drop_last = batcher.sampler, batcher.batch_size, batcher.drop_last
    if _kind(sampler) is torch_data.DistributedSampler and size is not None:
        size *= sampler.num_replicas
    stock = (torch_data.default_collate, torch_data.default_convert)
    indexable = type(loader.dataset) is torch_data.TensorDataset and loader.collate_fn in stock
    options = {
        "drop_last": drop_last,
        "collate": None if indexable else loader.collate_fn,
        "workers": loader.num_workers,
    }
    return _by_sampler(loader.dataset, size, sampler, options)


def _as_stream(loader: DataLoader[Any]) -> Source:
    # `get_worker_info()` is None in our workers, so a dataset that shards itself by it gives all
    # its samples. Letting it shard would make the steps depend on the number of workers.
    kind = _WholeBatches if loader.drop_last else Stream
    return kind(
        loader.dataset,
        batch_size=loader.batch_size,
        collate=loader.collate_fn,
        workers=loader.num_workers,
    )


def _by_sampler(dataset: Any, size: int | None, sampler: Any, options: dict[str, Any]) -> Source:
    kind = _kind(sampler)
    if kind is torch_data.SubsetRandomSampler:
        return _Subset(dataset, size, sampler.indices, **options)
    if kind is torch_data.DistributedSampler:
        return Batches(dataset, size, shuffle=sampler.shuffle, **options)
    if kind is torch_data.WeightedRandomSampler and sampler.replacement:
        return _Draws(dataset, size, sampler.num_samples, weights=sampler.weights, **options)
    if kind is torch_data.RandomSampler and len(sampler.data_source) == len(dataset):
        if sampler.replacement:
            weights = np.ones(len(dataset))
            return _Draws(dataset, size, sampler.num_samples, weights=weights, **options)
        if sampler.num_samples == len(dataset):
            return Batches(dataset, size, **options)
    if kind is torch_data.SequentialSampler and len(sampler) == len(dataset):
        return Batches(dataset, size, shuffle=False, **options)
    stock = kind.__module__.startswith("torch.")
    raise _refused(f"sampler {kind.__name__}{', with these options,' if stock else ''}")


def _kind(sampler: Any) -> Any:
    """TorchData's samplers are PyTorch's with a state, for which a run has no need."""
    kind = type(sampler)
    if kind.__module__ != "torchdata.stateful_dataloader.sampler":
        return kind
    return getattr(torch_data, kind.__name__.removeprefix("Stateful"), kind)


def _refused(what: str) -> UsageError:
    return UsageError(
        f"The DataLoader's {what} has no equal here, so a run could not resume it exactly. Write "
        "treadle.Batches(dataset, batch_size), with shuffle= or weights=. For ready-made batches, "
        "pass a dataset of them with batch_size=None."
    )


class _WholeBatches(Stream):
    """A stream that trains without its short last batch."""

    _drop_last = True


class _Draws(Batches):
    """Draws with replacement, with an epoch of any length."""

    def __init__(self, dataset: Any, size: int | None, draws: int, **options: Any) -> None:
        super().__init__(dataset, size, **options)
        self._draws = draws

    def _epoch_length(self, epoch: int, reading: Reading) -> int:
        return self._draws if reading.training else super()._epoch_length(epoch, reading)

    def _settings(self, position: Position, reading: Reading) -> dict[str, Any]:
        return super()._settings(position, reading) | {"draws per epoch": self._draws}


class _Subset(Batches):
    """Some samples of a dataset, shuffled, under the indices that they have in the whole."""

    def __init__(self, dataset: Any, size: int | None, indices: Any, **options: Any) -> None:
        super().__init__(dataset, size, **options)
        self._indices = np.asarray(indices, dtype=np.int64)
        if not len(self._indices):
            raise UsageError("The sampler's indices are empty. Pass at least one sample.")
        self._digest = digest(self._indices)

    def _epoch_length(self, epoch: int, reading: Reading) -> int:
        return len(self._indices)

    def _order(self, epoch: int, length: int, reading: Reading) -> Order:
        order = super()._order(epoch, length, reading)
        return lambda start, stop: self._indices[order(start, stop)]

    def _settings(self, position: Position, reading: Reading) -> dict[str, Any]:
        return super()._settings(position, reading) | {"checksum of the subset": self._digest}

"""A `DataLoader` as a data source.

Its dataset, samplers, collate and `worker_init_fn` are run as they are written, in workers of our
own that seed each batch. PyTorch's stock samplers become orders that resume at once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils import data as torch_data

from treadle.core import frameworks
from treadle.data.loading import Loading
from treadle.data.sampled import SamplerSource
from treadle.data.samples import MapDataset, Samples
from treadle.data.source import Source
from treadle.data.stock import DrawnBatches, StockBatches, SubsetBatches
from treadle.torch import _compat
from treadle.torch.loader_subclass import LoaderSubclassSource, iterates_itself
from treadle.torch.loader_workers import IterableLoaderSource


def read_loader(loader: Any) -> Source:
    return (
        LoaderSubclassSource(loader, _stock(loader)) if iterates_itself(loader) else _stock(loader)
    )


def _stock(loader: Any) -> Source:
    """What `DataLoader.__iter__` would give."""
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return IterableLoaderSource(loader)
    return _translated(loader) or _sampled(loader)


def _loading(loader: Any) -> Loading:
    context = loader.multiprocessing_context
    return Loading(
        loader.num_workers,
        loader.worker_init_fn,
        loader.persistent_workers,
        None if context is None else context.get_start_method(),
    )


def _translated(loader: Any) -> Source | None:
    sampler, size, drop_last = loader.sampler, loader.batch_size, loader.drop_last
    if (batcher := loader.batch_sampler) is not None:
        if _kind(batcher) is not torch_data.BatchSampler:
            return None
        sampler, size, drop_last = batcher.sampler, batcher.batch_size, batcher.drop_last
    kind, made = _kind(sampler), (loader, sampler, size, drop_last)
    if kind is torch_data.SubsetRandomSampler:
        return _batches(SubsetBatches, *made) if _are_places(sampler.indices) else None
    if not hasattr(loader.dataset, "__len__"):
        return None
    length = len(loader.dataset)
    if kind is torch_data.DistributedSampler and len(sampler.dataset) == length:
        size = size and size * sampler.num_replicas
        return _batches(StockBatches, loader, sampler, size, drop_last, shuffle=sampler.shuffle)
    if kind is torch_data.WeightedRandomSampler and len(sampler.weights) == length:
        return (
            _batches(DrawnBatches, *made, weights=sampler.weights) if sampler.replacement else None
        )
    if kind is torch_data.RandomSampler and len(sampler.data_source) == length:
        if sampler.replacement:
            return _batches(DrawnBatches, *made, weights=np.ones(length))
        return _batches(StockBatches, *made) if sampler.num_samples == length else None
    if kind is torch_data.SequentialSampler and len(sampler) == length:
        return _batches(StockBatches, *made, shuffle=False)
    return None


def _sampled(loader: Any) -> Source:
    batched = loader.batch_sampler is None
    sampler = whole = loader.sampler if batched else loader.batch_sampler
    if _kind(sampler) is torch_data.BatchSampler:
        whole = torch_data.BatchSampler(sampler.sampler, sampler.batch_size, drop_last=False)
    return SamplerSource(
        MapDataset(loader.dataset),
        sampler,
        whole,
        _collate(loader),
        _loading(loader),
        batched=batched,
    )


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


class _TensorRows(Samples):
    """A `TensorDataset`, whose rows are taken all at once, in the list that PyTorch would give."""

    def load(self, indices: Any) -> tuple[Any, int]:
        batch, count = super().load(indices)
        return [*batch], count


def _batches(
    kind: type[StockBatches],
    loader: Any,
    sampler: Any,
    size: int | None,
    drop_last: bool,
    **options: Any,
) -> StockBatches:
    dataset, collate = loader.dataset, _collate(loader)
    tensors = type(dataset) is torch_data.TensorDataset and size and collate is _default_collate
    # TorchData's sampler makes a generator of its own if it is given none.
    own = getattr(sampler, "generator", None) if type(sampler) is _kind(sampler) else None
    generator = own or (loader.generator if hasattr(sampler, "generator") else None)
    return kind(
        dataset,
        size,
        sampler=sampler,
        seed=generator.initial_seed() if generator else getattr(sampler, "seed", 0) or None,
        loading=_loading(loader),
        samples=_TensorRows(dataset, None) if tensors else None,
        drop_last=drop_last,
        collate=collate,
        **options,
    )

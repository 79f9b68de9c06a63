"""Lets `Batches` go on within an epoch of Paddle's DataLoader, without loading what is done."""

import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import paddle

from shardkeep.adapters import DataLoaders


class _Tail:
    """A batch sampler without its first batches."""

    def __init__(self, sampler: Any, skip: int) -> None:
        self._sampler = sampler
        self._skip = skip

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._sampler, self._skip, None)

    def __len__(self) -> int:
        return max(len(self._sampler) - self._skip, 0)


class _Reordered:
    """One of Paddle's batch samplers, over the samples as another one has shuffled them."""

    def __init__(self, sampler: Any, order: dict[str, Any], epoch: int) -> None:
        self._length, self._padded, self._epoch = order["length"], order["padded"], epoch
        self._places = copy.copy(sampler)
        self._places.shuffle, self._places.sampler = False, range(self._length)

    def _shuffled(self) -> list[int]:
        if self._padded is None:
            return list(paddle.io.RandomSampler(range(self._length)))
        whole = paddle.io.DistributedBatchSampler(range(self._padded), self._padded, 1, 0, True)
        whole.set_epoch(self._epoch)
        return [index % self._length for index in next(iter(whole))]

    def __iter__(self) -> Iterator[list[int]]:
        samples = self._shuffled()
        for places in self._places:
            yield [samples[place] for place in places]

    def __len__(self) -> int:
        return len(self._places)


def _is_sharded(loader: Any) -> bool:
    return type(loader) is paddle.distributed.auto_parallel.api.ShardDataloader


def _batch_sampler_of(loader: Any) -> Any:
    """It is None unless the loader is Paddle's, and loads the indices that this gives."""
    if _is_sharded(loader):
        return _batch_sampler_of(loader._dataloader)
    is_known = type(loader) is paddle.io.DataLoader
    if is_known and not isinstance(loader.dataset, paddle.io.IterableDataset):
        return loader.batch_sampler
    return None


def _with_batches(loader: Any, change: Callable[[Any], Any]) -> Any:
    loader = copy.copy(loader)
    if _is_sharded(loader):
        loader._dataloader = _with_batches(loader._dataloader, change)
    else:
        loader.batch_sampler = change(loader.batch_sampler)
        loader._persistent_workers = False  # Persistent workers would keep the old sampler.
    return loader


class PaddleLoaders(DataLoaders):
    def skip(self, loader: Any, count: int) -> tuple[Any, int]:
        """At least one batch is left to discard: a sampler shuffles only when it is first asked."""
        if _batch_sampler_of(loader) is None:
            return loader, count
        return _with_batches(loader, lambda sampler: _Tail(sampler, count - 1)), 1

    def open(self, loader: Any) -> Any:
        """Before Paddle 3.2, only a call begins a new epoch of a sharded loader."""
        return loader() if _is_sharded(loader) else loader

    def order_of(self, loader: Any) -> dict[str, Any] | None:
        """The distributed sampler pads the samples for its ranks, and only then shuffles them."""
        batcher = _batch_sampler_of(loader)
        if type(batcher) is paddle.io.DistributedBatchSampler and batcher.shuffle:
            return {"length": len(batcher.dataset), "padded": batcher.total_size}
        if type(batcher) is not paddle.io.BatchSampler or paddle.distributed.get_world_size() > 1:
            return None
        own = batcher.sampler
        is_plain = type(own) is paddle.io.RandomSampler and not (own.replacement or own.generator)
        if is_plain and len(own) == len(own.data_source):
            return {"length": len(own), "padded": None}
        return None

    def reorder(self, loader: Any, order: dict[str, Any], epoch: int) -> Any:
        own = self.order_of(loader)
        if own is None or own["length"] != order["length"]:
            return loader
        return _with_batches(loader, lambda sampler: _Reordered(sampler, order, epoch))

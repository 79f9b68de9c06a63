"""Lets `Batches` skip the batches of Paddle's DataLoader without loading them."""

import copy
import itertools
from collections.abc import Iterator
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


class PaddleLoaders(DataLoaders):
    def skip(self, loader: Any, count: int) -> tuple[Any, int]:
        """At least one batch is left to discard: a sampler shuffles only when it is first asked."""
        if type(loader) is paddle.distributed.auto_parallel.api.ShardDataloader:
            loader = copy.copy(loader)
            loader._dataloader, count = self.skip(loader._dataloader, count)
        elif (
            type(loader) is paddle.io.DataLoader
            and loader.batch_sampler is not None
            and not isinstance(loader.dataset, paddle.io.IterableDataset)
        ):
            loader = copy.copy(loader)
            loader.batch_sampler, count = _Tail(loader.batch_sampler, count - 1), 1
            loader._persistent_workers = False  # Persistent workers would keep the old sampler.
        return loader, count

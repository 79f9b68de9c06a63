"""Lets `Batches` skip the batches of Paddle's DataLoader without loading them."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import paddle


class _Tail:
    """A batch sampler without its first batches."""

    def __init__(self, sampler: Any, skip: int) -> None:
        self._sampler = sampler
        self._skip = skip

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._sampler, self._skip, None)

    def __len__(self) -> int:
        return max(len(self._sampler) - self._skip, 0)


def shorten(loader: Any, skip: int) -> tuple[Any, int]:
    """Returns a loader, and how many of its batches to discard to have skipped `skip` in all.

    At least one is left to discard, because a sampler shuffles only when it is first asked.
    """
    if type(loader) is paddle.distributed.auto_parallel.api.ShardDataloader:
        loader = copy.copy(loader)
        loader._dataloader, skip = shorten(loader._dataloader, skip)
    elif (
        type(loader) is paddle.io.DataLoader
        and loader.batch_sampler is not None
        and not isinstance(loader.dataset, paddle.io.IterableDataset)
    ):
        loader = copy.copy(loader)
        loader.batch_sampler, skip = _Tail(loader.batch_sampler, skip - 1), 1
        loader._persistent_workers = False  # Persistent workers would keep the old sampler.
    return loader, skip

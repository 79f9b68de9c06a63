"""Runs PyTorch's DataLoader from any sample of a Sampler's epoch."""

from __future__ import annotations

import copy
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkeep._base.errors import InvalidError, logger

from .sampler import Deal, Sampler


def sampler_of(loader: Any) -> Sampler | None:
    """The Sampler beneath a loader, however deep among its batch samplers."""
    if loader is None or isinstance(loader, Sampler):
        return loader
    inner = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
    return next((found for each in inner if (found := sampler_of(each)) is not None), None)


def _seed_worker(noise: bytes, indices: Any) -> Any:
    random.seed(noise)
    np.random.seed(np.frombuffer(noise, "<u4"))  # noqa: NPY002
    sys.modules["torch"].default_generator.manual_seed(int.from_bytes(noise[-7:], "little"))
    return indices


class _Seeded:
    """A batch's indices on their way to a worker, which unpickles them just before it loads them.

    That seeds its generators, so what the data set and collate_fn draw goes by the batch and not by
    what the worker has loaded before. The worker sees plain indices and the user's own data set.
    """

    def __init__(self, noise: bytes, indices: Any) -> None:
        self._arguments = noise, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, self._arguments


class _Indices:
    """Takes the place of the loader's sampler. Persistent workers ask it anew at each epoch."""

    def __init__(self, sampler: Sampler, has_workers: bool) -> None:
        self._sampler = sampler
        self._has_workers = has_workers
        self.start: tuple[Deal, int, int]

    def __len__(self) -> int:
        deal, _, done = self.start
        return deal.steps(done) * deal.per_step

    def __iter__(self) -> Iterator[Any]:
        deal, epoch, done = self.start
        for hand in deal.hands(done):
            samples = self._sampler._samples_at(epoch, hand.places)
            indices = samples if deal.batch_size else samples[0]
            noise = self._sampler._noise(epoch, hand.places.start)
            yield _Seeded(noise, indices) if self._has_workers else indices


def _check(loader: Any, sampler: Sampler) -> None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(loader, torch.utils.data.DataLoader):
        raise InvalidError(f"a Sampler needs PyTorch's DataLoader, not a {type(loader).__name__}")
    batcher = loader.batch_sampler
    if batcher is not None and (
        type(batcher).__name__ != "BatchSampler" or batcher.sampler is not sampler
    ):
        raise InvalidError(
            f"Batches cannot tell which samples a {type(batcher).__name__} takes from the Sampler; "
            "give the DataLoader sampler= and batch_size="
        )
    if batcher is None and loader.sampler is not sampler:
        raise InvalidError(
            f"give the DataLoader the Sampler itself, not a {type(loader.sampler).__name__}"
        )
    if not getattr(loader, "in_order", True):
        raise InvalidError("with in_order=False a DataLoader has no position that could be saved")


class Dealer:
    """A copy of `loader` whose batches are those of a Deal."""

    def __init__(self, loader: Any, sampler: Sampler, per_step: int) -> None:
        _check(loader, sampler)
        self.sampler = sampler
        self._per_step = per_step
        self._batcher = loader.batch_sampler
        self._indices = _Indices(sampler, loader.num_workers > 0)
        self._loader = copy.copy(loader)
        # A DataLoader refuses a new sampler through setattr. With no generator of its own, each
        # iterator would draw from the global one, and a resumed run makes one iterator more.
        vars(self._loader).update(
            {"sampler" if self._batcher is None else "batch_sampler": self._indices},
            generator=sys.modules["torch"].Generator(),
            _iterator=None,
        )

    def deal(self) -> Deal:
        sampler, batcher = self.sampler, self._batcher
        size, drop_last = (
            (None, False) if batcher is None else (batcher.batch_size, batcher.drop_last)
        )
        return Deal(
            sampler._length,
            *sampler._place(),
            size,
            self._per_step,
            sampler._drop_last or drop_last,
        )

    def open(self, epoch: int, done: int) -> Iterator[tuple[Any, float, int | None]]:
        """Each batch after `done` samples, with its Hand's `weight` and `done`."""
        deal, loader = self.deal(), self._loader
        if not deal.steps(0):
            raise InvalidError(
                f"with drop_last, {deal.length} samples do not fill one step of {deal.global_batch}"
            )
        if not deal.steps(done):
            return
        self._indices.start = deal, epoch, done
        loader.generator.manual_seed(
            int.from_bytes(self.sampler._noise(epoch, 0, deal.rank)[:7], "big")
        )
        has_warned = False
        for batch, hand in zip(loader, deal.hands(done), strict=True):
            if not hand.weight and not has_warned:
                has_warned = True
                logger.warning(
                    "too few samples are left in epoch %d for a step's %d batches, so rank %d "
                    "repeats one, with a weight of 0",
                    epoch,
                    deal.batches,
                    deal.rank,
                )
            yield batch, hand.weight, hand.done

"""Runs a data loader from any sample of a Sampler's epoch."""

import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardkeep._base.errors import InvalidError, logger
from shardkeep._protocols import registry

from .sampler import EpochPlan, Sampler


def sampler_of(loader: Any) -> Sampler | None:
    """The Sampler beneath a loader, however deep among its batch samplers."""
    if loader is None or isinstance(loader, Sampler):
        return loader
    inner = (getattr(loader, name, None) for name in ("batch_sampler", "sampler"))
    return next((found for each in inner if (found := sampler_of(each)) is not None), None)


def _seed_worker(noise: bytes, indices: Any) -> Any:
    random.seed(noise)
    np.random.seed(np.frombuffer(noise, "<u4"))  # noqa: NPY002
    for known in registry.data_loaders():
        known.seed_worker(int.from_bytes(noise[-7:], "little"))
    return indices


class _Seeded:
    """A batch's indices on their way to a worker, which unpickles them just before it loads them.

    Unpickling seeds the worker's generators. What the data set and collate_fn draw then depends on
    the batch, and not on what the worker has loaded before. The worker sees plain indices.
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
        self.start: tuple[EpochPlan, int, int]

    def __len__(self) -> int:
        plan, _, done = self.start
        return plan.steps(done) * plan.per_step

    def __iter__(self) -> Iterator[Any]:
        plan, epoch, done = self.start
        for planned in plan.batches_after(done):
            samples = self._sampler._samples_at(epoch, planned.places)
            indices = samples if plan.batch_size else samples[0]
            noise = self._sampler._hash(epoch, planned.places.start)
            yield _Seeded(noise, indices) if self._has_workers else indices


class ResumableLoader:
    """A copy of `loader` whose batches are those of an EpochPlan."""

    def __init__(self, loader: Any, sampler: Sampler, per_step: int) -> None:
        self.sampler = sampler
        self._per_step = per_step
        self._indices = _Indices(sampler, getattr(loader, "num_workers", 0) > 0)
        known = reversed(registry.data_loaders())  # A later framework may wrap an earlier one's.
        copies = (x.with_indices(loader, sampler, self._indices) for x in known)
        self._loader: Any = next((copy for copy in copies if copy is not None), None)
        if self._loader is None:
            raise InvalidError(
                f"a Sampler needs a DataLoader that takes sampler=, not a {type(loader).__name__}. "
                "For another kind of loader, use a sampler of its own framework"
            )
        self._batcher = loader.batch_sampler

    def plan(self) -> EpochPlan:
        sampler, batcher = self.sampler, self._batcher
        size, drop_last = (
            (None, False) if batcher is None else (batcher.batch_size, batcher.drop_last)
        )
        return EpochPlan(
            sampler._length,
            *sampler._place(),
            size,
            self._per_step,
            sampler._drop_last or drop_last,
        )

    def open(self, epoch: int, done: int) -> Iterator[tuple[Any, float, int | None]]:
        """Each batch after `done` samples, with its BatchPlan's `weight` and `done`."""
        plan, loader = self.plan(), self._loader
        if not plan.steps(0):
            raise InvalidError(
                f"with drop_last, {plan.length} samples do not fill one step of {plan.global_batch}"
            )
        if not plan.steps(done):
            return
        self._indices.start = plan, epoch, done
        loader.generator.manual_seed(
            int.from_bytes(self.sampler._hash(epoch, 0, plan.rank)[:7], "big")
        )
        has_warned = False
        for batch, planned in zip(loader, plan.batches_after(done), strict=True):
            if not planned.weight and not has_warned:
                has_warned = True
                logger.warning(
                    "too few samples are left in epoch %d for a step's %d batches, so rank %d "
                    "repeats one, with a weight of 0",
                    epoch,
                    plan.batches,
                    plan.rank,
                )
            yield batch, planned.weight, planned.done

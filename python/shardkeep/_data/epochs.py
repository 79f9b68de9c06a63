"""Replays an epoch: makes a loader's order follow from the epoch and the global generators."""

import contextlib
from collections.abc import Iterator
from typing import Any

from shardkeep._base.errors import InvalidError
from shardkeep._protocols import registry
from shardkeep._state import rng

_END = object()


@contextlib.contextmanager
def generators_at(state: dict[str, Any] | None) -> Iterator[None]:
    """Sets the global generators to `state`, if given, and afterwards undoes what was drawn."""
    now = rng.capture(0)
    rng.restore(state or now)
    try:
        yield
    finally:
        rng.restore(now)


def discard(batches: Iterator[Any], count: int, epoch: int, advice: str) -> None:
    """Takes `count` batches that an earlier job has trained on. `advice` is for the error."""
    if any(next(batches, _END) is _END for _ in range(count)):
        raise InvalidError(
            f"the data has fewer batches than are done in epoch {epoch}. Resume with the same data "
            f"and global batch, or {advice}"
        )


def _unwrapped(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)


def has_workers(loader: Any) -> bool:
    """Whether the loader has started persistent workers."""
    return getattr(_unwrapped(loader), "_iterator", None) is not None


def start_workers(loader: Any) -> None:
    """Starts persistent workers. Only their start draws a seed, so later epochs draw alike."""
    loader = _unwrapped(loader)
    if getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", 0) is None:
        with generators_at(None):
            iter(loader)


def _wrapped_in(sampler: Any) -> Any:
    """The sampler whose order Lightning's `DistributedSamplerWrapper` shards, or else None."""
    return getattr(getattr(sampler, "dataset", None), "_sampler", None)


class Epochs:
    """Sets a loader, its samplers and their private generators to the start of any epoch."""

    def __init__(self, loader: Any) -> None:
        inner = getattr(loader, "_dataloader", loader)  # A sharding wrapper keeps it there.
        batcher = getattr(inner, "batch_sampler", None)
        samplers = [getattr(holder, "sampler", None) for holder in (inner, batcher)]
        wrapped = [own for own in map(_wrapped_in, samplers) if own is not None]
        self.has_wrapped_sampler = bool(wrapped)
        self._loader = loader
        self._holders = list({id(x): x for x in (loader, batcher, *samplers, *wrapped)}.values())
        generators = (getattr(holder, "generator", None) for holder in self._holders)
        checks = [known.is_private_generator for known in registry.data_loaders()]
        self._seeds: dict[Any, int] = {
            own: own.initial_seed() for own in generators if own and any(f(own) for f in checks)
        }

    @property
    def seeds(self) -> list[int]:
        """The first seeds of the private generators. A loader may have drawn them at random."""
        return list(self._seeds.values())

    @seeds.setter
    def seeds(self, seeds: list[int]) -> None:
        self._seeds.update(zip(list(self._seeds), seeds, strict=False))

    def begin(self, epoch: int) -> None:
        """Call it before the loader is opened."""
        start_workers(self._loader)
        for generator, seed in self._seeds.items():
            generator.manual_seed((seed + epoch * 0x9E3779B97F4A7C15) % 2**64)
        for holder in self._holders:
            if set_epoch := getattr(holder, "set_epoch", None):
                set_epoch(epoch)

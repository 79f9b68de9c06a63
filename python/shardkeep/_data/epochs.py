"""Makes the order of a loader's epoch follow from its number and the global generators alone."""

import sys
from typing import Any

from shardkeep._state import rng


def has_workers(loader: Any) -> bool:
    """Whether it has started persistent ones."""
    return getattr(getattr(loader, "base_dataloader", loader), "_iterator", None) is not None


def start_workers(loader: Any) -> None:
    """With persistent workers, only a loader's first opening draws a seed for them."""
    loader = getattr(loader, "base_dataloader", loader)  # Of Accelerate's.
    if getattr(loader, "persistent_workers", False) and getattr(loader, "_iterator", 0) is None:
        now = rng.capture(0)
        iter(loader)
        rng.restore(now)


class Epochs:
    def __init__(self, loader: Any) -> None:
        inner = getattr(loader, "_dataloader", loader)  # Of Paddle's shard_dataloader.
        batcher = getattr(inner, "batch_sampler", None)
        samplers = (getattr(holder, "sampler", None) for holder in (inner, batcher))
        self._loader = loader
        self._holders = list({id(x): x for x in (loader, batcher, *samplers)}.values())
        torch = sys.modules.get("torch")
        self._seeds = {
            own: own.initial_seed()
            for own in (getattr(holder, "generator", None) for holder in self._holders)
            if torch and isinstance(own, torch.Generator) and own is not torch.default_generator
        }

    def begin(self, epoch: int) -> None:
        """Call it before the loader is opened."""
        start_workers(self._loader)
        for generator, seed in self._seeds.items():
            generator.manual_seed((seed + epoch * 0x9E3779B97F4A7C15) % 2**64)
        for holder in self._holders:
            if set_epoch := getattr(holder, "set_epoch", None):
                set_epoch(epoch)

"""What `Batches` needs to know about PyTorch's DataLoader."""

import copy
from typing import Any

import torch

from shardkeep.adapters import DataLoaders, InvalidError


class TorchLoaders(DataLoaders):
    def is_private_generator(self, generator: Any) -> bool:
        return isinstance(generator, torch.Generator) and generator is not torch.default_generator

    def seed_worker(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def with_indices(self, loader: Any, sampler: Any, indices: Any) -> Any:
        if not isinstance(loader, torch.utils.data.DataLoader):
            return None
        batcher: Any = loader.batch_sampler
        if batcher is not None and (
            type(batcher).__name__ != "BatchSampler" or batcher.sampler is not sampler
        ):
            raise InvalidError(
                f"Batches cannot tell which samples a {type(batcher).__name__} takes from the "
                "Sampler; give the DataLoader sampler= and batch_size="
            )
        if batcher is None and loader.sampler is not sampler:
            raise InvalidError(
                f"give the DataLoader the Sampler itself, not a {type(loader.sampler).__name__}"
            )
        if not getattr(loader, "in_order", True):
            raise InvalidError(
                "with in_order=False a DataLoader has no position that could be saved"
            )
        own = copy.copy(loader)
        # A DataLoader refuses a new sampler through setattr. With no generator of its own, each
        # iterator would draw from the global one, and a resumed run makes one iterator more.
        vars(own).update(
            {"sampler" if batcher is None else "batch_sampler": indices},
            generator=torch.Generator(),
            _iterator=None,
        )
        return own

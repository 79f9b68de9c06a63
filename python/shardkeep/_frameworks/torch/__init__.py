"""The adapter for PyTorch. It is imported only once the program has imported torch."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from shardkeep import adapters
from shardkeep._frameworks.optimizer_dicts import OptimizerDict
from shardkeep._frameworks.versions import require
from shardkeep.adapters import Finish, LoadContext, Mode, Scope, StoredEntry

require("torch")  # First, since the imports below may fail on an older one.

from . import (  # noqa: E402
    deferrable,
    flattening,
    generators,
    held_state,
    loaders,
    modules,
    new_subclasses,
    optimizer_wrappers,
    optimizers,
    rng,
    schedulers,
    subclasses,
    tensors,
    values,
)


class Torch(adapters.Framework):
    def handler_for(
        self, cls: type
    ) -> adapters.Handler | adapters.TensorHandler | adapters.ValueHandler | None:
        if issubclass(cls, torch.Tensor):
            if tensors.is_dtensor_class(cls):
                return subclasses.ShardedHandler(cls)
            is_flattened = flattening.is_flattened(cls)
            return subclasses.SubclassHandler(cls) if is_flattened else tensors.DenseHandler(cls)
        if issubclass(cls, torch.nn.Module):
            return modules.ModuleHandler()
        if issubclass(cls, torch.optim.Optimizer):
            return optimizers.OptimizerHandler()
        if issubclass(cls, torch.optim.lr_scheduler.LRScheduler):
            return schedulers.SchedulerHandler()
        if issubclass(cls, torch.Generator):
            return generators.TorchGeneratorHandler()
        return optimizer_wrappers.WrapperHandler() if held_state.is_optimizer_class(cls) else None

    def allocate(self, entry: StoredEntry) -> torch.Tensor:
        return tensors.allocate(entry)

    def build(self, context: LoadContext, entry: StoredEntry, scope: Scope) -> Finish:
        return new_subclasses.build(context, entry, scope)

    def load_mapping(
        self,
        context: LoadContext,
        entry: StoredEntry,
        mapping: Mapping[Any, Any],
        scope: Scope,
        mode: Mode,
    ) -> Finish | None:
        if not (entry.type.startswith("optimizer:") and OptimizerDict.is_one(mapping)):
            return None
        return OptimizerDict(context, entry.name, scope, mode).visit(mapping)

    def generators(self) -> adapters.Generators:
        return rng

    def value_codec(self) -> adapters.ValueCodec:
        return values

    def data_loaders(self) -> adapters.DataLoaders:
        return loaders.TorchLoaders()

    def job(self) -> adapters.Job | None:
        dist = sys.modules.get("torch.distributed")
        if dist is None or not dist.is_available() or not dist.is_initialized():
            return None
        return adapters.Job(dist.get_rank(), dist.get_world_size())

    def process_group(self, group: Any) -> adapters.ProcessGroup:
        from .group import side_group  # Some builds of PyTorch have no torch.distributed.

        return side_group(group)

    def before_each_step(self, wait: Callable[[], None], is_needed: Callable[[], bool]) -> None:
        deferrable.call_before_each_step(wait, is_needed)

"""The adapter for PyTorch. It is imported only once the program has imported torch."""

import torch

from shardkeep._state.nodes import Handling, Node

from . import modules, optimizers, schedulers, tensors


def handling_of(kind: type) -> Handling | None:
    """How to save and load objects of `kind`, if it is one of PyTorch's."""
    if issubclass(kind, torch.Tensor):
        sharded = tensors.is_dtensor_class(kind)
        return Handling(Node.TENSOR, add=tensors.add_dtensors if sharded else tensors.add_tensors)
    if issubclass(kind, torch.nn.Module):
        return Handling(Node.ADAPTED, save=modules.save, load=modules.load)
    if issubclass(kind, torch.optim.Optimizer):
        return Handling(Node.ADAPTED, save=optimizers.save, load=optimizers.load)
    if issubclass(kind, torch.optim.lr_scheduler.LRScheduler):
        return Handling(Node.ADAPTED, save=schedulers.save, load=schedulers.load)
    return None

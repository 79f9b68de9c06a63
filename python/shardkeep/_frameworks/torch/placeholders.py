"""Gives the tensors that only training would allocate their stored shapes, before a load."""

import functools
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep.adapters import Kind, LoadContext, escape

from .hooks import loads_itself
from .storages import is_dense
from .tensors import dtype_named
from .wrappers import prefixed_modules


def _is_placeholder(module: torch.nn.Module, key: str, tensor: Any) -> bool:
    """A lazy tensor, or a buffer that is empty or None and that no hook looks after."""
    if is_lazy(tensor):
        return True
    if key not in module._buffers or key in module._non_persistent_buffers_set:
        return False
    if tensor is None:  # In a norm layer, that says that it keeps no statistics.
        is_blank = not hasattr(module, "track_running_stats")
    else:
        is_blank = is_dense(tensor) and not tensor.numel()
    return is_blank and not loads_itself(module)


def _placeholders_in(module: torch.nn.Module) -> list[tuple[str, Any]]:
    held = (*module._parameters.items(), *module._buffers.items())
    return [(key, tensor) for key, tensor in held if _is_placeholder(module, key, tensor)]


def _take_back(tensor: torch.Tensor, kind: type, data: torch.Tensor) -> None:
    tensor.data = data
    tensor.__class__ = kind


def allocate_placeholders(context: LoadContext, name: str, modules: list[torch.nn.Module]) -> None:
    """For the first of `modules`, which has the others. Their optimizers then see the shapes."""
    if not any(map(_placeholders_in, modules)):
        return
    root = modules[0]
    for prefix, module in prefixed_modules(root):
        for key, tensor in _placeholders_in(module):
            found = context.stored.find(f"{name}/{escape(prefix + key, name)}")
            if found is None or found.kind is not Kind.TENSOR or not found.loadable:
                continue
            dtype = dtype_named(found.dtype)
            if tensor is None:
                near = next((x for m in (module, root) for x in m.parameters()), None)
                device = "cpu" if near is None else near.device
                module._buffers[key] = torch.empty(found.shape, dtype=dtype, device=device)
                context.on_failure(functools.partial(module._buffers.update, {key: None}))
                continue
            context.on_failure(functools.partial(_take_back, tensor, type(tensor), tensor.data))
            if is_lazy(tensor):
                tensor.materialize(tuple(found.shape))
            else:
                is_cast = dtype.is_floating_point and tensor.is_floating_point()
                tensor.data = tensor.new_empty(found.shape, dtype=None if is_cast else dtype)

"""Finds where a checkpoint differs from a model in ways that the model's load hooks resolve.

A hook may resize a buffer, as an observer's does, or take names that the model does not give.
"""

import copy
import functools
from typing import Any

import torch

from shardkeep.adapters import Finish, Kind, LoadContext, Scope, StoredEntry, escape, unescape

from .hooks import Hooks
from .storages import is_dense
from .survey import standard_entries
from .tensors import dtype_named
from .wrappers import unwrapped, wrapped


def _ones(shape: Any, dtype: torch.dtype, device: Any) -> torch.Tensor:
    """They take no memory."""
    return torch.ones((), dtype=dtype, device=device).expand(shape)


class Adaptation:
    """Its keys are those of the model's state_dict.

    Attributes:
        taken: The stored entries that the hooks get as they are, by key.
        dropped: The keys that the checkpoint lacks, and that the hooks make of others.
    """

    def __init__(
        self, context: LoadContext, name: str, root: torch.nn.Module, hooks: Hooks
    ) -> None:
        self._context, self._name, self._root, self._hooks = context, name, root, hooks
        self._devices: dict[str, Any] = {}
        self.taken: dict[str, StoredEntry] = {}
        self.dropped: list[str] = []

    def _full(self, name: str) -> str:
        return f"{self._name}/{escape(name, self._name)}"

    def find(self, state_dict: Any, known: set[str]) -> None:
        """`known` has the names that the load asks for in any case."""
        stored, absent = self._context.stored, []
        weights: dict[str, StoredEntry] = {}
        for key, node in state_dict.items():
            name = unwrapped(self._root, key)
            if not self._hooks.see(name) or name.endswith("_extra_state"):
                continue
            if not stored.has(self._full(name)):
                absent.append(key)
            elif (found := stored.find(self._full(name))) and self._is_resized(node, found):
                self._devices[key] = node.device
                is_weight = node.requires_grad or isinstance(node, torch.nn.Parameter)
                (weights if is_weight else self.taken)[key] = found
        names = (unescape(part) for part in stored.children(self._name))
        others = {
            wrapped(self._root, name): found
            for name in names
            if name not in known and self._hooks.see(name)
            if (found := stored.find(self._full(name))) and found.loadable
        }
        if others and self._try(state_dict, weights, others, absent):
            return
        if weights:
            self._try(state_dict, weights, {}, [])

    def _is_resized(self, node: Any, found: StoredEntry) -> bool:
        is_tensor = is_dense(node) and found.kind is Kind.TENSOR and found.loadable
        return is_tensor and not self._context.options.grows and tuple(found.shape) != node.shape

    def _stand_in(self, key: str, found: StoredEntry) -> Any:
        if found.kind is Kind.TENSOR:
            return _ones(found.shape, dtype_named(found.dtype), self._devices.get(key, "cpu"))
        return self._context.stored.value(found.name) if found.kind is Kind.VALUE else {}

    def _try(
        self,
        state_dict: Any,
        weights: dict[str, StoredEntry],
        others: dict[str, StoredEntry],
        absent: list[str],
    ) -> bool:
        """Takes these if the hooks do. If not, the load names what does not fit."""
        trial, needed = copy.copy(state_dict), [unwrapped(self._root, key) for key in absent]
        trial.update({key: self._stand_in(key, x) for key, x in (weights | others).items()})
        for key in absent:
            del trial[key]
        try:
            shapes = self._hooks.rehearse(trial, needed)
        except Exception:
            return False
        if not absent and any(unwrapped(self._root, key) not in shapes for key in others):
            return False  # The hooks only ignore them.
        self.taken |= weights | others
        self.dropped = absent
        self._show_shapes(shapes)
        return True

    def _show_shapes(self, shapes: dict[str, Any]) -> None:
        """Until the tensors are read, parameters have their later shapes, for their optimizers."""
        for name, tensor in standard_entries(self._root):
            if (
                is_dense(tensor)
                and tensor.requires_grad
                and shapes.get(name) not in (None, tensor.shape)
            ):
                take_back = functools.partial(setattr, tensor, "data", tensor.data)
                self._context.on_filled(take_back)
                self._context.on_failure(take_back)
                tensor.data = _ones(shapes[name], tensor.dtype, tensor.device)

    def request(self, key: str, scope: Scope) -> Finish:
        build = self._context.build(self.taken[key].name, scope, framework="torch")
        return (lambda: build().to(self._devices[key])) if key in self._devices else build

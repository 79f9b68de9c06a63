"""Turns what torch.distributed.checkpoint's planners hold into states, and back."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.metadata import BytesStorageMetadata
from torch.utils._pytree import tree_leaves

from .._core import Scope
from .._errors import Error
from .._local import Local
from .._names import escape
from .._nodes import Handling, Node, handlings, is_plain
from .._optimizer_dicts import GROUP, OptimizerDict, empty_group
from .._torch.tensors import is_dtensor_class
from .._wrappers import Shard

if TYPE_CHECKING:
    from .._saving import Saver


def _shard_of(tensor: Any) -> Shard:
    shards, shape = tensor.local_shards(), tuple(tensor.size())
    if len(shards) > 1:
        raise Error("a ShardedTensor with several shards on one rank is not supported")
    if shards:
        return Shard(shards[0].tensor, shape, shards[0].metadata.shard_offsets)
    nothing = (0,) * len(shape)
    return Shard(torch.empty(nothing, dtype=tensor.dtype), shape, nothing)


def _to_save(leaf: Any) -> Any:
    """DCP lets replicas differ, and keeps any one of them. This keeps each that differs."""
    if isinstance(leaf, ShardedTensor):
        return _shard_of(leaf)
    if is_dtensor_class(type(leaf)):
        return leaf
    return Local(leaf.getvalue() if isinstance(leaf, io.BytesIO) else leaf)


@dataclass
class _ByParameter:
    """An optimizer's state_dict, stored as a live optimizer is, so that one can load it."""

    slots: dict[str, Any]
    groups: list[tuple[list[str], dict[str, Any]]]  # The parameters, and their settings.
    extras: dict[str, Any]

    @classmethod
    def of(cls, node: Mapping[str, Any]) -> _ByParameter | None:
        """None unless it has the names of its parameters, as get_state_dict gives them."""
        if "param_groups" not in node:
            return cls._of_flattened(node)
        stated = node["param_groups"]
        if not isinstance(stated, list) or not all(isinstance(g, dict) for g in stated):
            return None
        groups = [{key: getattr(x, "value", x) for key, x in group.items()} for group in stated]
        members = [group.pop("params", [None]) for group in groups]
        if not all(isinstance(name, str) for names in members for name in names):
            return None
        settings = [{k: v for k, v in group.items() if k != "param_names"} for group in groups]
        extras = {key: x for key, x in node.items() if key not in ("state", "param_groups")}
        return cls(node.get("state", {}), list(zip(members, settings, strict=True)), extras)

    @classmethod
    def _of_flattened(cls, node: Mapping[str, Any]) -> _ByParameter | None:
        found: dict[str, dict[str, Any]] = {"state": {}, "param_groups": {}}
        for key, leaf in node.items():
            kind, _, rest = key.partition(".")
            label, _, last = rest.rpartition(".")
            if kind not in found or not label:
                return None
            item = leaf if kind == "state" else getattr(leaf, "value", leaf)
            found[kind].setdefault(label, {})[last] = item
        return cls(found["state"], [([k], v) for k, v in found["param_groups"].items()], {})


def _save(saver: Saver, name: str, optimizer: _ByParameter, scope: Scope) -> None:
    saver.container(name, "optimizer::", scope)
    for number, (members, settings) in enumerate(optimizer.groups):
        names = [f"{name}/{escape(member, name)}/{GROUP}" for member in members]
        saver.value(names or [empty_group(name, number)], settings, Scope.BUFFER)
    for member, slots in optimizer.slots.items():
        saver.items(f"{name}/{escape(member, name)}/", slots, scope, inner=True)
    if optimizer.extras:
        saver.visit(f"{name}/@extra", optimizer.extras, scope, inner=True)


handlings[_ByParameter] = Handling(Node.ADAPTED, save=_save)


def _bare(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _bare(item) for key, item in node.items()}
    return list(map(_bare, node)) if isinstance(node, list) else getattr(node, "value", node)


def _gathered(node: Any) -> Any:
    """Puts together what DCP has taken apart: optimizers, and lists that have no tensor."""
    if OptimizerDict.is_one(node) and (optimizer := _ByParameter.of(node)):
        return optimizer
    if isinstance(node, dict):
        return {key: _gathered(item) for key, item in node.items()}
    if not isinstance(node, list):
        return node
    return Local(bare) if is_plain(bare := _bare(node)) else list(map(_gathered, node))


def state_to_save(planner: Any) -> dict[str, Any]:
    leaves = {key: _to_save(leaf) for key, leaf in planner.state_dict.items()}
    if planner.flatten_state_dict:
        paths = {key: planner.mappings.get(key, (key,)) for key in leaves}
        leaves = unflatten_state_dict(leaves, paths)
    return {key: _gathered(node) for key, node in leaves.items()}


def _has_holes(node: Any) -> bool:
    """The planner has put None in the place of each object that it does not know, as an array."""
    return isinstance(node, list | tuple) and is_plain(node) and None in tree_leaves(node)


def state_to_fill(node: Any) -> Any:
    """A copy with the same tensors. It has no empty dicts, which DCP does not store."""
    if isinstance(node, Mapping):
        items = {key: state_to_fill(item) for key, item in node.items()}
        items |= {k: None for k, x in items.items() if k != "param_groups" and _has_holes(x)}
        return {key: item for key, item in items.items() if not isinstance(item, dict) or item}
    if isinstance(node, list):
        return list(map(state_to_fill, node))
    if isinstance(node, ShardedTensor):
        return _shard_of(node)
    return None if isinstance(node, BytesStorageMetadata | io.BytesIO) else node


def merged(original: Any, filled: Any) -> Any:
    """`original`, with the values of its filled copy."""
    if isinstance(original, dict) and isinstance(filled, Mapping):
        for key, item in filled.items():  # A Counter's update would add.
            original[key] = merged(original.get(key), item)
    elif isinstance(original, list) and isinstance(filled, list):
        original[:] = [*map(merged, original, filled), *filled[len(original) :]]
    elif filled is None and isinstance(original, io.BytesIO | list | tuple):
        pass  # It is missing.
    elif isinstance(original, io.BytesIO) and isinstance(filled, bytes | bytearray):
        return io.BytesIO(filled)
    elif not isinstance(original, ShardedTensor):
        return filled
    return original

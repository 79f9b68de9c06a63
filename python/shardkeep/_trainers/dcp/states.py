"""Turns what torch.distributed.checkpoint's planners hold into states, and back."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.checkpoint._nested_dict import unflatten_state_dict
from torch.distributed.checkpoint.metadata import BytesStorageMetadata
from torch.utils._pytree import tree_leaves

from shardkeep._base.names import escape
from shardkeep._frameworks.optimizer_dicts import GROUP, OptimizerDict, empty_group
from shardkeep._frameworks.torch.modules import STATISTICS
from shardkeep._frameworks.torch.tensors import add_shards, is_dtensor_class
from shardkeep._protocols.shards import Shard
from shardkeep._state.classes import refuse_object
from shardkeep._state.nodes import is_plain
from shardkeep._trainers.rank_local import RankLocal
from shardkeep.adapters import (
    Handler,
    LoadContext,
    Mode,
    SaveContext,
    Scope,
    names_under,
    register_handler,
)


@dataclass
class _Shards:
    """What a rank has of a ShardedTensor, if that is not exactly one box."""

    boxes: list[Shard]


class _ShardsHandler(Handler):
    needs_object = False

    def save(self, context: SaveContext, name: str, node: _Shards, scope: Scope) -> None:
        if node.boxes:
            add_shards(context, name, node.boxes, scope)

    def load(
        self, context: LoadContext, name: str, node: _Shards, scope: Scope, mode: Mode
    ) -> None:
        add_shards(context, name, node.boxes, scope)


register_handler(_Shards, _ShardsHandler())


def _boxes_of(tensor: Any, origin: Sequence[int]) -> Iterator[tuple[torch.Tensor, list[int]]]:
    """Under FSDP1 over tensor parallelism, a shard is a ShardedTensor itself."""
    for shard in tensor.local_shards():
        offset = [a + b for a, b in zip(origin, shard.metadata.shard_offsets, strict=True)]
        if isinstance(shard.tensor, ShardedTensor):
            yield from _boxes_of(shard.tensor, offset)
        elif shard.tensor.numel():
            yield shard.tensor, offset


def _part_of(tensor: Any) -> Shard | _Shards:
    shape = tuple(tensor.size())
    origin = (0,) * len(shape)
    boxes = [Shard(local, shape, offset) for local, offset in _boxes_of(tensor, origin)]
    if not boxes:
        return Shard(torch.empty(origin, dtype=tensor.dtype), shape, origin)
    return boxes[0] if len(boxes) == 1 else _Shards(boxes)


def _to_save(key: str, leaf: Any) -> Any:
    """DCP keeps any one copy of a replicated tensor. Shardkeep keeps each copy that differs."""
    refuse_object(key, leaf)  # Below the top level, DCP's planner drops it before a load.
    if isinstance(leaf, ShardedTensor):
        return _part_of(leaf)
    if is_dtensor_class(type(leaf)):
        return leaf
    is_float = isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
    if is_float and key.rpartition(".")[2] not in STATISTICS:
        return RankLocal(leaf, scope=Scope.COPIES)
    return RankLocal(leaf)


@dataclass
class _ByParameter:
    """An optimizer's state_dict, stored as a live optimizer is, so that one can load it."""

    state: dict[str, Any]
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


class _ByParameterHandler(Handler):
    needs_object = False

    def save(self, context: SaveContext, name: str, node: _ByParameter, scope: Scope) -> None:
        context.container(name, "optimizer::", scope)
        for number, (members, settings) in enumerate(node.groups):
            names = [f"{name}/{escape(member, name)}/{GROUP}" for member in members]
            context.value(names or [empty_group(name, number)], settings, Scope.BUFFER)
        for member, state in node.state.items():
            names = names_under(f"{name}/{escape(member, name)}/", state)
            context.visit_all(names, list(state.values()), scope)
        if node.extras:
            context.visit(f"{name}/@extra", node.extras, scope)


register_handler(_ByParameter, _ByParameterHandler())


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
    return RankLocal(bare) if is_plain(bare := _bare(node)) else list(map(_gathered, node))


def state_to_save(planner: Any) -> dict[str, Any]:
    leaves = {key: _to_save(str(key), leaf) for key, leaf in planner.state_dict.items()}
    if planner.flatten_state_dict:
        # The planner drops a ShardedTensor of which this rank has nothing. In a list, None would
        # take its place.
        for key, path in planner.mappings.items():
            if key not in leaves and isinstance(path[-1], int):
                leaves[key] = _Shards([])
        paths = {key: planner.mappings.get(key, (key,)) for key in leaves}
        leaves = unflatten_state_dict(leaves, paths)
    return {key: _gathered(node) for key, node in leaves.items()}


def _has_holes(node: Any) -> bool:
    """Whether the planner has put None in the place of an unknown object, such as an array."""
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
        return _part_of(node)
    return None if isinstance(node, BytesStorageMetadata) else node


def _lengths_in(node: Any, prefix: str) -> Iterator[tuple[str, int]]:
    """Of the lists and tuples of a state, by name."""
    if isinstance(node, list | tuple):
        yield prefix[:-1], len(node)
    if isinstance(node, Mapping | list | tuple) and not is_plain(node):
        for key, item in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _lengths_in(item, f"{prefix}{escape(key, prefix)}/")


def past_the_end(state: Any, unused: list[str]) -> str | None:
    """One of the `unused` names that is of an item which a list of the state has no place for."""
    lengths = dict(_lengths_in(state, "")) if unused else {}
    for name in unused:
        parts = name.split("/")
        for at, part in enumerate(parts):
            if part.isdigit() and int(part) >= lengths.get("/".join(parts[:at]), math.inf):
                return name
    return None


def merged(original: Any, filled: Any) -> Any:
    """`original`, with the values of its filled copy."""
    if isinstance(original, dict) and isinstance(filled, Mapping):
        for key, item in filled.items():  # A Counter's update would add.
            original[key] = merged(original.get(key), item)
    elif isinstance(original, list) and isinstance(filled, list):
        original[:] = [*map(merged, original, filled), *filled[len(original) :]]
    elif filled is None and _has_holes(original):
        pass  # It is missing.
    elif not isinstance(original, ShardedTensor):
        return filled
    return original

"""The names of an engine's tensors: the same at any stage and size."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardkeep._frameworks.torch.modules import Contents, modules_in
from shardkeep.adapters import Scope

OWN_KEY = "deepspeed"  # The top-level key for the engine's counters and the like.


@dataclass
class Member:
    key: str  # In the module's state_dict.
    label: str
    node: Any
    scope: Scope
    # In a tied module, a later stage's tensor is a copy that is kept equal, or has its own values.
    is_copy: bool = False
    stage_prefix: str = ""


def _experts(module: torch.nn.Module) -> dict[int, tuple[str, str]]:
    """By the id of an expert's tensor, the local part of its name and the global one."""
    changes: dict[int, tuple[str, str]] = {}
    for layer in module.modules():
        experts = getattr(getattr(layer, "experts", None), "deepspeed_experts", None)
        if experts is None or not hasattr(layer, "ep_group"):
            continue
        first = dist.get_rank(layer.ep_group) * len(experts)  # type: ignore[arg-type]
        for number, expert in enumerate(experts):
            change = (f".deepspeed_experts.{number}.", f".deepspeed_experts.{first + number}.")
            changes |= dict.fromkeys(map(id, (*expert.parameters(), *expert.buffers())), change)
    return changes


def members_of(module: torch.nn.Module, scope: Scope) -> list[Member]:
    experts = _experts(module)
    members = []
    for key, name, node, own_scope in Contents("", modules_in(module), scope).entries():
        member = Member(key, name[1:], node, own_scope)
        if id(node) in experts:
            member.label, member.scope = member.label.replace(*experts[id(node)], 1), scope
        members.append(member)
    for key, tie in getattr(module, "tied_comms", {}).items():
        if not (number := tie["ranks"].index(dist.get_rank())):
            continue
        paths = [tie["weight_attr"]] if isinstance(tie["weight_attr"], str) else tie["weight_attr"]
        kept_equal = {id(functools.reduce(getattr, p.split("."), tie["module"])) for p in paths}
        for member in members:
            if member.key.startswith(f"tied_modules.{key}."):
                member.is_copy = id(member.node) in kept_equal
                member.stage_prefix = "" if member.is_copy else f"{OWN_KEY}/tied_use_{number}/"
    return members

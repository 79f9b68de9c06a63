"""Asks an optimizer what state it makes, without touching it or its parameters."""

import collections
import inspect
from typing import Any

import torch

from shardkeep._frameworks.optimizer_dicts import settings_in
from shardkeep.adapters import InvalidError


def first_state(name: str, optimizer: Any, parameter: Any, group: dict[str, Any]) -> dict[str, Any]:
    """What a copy of the optimizer makes in one step, for zeros that stand in for `parameter`."""
    stand_in = torch.zeros_like(parameter, requires_grad=False)
    stand_in.requires_grad_().grad = torch.zeros_like(stand_in)
    trial = object.__new__(type(optimizer))
    groups = [settings_in(group) | {"params": [stand_in]}]
    state: dict[Any, dict[str, Any]] = collections.defaultdict(dict)
    vars(trial).update(vars(optimizer), param_groups=groups, state=state)
    try:
        with torch.no_grad(), torch.random.fork_rng([stand_in.device] if stand_in.is_cuda else []):
            inspect.unwrap(type(trial).step)(trial)  # Without its hooks.
    except Exception as error:
        raise InvalidError(
            f"only {type(optimizer).__name__} can make {name!r} for this rank, and a trial of its "
            f"step has failed with {error!r}. Let it take one step before the load"
        ) from error
    if "step" in state[stand_in]:
        state[stand_in]["step"] *= 0
    return state[stand_in]

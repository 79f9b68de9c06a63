"""Optimizers that are no torch.optim.Optimizer. They go by their state_dict, if that is whole."""

from typing import Any

import torch

from shardkeep.adapters import Finish, Handler, LoadContext, Mode, SaveContext, Scope

from .held_state import check_class, check_whole, optimizers_in
from .tensors import has_shards, is_dtensor_class
from .trial_step import first_state


def _allocate_shards(context: LoadContext, name: str, inner: torch.optim.Optimizer) -> None:
    """A state_dict does not say how state that has yet to be made is sharded."""
    context.on_failure(inner.state.clear)
    for group in inner.param_groups:
        for parameter in group["params"]:
            if parameter.requires_grad and is_dtensor_class(type(parameter)):
                inner.state[parameter] = first_state(name, inner, parameter, group)


class WrapperHandler(Handler):
    def save(self, context: SaveContext, name: str, node: Any, scope: Scope) -> None:
        check_class(name, node)
        context.stateful(name, node, scope)
        check_whole(context, name, node)

    def load(self, context: LoadContext, name: str, node: Any, scope: Scope, mode: Mode) -> Finish:
        check_class(name, node)
        for inner in optimizers_in(node) if has_shards(context.stored, name) else ():
            if isinstance(inner, torch.optim.Optimizer) and vars(inner).get("state") == {}:
                _allocate_shards(context, name, inner)
        return context.stateful(name, node, scope)

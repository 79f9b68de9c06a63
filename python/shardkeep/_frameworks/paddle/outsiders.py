"""Optimizers that are not in the state, but would undo a load. No weight knows its optimizer."""

import gc
from typing import Any

import paddle

from shardkeep.adapters import InvalidError

from .classes import class_names
from .tensors import Weight
from .wrapping import BY_RANGE, HALVES, STAGE_2, Stack, unwrap


def _optimizers() -> list[Any]:
    objects = gc.get_objects()
    kinds = {
        kind
        for kind in set(map(type, objects))
        if issubclass(kind, paddle.optimizer.Optimizer) or kind.__name__ == BY_RANGE
    }
    return [one for one in objects if type(one) in kinds]


def masters_of(weights: list[Weight]) -> dict[int, Any]:
    """The whole masters in any of the program's optimizers, by the id of their weight's tensor."""
    names = {id(w.tensor): w.name for w in weights if w.tensor.dtype in HALVES}
    masters: dict[int, Any] = {}
    for optimizer in _optimizers() if names else ():
        held = vars(optimizer)
        inner = held.get("_inner_opt", optimizer)
        listed = held.get("_parameter_list") or ()
        for parameter in (p for x in listed for p in (x["params"] if type(x) is dict else [x])):
            if id(parameter) not in names:
                continue
            if held.get("offload") and "_optim" in held:
                raise InvalidError(
                    f"{names[id(parameter)]!r} is under sharding with offload, which is not "
                    "supported"
                )
            if (master := vars(inner).get("_master_weights", {}).get(parameter.name)) is None:
                continue
            is_range = type(optimizer).__name__ == BY_RANGE
            if is_range or masters.setdefault(id(parameter), master) is not master:
                raise InvalidError(
                    f"{names[id(parameter)]!r} has a master weight in an optimizer that is not in "
                    "the state, whose next step would bring the old values back. Put that into the "
                    'state too; for the weights alone, give sk.load only="model"'
                )
    return masters


def check_outermost(stack: Stack) -> None:
    """Beneath the wrapper of stage 2, an optimizer looks as if it stepped all parameters."""
    if stack.is_sharded or paddle.distributed.get_world_size() == 1:
        return
    for wrapper in _optimizers():
        is_stage_2 = STAGE_2 in class_names(type(wrapper)) and "_optim" in vars(wrapper)
        if is_stage_2 and unwrap(wrapper)[0] is stack.inner:
            raise InvalidError(
                f"{stack.name!r} is beneath a {STAGE_2}. Give that wrapper, which is the optimizer "
                "that group_sharded_parallel returns"
            )

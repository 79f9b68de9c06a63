"""A layer's weights with their masters: the master has the weight's name, where there is one."""

from dataclasses import dataclass
from typing import Any

import paddle

from shardkeep._frameworks.common import logger
from shardkeep.adapters import ROUNDED_SUFFIX, Context, LoadContext, SaveContext

from . import tensors
from .memory import dtype_of
from .outsiders import masters_of
from .slices import Slice
from .tensors import Weight
from .wrapping import Share


@dataclass
class Trained:
    """What an optimizer says of a weight."""

    share: Share
    has_master: bool  # Whether any rank has a master for it, or will after a step.
    master: Any  # This rank's master, or None.


def working_name(name: str) -> str:
    key, _, rest = name.partition("/")
    return f"working/{rest}" if key == "model" else f"{key}_working/{rest}"


def _save_values(
    context: Context, name: str, weight: Weight, share: Share | None, sliced: Slice | None
) -> None:
    if sliced is not None:
        sliced.save(context, name, weight.scope)
    elif share is None or share.view is None:
        tensors.add(context, name, weight.tensor, weight.scope)
    elif share.stepped is None:
        tensors.add_nothing(context, name, weight.tensor, dtype_of(weight.tensor))
    else:
        tensors.add(context, name, share.own_values, weight.scope, share.part)


def save(
    context: SaveContext, weight: Weight, trained: Trained | None, sliced: Slice | None
) -> None:
    if trained is None or not trained.has_master:
        _save_values(context, weight.name, weight, trained.share if trained else None, sliced)
        return
    share, dtype = trained.share, dtype_of(weight.tensor)
    if share.stepped is not None:
        # Before the first step it saves the master that Paddle will make, as other ranks may have
        # theirs already.
        if trained.master is None:
            with paddle.no_grad():
                trained.master = paddle.cast(share.own_values, "float32")
        tensors.add(context, weight.name, trained.master, weight.scope, share.part, dtype)
    elif share.view is not None:
        tensors.add_nothing(context, weight.name, weight.tensor, "float32", dtype)
    if not context.options.masters_only:
        _save_values(context, working_name(weight.name), weight, share, sliced)


def load(
    context: LoadContext,
    weights: list[Weight],
    trained: dict[int, Trained],
    slices: dict[int, Slice],
) -> None:
    stored = context.stored
    widened = []
    # An optimizer that is not in the state would bring the old weights back at its next step.
    others = masters_of([w for w in weights if id(w.tensor) not in trained and stored.has(w.name)])
    for weight in weights:
        name, tensor, own = weight.name, weight.tensor, trained.get(id(weight.tensor))
        sliced = slices.get(id(tensor))
        has_master = own is not None and own.has_master
        is_asked = own is not None and own.master is not None
        if own is not None and is_asked:
            tensors.add(context, name, own.master, weight.scope, own.share.part)
        elif id(tensor) in others and stored.has(name):
            tensors.add(context, name, others[id(tensor)], weight.scope)
            has_master = is_asked = True
        elif own is None and sliced and (master := sliced.master()) is not None:
            tensors.add(context, name, master, weight.scope, sliced.part)
            has_master = is_asked = True
        found = stored.find(name)
        working = None if context.options.masters_only else stored.find(working_name(name))
        if found is None:
            source = None if is_asked else name
        elif working is not None and working.dtype == dtype_of(tensor):
            source = working.name
            if not is_asked:  # So that it does not count as unused.
                tensors.add_nothing(context, name, tensor, found.dtype, tied=False)
        else:
            source = name + ROUNDED_SUFFIX if has_master else name
        if source is not None and sliced is not None:
            sliced.load(context, source, weight.scope)
        elif source is not None:
            tensors.add(context, source, tensor, weight.scope)
        if has_master and found is not None and found.dtype in ("float16", "bfloat16"):
            widened.append(name)
    if widened and context.group.rank == 0:
        more = f" and {len(widened) - 1} more" if len(widened) > 1 else ""
        notice = "the checkpoint has no master weights for %r%s, so they are made from 16 bits"
        context.on_success(lambda: logger.warning(notice, widened[0], more))

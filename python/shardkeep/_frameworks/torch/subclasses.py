"""Tensor subclasses, also in DTensors: a record, and the inner tensors below the tensor's name."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, cast

import torch

from shardkeep.adapters import (
    SUBCLASS_TYPE,
    Context,
    InvalidError,
    Kind,
    LoadContext,
    Part,
    SaveContext,
    Scope,
    escape,
    unescape,
)

from . import torchao
from .cuts import Cuts, block_of
from .flattening import Flattened, attributes_of, class_name, cloned, is_flattened
from .subclass_records import BY_RANK, SAVED_BY_RANK, Record, is_subclass, save_record
from .tensors import DenseHandler, DTensorHandler, add_local, is_dtensor_class, local_of

_BLOCK_SIZE = re.compile("(block|group)_?(size)?$")


def _blocks_of(tensor: Any) -> list[int]:
    """The sizes of blocks that its attributes name."""
    items = attributes_of(tensor).items()
    return [x for key, x in items if type(x) is int and x > 0 and _BLOCK_SIZE.search(key)]


def _inner_cuts(flat: Flattened, cuts: Cuts) -> dict[str, Cuts] | None:
    blocks = _blocks_of(flat.tensor) if cuts.by_dim else []
    found = {key: cuts.of_inner(key, x, flat.tensor, blocks) for key, x in flat.tensors().items()}
    return None if None in found.values() else cast("dict[str, Cuts]", found)


def _add(context: Context, name: str, local: Any, cuts: Cuts, scope: Scope, frozen: bool) -> None:
    """Adds this rank's shard of a subclass, or of one of its inner tensors."""
    if is_dtensor_class(type(local)):
        return ShardedHandler(type(local)).add(context, [name], [local], scope, None)
    if not is_flattened(type(local)):
        if frozen and not context.loading:
            cast("SaveContext", context).mark_frozen([name])
        return add_local(context, name, local, scope, cuts.sharding(local))
    flat = Flattened(name, local)
    if (values := torchao.values_in(flat)) is not None:
        context.on_filled(lambda: torchao.drop_cache(local))
        return _add(context, name, values, cuts, scope, frozen)
    if context.loading:
        return _load(cast("LoadContext", context), flat, cuts, scope)
    return _save(cast("SaveContext", context), flat, cuts, scope, frozen)


def _save(context: SaveContext, flat: Flattened, cuts: Cuts, scope: Scope, frozen: bool) -> None:
    flat.check_whole()
    if cuts.by_dim and not flat.tensor.numel():  # Its shapes tell nothing, and the others have all.
        return
    by_key = _inner_cuts(flat, cuts)
    if by_key is None:
        save_by_rank(context, flat, cuts, type(flat.tensor))
        return
    context.container(flat.name, SUBCLASS_TYPE + class_name(type(flat.tensor)), scope)
    save_record(context, flat, cuts, scope)
    for key, own in by_key.items():
        name = f"{flat.name}/{escape(key, flat.name)}"
        # What every shard has all of, such as one scale, may differ among the shards.
        own_scope = max(scope, Scope.BUFFER) if cuts.by_dim and not own.by_dim else scope
        _add(context, name, flat.inner[key], own, own_scope, frozen)


def save_by_rank(context: SaveContext, flat: Flattened, cuts: Cuts, kind: type) -> None:
    """Saves each rank's shard for itself, so that it comes back only under the same cuts."""
    context.container(flat.name, SUBCLASS_TYPE + class_name(kind) + BY_RANK, Scope.SHARED)
    save_record(context, flat, cuts, Scope.PER_RANK)
    for key, inner in flat.inner.items():
        name = f"{flat.name}/{escape(key, flat.name)}"
        _add(context, name, inner, Cuts.none(inner), Scope.PER_RANK, False)


def _load(context: LoadContext, flat: Flattened, cuts: Cuts, scope: Scope) -> None:
    found = context.stored.find(flat.name)
    if found is None or not found.loadable:
        context.request_value(flat.name, scope)  # The core reports it, or lets it be.
        return
    if cuts.by_dim and not flat.tensor.numel():
        return
    if not is_subclass(found):
        what = "plain tensor" if found.kind is Kind.TENSOR else "value or a container"
        raise InvalidError(
            f"{flat.name!r} is a {what} in the checkpoint, but a {type(flat.tensor).__name__} in "
            "the state, and a load does not quantize. Load it first, and convert it afterwards"
        )
    load_into(context, Record(context, found), flat, cuts, scope)


def load_into(
    context: LoadContext, record: Record, flat: Flattened, cuts: Cuts, scope: Scope
) -> None:
    is_resharded = not record.has_cuts(cuts, flat.tensor)
    if record.is_by_rank and is_resharded:
        raise record.cannot_reshard(SAVED_BY_RANK)
    record.check(flat, cuts)
    _match_keys(record, flat)
    if record.is_by_rank:
        cuts, scope = Cuts.none(flat.tensor), Scope.PER_RANK
    by_key = _inner_cuts(flat, cuts)
    if by_key is None:
        raise record.cannot_reshard(
            f"shards of shape {list(flat.tensor.shape)} go through its blocks or its rows"
        )
    context.request_value(record.place, max(scope, Scope.BUFFER))
    for key, own in by_key.items():
        name = f"{flat.name}/{escape(key, flat.name)}"
        _check_inner(context, record, flat, key, own, cuts if is_resharded else None)
        _add(context, name, flat.tensors()[key], own, scope, False)
    context.on_filled(flat.refresh)


def _match_keys(record: Record, flat: Flattened) -> None:
    stored = list(map(unescape, record.parts()))
    for key in flat.inner.keys() - stored:
        raise record.lacks(key)
    for key in (key for key in stored if key not in flat.inner):
        held = getattr(flat.tensor, key, None)
        # A pickle also has the tensors that follow from the inner ones.
        if "attributes" not in record.fields or not isinstance(held, torch.Tensor):
            raise record.misfit(f"{key!r} is in the checkpoint, but not in the state")
        flat.derived[key] = held


def _check_inner(
    context: LoadContext, record: Record, flat: Flattened, key: str, own: Cuts, new: Cuts | None
) -> None:
    """`new` has the tensor's cuts, if they are others than it was saved with."""
    inner, found = flat.tensors()[key], context.stored.find(f"{flat.name}/{escape(key, flat.name)}")
    if found is None or found.kind is not Kind.TENSOR:
        return
    dtype = str(inner.dtype).removeprefix("torch.")
    if found.dtype != dtype:
        raise record.misfit(f"{key!r} is {found.dtype} in the checkpoint, but {dtype} in the state")
    shapes = (
        f"{key!r} has shape {found.shape} in the checkpoint, but {list(own.shape)} in the state"
    )
    if tuple(found.shape) != own.shape:
        why = f"{shapes}, so its blocks differ in size, or the cuts go through them"
        raise record.misfit(shapes) if new is None else record.cannot_reshard(why)
    was_cut = bool(record.fields["cuts"])
    if found.by_rank and was_cut and not own.by_dim and (new is not None or record.is_resized):
        raise record.cannot_reshard(f"each shard has a {key!r} of its own")
    if new is None or own.shape == record.shape:
        return
    dims = {dim for size, dim, _ in record.fields["cuts"] if dim >= 0 and size > 1}
    blocks = _blocks_of(flat.tensor)
    local_shapes = {record.local_shape, *new.local_shapes()}
    for block, shape in itertools.product(blocks, local_shapes):
        if math.prod(shape) % block:
            raise record.cannot_reshard(through_blocks(shape, block))
    is_joined = own.by_dim or found.type.endswith(" shard")
    if is_joined and not block_of(own.shape, record.shape, dims | new.by_dim.keys(), blocks):
        raise record.cannot_reshard(
            f"the shapes {found.shape} and {list(record.shape)} do not show which of its values "
            f"each element of {key!r} is for"
        )


def through_blocks(shape: Sequence[int], block: int) -> str:
    return (
        f"a shard of shape {list(shape)} has {math.prod(shape)} values, which is no multiple of "
        f"its blocks of {block}"
    )


def _is_frozen(tensor: Any) -> bool:
    return getattr(tensor, "_is_param", False) and not tensor.requires_grad


class SubclassHandler(DenseHandler):
    def add(
        self,
        context: Context,
        names: Sequence[str],
        tensors: Sequence[Any],
        scope: Scope,
        part: Part | None,
    ) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            if part is None:
                _add(context, name, tensor, Cuts.none(tensor), scope, _is_frozen(tensor))
            elif (values := torchao.values_in(Flattened(name, tensor))) is not None:
                add_local(context, name, values, scope, part)
            else:
                raise InvalidError(
                    f"{name!r} is a {type(tensor).__name__}, which can be sharded only as a "
                    "DTensor, and not by hand, by FSDP1 or by DeepSpeed"
                )

    def copy(self, tensor: Any) -> Any:
        return cloned("a tensor of the state", tensor)


class ShardedHandler(DTensorHandler):
    """For DTensors, whose class does not tell whether their local tensors are subclasses."""

    def add(
        self,
        context: Context,
        names: Sequence[str],
        tensors: Sequence[Any],
        scope: Scope,
        part: Part | None,
    ) -> None:
        if part is not None:
            super().add(context, names, tensors, scope, part)
            return
        locals_ = self.locals_of(tensors)
        kinds = set(filter(is_flattened, set(map(type, locals_))))
        if not kinds:
            self.add_with_locals(context, names, tensors, locals_, scope)
            return
        for name, tensor in zip(names, tensors, strict=True):
            if type(local := local_of(tensor)) in kinds:
                _add(
                    context, name, local, Cuts.of(context, name, tensor), scope, _is_frozen(tensor)
                )
            else:
                super().add(context, [name], [tensor], scope, None)

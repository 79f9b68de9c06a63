"""New tensors of a stored subclass, for a load to fill where the state has none."""

from typing import Any

import torch

from shardkeep.adapters import Finish, InvalidError, Kind, LoadContext, Scope, StoredEntry, unescape

from .flattening import defined_class
from .subclass_records import Record, is_subclass
from .tensors import dtype_named


class UnbuildableError(InvalidError):
    def __init__(self, record: Record, why: str) -> None:
        super().__init__(
            f"{record.name!r} was saved from a {record.kind}, which a load cannot build anew, as "
            f"{why}. Put one there to be filled"
        )


def _new_inner(context: LoadContext, record: Record, part: str, device: torch.device) -> Any:
    found = context.stored.find(f"{record.name}/{part}")
    if found is not None and is_subclass(found):
        return new_local(context, Record(context, found), device)
    if found is None or found.kind is not Kind.TENSOR:
        raise record.lacks(unescape(part))
    shape = list(found.shape)
    if found.type.endswith(" shard") and not record.is_by_rank:
        for dim, (own, whole) in enumerate(zip(record.local_shape, record.shape, strict=True)):
            if own != whole:
                shape[dim] = shape[dim] * own // whole
    return torch.zeros(shape, dtype=dtype_named(found.dtype), device=device)


def new_local(context: LoadContext, record: Record, device: torch.device) -> Any:
    """This rank's shard as it was saved. Only a class that the program has defined is used."""
    fields = record.fields
    kind = defined_class(fields["class"])
    if kind is None:
        raise UnbuildableError(record, f"the program has not defined {fields['class']}")
    if "arguments" not in fields and not fields.get("is_plain"):
        raise UnbuildableError(record, "its metadata has objects")
    inner = {unescape(part): _new_inner(context, record, part, device) for part in record.parts()}
    shape = torch.Size(record.local_shape)
    strides = torch.empty(shape, device="meta").stride()
    try:
        if "arguments" in fields:
            made = kind.__tensor_unflatten__(inner, fields["arguments"], shape, strides)
        else:  # As torch.load does.
            made = torch.Tensor._make_wrapper_subclass(
                kind, shape, dtype=fields["dtype"], device=device
            )
            for key, value in (fields["attributes"] | inner).items():
                setattr(made, key, value)
    except Exception as error:
        raise UnbuildableError(record, f"that fails with {error!r}") from error
    if type(made) is not kind or made.device != device:
        raise UnbuildableError(record, f"its __tensor_unflatten__ gives no such tensor on {device}")
    return made


def build(context: LoadContext, found: StoredEntry, scope: Scope) -> Finish:
    record = Record(context, found)
    if record.fields["cuts"]:
        raise UnbuildableError(record, "it was saved in shards")
    return context.fill(found.name, new_local(context, record, torch.device("cpu")), scope)


def sharded_like(parameter: Any, local: Any, dtype: torch.dtype) -> Any:
    """A DTensor around `local`. from_local would take a view, which a subclass may lack."""
    spec = parameter._spec
    meta = spec.tensor_meta._replace(dtype=dtype)
    own = type(spec)(spec.mesh, spec.placements, tensor_meta=meta)
    return type(parameter)(local, own, requires_grad=False)

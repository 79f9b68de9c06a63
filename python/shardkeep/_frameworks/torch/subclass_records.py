"""The record of a tensor subclass in a checkpoint, and its comparison with a live tensor."""

import math
from typing import Any

import torch

from shardkeep.adapters import (
    SUBCLASS_TYPE,
    InvalidError,
    Kind,
    LoadContext,
    SaveContext,
    Scope,
    StoredEntry,
)

from .cuts import Cuts
from .flattening import Flattened, attributes_of, class_name, described

RECORD = "__subclass__"
BY_RANK = " by rank"  # Ends the type of a tensor whose shards do not add up to whole inner tensors.
SAVED_BY_RANK = (
    "each rank saved its own shard, since the cuts went through its blocks or its rows, or since "
    "only some shards were quantized"
)


def is_subclass(found: StoredEntry | None) -> bool:
    return bool(found and found.kind is Kind.CONTAINER and found.type.startswith(SUBCLASS_TYPE))


def short_name(found: StoredEntry) -> str:
    return found.type.removeprefix(SUBCLASS_TYPE).removesuffix(BY_RANK).rpartition(".")[2]


def save_record(context: SaveContext, flat: Flattened, cuts: Cuts, scope: Scope) -> None:
    tensor, names = flat.tensor, [f"{flat.name}/{RECORD}"]
    record = {
        "class": class_name(type(tensor)),
        "dtype": tensor.dtype,
        "shape": list(cuts.shape),
        "local_shape": list(tensor.shape),
        "cuts": cuts.axes,
        "metadata": flat.description(),
    }
    scope = max(scope, Scope.BUFFER)
    try:
        context.value(names, record | {"arguments": flat.metadata}, scope)
    except InvalidError:  # It has objects, so only a live tensor can take it.
        context.value(names, record, scope)


def _difference(saved: Any, live: Any, ratios: set[float], path: str) -> str | None:
    """Where they differ. A length or a count may be `ratios` times what it was."""
    if isinstance(saved, dict) and isinstance(live, dict) and saved.keys() == live.keys():
        pairs = [(f"{path}.{k}", saved[k], live[k]) for k in saved if k != "requires_grad"]
    elif isinstance(saved, list | tuple) and isinstance(live, list | tuple):
        if len(saved) != len(live):
            return f"{path} is {saved!r} in the checkpoint, but {live!r} in the state"
        pairs = [(f"{path}[{at}]", *pair) for at, pair in enumerate(zip(saved, live, strict=True))]
    elif (
        saved == live
        or (saved != saved and live != live)
        or (isinstance(saved, torch.device) and isinstance(live, torch.device))
        or (type(saved) is type(live) is int and saved and live / saved in ratios)
    ):
        return None
    else:
        return f"{path} is {saved!r} in the checkpoint, but {live!r} in the state"
    return next(filter(None, (_difference(a, b, ratios, at) for at, a, b in pairs)), None)


class Record:
    """What `save_record` stored, or what the reader of a torch.save file has found."""

    def __init__(self, context: LoadContext, found: StoredEntry) -> None:
        self.name, self.kind = found.name, short_name(found)
        self.place = f"{found.name}/{RECORD}"
        self.is_by_rank = found.type.endswith(BY_RANK)
        stored = self._stored = context.stored
        self.is_resized = stored.world_size != context.group.size
        if self.is_by_rank and self.is_resized:
            raise self.cannot_reshard(SAVED_BY_RANK)
        if stored.find(self.place) is None:
            raise self.lacks(RECORD)
        self.fields: dict[str, Any] = stored.value(self.place)
        self.shape = tuple(self.fields["shape"])
        self.local_shape = tuple(self.fields["local_shape"])

    def parts(self) -> list[str]:
        """The escaped names of its inner tensors."""
        return [part for part in self._stored.children(self.name) if part != RECORD]

    def has_cuts(self, cuts: Cuts, local: Any) -> bool:
        return (self.fields["cuts"], self.local_shape) == (cuts.axes, tuple(local.shape))

    def lacks(self, key: str) -> InvalidError:
        return InvalidError(
            f"{self.name!r} is a {self.kind}, which loads whole or not at all, but the checkpoint "
            f"lacks its {key!r}, or only= leaves that out"
        )

    def cannot_reshard(self, why: str) -> InvalidError:
        return InvalidError(
            f"{self.name!r} is a {self.kind}, which cannot be resharded: {why}. Load it as it was "
            f"sharded when {self._stored.world_size} rank(s) saved it, or leave it out with only="
        )

    def misfit(self, what: str) -> InvalidError:
        return InvalidError(
            f"{self.name!r} is a {self.kind} whose {what}. Its numbers would stand for other "
            "values, so set it up as it was saved"
        )

    def check(self, flat: Flattened, cuts: Cuts) -> None:
        """Refuses a live tensor in which the stored numbers would mean something else."""
        tensor = flat.tensor
        saved_class, own_class = self.fields["class"], class_name(type(tensor))
        if saved_class.rpartition(".")[2] != own_class.rpartition(".")[2]:  # It may have moved.
            raise InvalidError(
                f"{self.name!r} is a {saved_class} in the checkpoint, but a {own_class} in the "
                "state, and a load does not quantize anew"
            )
        if self.shape != cuts.shape:
            raise InvalidError(
                f"{self.name!r} has shape {list(self.shape)} in the checkpoint, but "
                f"{list(cuts.shape)} in the state"
            )
        if difference := _difference(self.fields["dtype"], tensor.dtype, set(), "dtype"):
            raise self.misfit(difference)
        records = [self.fields]
        found = self._stored.find(self.place)
        if found and found.by_rank and (self.is_resized or not self.has_cuts(cuts, tensor)):
            records = list(self._stored.values_by_rank(self.place, range(self._stored.world_size)))
        for fields in records:
            self._check_metadata(fields, flat)

    def _check_metadata(self, fields: dict[str, Any], flat: Flattened) -> None:
        before, now = fields["local_shape"], list(flat.tensor.shape)
        ratios = set()
        if before != now and math.prod(before):
            ratios = {b / a for a, b in zip(before, now, strict=True)}
            ratios.add(math.prod(now) / math.prod(before))
        if "metadata" in fields:
            difference = _difference(fields["metadata"], flat.description(), ratios, "metadata")
        else:  # A pickle has attributes in place of the metadata.
            own = attributes_of(flat.rebuilt())
            saved = {key: value for key, value in fields["attributes"].items() if key in own}
            live = {key: described(own[key]) for key in saved if key not in flat.inner}
            difference = _difference({key: saved[key] for key in live}, live, ratios, "attribute")
        if difference:
            raise self.misfit(difference)

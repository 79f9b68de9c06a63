"""Adds one kind of tensor, such as the master weights, for all parameters that a rank steps."""

from collections.abc import Sequence

import torch

from shardkeep._frameworks.torch.deferrable import defer_stepped
from shardkeep._frameworks.torch.reuse import add_reusing
from shardkeep._frameworks.torch.tensors import add_local
from shardkeep.adapters import Part, SaveContext, Scope

from .layout import Piece
from .shares import Share


def save_column(
    context: SaveContext,
    names: list[str],
    held: Sequence[tuple[Piece, Share]],
    tensors: list[torch.Tensor],
    scope: Scope,
    computed_in: Sequence[torch.dtype] = (),
) -> None:
    """Each tensor is laid out as its share. For master weights, give their parameters' dtypes."""

    def add() -> None:
        for at, (piece, share) in enumerate(held):
            part = share.part(piece, tensors[at])
            if not isinstance(part, Part):
                part = piece.shard(part)
            if computed_in and computed_in[at] != tensors[at].dtype:
                part.trained_in = str(computed_in[at]).removeprefix("torch.")
            add_local(context, names[at], part.local, scope, part)

    places = [(piece, share.start) for piece, share in held], list(computed_in)
    add_reusing(context, names, scope, tensors, places, add)
    defer_stepped(context, names, tensors)

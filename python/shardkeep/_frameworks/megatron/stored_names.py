"""Fits a checkpoint to a live model: its spelling of names, its ties, and its padding."""

import math
from collections.abc import Iterator
from typing import Any

from shardkeep.adapters import InvalidError, Kind, LoadContext, renamed, unescape

from . import extra_state, record
from .layout import Piece
from .live import Model

_EMBEDDING, _HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
_MOST_MULTIPLE = 1024  # The largest that --make-vocab-size-divisible-by is taken to be.


def has_all(context: LoadContext, model: Model) -> bool:
    names = (f"{model.name}/{model.label_of(piece)}" for piece in model.layout.pieces)
    return all(map(context.stored.find, names))


def find_spellings(context: LoadContext, model: Model) -> None:
    """Norms and experts have other names with Transformer Engine than without it."""
    if has_all(context, model):
        return

    def canonical(label: str) -> str:
        return renamed("megatron-layers", label)[0]

    stored = {canonical(label): label for label in context.stored.children(model.name)}
    for piece in model.layout.pieces:
        if not context.stored.find(f"{model.name}/{piece.label}"):
            model.stored_labels[piece.label] = stored.get(canonical(piece.label), piece.label)


def _state_prefixes(context: LoadContext, label: str) -> Iterator[tuple[str, list[str]]]:
    """Where optimizers have state for a parameter, and its keys."""
    for key in context.top_level:
        if parts := context.stored.children(f"{key}/{label}"):
            yield f"{key}/{label}/", parts


def leave_out_spares(context: LoadContext, model: Model) -> None:
    """Those are a tied head, and the extra state of modules that are not on this rank."""
    stored, own = context.stored, model.layout.objects
    labels = stored.children(model.name)
    spares = [label for label in labels if extra_state.SUFFIX in label and label not in own]
    is_tied = getattr(model.chunks[0], "share_embeddings_and_output_weights", False)
    for label in (label for label in labels if is_tied and label.endswith(_HEAD)):
        head, embedding = (
            f"{model.name}/{label}",
            f"{model.name}/{label[: -len(_HEAD)]}{_EMBEDDING}",
        )
        if not stored.find(embedding):
            continue
        if context.group.rank == 0 and not stored.are_equal(head, embedding):
            raise InvalidError(
                f"{head!r} and {embedding!r} differ in the checkpoint, but the model shares them; "
                "build it with untied embeddings"
            )
        spares.append(label)
        for prefix, parts in _state_prefixes(context, label):
            stored.translate(prefix, [], parts)
    if spares:
        stored.translate(model.name + "/", [], list(map(unescape, spares)))


def _check_only_padding_is_cut(context: LoadContext, name: str, piece: Piece, saved: int) -> None:
    """Both sizes must be one vocabulary's, rounded up to a multiple for each rank."""
    rows, own = piece.global_shape[0], piece.shape[0]
    for ranks in record.possible_tensor_ranks(context, name):
        if saved % ranks == 0 and saved - rows < math.gcd(saved // ranks, own) * ranks:
            return
    raise InvalidError(
        f"{name!r} has {saved} rows in the checkpoint, but {rows} in the state, and not all of the "
        "rest can be padding. Give the model the vocabulary that it was saved with, and the same "
        "make_vocab_size_divisible_by"
    )


def _may_be_padding(context: LoadContext, name: str, piece: Piece, saved: int) -> bool:
    rows, own = piece.global_shape[0], piece.shape[0]
    ranks = record.saved_tensor_ranks(context, name)
    if ranks and saved % (ranks * record.USUAL_MULTIPLE) == 0:  # It is padded alike.
        return rows - saved < math.gcd(saved // ranks, own) * (rows // own)
    return rows - saved < min(max(record.USUAL_MULTIPLE, own & -own), _MOST_MULTIPLE) * (
        rows // own
    )


def fit_padding(context: LoadContext, model: Model) -> None:
    """Drops the rows that this layout does not have, or adds zeros, as Megatron does."""
    for piece in (piece for piece in model.layout.pieces if piece.is_padded):
        label = model.label_of(piece)
        found = context.stored.find(name := f"{model.name}/{label}")
        if found is None or found.kind is not Kind.TENSOR or not found.shape:
            continue
        (saved, *rest), rows = found.shape, piece.global_shape[0]
        if saved == rows or tuple(rest) != piece.global_shape[1:]:
            continue
        if rows < saved:
            _check_only_padding_is_cut(context, name, piece, saved)
        elif context.options.grows or not _may_be_padding(context, name, piece, saved):
            continue
        for prefix, parts in [(model.name + "/", [label]), *_state_prefixes(context, label)]:
            entries = ((unescape(part), context.stored.find(prefix + part)) for part in parts)
            keys = [key for key, entry in entries if entry and entry.shape == found.shape]
            views = {key: _resized(key, saved, rows, rest) for key in keys}
            context.stored.translate(prefix, [{"tensors": views}])


def _resized(key: str, saved: int, rows: int, rest: list[int]) -> list[Any]:
    if rows < saved:
        return ["slice", key, 0, 0, rows]
    return ["cat", [key, ["zeros", key, [rows - saved, *rest]]], 0]

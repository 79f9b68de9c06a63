"""What kind of thing each node of a state is."""

from __future__ import annotations

import collections
import enum
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shardkeep._data import batches
from shardkeep._protocols.shards import Part, PerRank

from .arrays import add_arrays
from .rng import RNG

if TYPE_CHECKING:
    from shardkeep._core import Scope

    from .builder import Builder
    from .load_walk import Finish, Loader
    from .save_walk import Saver


class Node(enum.Enum):
    TENSOR = enum.auto()
    PART = enum.auto()
    PER_RANK = enum.auto()
    RNG = enum.auto()
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()
    ADAPTED = enum.auto()  # An object that a framework's adapter knows, such as a module.
    STATEFUL = enum.auto()
    PLAIN = enum.auto()


class Handling(NamedTuple):
    node: Node
    # For tensors, several of one type at a time: a state may have tens of thousands.
    add: Callable[[Builder, Sequence[str], Sequence[Any], Scope, Part | None], None] | None = None
    # For an adapted object.
    save: Callable[[Saver, str, Any, Scope], None] | None = None
    load: Callable[[Loader, str, Any, Scope], Finish | None] | None = None


_BY_BASE: list[tuple[type | tuple[type, ...], Handling]] = [
    (np.ndarray, Handling(Node.TENSOR, add=add_arrays)),
    (Part, Handling(Node.PART)),
    (PerRank, Handling(Node.PER_RANK)),
    (RNG, Handling(Node.RNG)),
    (batches.Batches, Handling(Node.ADAPTED, save=batches.save, load=batches.load)),
    (Mapping, Handling(Node.MAPPING)),
    ((list, tuple, collections.deque), Handling(Node.SEQUENCE)),
]


class _Handlings(dict[type, Handling]):
    """By type, worked out on first sight."""

    def __missing__(self, kind: type) -> Handling:
        handling = None
        if "deepspeed.runtime.engine" in sys.modules:
            from shardkeep._frameworks import deepspeed as _deepspeed

            handling = _deepspeed.handling_of(kind)
        if handling is None and "torch" in sys.modules:
            from shardkeep._frameworks import torch as _torch

            handling = _torch.handling_of(kind)
        if handling is None and "paddle" in sys.modules:
            from shardkeep._frameworks import paddle as _paddle

            handling = _paddle.handling_of(kind)
        if handling is None and hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
            handling = Handling(Node.STATEFUL)
        if handling is None:
            found = (known for base, known in _BY_BASE if issubclass(kind, base))
            handling = next(found, Handling(Node.PLAIN))
        self[kind] = handling
        return handling


handlings = _Handlings()
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def are_scalars(items: Iterable[Any]) -> bool:
    """A quick look, for containers of very many."""
    return _SCALARS.issuperset(map(type, items))


def holds_only(node: Any, *leaves: Node) -> bool:
    """Whether it is one of `leaves`, or nothing but containers of them."""
    kind = handlings[type(node)].node
    if kind is Node.MAPPING or kind is Node.SEQUENCE:
        items = node.values() if kind is Node.MAPPING else node
        if Node.PLAIN in leaves and are_scalars(items):
            return True
        return all(holds_only(item, *leaves) for item in items)
    return kind in leaves


def is_plain(node: Any) -> bool:
    return holds_only(node, Node.PLAIN)


def has_text_keys(mapping: Mapping[Any, Any]) -> bool:
    return all(isinstance(key, str) for key in mapping)

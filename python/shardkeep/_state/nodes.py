"""Decides, by its type, how each node of a state is saved and loaded."""

import collections
import enum
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardkeep._protocols import registry
from shardkeep._protocols.handlers import AnyHandler, TensorHandler, ValueHandler
from shardkeep._protocols.shards import Part, PerRank

from .arrays import ArrayHandler
from .structs import attributes_of, is_struct


class Node(enum.Enum):
    TENSOR = enum.auto()  # It has a TensorHandler.
    HANDLED = enum.auto()  # It has a Handler.
    VALUE = enum.auto()  # It has a ValueHandler.
    PART = enum.auto()
    PER_RANK = enum.auto()
    MAPPING = enum.auto()
    SEQUENCE = enum.auto()
    STRUCT = enum.auto()  # A dataclass or a namespace.
    STATEFUL = enum.auto()
    PLAIN = enum.auto()


class Dispatch(NamedTuple):
    node: Node
    handler: Any = None


_BY_BASE: list[tuple[type | tuple[type, ...], Dispatch]] = [
    (np.ndarray, Dispatch(Node.TENSOR, ArrayHandler())),
    (Part, Dispatch(Node.PART)),
    (PerRank, Dispatch(Node.PER_RANK)),
    (Mapping, Dispatch(Node.MAPPING)),
    ((list, tuple, collections.deque), Dispatch(Node.SEQUENCE)),
]


def _is_stateful(cls: type) -> bool:
    return hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")


def _by_handler(handler: AnyHandler) -> Dispatch:
    if isinstance(handler, ValueHandler):
        return Dispatch(Node.VALUE, handler)
    return Dispatch(Node.TENSOR if isinstance(handler, TensorHandler) else Node.HANDLED, handler)


def unregistered_dispatch(cls: type) -> Dispatch:
    """How `cls` is treated if no handler is registered for it or for a base."""
    for framework in reversed(registry.frameworks().values()):
        if (handler := framework.handler_for(cls)) is not None:
            return _by_handler(handler)
    if _is_stateful(cls):
        return Dispatch(Node.STATEFUL)
    other = Dispatch(Node.STRUCT if is_struct(cls) else Node.PLAIN)
    return next((found for base, found in _BY_BASE if issubclass(cls, base)), other)


class _Dispatches(dict[type, Dispatch]):
    def __missing__(self, cls: type) -> Dispatch:
        found = unregistered_dispatch(cls)  # First, since an adapter may register at its import.
        base = next((base for base in cls.__mro__ if base in registry.handlers), None)
        # A subclass that has added a state_dict has state that its base's handler does not know.
        if base is not None and _is_stateful(base) == _is_stateful(cls):
            found = _by_handler(registry.handlers[base])
        self[cls] = found
        return found


dispatch = _Dispatches()
registry.on_change.append(dispatch.clear)
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


def handler_of(cls: type) -> AnyHandler | None:
    """Returns the handler that objects of `cls` get.

    Returns:
        The handler, or None for containers, plain values, and objects that go by `state_dict`.

    Examples:
        >>> isinstance(sk.adapters.handler_of(np.ndarray), sk.adapters.TensorHandler)
        True
    """
    handler: AnyHandler | None = dispatch[cls].handler
    return handler


def is_object(cls: type) -> bool:
    """Whether a checkpoint has only the state of such an object, and so cannot build one."""
    node, handler = dispatch[cls]
    return bool(handler.needs_object) if node is Node.HANDLED else hasattr(cls, "state_dict")


def are_scalars(items: Iterable[Any]) -> bool:
    """Whether all are None, numbers or strings. It is fast enough for very large containers."""
    return _SCALARS.issuperset(map(type, items))


def holds_only(node: Any, *leaves: Node) -> bool:
    """Whether `node` is one of `leaves`, or is made of nothing but containers of them."""
    kind = dispatch[type(node)].node
    if kind is Node.STRUCT:
        return holds_only(attributes_of(node), *leaves)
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

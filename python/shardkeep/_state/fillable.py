"""Tells at the start of a run whether a later restore could fill its state."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any

from shardkeep._base.errors import InvalidError

from . import structs
from .nodes import Node, are_scalars, dispatch, holds_only


def _holds_immutable(node: Any) -> bool:
    """Whether it is a tuple that would have to be replaced for its values to change."""
    if dispatch[type(node)].node is Node.STRUCT and structs.is_frozen(type(node)):
        node = tuple(structs.attributes_of(node).values())
    return isinstance(node, tuple) and any(
        _holds_immutable(item)
        or (dispatch[type(item)].node is Node.PLAIN and not isinstance(item, set))
        for item in node
    )


def check_root(state: Any) -> None:
    if _holds_immutable(state):
        raise InvalidError(
            "plain values in a tuple cannot be filled; make the state a dict or a list"
        )


def _is_expanded(tensor: Any) -> bool:
    strides = tensor.stride() if hasattr(tensor, "stride") else getattr(tensor, "strides", ())
    pairs = zip(strides, tensor.shape, strict=False)
    return 0 not in tensor.shape and any(step == 0 and size > 1 for step, size in pairs)


def check_fillable(name: str, node: Any) -> None:
    """Checks the containers and tensors of a state, which a load fills in place."""
    kind, handler = dispatch[type(node)]
    if kind is Node.PART:
        check_fillable(name, node.local)
    elif kind is Node.TENSOR and (not handler.is_writable(node) or _is_expanded(node)):
        raise InvalidError(
            f"{name!r} is read-only or an expanded view, which a restore could not fill; give a "
            "copy of it"
        )
    elif kind is Node.STRUCT:
        check_fillable(name, structs.attributes_of(node))
    elif kind is Node.MAPPING or kind is Node.SEQUENCE:
        items = node if isinstance(node, Mapping) else dict(enumerate(node))
        if not isinstance(items, MutableMapping) and any(are_scalars([x]) for x in items.values()):
            raise InvalidError(
                f"{name or 'the state'!r} is a {type(node).__name__}, which a restore could not "
                "fill with plain values; use a dict"
            )
        for key, item in () if are_scalars(items.values()) else items.items():
            check_fillable(f"{name}/{key}" if name else str(key), item)


def is_passive(node: Any) -> bool:
    """Whether its `state_dict` can be called without changing the training.

    That of a data loader starts an epoch, and that of a wrapper may step its optimizer.
    """
    if isinstance(node, Iterable):
        return False
    try:
        held = getattr(node, "__dict__", {}).items()  # A model is callable.
        return holds_only(
            {key: x for key, x in held if not callable(x)},
            Node.PLAIN,
            Node.VALUE,
            Node.TENSOR,
            Node.PART,
        )
    except RecursionError:
        return False

"""Makes an object of the state equal to one that a load has built, to keep references good."""

import gc
import inspect
import types
import weakref
from collections.abc import Iterator
from typing import Any

from .nodes import Node, are_scalars, dispatch, unregistered_dispatch
from .structs import is_frozen


def reachable(root: Any) -> Iterator[Any]:
    """The objects that `root` holds, at any depth. Classes, modules and globals do not count."""
    seen, stack = set(), [root]
    while stack:
        node = stack.pop()
        if isinstance(node, type | types.ModuleType) or dispatch[type(node)].node is Node.TENSOR:
            continue
        is_function = isinstance(node, types.FunctionType)
        items = node.__closure__ or () if is_function else gc.get_referents(node)
        for item in () if are_scalars(items) else items:
            if id(item) not in seen:
                seen.add(id(item))
                stack.append(item)
                yield item


def parameters_in(root: Any) -> dict[int, Any]:
    """The trainable tensors that `root` holds, by id."""
    found = ((item, dispatch[type(item)]) for item in reachable(root))
    return {
        id(x): x for x, (kind, handler) in found if kind is Node.TENSOR and handler.is_trainable(x)
    }


def _is_mutable(cls: Any) -> bool:
    """Whether its objects can take over another's attributes. One that hashes by value cannot."""
    # A base that is written in C has a __new__ of its own, and may be more than attributes.
    if any(inspect.isbuiltin(vars(base).get("__new__")) for base in cls.__mro__[:-1]):
        return False
    if hasattr(cls, "__del__"):  # The discarded result would release what was taken over.
        return False
    return not is_frozen(cls) and cls.__hash__ in (None, object.__hash__)


def take_over(old: Any, built: list[Any]) -> Any:
    """Makes `old` equal to the one item of `built` if it can. Returns what belongs in its place."""
    kind, handler = unregistered_dispatch(cls := type(old))
    if type(built[0]) is cls and kind is Node.TENSOR:
        return handler.assign(old, built[0])
    if type(built[0]) is not cls or not _is_mutable(cls):
        return built[0]
    members = (x for base in cls.__mro__ for x in vars(base).values())
    slots = list(filter(inspect.ismemberdescriptor, members))
    held = {slot: slot.__get__(built[0]) for slot in slots if hasattr(built[0], slot.__name__)}
    attributes = getattr(built[0], "__dict__", {})
    survivor = weakref.ref(built.pop())() if cls.__weakrefoffset__ else None
    # A result that outlives our reference is shared, as one from a table of instances is, or else
    # it refers to itself, as through a bound method. The two objects then share their attributes.
    if survivor is not None and (slots or not any(x is survivor for x in reachable(survivor))):
        return survivor
    for slot in slots:
        if slot in held:
            slot.__set__(old, held[slot])
        elif hasattr(old, slot.__name__):
            slot.__delete__(old)
    if hasattr(old, "__dict__"):
        object.__setattr__(
            old, "__dict__", attributes if survivor is not None else dict(attributes)
        )
    return old

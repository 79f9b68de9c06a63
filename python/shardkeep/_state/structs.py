"""Structs: dataclasses and namespaces, which are nothing but their attributes.

They are read, copied and filled without any code of their class, such as `__post_init__`.
"""

import functools
import inspect
import sys
import types
from collections.abc import Mapping
from typing import Any


def is_arguments(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("argparse"), "Namespace", ()))


def is_struct(cls: type) -> bool:
    if issubclass(cls, types.SimpleNamespace) or is_arguments(cls):
        return True
    # A base that is written in C has a __new__ of its own, and may be more than attributes.
    return hasattr(cls, "__dataclass_fields__") and not any(
        inspect.isbuiltin(vars(base).get("__new__")) for base in cls.__mro__[:-1]
    )


def is_frozen(cls: type) -> bool:
    return bool(getattr(getattr(cls, "__dataclass_params__", None), "frozen", False))


@functools.lru_cache(1024)
def _members(cls: Any) -> tuple[dict[str, Any], frozenset[str]]:
    """Its slots by name, and the names of the attributes that only cache a result."""
    members = [item for base in cls.__mro__[::-1] for item in vars(base).items()]
    slots = {k: x for k, x in members if inspect.ismemberdescriptor(x) and k != "__dict__"}
    cached = (key for key, x in members if isinstance(x, functools.cached_property))
    return slots, frozenset({*cached, "__orig_class__"})


def field_names(cls: type) -> list[str]:
    import dataclasses

    return [x.name for x in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def attributes_of(node: Any) -> dict[str, Any]:
    kind: Any = type(node)
    slots, cached = _members(kind)
    held = {key: slot.__get__(node) for key, slot in slots.items() if hasattr(node, key)}
    own = vars(node) if kind.__dictoffset__ else {}
    return held | {key: item for key, item in own.items() if key not in cached}


def can_take(cls: type, key: Any) -> bool:
    return isinstance(key, str) and (bool(cls.__dictoffset__) or key in _members(cls)[0])


def assign(node: Any, attributes: Mapping[str, Any]) -> Any:
    """Gives it just these attributes, and returns it."""
    kind: Any = type(node)
    slots, _ = _members(kind)
    for key, slot in slots.items():
        if key in attributes:
            slot.__set__(node, attributes[key])
        elif hasattr(node, key):
            slot.__delete__(node)
    if kind.__dictoffset__:
        vars(node).clear()
        vars(node).update({key: x for key, x in attributes.items() if key not in slots})
    return node


def made(cls: type, attributes: Mapping[str, Any]) -> Any:
    base: Any = types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object
    return assign(base.__new__(cls), attributes)

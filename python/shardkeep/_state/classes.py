"""The class of a named tuple, a dataclass, an enum or the like, as a checkpoint records it.

A record is "<module>:<qualified name>:<detail>". A load looks for it among the classes that
the program has defined. It imports nothing, and calls no code of the class.
"""

from __future__ import annotations

import collections
import copy
import enum
import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from shardkeep._base.errors import InvalidError

from . import structs
from .enums import UnknownMember, member_of
from .nodes import Node, dispatch, is_object

PLAIN_CLASSES = frozenset({dict, list, tuple, collections.OrderedDict, collections.Counter})
_FAMILIES: tuple[Any, ...] = (
    collections.defaultdict,
    collections.OrderedDict,
    collections.deque,
    dict,
    list,
    tuple,
)
_FACTORIES: dict[str, Any] = {
    kind.__name__: kind for kind in (bool, int, float, str, set, collections.deque, *PLAIN_CLASSES)
} | {"": None}
_OWN_STATE = "?"  # The detail of an object that is more than its items.
_OWN_ATTRIBUTES = "."  # The detail of a dict which is its own __dict__.
_STRUCT = "="  # Starts the detail of a struct, which goes on with its fields.
_ARGUMENTS = _STRUCT * 2  # Starts that of an argparse.Namespace.
FROM_STATE = _OWN_STATE + "registered"  # The detail of a class that was given to sk.register.


class ContainerType(NamedTuple):
    """The type of a container's entry: "<base>|<record>|objects", without empty last parts."""

    base: str
    record: str = ""
    has_objects: bool = False  # Whether one of its items is a module or the like.

    @classmethod
    def of(cls, text: str) -> ContainerType:
        base, record, mark, *_ = *text.split("|"), "", ""
        return cls(base, record, mark == "objects")

    def text(self) -> str:
        return f"{self.base}|{self.record}|{'objects' * self.has_objects}".rstrip("|")


class Unbuilt:
    """The items of an object that could not be built anew. Only a live one can take them."""

    record: str


class _UnbuiltDict(Unbuilt, dict[Any, Any]):
    pass


class _UnbuiltList(Unbuilt, list[Any]):
    pass


class _UnbuiltTuple(Unbuilt, tuple[Any, ...]):
    pass


def name_in(record: str) -> str:
    return ".".join(record.split(":")[:2])


def fields_of(kind: type) -> str:
    is_struct = dispatch[kind].node is Node.STRUCT
    return ",".join(structs.field_names(kind) if is_struct else getattr(kind, "_fields", ()))


def is_of_struct(record: str) -> bool:
    return record.rpartition(":")[2].startswith(_STRUCT)


def is_of_arguments(record: str) -> bool:
    return record.rpartition(":")[2].startswith(_ARGUMENTS)


def fields_in(record: str) -> str:
    return record.rpartition(":")[2].lstrip(_OWN_STATE + _STRUCT)


def _is_opaque(kind: Any) -> bool:
    """Whether its objects may hold something that is neither an item nor in their __dict__."""
    return not issubclass(kind, _FAMILIES) or any(vars(k).get("__slots__") for k in kind.__mro__)


def _attributes_of(node: Any) -> Any:
    """It avoids getattr, since a dict whose items are its attributes raises KeyError there."""
    return object.__getattribute__(node, "__dict__") if type(node).__dictoffset__ else {}


def _detail_of(node: Any) -> str:
    if dispatch[type(node)].node is Node.STRUCT:
        return (_ARGUMENTS if structs.is_arguments(type(node)) else _STRUCT) + fields_of(type(node))
    if isinstance(node, enum.Enum):
        return ""
    attributes = _attributes_of(node)
    if isinstance(node, tuple):
        return (_OWN_STATE if attributes else "") + fields_of(type(node))
    if attributes is node and not isinstance(node, collections.defaultdict):
        return _OWN_ATTRIBUTES
    if attributes or _is_opaque(type(node)):
        return _OWN_STATE
    if isinstance(node, collections.defaultdict):
        known = (name for name, made in _FACTORIES.items() if made is node.default_factory)
        return next(known, _OWN_STATE)
    is_bounded = isinstance(node, collections.deque) and node.maxlen is not None
    return str(node.maxlen) if is_bounded else ""


def record_of(node: Any) -> str:
    """The record of a container's class. It is empty for a class that the format knows."""
    kind = type(node)
    if kind in PLAIN_CLASSES:
        return ""
    return f"{kind.__module__}:{kind.__qualname__}:{_detail_of(node)}"


def _can_be_made(kind: type) -> bool:
    """Whether it is a struct that no code is run for, even when the object goes."""
    is_inert = not hasattr(kind, "__del__") and not inspect.isabstract(kind)
    return dispatch[kind].node is Node.STRUCT and is_inert


def refuse_object(name: str, node: Any) -> None:
    if is_object(type(node)):
        raise InvalidError(
            f"{name!r} is a {type(node).__name__}, which a load could not build again; give its "
            "state_dict() in its place"
        )


def refuse_unbuildable(name: str, node: Any) -> None:
    """Checks that a restore could build this part of a state with nothing to go by."""
    refuse_object(name, node)
    kind, handler = dispatch[type(node)]
    if kind is Node.VALUE and type(handler.build(handler.capture(node))) is type(node):
        return
    if kind is Node.VALUE or (kind is Node.STRUCT and not _can_be_made(type(node))):
        raise InvalidError(
            f"{name!r} is a {type(node).__name__}, which a resume could not build again; turn it "
            "into plain values"
        )
    node = structs.attributes_of(node) if kind is Node.STRUCT else node
    if not isinstance(node, Mapping | list | tuple | collections.deque):
        return
    if type(node) not in PLAIN_CLASSES and _detail_of(node).startswith(_OWN_STATE):
        raise InvalidError(
            f"{name!r} is a {type(node).__name__} that is more than its items, so a resume could "
            "not build it again; turn it into a dict, a list or a tuple"
        )
    for key, item in node.items() if isinstance(node, Mapping) else enumerate(node):
        refuse_unbuildable(f"{name}/{key}", item)


def shallow_copy(node: Any) -> Any:
    """Unlike copy.copy, it calls no constructor of a dict's subclass, which may need arguments."""
    kind = type(node)
    if kind is dict:
        return dict(node)
    own = (base for base in kind.__mro__ if base is not collections.defaultdict)
    if not isinstance(node, dict) or _is_opaque(kind) or any("__copy__" in vars(k) for k in own):
        return copy.copy(node)
    if (attributes := _attributes_of(node)) is node:
        return _made(kind, _OWN_ATTRIBUTES, node)
    made = _made(kind, "", node)
    _attributes_of(made).update(attributes)
    if isinstance(node, collections.defaultdict):
        object.__setattr__(made, "default_factory", node.default_factory)
    return made


def tuple_of(kind: type, items: Any) -> Any:
    try:
        return tuple.__new__(kind, items)
    except TypeError:  # The class is written in C, as time.struct_time is.
        pass
    try:
        return kind(items)
    except TypeError:  # The class has only one object, as that of sys.version_info has.
        return tuple(items)


def _made(kind: type, detail: str, items: Any) -> Any:
    family = next(family for family in _FAMILIES if issubclass(kind, family))
    if family is tuple:
        return tuple_of(kind, items)
    made = family.__new__(kind)
    if not isinstance(made, dict):
        family.__init__(made, items, *([int(detail)] if detail else []))
        return made
    for key, item in items.items():
        family.__setitem__(made, key, item)
    if detail == _OWN_ATTRIBUTES:
        object.__setattr__(made, "__dict__", made)
    elif family is collections.defaultdict:
        object.__setattr__(made, "default_factory", _FACTORIES[detail])
    return made


def newest_named(record: str, classes: Iterable[type]) -> type | None:
    """The last class of the record's module and name, or else the only one of that name.

    A script's module has another name once it is imported.
    """
    module, name, _ = record.rsplit(":", 2)
    named = [cls for cls in classes if cls.__qualname__ == name]
    own = [cls for cls in named if cls.__module__ == module]
    return own[-1] if own else named[0] if len(named) == 1 else None


class Classes:
    """Builds the objects of one load."""

    def __init__(self) -> None:
        self._found: dict[tuple[Any, ...], type | None] = {}

    @functools.cached_property
    def _by_name(self) -> dict[str, list[type]]:
        found: dict[str, list[type]] = {}
        kinds: list[type] = [object]
        for kind in kinds:
            named = found.setdefault(type.__getattribute__(kind, "__qualname__"), [])
            if not any(kind is known for known in named):
                named.append(kind)
                kinds += type.__subclasses__(kind)
        return found

    def named(self, record: str, suits: Callable[[type], bool]) -> type | None:
        """The class that the record names, among those that the program has and that suit."""
        module, name, _ = record.rsplit(":", 2)
        # In the module's own dict, since getattr may import.
        kind = inspect.getattr_static(sys.modules.get(module), name, None)
        if isinstance(kind, type) and kind.__qualname__ == name and suits(kind):
            return kind
        return newest_named(record, filter(suits, self._by_name.get(name, ())))

    def _find(self, record: str, items: Any) -> type | None:
        def suits(kind: type) -> bool:
            if is_of_struct(record):
                return (
                    _can_be_made(kind)
                    and isinstance(items, dict)
                    and set(fields_of(kind).split(",")) == set(fields_in(record).split(","))
                    and all(structs.can_take(kind, key) for key in items)
                )
            return (
                issubclass(kind, _FAMILIES)
                and issubclass(kind, dict) == isinstance(items, dict)
                and issubclass(kind, tuple) == isinstance(items, tuple)
                and (not isinstance(items, tuple) or fields_of(kind) == fields_in(record))
            )

        key = record, type(items), tuple(items) if is_of_struct(record) else ()
        if key not in self._found:
            self._found[key] = self.named(record, suits)
        return self._found[key]

    def member(self, record: str, name: str | None, value: Any) -> enum.Enum | UnknownMember:
        if (key := (record,)) not in self._found:
            self._found[key] = self.named(record, lambda kind: issubclass(kind, enum.Enum))
        kind: Any = self._found[key]
        member = None if kind is None else member_of(kind, name, value)
        return UnknownMember(record, name, value) if member is None else member

    def build(self, record: str, items: Any) -> Any:
        """Returns an object of the recorded class, or else an Unbuilt."""
        detail = record.rpartition(":")[2]
        kind = None if detail.startswith(_OWN_STATE) else self._find(record, items)
        if kind is not None:
            return structs.made(kind, items) if is_of_struct(record) else _made(kind, detail, items)
        kinds = (_UnbuiltDict, _UnbuiltTuple, _UnbuiltList)
        unbuilt = next(k for k in kinds if isinstance(items, k.__bases__[1]))(items)
        unbuilt.record = record
        return unbuilt

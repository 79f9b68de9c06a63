"""Plain values as JSON. What JSON lacks is an object with one key, a tag that starts with "$"."""

import base64
import collections
import datetime
import enum
import io
import json
import math
import pathlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from shardkeep._base.errors import InvalidError
from shardkeep._protocols import registry

from .classes import Classes, Unbuilt, record_of
from .enums import UnknownMember
from .nodes import Node, dispatch
from .structs import attributes_of

_SEQUENCES: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset"}
_MAPPINGS: dict[type, str] = {collections.OrderedDict: "$ordered", collections.Counter: "$counter"}
_INSTANCE, _ENUM = "$instance", "$enum"
TIMES = (datetime.datetime, datetime.date, datetime.time, datetime.timedelta)
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


class _UnsupportedError(Exception):
    pass


class Unimported:
    """A value of a framework that the program has not imported."""

    def __init__(self, framework: registry.Registration, kind: str) -> None:
        self._framework, self._kind = framework, kind

    def message(self, name: str) -> str:
        title, trigger = self._framework.title, self._framework.trigger
        return f"{name!r} is a {self._kind} of {title}; import {trigger} before the load"


def _base64(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode("ascii")


def _with_class(value: Any, items: Any) -> Any:
    record = record_of(value)
    return {_INSTANCE: [record, items]} if record else items


def _tag_mapping(value: dict[Any, Any]) -> Any:
    tag = _MAPPINGS.get(type(value))
    if tag is None and all(type(key) is str and key[:1] != "$" for key in value):
        return {key: _tag(item) for key, item in value.items()}
    return {tag or "$dict": [[_tag(key), _tag(item)] for key, item in value.items()]}


def _tag_object(value: Any) -> Any:
    """None unless it is a member of an enum, a time, a struct or a config."""
    kind = type(value)
    if isinstance(value, enum.Enum):  # Its name is enough.
        return {_ENUM: [record_of(value), value._name_, _tag_or_none(value._value_)]}
    if kind is datetime.timedelta:
        return {"$timedelta": [value.days, value.seconds, value.microseconds]}
    if kind in TIMES:
        return {"$" + kind.__name__: value.isoformat()}
    if dispatch[kind].node is Node.STRUCT:
        return _with_class(value, _tag_mapping(attributes_of(value)))
    if dispatch[kind].node is Node.VALUE and isinstance(value, Mapping | Sequence):
        return _tag(dict(value) if isinstance(value, Mapping) else list(value))  # Adam's betas.
    return None


def has_codec(value: Any) -> bool:
    codecs = (framework.value_codec() for framework in registry.frameworks().values())
    return any(codec and codec.encode(value) is not None for codec in codecs)


def _tag_or_none(value: Any) -> Any:
    return _tag(value) if can_hold(value) else None


def _tag_rare(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, str) and not isinstance(value, enum.Enum):  # Such as a version.
        return str(value)
    if isinstance(value, np.generic) and not isinstance(value, np.void):
        return {"$numpy": [value.dtype.name, _base64(value.tobytes())]}
    if kind is complex:
        return {"$complex": [_tag(value.real), _tag(value.imag)]}
    if kind is range:
        return {"$range": [value.start, value.stop, value.step]}
    if kind is collections.deque:
        return {"$deque": [[_tag(item) for item in value], value.maxlen]}
    if isinstance(value, pathlib.PurePath):
        return {"$path": str(value)}
    if kind is io.BytesIO:
        return {"$bytesio": [_base64(value.getvalue()), value.tell()]}
    for name, framework in registry.frameworks().items():
        if (codec := framework.value_codec()) and (parts := codec.encode(value)) is not None:
            if (tag := f"${name}") in _DECODERS or tag in (_INSTANCE, _ENUM):
                raise InvalidError(f"a framework with values of its own cannot be named {name!r}")
            return {tag: _tag(parts)}
    if (tagged := _tag_object(value)) is not None:
        return tagged
    if isinstance(value, tuple):
        return _with_class(value, _tag(tuple(value)))
    raise _UnsupportedError(f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."))


def _tag(value: Any) -> Any:
    kind = type(value)
    if value is None or kind is str or kind is bool:
        return value
    if kind is int:
        return value if -(2**63) <= value < 2**63 else {"$int": hex(value)}
    if kind is float:
        return value if math.isfinite(value) else {"$float": repr(value)}
    if kind is list:
        return [_tag(item) for item in value]
    if kind is dict:
        return _tag_mapping(value)
    if isinstance(value, dict):
        return _with_class(value, _tag_mapping(value))
    if kind in _SEQUENCES:
        items = [_tag(item) for item in value]
        # Sets are sorted, because ranks compare values by their text.
        return {_SEQUENCES[kind]: items if kind is tuple else sorted(items, key=_ENCODER.encode)}
    if kind is bytes or kind is bytearray:
        return {"$" + kind.__name__: _base64(value)}
    return _tag_rare(value)


def can_hold(value: Any) -> bool:
    try:
        _tag(value)
    except _UnsupportedError:
        return False
    return True


def encode(name: str, value: Any) -> str:
    try:
        return _ENCODER.encode(_tag(value))
    except _UnsupportedError as error:
        if isinstance(value, type):
            raise InvalidError(
                f"{name!r} is the class {value.__name__}, and not an object; are the () missing?"
            ) from None
        if str(error).endswith("DataLoader"):
            raise InvalidError(
                f"{name!r} holds a {error}. To save its position, wrap it in sk.Batches"
            ) from None
        raise InvalidError(
            f"{name!r} holds a {error}, which cannot be saved, since nothing is pickled. Turn it "
            "into plain values or tensors, give it state_dict and load_state_dict methods, or give "
            "its class to sk.register"
        ) from None


def _framework_value(tag: str, parts: list[Any], *, marks: bool) -> Any:
    """If the framework is not imported, this gives the plain content, or with `marks` a mark."""
    if (known := registry.registrations().get(tag[1:])) is None:
        raise LookupError(f"no adapter is registered for the tag {tag}")
    if not known.is_in_use():
        return Unimported(known, parts[0]) if marks else parts[1]
    if (codec := known.load().value_codec()) is None:
        raise LookupError(f"the adapter for the tag {tag} has no value codec")
    return codec.decode(parts)


def _bytes_io(parts: list[Any]) -> io.BytesIO:
    buffer = io.BytesIO(base64.b64decode(parts[0]))
    buffer.seek(parts[1])
    return buffer


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$dict": dict,
    "$ordered": collections.OrderedDict,
    "$counter": lambda pairs: collections.Counter(dict(pairs)),
    "$deque": lambda parts: collections.deque(*parts),
    "$int": lambda text: int(text, 16),
    "$float": float,
    "$complex": lambda parts: complex(*parts),
    "$range": lambda parts: range(*parts),
    "$bytes": base64.b64decode,
    "$bytearray": lambda text: bytearray(base64.b64decode(text)),
    "$bytesio": _bytes_io,
    "$path": pathlib.Path,
    "$datetime": datetime.datetime.fromisoformat,
    "$date": datetime.date.fromisoformat,
    "$time": datetime.time.fromisoformat,
    "$timedelta": lambda parts: datetime.timedelta(*parts),
    "$numpy": lambda parts: np.frombuffer(base64.b64decode(parts[1]), np.dtype(parts[0]))[0],
}


def _decoder(decoders: dict[str, Callable[[Any], Any]], *, marks: bool = False) -> json.JSONDecoder:
    def untag(members: dict[str, Any]) -> Any:
        if len(members) == 1:
            ((key, content),) = members.items()
            if key[:1] == "$":
                known = decoders.get(key)
                return known(content) if known else _framework_value(key, content, marks=marks)
        return members

    return json.JSONDecoder(object_hook=untag)


_DECODER = _decoder(_DECODERS)


def may_lack_a_class(text: str) -> bool:
    """Whether the text may hold a recorded class, or a value of a framework that is not in use."""
    if '"$' not in text:
        return False
    unused = (name for name, known in registry.registrations().items() if not known.is_in_use())
    return any(f'"{tag}"' in text for tag in (_INSTANCE, _ENUM, *(f"${name}" for name in unused)))


def _building(classes: Classes | None) -> json.JSONDecoder:
    known = classes or Classes()

    def instance(parts: list[Any]) -> Any:
        built = known.build(*parts)
        return parts[1] if classes is None and isinstance(built, Unbuilt) else built

    def member(parts: list[Any]) -> Any:
        found = known.member(*parts)
        return parts[2] if classes is None and isinstance(found, UnknownMember) else found

    return _decoder(_DECODERS | {_INSTANCE: instance, _ENUM: member}, marks=classes is not None)


def decode(name: str, text: str, classes: Classes | None = None) -> Any:
    """An object that cannot be built gives its plain content, or with `classes` a mark."""
    try:
        return (_building(classes) if may_lack_a_class(text) else _DECODER).decode(text)
    except (
        LookupError,
        OverflowError,
        RecursionError,
        StopIteration,
        TypeError,
        ValueError,
    ) as error:
        raise InvalidError(f"the stored value of {name!r} cannot be read: {error!r}") from error

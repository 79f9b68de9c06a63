"""Gives what a load has built the classes that the live state has in its place, or refuses it."""

import collections
import enum
import io
import operator
from collections.abc import Mapping, MutableMapping
from typing import Any, NoReturn

from shardkeep._base.errors import InvalidError
from shardkeep._base.names import is_integer

from . import classes, structs, values
from .classes import Unbuilt
from .enums import UnknownMember, member_of
from .nodes import Node, are_scalars, dispatch, has_text_keys, is_plain
from .registered import Registered

_SEQUENCES = (list, tuple, collections.deque)


def is_numbered(mapping: Mapping[Any, Any]) -> bool:
    return bool(mapping) and not any(isinstance(key, str) for key in mapping)


def check_length(name: str, live: Any, saved: int) -> None:
    """Refuses to shorten a list by tensors, since only the program knows whether they may go."""
    if not is_plain(list(live)[saved:]):
        raise InvalidError(
            f"{name!r} has {len(live)} items in the state, but {saved} in the checkpoint, so it "
            "would lose tensors. To get it as it was saved, empty it before the load"
        )


def _refuse_fields(name: str, saved: str, own: str) -> NoReturn:
    raise InvalidError(
        f"{name!r} has the fields ({saved}) in the checkpoint, but ({own}) in the state"
    )


def check_fields(name: str, live: Any, record: str) -> None:
    saved, own = classes.fields_in(record), classes.fields_of(type(live))
    if isinstance(live, tuple) and saved and own and saved != own:
        _refuse_fields(name, saved, own)


def remade(name: str, like: Any, items: Any, *, in_place: bool) -> Any:
    """A container of the class of `like`, with `items`."""
    if isinstance(like, tuple):
        made = classes.tuple_of(type(like), items)
        if attributes := getattr(like, "__dict__", None):
            vars(made).update(attributes)
        return made
    if isinstance(like, collections.deque) and len(items) > (like.maxlen or len(items)):
        raise InvalidError(
            f"{name!r} has {len(items)} items in the checkpoint, but maxlen={like.maxlen} in the "
            "state; give it room for all"
        )
    target = like if in_place else classes.shallow_copy(like)
    target.clear()
    if isinstance(target, MutableMapping):
        for key, item in items.items():  # A Counter's update would add.
            target[key] = item
    else:
        (target.update if isinstance(target, set) else target.extend)(items)
    return target


def is_irreplaceable(node: Any) -> bool:
    """Whether `node` is an object that a stored container or string must not replace."""
    kind = dispatch[type(node)].node
    if kind in (Node.STRUCT, Node.VALUE) or isinstance(
        node, (io.BytesIO, enum.Enum, *values.TIMES)
    ):
        return True
    return kind is Node.PLAIN and not values.can_hold(node)


def _is_same(first: Any, second: Any) -> bool:
    are_plain = values.can_hold(first) and values.can_hold(second)
    return first is second or (are_plain and values.encode("", first) == values.encode("", second))


def filled_struct(old: Any, attributes: dict[str, Any], filled: set[int]) -> Any:
    """`old` with these attributes, or a copy if it is frozen or has been `filled` with others."""
    if id(old) not in filled and not structs.is_frozen(type(old)):
        filled.add(id(old))
        return structs.assign(old, attributes)
    own = structs.attributes_of(old)
    is_same = own.keys() == attributes.keys() and all(_is_same(own[k], attributes[k]) for k in own)
    return old if is_same else structs.made(type(old), attributes)


def _member(name: str, old: Any, new: Any) -> Any:
    """The stored member, of the enum that the state has there if that is the same or the only."""
    is_known = isinstance(new, enum.Enum)
    if isinstance(old, enum.Enum) and (not is_known or type(old).__name__ == type(new).__name__):
        stored = (new._name_, new._value_) if is_known else (new.name, new.value)
        if (member := member_of(type(old), *stored)) is not None:
            return member
    elif is_known:
        return new
    kind = classes.name_in(classes.record_of(new) if is_known else new.record)
    raise InvalidError(
        f"{name!r} was saved as {kind}.{new.name}, and the program has no such member of an enum"
    )


class Fitter:
    """Fits one entry of a state.

    With `searches`, it also looks where the state has nothing, for an object that was not built.
    With `dry_run`, it only checks, so that a load can fail before any tensor has changed.
    """

    def __init__(self, filled: set[int], *, searches: bool, dry_run: bool) -> None:
        self._filled = filled  # The ids of the structs that the load has filled.
        self._searches = searches
        self._dry_run = dry_run

    def fit(self, name: str, old: Any, new: Any, *, in_place: bool = False) -> Any:
        """What belongs in the place of `old`. With `in_place`, references to that stay good."""
        if old is None and not self._searches:
            return new
        if isinstance(new, enum.Enum | UnknownMember):
            return _member(name, old, new)
        kind = dispatch[type(new)].node
        if kind is Node.STRUCT or (isinstance(new, Unbuilt) and classes.is_of_struct(new.record)):
            return self._struct(name, old, new, in_place)
        if kind is Node.VALUE and isinstance(new, Mapping) and isinstance(old, dict) and old:
            new = values.decode(name, values.encode(name, new))
        is_bare = isinstance(new, (dict, str, *_SEQUENCES))
        if is_bare and type(old) is not str and is_irreplaceable(old):
            raise InvalidError(
                f"{name!r} is a {type(old).__name__} in the state, which a load cannot build, "
                "since nothing is unpickled. Leave it out of the state; sk.open shows what is "
                "stored there"
            )
        if isinstance(new, dict):
            return self._mapping(name, old, new, in_place)
        if isinstance(new, _SEQUENCES):
            return self._sequence(name, old, new, in_place)
        if isinstance(new, values.Unimported):
            raise InvalidError(new.message(name))
        if isinstance(new, set | frozenset):
            self._search_keys(name, new)
        if isinstance(old, io.BytesIO) and isinstance(new, bytes | io.BytesIO):
            return self._stream(old, new, in_place)
        is_alike = any(isinstance(old, k) and isinstance(new, k) for k in (set, bytearray))
        return self._remade(name, old, new, True) if in_place and is_alike else new

    def _struct(self, name: str, old: Any, new: Any, in_place: bool) -> Any:
        is_built = not isinstance(new, Unbuilt)
        items = structs.attributes_of(new) if is_built else dict(new)
        if isinstance(old, Mapping):
            return self._mapping(name, old, items, in_place)
        record = classes.record_of(new) if is_built else new.record
        is_live = dispatch[type(old)].node is Node.STRUCT
        if is_live and (not is_built or type(old).__name__ == type(new).__name__):
            saved, own = classes.fields_in(record), classes.fields_of(type(old))
            is_alike = set(saved.split(",")) == set(own.split(","))
            if not (is_alike and all(structs.can_take(type(old), key) for key in items)):
                _refuse_fields(name, saved, own)
            live = structs.attributes_of(old)
            items = {key: self.fit(f"{name}/{key}", live.get(key), x) for key, x in items.items()}
            return old if self._dry_run else filled_struct(old, items, self._filled)
        if not is_built:
            self._refuse(name, new)
        items = {key: self.fit(f"{name}/{key}", None, item) for key, item in items.items()}
        return new if self._dry_run else structs.assign(new, items)

    def _remade(self, name: str, like: Any, items: Any, in_place: bool) -> Any:
        return like if self._dry_run else remade(name, like, items, in_place=in_place)

    def _search_keys(self, name: str, keys: Any) -> None:
        for key in keys if self._searches else ():
            self.fit(name, None, key)

    def _stream(self, old: io.BytesIO, new: bytes | io.BytesIO, in_place: bool) -> io.BytesIO:
        stream = io.BytesIO(new) if isinstance(new, bytes) else new
        if self._dry_run or not in_place:
            return stream
        old.seek(0)
        old.truncate()
        old.write(stream.getvalue())
        old.seek(stream.tell())
        return old

    @staticmethod
    def _refuse(name: str, new: Any) -> NoReturn:
        kind = classes.name_in(new.record)
        base = next(k.__name__ for k in (dict, list, tuple) if isinstance(new, k))
        why = (
            "the program has no such class, or it is more than its items. Put one there to be "
            "filled, or"
        )
        if classes.is_of_struct(new.record):
            why = "the program has no such class with those fields. Put one there to be filled, or"
        if new.record.endswith(classes.FROM_STATE):
            why = "that class has not been given to sk.register. Register it, or put there"
        raise InvalidError(
            f"{name!r} was saved from a {kind}, which a load cannot build anew: {why} a "
            f"{base} to get the items"
        )

    def _mapping(self, name: str, old: Any, new: dict[Any, Any], in_place: bool) -> Any:
        self._search_keys(name, new)
        live = old if isinstance(old, Mapping) else {}
        keys: Any = new
        if has_text_keys(new) and is_numbered(live):  # DCP stores every key as text.
            spelled = {str(key): key for key in live}
            keys = [spelled.get(key, int(key) if is_integer(key) else key) for key in new]
        items = new
        is_guided = isinstance(live, collections.defaultdict) or not are_scalars(live.values())
        if is_guided or self._searches or keys is not new:
            items = {
                key: self.fit(f"{name}/{key}", self._counterpart(live, key, item), item)
                for key, item in zip(keys, new.values(), strict=True)
            }
        if live is old and not isinstance(old, MutableMapping):
            raise InvalidError(f"{name!r} is a {type(old).__name__}, which cannot be filled")
        if live is old and (in_place or type(old) is not dict or isinstance(new, Unbuilt)):
            return self._remade(name, old, items, in_place)
        if isinstance(new, Unbuilt) and (registered := Registered.of_record(new.record)):
            return new if self._dry_run else registered.build(name, dict(items))
        if isinstance(new, Unbuilt):
            self._refuse(name, new)
        is_same = keys is new and all(map(operator.is_, items.values(), new.values()))
        return new if is_same else self._remade(name, new, items, True)

    @staticmethod
    def _counterpart(live: Mapping[Any, Any], key: Any, item: Any) -> Any:
        if key in live:
            return live[key]
        factory = live.default_factory if isinstance(live, collections.defaultdict) else None
        return factory() if factory and isinstance(item, dict | Unbuilt) else None

    def _sequence(self, name: str, old: Any, new: Any, in_place: bool) -> Any:
        olds = list(old) if isinstance(old, _SEQUENCES) else []
        check_length(name, olds, len(new))
        items = new
        if self._searches or not are_scalars(olds):
            # The first item shows the class of those that the state does not have yet.
            model = olds[0] if olds and dispatch[type(olds[0])].node is not Node.STRUCT else None
            olds += (model if isinstance(x, Unbuilt) else None for x in list(new)[len(olds) :])
            pairs = enumerate(zip(olds, new, strict=False))
            items = [self.fit(f"{name}/{at}", *pair) for at, pair in pairs]
        if self._takes(name, old, new, in_place):
            return self._remade(name, old, items, in_place)
        if isinstance(new, Unbuilt):
            self._refuse(name, new)
        is_same = all(map(operator.is_, items, new))
        return new if is_same else self._remade(name, new, items, True)

    @staticmethod
    def _takes(name: str, old: Any, new: Any, in_place: bool) -> bool:
        """Whether the items of the sequence `new` go into one of the class of `old`."""
        if isinstance(old, collections.deque) and isinstance(new, collections.deque):
            return len(new) <= (old.maxlen or len(new))
        if isinstance(old, list | collections.deque) and isinstance(new, list):
            return in_place or type(old) is not list or isinstance(new, Unbuilt)
        if not (isinstance(old, tuple) and isinstance(new, tuple)):
            return False
        if type(old) is tuple:
            return isinstance(new, Unbuilt)
        check_fields(name, old, new.record if isinstance(new, Unbuilt) else classes.record_of(new))
        if classes.fields_of(type(old)) and len(old) != len(new):
            raise InvalidError(
                f"{name!r} has {len(new)} items in the checkpoint, but is a {type(old).__name__} "
                f"of {len(old)} in the state"
            )
        return bool(classes.fields_of(type(old))) or type(new) is tuple or isinstance(new, Unbuilt)

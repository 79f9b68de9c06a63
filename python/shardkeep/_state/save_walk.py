"""Walks a state that is to be saved."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from shardkeep import _core
from shardkeep._base.errors import InvalidError
from shardkeep._base.names import is_integer, names_under
from shardkeep._core import Kind, Scope
from shardkeep._protocols.contexts import CallOptions, SaveContext
from shardkeep._protocols.groups import ProcessGroup
from shardkeep._protocols.handlers import Handler

from . import large_dicts, structs, value_objects, values
from .builder import Builder
from .classes import ContainerType, record_of
from .fillable import check_fillable, check_root, is_passive
from .nodes import Node, dispatch, has_text_keys, is_object, is_plain

_LARGE_FILE = 1 << 20  # Steps share an attached file of this size, such as a tokenizer's.


def _mapping_type(name: str, mapping: Mapping[Any, Any]) -> str | None:
    """What a load must know to build the dict anew, beyond the names below it."""
    if not has_text_keys(mapping):
        if any(isinstance(key, str) and is_integer(key) for key in mapping):
            raise InvalidError(f"{name!r} has both int keys and str keys that look like them")
        return "dict with int keys"
    if type(mapping) in (collections.OrderedDict, collections.Counter):
        return type(mapping).__name__
    return None if mapping and type(mapping) is dict else "dict"


def _has_objects(items: Iterable[Any]) -> bool:
    return any(map(is_object, set(map(type, items))))


class SaveWalk(Builder, SaveContext):
    """Describes each node of a state.

    `inner` is set below an object and in a PerRank. There, a dict of plain values is one value,
    which a load replaces whole. Elsewhere each of its items has a name, unless it has very many.
    """

    def __init__(
        self, group: ProcessGroup, options: CallOptions, memos: dict[Hashable, Any] | None = None
    ) -> None:
        """`memos` has what the previous save has remembered, and gets this one's in its place."""
        super().__init__(group, options._replace(remembers=memos is not None), loading=False)
        self._memos = {} if memos is None else memos
        self._earlier_memos = self._memos.copy()
        self._memos.clear()
        self.watches: list[Callable[[], str | None]] = []  # Over the deferrable tensors.
        self._frozen: list[str] = []
        self._deferrable: list[str] = []

    def describe(self, state: Any) -> _core.State:
        self._items("", self._start(state), Scope.SHARED, inner=False)
        self._run_deferred()
        if self.options.dry_run:
            check_root(state)
            check_fillable("", state)
        self._state.freeze(self._frozen)
        if self._device is None or self._device.can_overlap():
            self._state.set_deferrable(self._deferrable)
        return self._finished_state()

    def _items(self, prefix: str, mapping: Mapping[Any, Any], scope: Scope, *, inner: bool) -> None:
        self.visit_all(names_under(prefix, mapping), list(mapping.values()), scope, inner=inner)

    def visit_all(
        self, names: Sequence[str], nodes: Sequence[Any], scope: Scope, *, inner: bool = True
    ) -> None:
        start = 0
        for cls, alike in itertools.groupby(map(type, nodes)):
            run = slice(start, start := start + len(list(alike)))
            if dispatch[cls].node is Node.TENSOR:
                self._add_if_tensors(names[run], nodes[run], scope)
                continue
            for name, node in zip(names[run], nodes[run], strict=True):
                self.visit(name, node, scope, inner=inner)

    def visit(self, name: str, node: Any, scope: Scope, *, inner: bool = True) -> None:
        kind, handler = self._dispatch(name, node, scope)
        if kind is Node.TENSOR or kind is Node.PART:
            self.tensor(name, node, scope)
        elif kind is Node.HANDLED and self.options.dry_run:
            self._check_handled(name, node, handler, scope)
        elif kind is Node.HANDLED:
            handler.save(self, name, node, scope)
        elif kind is Node.VALUE:
            text, own = values.encode(name, handler.capture(node)), max(scope, Scope.BUFFER)
            self._add_plain([name], Kind.VALUE, own, text, value_objects.type_of(node))
        elif kind is Node.STRUCT and not values.has_codec(node):
            self._struct(name, node, scope)
        elif kind is Node.PER_RANK:
            self.visit(name, node.value, Scope.PER_RANK)
        elif kind is Node.STATEFUL:
            self.stateful(name, node, scope)
        elif kind is Node.MAPPING and (not is_plain(node) or (not inner and has_text_keys(node))):
            self._mapping(name, node, scope, inner=inner)
        elif kind is Node.SEQUENCE and not is_plain(node):
            base = "tuple" if isinstance(node, tuple) else "list"
            self.container(
                name, ContainerType(base, record_of(node), _has_objects(node)).text(), scope
            )
            self._items(name + "/", dict(enumerate(node)), scope, inner=inner)
        else:  # Each rank has its own clock.
            self.value(
                [name], node, max(scope, Scope.BUFFER) if type(node) in values.TIMES else scope
            )

    def _struct(self, name: str, node: Any, scope: Scope) -> None:
        items = structs.attributes_of(node)
        kind = ContainerType("dict", record_of(node), _has_objects(items.values()))
        self.container(name, kind.text(), scope)
        # Each rank has its own command line, as with --local-rank.
        own = max(scope, Scope.BUFFER) if structs.is_arguments(type(node)) else scope
        for entry, item in zip(names_under(name + "/", items), items.values(), strict=True):
            is_value = dispatch[type(item)].node is not Node.STRUCT and is_plain(item)
            self.visit(entry, item, own if is_value else scope)

    def _check_handled(self, name: str, node: Any, handler: Handler, scope: Scope) -> None:
        if type(handler).load is Handler.load:
            raise InvalidError(
                f"{name!r} is a {type(node).__name__}, whose handler has no load method, so it "
                "could not be restored"
            )
        if type(handler).save is not Handler.save:  # Otherwise it is there for the restore alone.
            handler.save(self, name, node, scope)

    def value(self, names: Sequence[str], value: Any, scope: Scope) -> None:
        self.text(names, values.encode(names[0], value), scope)

    def text(self, names: Sequence[str], text: str, scope: Scope) -> None:
        self._add_plain(names, Kind.VALUE, scope, text)

    def container(self, name: str, type_name: str, scope: Scope) -> None:
        self._add_plain([name], Kind.CONTAINER, scope, type_name=type_name)

    def stateful(self, name: str, node: Any, scope: Scope) -> None:
        if self.options.dry_run and not is_passive(node):
            return
        contents = node.state_dict()
        if isinstance(contents, Mapping) and has_text_keys(contents):
            self._mapping(name, contents, scope, inner=True)
        else:
            self.visit(name, contents, scope)

    def preallocate(self, name: str, like: Any, scope: Scope) -> None:
        if not self.options.dry_run:
            return
        with contextlib.suppress(InvalidError):  # A guess must not stop a run.
            self._add_tensor(name, like, scope)
            self._state.mark_last_as_future()

    def attach(self, prefix: str, files: Mapping[str, bytes]) -> None:
        for file, contents in files.items():
            name = _core.attachment_name(prefix, file)
            known = self.recall(key := (bytes, name))
            if known and known[0].base is contents:
                self.replay(known[1])
            else:
                array = np.frombuffer(contents, np.uint8)
                known = array, self.record(partial(self._add_tensor, name, array, Scope.SHARED))
            self._kept.append(known)
            self.remember(key, known)
            if len(contents) >= _LARGE_FILE:
                self._frozen.append(name)

    def remember(self, key: Hashable, memo: object) -> None:
        self._memos[key] = memo

    def recall(self, key: Hashable) -> Any:
        return self._earlier_memos.get(key)

    def record(self, work: Callable[[], None]) -> object:
        first = len(self._state)
        work()
        return self._state.tensors_from(first)

    def replay(self, recorded: object) -> None:
        assert isinstance(recorded, _core.State)
        self._state.add_tensors_of(recorded)

    def mark_frozen(self, names: Iterable[str]) -> None:
        self._frozen += names

    def mark_extra(self, names: Iterable[str]) -> None:
        self._extras += names

    def mark_deferrable(self, names: Iterable[str], watch: Callable[[], str | None]) -> None:
        if self.options.overlaps:
            self._deferrable += names
            self.watches.append(watch)

    def _mapping(self, name: str, mapping: Mapping[Any, Any], scope: Scope, *, inner: bool) -> None:
        if (
            large_dicts.is_large(mapping, inner=inner)
            and has_text_keys(mapping)
            and is_plain(mapping)
        ):
            text, scope = values.encode(name, mapping), max(scope, Scope.BUFFER)
            self._add_plain([name], Kind.VALUE, scope, text, large_dicts.TYPE)
            return
        # Outside an object, a None in the place of a named module asks for its state_dict.
        base, has_objects = _mapping_type(name, mapping), inner and _has_objects(mapping.values())
        if base or has_objects:
            kind = ContainerType(base or "dict", record_of(mapping), has_objects)
            self.container(name, kind.text(), scope)
        self._items(name + "/", mapping, scope, inner=inner)

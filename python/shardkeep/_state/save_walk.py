"""Walks a state that is to be saved."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from shardkeep import _core
from shardkeep._base.errors import InvalidError
from shardkeep._base.names import is_integer, names_under
from shardkeep._core import Kind, Scope
from shardkeep._distributed.ranks import Ranks

from . import large_dicts, rng, values
from .builder import Builder, Occasion
from .classes import ContainerType, is_object, record_of
from .nodes import Node, handlings, has_text_keys, is_plain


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


class Saver:
    """Adds each node of a state to a builder.

    `inner` is set below an object's state_dict and in a PerRank. There, a dict of plain values is
    one value, which a load replaces whole; elsewhere each of its items has a name, unless it has
    very many.
    """

    def __init__(self, ranks: Ranks, occasion: Occasion) -> None:
        self.builder = Builder(ranks, occasion, filling=False)

    def describe(self, state: Any) -> _core.State:
        self.items("", self.builder.start(state), Scope.SHARED, inner=False)
        return self.builder.finish()

    def items(self, prefix: str, mapping: Mapping[Any, Any], scope: Scope, *, inner: bool) -> None:
        self.many(names_under(prefix, mapping), list(mapping.values()), scope, inner=inner)

    def many(self, names: list[str], nodes: list[Any], scope: Scope, *, inner: bool) -> None:
        """As a visit to each, but neighbours that are tensors of one type are added together."""
        start = 0
        for kind, alike in itertools.groupby(map(type, nodes)):
            run = slice(start, start := start + len(list(alike)))
            if handlings[kind].node is Node.TENSOR:
                self.builder.add_if_tensors(names[run], nodes[run], scope)
                continue
            for name, node in zip(names[run], nodes[run], strict=True):
                self.visit(name, node, scope, inner=inner)

    def visit(self, name: str, node: Any, scope: Scope, *, inner: bool) -> None:
        handling = handlings[type(node)]
        kind = handling.node
        if kind is Node.TENSOR or kind is Node.PART:
            self.builder.add_tensor(name, node, scope)
        elif handling.save is not None:
            handling.save(self, name, node, scope)
        elif kind is Node.PER_RANK:
            self.visit(name, node.value, Scope.PER_RANK, inner=True)
        elif kind is Node.RNG:
            self.value([name], rng.capture(self.builder.ranks.rank), Scope.BUFFER)
        elif kind is Node.STATEFUL:
            self.stateful(name, node, scope)
        elif kind is Node.MAPPING and (not is_plain(node) or (not inner and has_text_keys(node))):
            self._mapping(name, node, scope, inner=inner)
        elif kind is Node.SEQUENCE and not is_plain(node):
            base = "tuple" if isinstance(node, tuple) else "list"
            self.container(
                name, ContainerType(base, record_of(node), _has_objects(node)).text(), scope
            )
            self.items(name + "/", dict(enumerate(node)), scope, inner=inner)
        else:
            self.value([name], node, scope)

    def value(self, names: list[str], value: Any, scope: Scope) -> None:
        self.builder.add_plain(names, Kind.VALUE, scope, values.encode(names[0], value))

    def container(self, name: str, type_name: str, scope: Scope) -> None:
        self.builder.add_plain([name], Kind.CONTAINER, scope, type_name=type_name)

    def stateful(self, name: str, stateful: Any, scope: Scope) -> None:
        contents = stateful.state_dict()
        if isinstance(contents, Mapping) and has_text_keys(contents):
            self._mapping(name, contents, scope, inner=True)
        else:
            self.visit(name, contents, scope, inner=True)

    def _mapping(self, name: str, mapping: Mapping[Any, Any], scope: Scope, *, inner: bool) -> None:
        if (
            large_dicts.is_large(mapping, inner=inner)
            and has_text_keys(mapping)
            and is_plain(mapping)
        ):
            text, scope = values.encode(name, mapping), max(scope, Scope.BUFFER)
            self.builder.add_plain([name], Kind.VALUE, scope, text, large_dicts.TYPE)
            return
        # Outside an object, a None in the place of a named module asks for its state_dict.
        base, has_objects = _mapping_type(name, mapping), inner and _has_objects(mapping.values())
        if base or has_objects:
            kind = ContainerType(base or "dict", record_of(mapping), has_objects)
            self.container(name, kind.text(), scope)
        self.items(name + "/", mapping, scope, inner=inner)

"""Walks a state that is to be saved."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Mapping
from typing import Any

from . import _core, _rng, _values
from ._builder import Builder, Occasion
from ._core import Kind, Scope
from ._errors import Error
from ._names import is_integer, names_under
from ._nodes import Node, handlings, has_text_keys, is_plain
from ._ranks import Ranks


def _mapping_type(name: str, mapping: Mapping[Any, Any]) -> str | None:
    """What a load must know to build the dict anew, beyond the names below it."""
    if not has_text_keys(mapping):
        if any(isinstance(key, str) and is_integer(key) for key in mapping):
            raise Error(f"{name!r} has both int keys and str keys that look like them")
        return "dict with int keys"
    if type(mapping) in (collections.OrderedDict, collections.Counter):
        return type(mapping).__name__
    return None if mapping else "dict"


class Saver:
    """Adds each node of a state to a builder.

    `inner` is set below an object's state_dict and in a PerRank. There, a dict of plain values is
    one value, which a load replaces whole; elsewhere each of its items has a name.
    """

    def __init__(self, ranks: Ranks, occasion: Occasion) -> None:
        self.builder = Builder(ranks, occasion, filling=False)

    def describe(self, state: Any) -> _core.State:
        self.items("", self.builder.start(state), Scope.SHARED, inner=False)
        return self.builder.finish()

    def items(self, prefix: str, mapping: Mapping[Any, Any], scope: Scope, *, inner: bool) -> None:
        self.many(names_under(prefix, mapping), list(mapping.values()), scope, inner=inner)

    def many(self, names: list[str], nodes: list[Any], scope: Scope, *, inner: bool) -> None:
        """As a visit to each, but tensors of one type are added together, which is much faster."""
        if self.builder.add_if_tensors(names, nodes, scope):
            return
        kinds = list(map(type, nodes))
        for kind in dict.fromkeys(kinds):
            if handlings[kind].node is Node.TENSOR:
                chosen = list(map(operator.is_, kinds, itertools.repeat(kind)))
                alike = list(itertools.compress(nodes, chosen))
                self.builder.add_if_tensors(list(itertools.compress(names, chosen)), alike, scope)
        others = {kind for kind in set(kinds) if handlings[kind].node is not Node.TENSOR}
        for name, node, kind in zip(names, nodes, kinds, strict=True) if others else ():
            if kind in others:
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
            self.value([name], _rng.capture(self.builder.ranks.rank), Scope.BUFFER)
        elif kind is Node.STATEFUL:
            self.stateful(name, node, scope)
        elif kind is Node.MAPPING and (not is_plain(node) or (not inner and has_text_keys(node))):
            self._mapping(name, node, scope, inner=inner)
        elif kind is Node.SEQUENCE and not is_plain(node):
            self.container(name, "tuple" if isinstance(node, tuple) else "list", scope)
            self.items(name + "/", dict(enumerate(node)), scope, inner=inner)
        else:
            self.value([name], node, scope)

    def value(self, names: list[str], value: Any, scope: Scope) -> None:
        self.builder.add_plain(names, Kind.VALUE, scope, _values.encode(names[0], value))

    def container(self, name: str, type_name: str, scope: Scope) -> None:
        self.builder.add_plain([name], Kind.CONTAINER, scope, type_name=type_name)

    def stateful(self, name: str, stateful: Any, scope: Scope) -> None:
        contents = stateful.state_dict()
        if isinstance(contents, Mapping) and has_text_keys(contents):
            self._mapping(name, contents, scope, inner=True)
        else:
            self.visit(name, contents, scope, inner=True)

    def _mapping(self, name: str, mapping: Mapping[Any, Any], scope: Scope, *, inner: bool) -> None:
        if type_name := _mapping_type(name, mapping):
            self.container(name, type_name, scope)
        self.items(name + "/", mapping, scope, inner=inner)

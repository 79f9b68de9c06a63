"""Walks a state that is to be filled: first to ask for what it needs, then to put values in."""

from __future__ import annotations

import collections
import enum
import importlib
import io
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from shardkeep import _core
from shardkeep._base.errors import DamagedError, InvalidError
from shardkeep._base.names import escape, is_integer, names_under, unescape
from shardkeep._core import Kind, Scope
from shardkeep._distributed.ranks import Ranks
from shardkeep._frameworks.optimizer_dicts import OptimizerDict

from . import large_dicts, rng
from . import values as _values
from .arrays import numpy_dtype
from .builder import SHARDED, Builder, Occasion
from .classes import Classes, ContainerType, shallow_copy
from .fitting import Fitter, check_fields, check_length, is_numbered, remade
from .nodes import Node, are_scalars, handlings, has_text_keys, holds_only, is_plain
from .stored import Stored

# Called once the tensors are filled. Gives what belongs in the node's place.
Finish: TypeAlias = Callable[[], Any]


class Mode(enum.Enum):
    EXACT = enum.auto()  # The state says what there is. Containers are changed in place.
    GROW = enum.auto()  # In a PerRank: they also take what only the checkpoint has.
    COPY = enum.auto()  # In a state_dict: the same, but as copies, for load_state_dict.


class _NotLoadedError(Exception):
    """Under strict=False, a part of something that is built anew could not be loaded."""


class _Build(NamedTuple):
    """Something that is built anew. It may be made at any time, and its tensors be filled later."""

    make: Finish
    is_doubtful: bool  # Whether it may hold an object that cannot be built.


def _check_counted(name: str, parts: list[str]) -> None:
    if gaps := set(map(str, range(len(parts)))).difference(parts):
        raise InvalidError(
            f"the checkpoint has no item {min(gaps, key=int)} of {name!r}, so the later ones would "
            "move up. Give the state a list with a place for each"
        )


def _is_simple(node: Any) -> bool:
    """Whether any plain value can take its place, so that there is nothing to check."""
    if type(node) in (dict, list, tuple):
        items = node.values() if type(node) is dict else node
        return are_scalars(items) or all(map(_is_simple, items))
    return are_scalars([node])


def _refuse_objects(name: str) -> NoReturn:
    raise InvalidError(
        f"{name!r} was saved with modules or other objects, of which a checkpoint has only the "
        "state. Put them there to be filled, or read their state with sk.open"
    )


def _holds_immutable(node: Any) -> bool:
    """Whether it is a tuple that would have to be replaced for its values to change."""
    return isinstance(node, tuple) and any(
        _holds_immutable(item)
        or (is_plain(item) and not isinstance(item, dict | list | set | tuple))
        for item in node
    )


def _container(type_name: str, items: dict[str, Any]) -> Any:
    if type_name in ("list", "tuple"):
        ordered = [items[part] for part in sorted(items, key=int)]
        return ordered if type_name == "list" else tuple(ordered)
    pairs = {_key(type_name, part): item for part, item in items.items()}
    if type_name == "Counter":
        return collections.Counter(pairs)
    return collections.OrderedDict(pairs) if type_name == "OrderedDict" else pairs


def _key(type_name: str, part: str) -> str | int:
    numbered = type_name in ("list", "tuple", "dict with int keys")
    return int(part) if numbered and is_integer(part) else unescape(part)


class Loader:
    """Asks for each node of a state. A visit returns None if filling in place is all it takes."""

    def __init__(self, checkpoint: _core.Checkpoint, ranks: Ranks, occasion: Occasion) -> None:
        self.builder = Builder(ranks, occasion, filling=True)
        self.stored = Stored(checkpoint, ranks)
        self.texts: dict[str, str] = {}  # The values, once they have been read.
        self.checks: list[Callable[[], None]] = []  # Run once all is in place.
        # Collectives of the program's own, which are safe only once every rank has succeeded.
        self.afterwards: list[Callable[[], None]] = []
        self.keys: list[str] = []  # The top-level ones, under which nothing may stay unused.
        self.damage: DamagedError | None = None  # What `text_of` has found in the checkpoint.
        self._checkpoint = checkpoint
        self._classes = Classes()
        self._filled: dict[int, str] = {}  # What each container was filled with, by its id.
        self._copies: dict[tuple[int, str | None], Any] = {}
        self._finish: Finish | None = None

    def request(self, state: Any) -> tuple[_core.State, list[str]]:
        items = self.builder.start(state)
        self.keys = list(self.builder.top)
        fixes = self.items("", items, Scope.SHARED, Mode.EXACT)
        if _holds_immutable(state):
            raise InvalidError(
                "plain values in a tuple cannot be filled; make the state a dict or a list"
            )
        self._finish = self.apply(state, fixes, Mode.EXACT)
        return self.builder.finish(), self.keys

    def accept(self, values: list[tuple[str, str]]) -> None:
        self.texts = dict(values)
        self.builder.unstage()
        if self._finish is not None:
            self._finish()
        for check in self.checks:
            check()

    def items(
        self, prefix: str, items: Mapping[Any, Any], scope: Scope, mode: Mode
    ) -> dict[Any, Finish]:
        names, nodes = names_under(prefix, items), list(items.values())
        if mode is not Mode.COPY and self.builder.add_if_tensors(names, nodes, scope):
            return {}
        fixes = (self.visit(*pair, scope, mode) for pair in zip(names, nodes, strict=True))
        return {key: fix for key, fix in zip(items, fixes, strict=True) if fix}

    def fill_copy(
        self, name: str, tensor: Any, scope: Scope, *, always: bool = False
    ) -> Finish | None:
        """Fills a copy, since load_state_dict may reset what it has before it takes the new.

        Unless `always`, a trainable tensor is filled in place: an optimizer refers to it.
        """
        found = self.stored.find(name)
        if (
            found is None
            or found.kind is not Kind.TENSOR
            or (getattr(tensor, "requires_grad", False) and not always)
        ):
            self.builder.add_tensor(name, tensor, scope)
            return None
        if 0 in tensor.shape and 0 not in found.shape:  # A placeholder that has yet to grow.
            return self.adopt(name, scope)
        # Tensors that are tied stay so, unless they were saved apart ("best" and "last").
        key = (id(tensor), None if always else found.tied_to or name)
        if key not in self._copies:
            is_array = isinstance(tensor, np.ndarray)
            self._copies[key] = tensor.copy() if is_array else tensor.detach().clone()
        return self.fill(found, self._copies[key], scope, standing_for=tensor)

    def visit(self, name: str, node: Any, scope: Scope, mode: Mode) -> Finish | None:
        handling = handlings[type(node)]
        kind = handling.node
        if kind is Node.TENSOR and mode is Mode.COPY:
            return self.fill_copy(name, node, scope)
        if kind is Node.TENSOR or kind is Node.PART:
            self.builder.add_tensor(name, node, scope)
            return None
        if handling.load is not None:
            return handling.load(self, name, node, scope)
        if kind is Node.PER_RANK:
            return self._per_rank(name, node)
        if kind is Node.RNG:
            return self._rng(name, node)
        if kind is Node.STATEFUL:
            return self.stateful(name, node, scope)
        found = self.stored.find(name) if kind is Node.MAPPING else None
        if found and found.type.startswith("optimizer:") and OptimizerDict.is_one(node):
            return OptimizerDict(self, name, scope, mode).visit(node)
        if is_plain(node):
            return self._plain(name, node, scope, mode)
        return self._nested(name, node, scope, mode)

    def ask_value(self, name: str, scope: Scope) -> None:
        self.builder.add_plain([name], Kind.VALUE, scope)

    def value(self, name: str) -> Any:
        if name not in self.texts:
            raise _NotLoadedError
        return _values.decode(name, self.texts[name])

    def built_value(self, name: str) -> Any:
        """As `value`, for one that goes to the program, and so may hold no stand-in."""
        return self._fitted(name, None, self._decoding(name, self.texts.get(name)))(False)

    def text_of(self, found: _core.Found) -> str:
        """A value's text, for what has to be known before any tensor changes."""
        try:
            return found.json()
        except DamagedError as error:
            self.damage = error
            raise

    def peek(self, found: _core.Found) -> Any:
        return _values.decode(found.name, self.text_of(found))

    def texts_of(self, name: str, ranks: range) -> Iterator[str]:
        """A value as some of the ranks that saved it had it."""
        copies = (self._checkpoint.find(name, rank, self.stored.world_size) for rank in ranks)
        return (self.text_of(found) for found in copies if found)

    def adopt(self, name: str, scope: Scope, *, whole: bool = False, into: str = "") -> Finish:
        """Builds anew whatever is stored at and below `name`; sharded tensors only if `whole`.

        `into` is the framework whose tensors are wanted, if that is known.
        """
        fit = self._fitted(name, None, self._adopt(name, scope, whole, into))
        return lambda: fit(False)

    def _fitted(self, name: str, node: Any, build: _Build) -> Callable[[bool], Any]:
        """Refuses now what could not be put in the place of `node`. The result takes `in_place`."""
        if build.is_doubtful or not _is_simple(node):
            checker = Fitter(searches=build.is_doubtful, rehearses=True)
            self.or_else(lambda: checker.fit(name, node, build.make()), None)
        fitter = Fitter(searches=build.is_doubtful, rehearses=False)
        return lambda in_place: fitter.fit(name, node, build.make(), in_place=in_place)

    def _adopt(self, name: str, scope: Scope, whole: bool, into: str) -> _Build:
        found = self.stored.find(name)
        if found is not None and found.kind is Kind.VALUE and found.type == large_dicts.TYPE:
            return self._adopt_large_dict(found, scope)
        if found is not None and found.kind is Kind.VALUE:
            return self._adopt_value(found, scope)
        if found is not None and found.kind is Kind.TENSOR:
            if found.type.endswith(SHARDED) and self.builder.ranks.size > 1 and not whole:
                raise InvalidError(
                    f"{name!r} was saved in shards, and the state has no tensor there to say which "
                    "shard is this rank's. Allocate it first; of a wrapper around an optimizer, "
                    "give the optimizer itself"
                )
            return _Build(self.fill(found, _allocate(found, into), scope), False)
        return self._adopt_items(name, found.type if found else "dict", scope, whole, into)

    def _adopt_items(self, name: str, kind: str, scope: Scope, whole: bool, into: str) -> _Build:
        type_name, record, has_objects = ContainerType.of(kind)
        if has_objects:
            _refuse_objects(name)
        children = self.stored.children(name)
        if type_name in ("list", "tuple"):
            _check_counted(name, children)
        parts = {part: self._adopt(f"{name}/{part}", scope, whole, into) for part in children}

        def make() -> Any:
            items = _container(type_name, {part: build.make() for part, build in parts.items()})
            return self._classes.build(record, items) if record else items

        return _Build(make, bool(record) or any(build.is_doubtful for build in parts.values()))

    def _adopt_value(self, found: _core.Found, scope: Scope) -> _Build:
        self.ask_value(found.name, scope)
        return self._decoding(found.name, self.text_of(found) if found.loadable else None)

    def _decoding(self, name: str, text: str | None) -> _Build:
        def make() -> Any:
            if text is None:
                raise _NotLoadedError
            return _values.decode(name, text, self._classes)

        return _Build(make, _values.may_lack_a_class(text or ""))

    def _adopt_large_dict(self, found: _core.Found, scope: Scope) -> _Build:
        name, builds = found.name, [self._adopt_value(found, scope)]
        is_resized = self.stored.world_size != self.builder.ranks.size
        if found.by_rank and found.loadable and is_resized:
            texts = dict.fromkeys(self.texts_of(name, range(self.stored.world_size)))
            builds = [self._decoding(name, text) for text in texts]
        if self.stored.children(name):
            builds.append(self._adopt_items(name, "dict", scope, False, ""))
        return _Build(
            lambda: large_dicts.united(name, (build.make() for build in builds)),
            len(builds) > 1 or builds[0].is_doubtful,
        )

    def fill(
        self, found: _core.Found, tensor: Any, scope: Scope, standing_for: Any = None
    ) -> Finish:
        """Fills a new tensor, which must not get into the state if it was not loaded."""
        self.builder.add_tensor(found.name, tensor, scope, standing_for)

        def finish() -> Any:
            if not found.loadable:
                raise _NotLoadedError
            return tensor

        return finish

    @staticmethod
    def or_else(finish: Finish, fallback: Any) -> Any:
        try:
            return finish()
        except _NotLoadedError:
            return fallback

    def _plain(self, name: str, node: Any, scope: Scope, mode: Mode) -> Finish | None:
        found = self.stored.find(name)
        has_names = isinstance(node, Mapping) and node and has_text_keys(node)
        if node is None and self._may_be_object(name):
            _refuse_objects(name)
        if found is not None and found.kind is Kind.VALUE:
            if has_names and found.type == large_dicts.TYPE and self.stored.children(name):
                # Ranks held different keys, and only some had so many that they are one value.
                if node.keys().isdisjoint(self.peek(found)):
                    return self._by_name(name, node, scope, mode)
                return self._replace(name, node, mode, self._adopt_value(found, scope))
        elif has_names:
            return self._nested(name, node, scope, mode)
        elif not (self.stored.has(name) and self._takes_anything(name, node, mode)):
            if isinstance(node, Mapping) and not node and self.stored.has(name):
                return None  # A pipeline stage that holds nothing, say.
            self.ask_value(name, scope)  # The core reports it as missing, or of another kind.
            return None
        return self._replace(name, node, mode, self._adopt(name, scope, mode is Mode.EXACT, ""))

    def _may_be_object(self, name: str) -> bool:
        found = self.stored.find(name)
        if not self.stored.has(name) or (found is not None and found.kind is not Kind.CONTAINER):
            return False
        parent = self.stored.find(name.rpartition("/")[0])
        return parent is not None and ContainerType.of(parent.type).has_objects

    def _replace(self, name: str, node: Any, mode: Mode, build: _Build) -> Finish:
        fit = self._fitted(name, node, build)

        def finish() -> Any:
            # One empty list may stand under several names, as dict.fromkeys puts it.
            text = self.texts.get(name, name)
            is_free = self._filled.setdefault(id(node), text) == text
            return fit(is_free and mode is not Mode.COPY)

        return lambda: self.or_else(finish, node)

    def _takes_anything(self, name: str, node: Any, mode: Mode) -> bool:
        if mode is not Mode.EXACT or node is None or (isinstance(node, list | tuple) and not node):
            return True
        if not isinstance(node, Mapping):
            # An object that cannot be built is then refused, whatever `strict` says.
            found = self.stored.find(name)
            is_object = isinstance(node, io.BytesIO) or not _values.can_hold(node)
            return is_object and (found is None or found.kind is Kind.CONTAINER)
        return not self.stored.has_tensors(name)

    def _nested(self, name: str, node: Any, scope: Scope, mode: Mode) -> Finish | None:
        found = self.stored.find(name)
        if found is not None and found.kind is Kind.VALUE and mode is not Mode.EXACT:
            if holds_only(node, Node.PLAIN, Node.TENSOR):  # It had no tensor when it was saved.
                return self._replace(name, node, mode, self._adopt(name, scope, False, ""))
        elif found is not None and found.kind is Kind.CONTAINER:
            check_fields(name, node, ContainerType.of(found.type).record)
        return self._by_name(name, node, scope, mode)

    def _by_name(self, name: str, node: Any, scope: Scope, mode: Mode) -> Finish | None:
        items = node if isinstance(node, Mapping) else dict(enumerate(node))
        if mode is Mode.EXACT:
            return self.apply(node, self.items(name + "/", items, scope, mode), mode, name)
        found, parts = self.stored.find(name), self.stored.children(name)
        stored_type, _, has_objects = ContainerType.of(found.type if found else "dict")
        length = None
        if items is not node:
            numbers = [int(part) for part in parts if is_integer(part)]
            _check_counted(name, list(map(str, {*numbers, *items})))
            saved = max(numbers, default=-1) + 1
            is_shorter = stored_type == "list" and saved < len(node)
            if is_shorter and holds_only(node, Node.PLAIN, Node.TENSOR):
                check_length(name, node, length := saved)
                items = dict(enumerate(list(node)[:saved]))
        fixes = self.items(name + "/", items, scope, mode)
        known = {escape(key, name) for key in items}
        type_name = "dict with int keys" if is_numbered(items) else stored_type
        for part in parts:
            key = _key(type_name, part)
            if part not in known and (items is node or isinstance(key, int)):
                if has_objects and self._may_be_object(f"{name}/{part}"):
                    _refuse_objects(f"{name}/{part}")
                fixes[key] = self.adopt(f"{name}/{part}", scope)
        return self.apply(node, fixes, mode, name, length)

    def apply(
        self,
        node: Any,
        fixes: dict[Any, Finish],
        mode: Mode,
        name: str = "the state",
        length: int | None = None,
    ) -> Finish | None:
        """`length` is that of a list that has more plain values at its end than were saved."""
        absent = object()

        def finish() -> Any:
            new = {key: self.or_else(fix, absent) for key, fix in fixes.items()}
            new = {key: item for key, item in new.items() if item is not absent}
            if not isinstance(node, Mapping):
                merged = dict(enumerate(list(node)[:length])) | new
                ordered = [merged[key] for key in sorted(merged)]
                return remade(name, node, ordered, in_place=mode is not Mode.COPY)
            changed = {key: item for key, item in new.items() if node.get(key, absent) is not item}
            target: Any = shallow_copy(node) if mode is Mode.COPY else node
            if changed and not isinstance(target, MutableMapping):
                raise InvalidError(f"a {type(node).__name__} cannot be filled with {list(changed)}")
            for key, item in changed.items():
                target[key] = item
            return target

        return finish if fixes or mode is Mode.COPY or length is not None else None

    def _per_rank(self, name: str, wrapper: Any) -> Finish | None:
        fix = self.visit(name, wrapper.value, Scope.PER_RANK, Mode.GROW)

        def finish() -> Any:
            if fix is not None:
                wrapper.value = fix()
            return wrapper

        return finish

    def stateful(self, name: str, stateful: Any, scope: Scope) -> Finish:
        contents = stateful.state_dict()
        fix = self.visit(name, contents, scope, Mode.COPY)
        present = self.stored.has(name)

        def finish() -> Any:
            if present:
                stateful.load_state_dict(fix() if fix else contents)
            return stateful

        return finish

    def _rng(self, name: str, node: rng.RNG) -> Finish:
        self.ask_value(name, Scope.BUFFER)
        ranks, saved_size = self.builder.ranks, self.stored.world_size

        def finish() -> Any:
            if name not in self.texts:
                return node
            state = self.value(name)
            if (state["rank"], saved_size) == (ranks.rank, ranks.size):
                node._restore(state)
            else:
                node._derive(name, self.texts[name], saved_size, ranks.rank, ranks.size)
            return node

        return finish


def _allocate(found: _core.Found, into: str) -> Any:
    """Of the framework that saved it, or else of one that the program uses."""
    saved_by = found.type.partition(" ")[0]
    choices = () if saved_by == "numpy" else (into, saved_by, "torch", "paddle")
    for framework in choices:
        if framework in ("torch", "paddle") and framework in sys.modules:
            return importlib.import_module(f"shardkeep._frameworks.{framework}.tensors").allocate(
                found
            )
    return np.empty(found.shape, numpy_dtype(found.dtype))

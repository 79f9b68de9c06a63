"""Walks a state that is to be filled: first to ask for what it needs, then to put values in."""

import collections
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from shardkeep import _core
from shardkeep._base.errors import InvalidError
from shardkeep._base.names import escape, is_integer, names_under, unescape
from shardkeep._core import Kind, Scope
from shardkeep._protocols import registry
from shardkeep._protocols.contexts import (
    CallOptions,
    Finish,
    LoadContext,
    Mode,
    NotLoadedError,
    or_else,
)
from shardkeep._protocols.groups import ProcessGroup
from shardkeep._protocols.stored import SUBCLASS_TYPE

from . import large_dicts, structs, values
from .arrays import NUMPY
from .builder import SHARDED, Builder
from .classes import FROM_STATE, Classes, ContainerType, fields_in, is_of_struct, shallow_copy
from .command_lines import keep_own_arguments
from .fillable import check_root
from .fitting import (
    Fitter,
    check_fields,
    check_length,
    filled_struct,
    is_irreplaceable,
    is_numbered,
    remade,
)
from .nodes import Node, are_scalars, dispatch, has_text_keys, holds_only, is_plain
from .stale import is_untrained_optimizer_dict
from .stored import StoredTree
from .value_objects import ValueObjects, is_value_object

_DATA = (Node.PLAIN, Node.VALUE, Node.TENSOR)


class Request(NamedTuple):
    """What the core is asked to fill."""

    state: _core.State
    keys: list[str]
    translations: list[_core.Translation]
    optional: list[str]
    model: _core.LiveModel | None


class _Build(NamedTuple):
    """How to build something anew. `make` may be called before its tensors are filled."""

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


class LoadWalk(Builder, LoadContext):
    """Asks for each node of a state. A visit returns None if filling in place is all it takes."""

    stored: StoredTree

    def __init__(
        self, checkpoint: _core.Checkpoint, group: ProcessGroup, options: CallOptions
    ) -> None:
        super().__init__(group, options, loading=True)
        self.stored = StoredTree(checkpoint, group)
        self.after_success: list[Callable[[], None]] = []
        self.after_failure: list[Callable[[], None]] = []
        self._texts: dict[str, str] = {}  # The values, once they have been read.
        self._last: list[Callable[[], None]] = []
        self._keys: list[str] = []  # The top-level keys, under which nothing may stay unused.
        self._optional: list[str] = []
        self._model: _core.LiveModel | None = None
        self._classes = Classes()
        self._filled: dict[int, str] = {}  # What each container was filled with, by its id.
        self._filled_structs: set[int] = set()
        self._value_objects = ValueObjects(self, self.stored, self._classes, self._decoded)
        self.after_success.append(self._value_objects.conclude)
        self._copies: dict[tuple[int, str | None], Any] = {}
        self._root: Any = None
        self._finish: Finish | None = None

    def request(self, state: Any) -> Request:
        items = self._start(state)
        self._keys = list(self.top_level)
        fixes = self._items("", items, Scope.SHARED, Mode.EXACT)
        check_root(state)
        self._root, self._finish = state, self.update("the state", state, fixes, Mode.EXACT)
        self._run_deferred()
        described, translations = self._finished_state(), self.stored.translations
        return Request(described, self._keys, translations, self._optional, self._model)

    def accept(self, texts: list[tuple[str, str]]) -> None:
        self._texts = dict(texts)
        for work in self._on_filled:
            work()
        if self._finish is not None and self._finish() is not self._root:
            raise InvalidError(
                "the load replaces an immutable object of the state, which is a tuple and cannot "
                "be changed; make the state a dict or a list"
            )
        for work in self._last:
            work()

    def release(self) -> None:
        """Once the load is over, lets go of the tensors that were made for it."""
        self._finish = None
        for held in (self._seen, self._kept, self._copies, self._on_filled):
            held.clear()

    def replace_key(self, key: str, keys: Iterable[str]) -> None:
        self._keys = [*(other for other in self._keys if other != key), *keys]

    def expect_megatron_model(self, record: str, trained: Sequence[str]) -> None:
        self._model = _core.LiveModel(record, trained)

    def allow_missing(self, names: Iterable[str]) -> None:
        self._optional += names

    def after_finishing(self, work: Callable[[], None]) -> None:
        self._last.append(work)

    def on_success(self, work: Callable[[], None]) -> None:
        self.after_success.append(work)

    def on_failure(self, work: Callable[[], None]) -> None:
        self.after_failure.append(work)

    def _items(
        self, prefix: str, items: Mapping[Any, Any], scope: Scope, mode: Mode
    ) -> dict[Any, Finish]:
        names, nodes = names_under(prefix, items), list(items.values())
        if mode is Mode.EXACT and self._add_if_tensors(names, nodes, scope):
            return {}
        fixes = (self.visit(*pair, scope, mode) for pair in zip(names, nodes, strict=True))
        return {key: fix for key, fix in zip(items, fixes, strict=True) if fix}

    def visit(self, name: str, node: Any, scope: Scope, mode: Mode) -> Finish | None:
        kind, handler = self._dispatch(name, node, scope)
        if kind is Node.TENSOR and mode is not Mode.EXACT:
            # load_state_dict may reset the tensor that it has before it takes the new one.
            is_copied = mode is Mode.COPY and not handler.is_trainable(node)
            if is_copied or not handler.is_writable(node):
                return self._fill_copy(name, node, scope, keeps_ties=False)
        if kind is Node.TENSOR or kind is Node.PART:
            self.tensor(name, node, scope)
            return None
        if kind is Node.HANDLED:
            finish = handler.load(self, name, node, scope, mode)
            return finish and (lambda: node if (new := finish()) is None else new)
        if kind is Node.VALUE:
            return self._value_object(name, node, scope, mode)
        if kind is Node.STRUCT:
            return self._struct(name, node, scope, mode)
        if kind is Node.PER_RANK:
            return self._per_rank(name, node)
        if kind is Node.STATEFUL:
            return self.stateful(name, node, scope)
        found = self.stored.find(name) if kind is Node.MAPPING else None
        if found is not None and found.kind is Kind.CONTAINER:
            for framework in reversed(registry.frameworks().values()):
                if finish := framework.load_mapping(self, found, node, scope, mode):
                    return finish
        if mode is Mode.EXACT and is_untrained_optimizer_dict(node):
            mode = Mode.GROW  # It takes the stored state, as a fresh optimizer does.
        if is_plain(node):
            return self._plain(name, node, scope, mode)
        return self._nested(name, node, scope, mode)

    def _value_object(self, name: str, node: Any, scope: Scope, mode: Mode) -> Finish | None:
        found = self.stored.find(name)
        if found is not None and found.kind is Kind.VALUE:
            self.request_value(name, scope)
            return self._value_objects.request(found, node) if found.loadable else None
        self._check_unregistered(name, node, found)
        if isinstance(node, Mapping) and self.stored.has(name):  # It was saved as a dict.
            return self._by_name(name, node, scope, mode)
        self.request_value(name, scope)  # The core reports it as missing, or of another kind.
        return None

    def _struct(self, name: str, node: Any, scope: Scope, mode: Mode) -> Finish | None:
        found, kind = self.stored.find(name), type(node)
        self._check_unregistered(name, node, found)
        record = ContainerType.of(found.type).record if found else ""
        if self.stored.has(name) and not is_of_struct(record):
            if found is None or found.kind is not Kind.TENSOR:
                return self._replace(name, node, mode, self._build(name, scope, False, ""))
            self.request_value(name, scope)  # The core reports it as of another kind.
            return None
        items = structs.attributes_of(node)
        is_copied = mode is Mode.COPY and structs.is_frozen(kind)
        own = keep_own_arguments(self, self.stored, name, record, items)
        asked = {key: item for key, item in items.items() if key not in own}
        fixes = self._items(name + "/", asked, scope, Mode.COPY if is_copied else Mode.GROW)
        # A field that the class has lost counts as unused.
        lost = set(fields_in(record).split(",")).difference(structs.field_names(kind))
        for part in self.stored.children(name):
            key, entry = unescape(part), f"{name}/{part}"
            if key not in items and key not in lost and structs.can_take(kind, key):
                fixes[key] = self._build_unless_object(entry, scope)
        fill = self.update(name, items, fixes, Mode.GROW)
        return fill and (lambda: filled_struct(node, fill(), self._filled_structs))

    def _build_unless_object(self, name: str, scope: Scope) -> Finish:
        if self._may_be_object(name):
            _refuse_objects(name)
        return self.build(name, scope)

    @staticmethod
    def _check_unregistered(name: str, node: Any, found: _core.Found | None) -> None:
        if found is not None and FROM_STATE in found.type and is_irreplaceable(node):
            raise InvalidError(
                f"{name!r} was saved through sk.register, but {type(node).__name__} is not "
                "registered in this process; call sk.register before the load"
            )

    def fill_copy(self, name: str, tensor: Any, scope: Scope) -> Finish | None:
        if dispatch[type(tensor)].node is not Node.TENSOR:
            return self.visit(name, tensor, scope, Mode.EXACT)
        return self._fill_copy(name, tensor, scope, keeps_ties=True)

    def _fill_copy(
        self, name: str, tensor: Any, scope: Scope, *, keeps_ties: bool
    ) -> Finish | None:
        """Without `keeps_ties`, tied tensors that were saved apart ("best", "last") come apart."""
        found = self.stored.find(name)
        is_subclass = not keeps_ties and found is not None and found.type.startswith(SUBCLASS_TYPE)
        if found is None or not (
            found.kind is Kind.TENSOR or is_subclass
        ):  # The core reports that.
            handler = dispatch[type(tensor)].handler
            self.tensor(
                name, tensor if handler.is_writable(tensor) else handler.copy(tensor), scope
            )
            return None
        if 0 in tensor.shape and 0 not in found.shape:  # A placeholder that has yet to grow.
            return self.build(name, scope)
        key = (id(tensor), None if keeps_ties else found.tied_to or name)
        if key not in self._copies:
            self._copies[key] = dispatch[type(tensor)].handler.copy(tensor)
        self._add_tensor(name, self._copies[key], scope)
        self._seen.append(((name,), (tensor,), scope))
        return _if_loaded(found, self._copies[key])

    def fill(self, name: str, tensor: Any, scope: Scope) -> Finish:
        self.tensor(name, tensor, scope)
        return _if_loaded(self.stored.find(name), tensor)

    def request_value(self, name: str, scope: Scope) -> None:
        self._add_plain([name], Kind.VALUE, scope)

    def loaded_text(self, name: str) -> str | None:
        return self._texts.get(name)

    def loaded_value(self, name: str, *, exact: bool = True) -> Any:
        if name not in self._texts:
            raise NotLoadedError
        if not exact:
            return values.decode(name, self._texts[name])
        return self._decoded(name, self._texts[name])

    def build(self, name: str, scope: Scope, *, framework: str = "") -> Finish:
        fit = self._fitted(name, None, self._build(name, scope, False, framework))
        return lambda: fit(False)

    def _decoded(self, name: str, text: str) -> Any:
        return self._fitted(name, None, self._decoding(name, text))(False)

    def _fitted(self, name: str, node: Any, build: _Build) -> Callable[[bool], Any]:
        """Refuses now what could not be put in the place of `node`. The result takes `in_place`."""
        if build.is_doubtful or not _is_simple(node):
            checker = Fitter(self._filled_structs, searches=build.is_doubtful, dry_run=True)
            or_else(lambda: checker.fit(name, node, build.make()), None)
        fitter = Fitter(self._filled_structs, searches=build.is_doubtful, dry_run=False)
        return lambda in_place: fitter.fit(name, node, build.make(), in_place=in_place)

    def _build(self, name: str, scope: Scope, whole: bool, framework: str) -> _Build:
        """With `whole`, every rank gets all of a tensor that was saved in shards."""
        found = self.stored.find(name)
        if found is not None and found.kind is Kind.VALUE and found.type == large_dicts.TYPE:
            return self._build_large_dict(found, scope)
        if found is not None and found.kind is Kind.VALUE:
            return self._build_value(found, scope)
        if found is not None and found.kind is Kind.TENSOR:
            if found.type.endswith(SHARDED) and self.group.size > 1 and not whole:
                raise InvalidError(
                    f"{name!r} was saved in shards, and the state has no tensor there to say which "
                    "shard is this rank's. Allocate it first; of a wrapper around an optimizer, "
                    "give the optimizer itself"
                )
            return _Build(self.fill(name, _allocate(found, framework), scope), False)
        if found is not None and found.type.startswith(SUBCLASS_TYPE):
            for adapter in registry.frameworks().values():
                if finish := adapter.build(self, found, scope):
                    return _Build(finish, False)
            raise InvalidError(f"{name!r} is of a tensor {found.type}; import its class first")
        return self._build_items(name, found.type if found else "dict", scope, whole, framework)

    def _build_items(
        self, name: str, kind: str, scope: Scope, whole: bool, framework: str
    ) -> _Build:
        type_name, record, has_objects = ContainerType.of(kind)
        if has_objects:
            _refuse_objects(name)
        children = self.stored.children(name)
        keep_own_arguments(self, self.stored, name, record, ())
        if type_name in ("list", "tuple"):
            _check_counted(name, children)
        parts = {part: self._build(f"{name}/{part}", scope, whole, framework) for part in children}

        def make() -> Any:
            items = _container(type_name, {part: build.make() for part, build in parts.items()})
            return self._classes.build(record, items) if record else items

        return _Build(make, bool(record) or any(build.is_doubtful for build in parts.values()))

    def _build_value(self, found: _core.Found, scope: Scope) -> _Build:
        self.request_value(found.name, scope)
        if is_value_object(found) and found.loadable:
            return _Build(self._value_objects.request(found, None), False)
        return self._decoding(found.name, self.stored.text_of(found) if found.loadable else None)

    def _decoding(self, name: str, text: str | None) -> _Build:
        def make() -> Any:
            if text is None:
                raise NotLoadedError
            return values.decode(name, text, self._classes)

        return _Build(make, values.may_lack_a_class(text or ""))

    def _build_large_dict(self, found: _core.Found, scope: Scope) -> _Build:
        name, builds = found.name, [self._build_value(found, scope)]
        is_resized = self.stored.world_size != self.group.size
        if found.by_rank and found.loadable and is_resized:
            texts = dict.fromkeys(self.stored.texts_by_rank(name, range(self.stored.world_size)))
            builds = [self._decoding(name, text) for text in texts]
        if self.stored.children(name):
            builds.append(self._build_items(name, "dict", scope, False, ""))
        return _Build(
            lambda: large_dicts.united(name, (build.make() for build in builds)),
            len(builds) > 1 or builds[0].is_doubtful,
        )

    def _plain(self, name: str, node: Any, scope: Scope, mode: Mode) -> Finish | None:
        found = self.stored.find(name)
        has_names = isinstance(node, Mapping) and node and has_text_keys(node)
        if node is None and self._may_be_object(name):
            _refuse_objects(name)
        self._check_unregistered(name, node, found)
        if found is not None and found.kind is Kind.VALUE:
            if has_names and found.type == large_dicts.TYPE and self.stored.children(name):
                # Ranks held different keys, and only some had so many that they are one value.
                if node.keys().isdisjoint(self.stored.value(name)):
                    return self._by_name(name, node, scope, mode)
                return self._replace(name, node, mode, self._build_value(found, scope))
        elif has_names:
            return self._nested(name, node, scope, mode)
        elif not (self.stored.has(name) and self._takes_anything(name, node, mode)):
            if isinstance(node, Mapping) and not node and self.stored.has(name):
                return None  # A pipeline stage that holds nothing, say.
            self.request_value(name, scope)  # The core reports it as missing, or of another kind.
            return None
        return self._replace(name, node, mode, self._build(name, scope, mode is Mode.EXACT, ""))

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
            text = self._texts.get(name, name)
            is_free = self._filled.setdefault(id(node), text) == text
            return fit(is_free and mode is not Mode.COPY)

        return lambda: or_else(finish, node)

    def _takes_anything(self, name: str, node: Any, mode: Mode) -> bool:
        is_empty = isinstance(node, list | tuple | collections.deque) and not node
        if mode is not Mode.EXACT or node is None or is_empty:
            return True
        if not isinstance(node, Mapping):
            # An object that cannot be built is then refused, whatever `strict` says.
            found = self.stored.find(name)
            is_object = is_irreplaceable(node) or not values.can_hold(node)
            return is_object and (found is None or found.kind is Kind.CONTAINER)
        return not self.stored.has_tensors(name)

    def _nested(self, name: str, node: Any, scope: Scope, mode: Mode) -> Finish | None:
        found = self.stored.find(name)
        if found is not None and found.kind is Kind.VALUE and mode is not Mode.EXACT:
            if holds_only(node, *_DATA):  # It had no tensor when it was saved.
                return self._replace(name, node, mode, self._build(name, scope, False, ""))
        elif found is not None and found.kind is Kind.CONTAINER:
            check_fields(name, node, ContainerType.of(found.type).record)
        return self._by_name(name, node, scope, mode)

    def _by_name(self, name: str, node: Any, scope: Scope, mode: Mode) -> Finish | None:
        items = node if isinstance(node, Mapping) else dict(enumerate(node))
        if mode is Mode.EXACT:
            return self.update(name, node, self._items(name + "/", items, scope, mode), mode)
        found, parts = self.stored.find(name), self.stored.children(name)
        stored_type = ContainerType.of(found.type if found else "dict").base
        length = None
        if items is not node:
            numbers = [int(part) for part in parts if is_integer(part)]
            _check_counted(name, list(map(str, {*numbers, *items})))
            saved = max(numbers, default=-1) + 1
            is_shorter = stored_type == "list" and saved < len(node)
            if is_shorter and holds_only(node, *_DATA):
                check_length(name, node, length := saved)
                items = dict(enumerate(list(node)[:saved]))
        fixes = self._items(name + "/", items, scope, mode)
        known = {escape(key, name) for key in items}
        type_name = "dict with int keys" if is_numbered(items) else stored_type
        for part in parts:
            key = _key(type_name, part)
            if part not in known and (items is node or isinstance(key, int)):
                fixes[key] = self._build_unless_object(f"{name}/{part}", scope)
        return self.update(name, node, fixes, mode, length)

    def update(
        self,
        name: str,
        container: Any,
        items: Mapping[Any, Finish],
        mode: Mode,
        length: int | None = None,
    ) -> Finish | None:
        """`length` shortens a list that has more plain values at its end than were saved."""
        absent = object()

        def finish() -> Any:
            old = container if isinstance(container, Mapping) else dict(enumerate(container))
            new = {key: or_else(fix, absent) for key, fix in items.items()}
            changed = {
                k: x for k, x in new.items() if x is not absent and old.get(k, absent) is not x
            }
            if old is not container:
                if isinstance(container, tuple) and not changed and length is None:
                    return container
                merged = dict(enumerate(list(container)[:length])) | changed
                ordered = [merged[key] for key in sorted(merged)]
                return remade(name, container, ordered, in_place=mode is not Mode.COPY)
            target: Any = shallow_copy(container) if mode is Mode.COPY else container
            if changed and not isinstance(target, MutableMapping):
                raise InvalidError(
                    f"a {type(container).__name__} cannot be filled with {list(changed)}, which "
                    "the load replaces; use a dict"
                )
            for key, item in changed.items():
                target[key] = item
            return target

        return finish if items or mode is Mode.COPY or length is not None else None

    def _per_rank(self, name: str, wrapper: Any) -> Finish | None:
        fix = self.visit(name, wrapper.value, Scope.PER_RANK, Mode.GROW)

        def finish() -> Any:
            if fix is not None:
                wrapper.value = fix()
            return wrapper

        return finish

    def stateful(self, name: str, node: Any, scope: Scope) -> Finish:
        contents = node.state_dict()
        fix = self.visit(name, contents, scope, Mode.COPY)
        present = self.stored.has(name)

        def finish() -> Any:
            if present:
                node.load_state_dict(fix() if fix else contents)
            return node

        return finish


def _if_loaded(found: _core.Found | None, tensor: Any) -> Finish:
    """A new tensor must not get into the state unless it was loaded."""

    def finish() -> Any:
        if found is None or not found.loadable:
            raise NotLoadedError
        return tensor

    return finish


def _allocate(found: _core.Found, preferred: str) -> Any:
    """A tensor of the `preferred` framework, or of the one that saved it, or of any in use."""
    saved_by, frameworks = found.type.partition(" ")[0], registry.frameworks()
    for name in () if saved_by == NUMPY else (preferred, saved_by, *frameworks):
        if name in frameworks and (tensor := frameworks[name].allocate(found)) is not None:
            return tensor
    return np.empty(found.shape, found.dtype)

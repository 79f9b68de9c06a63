"""Describes live objects to the core: names, addresses, shapes and strides."""

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeVar

from shardkeep import _core
from shardkeep._base.errors import InvalidError
from shardkeep._base.names import names_under
from shardkeep._core import Kind, Scope
from shardkeep._protocols.contexts import CallOptions, Context
from shardkeep._protocols.groups import ProcessGroup
from shardkeep._protocols.memory import Device, Memory, Mesh
from shardkeep._protocols.shards import Part

from .nodes import Dispatch, Node, dispatch

T = TypeVar("T")
SHARDED = " shard"  # Ends the type of a tensor that was saved in shards.


class Builder(Context):
    """Builds a core state, and keeps alive all that it points to.

    Entries that differ only in name and address share a layout, which the core works out once.
    """

    def __init__(self, group: ProcessGroup, options: CallOptions, *, loading: bool) -> None:
        self.group, self.options, self.loading = group, options, loading
        self.top_level = {}
        self._state = _core.State(group.rank)
        self._layouts: dict[Scope, dict[Hashable, int]] = collections.defaultdict(dict)
        self._seen: list[tuple[Sequence[str], Sequence[Any], Scope]] = []
        self._kept: list[object] = []  # Tensors that are not in `_seen`.
        self._shared: dict[object, Any] = {}
        self._models: set[str] = set()
        self._extras: list[str] = []  # Names in models that are not weights.
        self._device: Device | None = None
        self._on_filled: list[Callable[[], object]] = []
        self._deferred_first: list[Callable[[], None]] = []
        self._deferred: list[Callable[[], None]] = []
        self._deferred_last: list[Callable[[], None]] = []

    def _start(self, state: Any) -> Mapping[Any, Any]:
        """Returns the state's top-level items."""
        kind = dispatch[type(state)].node
        if kind is not Node.MAPPING and kind is not Node.SEQUENCE:
            raise InvalidError(
                f"a state is a dict, a list or a tuple, not a {type(state).__name__}; "
                'give it a name, as in {"model": model}'
            )
        items: Mapping[Any, Any] = state if kind is Node.MAPPING else dict(enumerate(state))
        self.top_level = dict(zip(names_under("", items), items.values(), strict=True))
        return items

    def tensor(self, name: str, tensor: Any, scope: Scope) -> None:
        self._add_tensor(name, tensor, scope)
        self._seen.append(((name,), (tensor,), scope))

    def _add_tensor(self, name: str, node: Any, scope: Scope) -> None:
        """Adds it without showing it in `tensors_seen`."""
        local, part = (node.local, node) if isinstance(node, Part) else (node, None)
        kind, handler = dispatch[type(local)]
        if kind is not Node.TENSOR:
            raise InvalidError(
                f"{name!r} is a shard of a {type(local).__name__}, not of a tensor"
                if part
                else f"{name!r} is a {type(local).__name__}, where only a plain tensor can be"
            )
        handler.add(self, (name,), (local,), scope, part)
        self._kept.append(local)

    def _add_if_tensors(self, names: Sequence[str], nodes: Sequence[Any], scope: Scope) -> bool:
        """Adds `nodes` in one go if they are all tensors of one type, and says whether they are."""
        types = set(map(type, nodes))
        if len(types) != 1 or (found := dispatch[types.pop()]).node is not Node.TENSOR:
            return False
        found.handler.add(self, names, nodes, scope, None)
        self._seen.append((names, nodes, scope))
        return True

    def _add_plain(
        self, names: Sequence[str], kind: Kind, scope: Scope, json: str = "", type_name: str = ""
    ) -> None:
        layouts, key = self._layouts[scope], (kind, type_name)
        if key not in layouts:
            layouts[key] = self._state.add_plain_layout(kind, scope, type_name)
        self._state.add_value(names, layouts[key], json)

    def add_memory(self, name: str, scope: Scope, *pieces: Memory) -> None:
        first = pieces[0]
        if len(pieces) == 1:
            key = (*first[2:5], first.framework, first.trained_in)
            cut = first.sharding.key() if isinstance(first.sharding, Part) else first.sharding
            self.add_memory_batch([name], scope, [first.address], [(key, cut)], lambda _: first)
            return
        wholes = {
            (p.dtype, isinstance(p.sharding, Part) and p.sharding.global_shape) for p in pieces
        }
        if len(wholes) > 1 or not isinstance(first.sharding, Part):
            raise InvalidError(f"the pieces of {name!r} must be shards of one shape and dtype")
        layouts = [self._add_layout(name, scope, piece) for piece in pieces]
        layout = self._state.join_layouts(
            layouts, [piece.address - first.address for piece in pieces]
        )
        self._state.add_tensors([name], [layout], [first.address])

    def add_memory_batch(
        self,
        names: Sequence[str],
        scope: Scope,
        addresses: Sequence[int],
        keys: Sequence[Hashable],
        describe: Callable[[int], Memory],
    ) -> None:
        known = self._layouts[scope]
        layouts: list[Any] = list(map(known.get, keys))
        for at, layout in enumerate(layouts) if None in layouts else ():
            if layout is None:
                if (found := known.get(keys[at])) is None:
                    found = known[keys[at]] = self._add_layout(names[at], scope, describe(at))
                layouts[at] = found
        self._state.add_tensors(names, layouts, addresses)

    def _add_layout(self, name: str, scope: Scope, memory: Memory) -> int:
        cut, trained_in = memory.sharding, memory.trained_in
        sharding: _core.Whole | _core.OnMesh | _core.ByHand = _core.Whole()
        if isinstance(cut, Mesh):
            sharding = _core.OnMesh(cut.grid, cut.ranks, cut.cuts)
        elif cut is not None:
            sharding, trained_in = _core.ByHand(*cut._layout()), trained_in or cut.trained_in
        return self._state.add_tensor_layout(
            name,
            scope=scope,
            type=memory.framework if cut is None else memory.framework + SHARDED,
            dtype=memory.dtype,
            shape=memory.shape if cut is None else cut.global_shape,
            sharding=sharding,
            local_shape=memory.shape,
            local_strides=memory.strides,
            training_dtype=trained_in,
        )

    def tensors_seen(self) -> Sequence[tuple[Sequence[str], Sequence[Any], Scope]]:
        return self._seen

    def mark_model(self, name: str) -> None:
        self._models.add(name)

    def is_model(self, name: str) -> bool:
        return name in self._models

    def defer(self, work: Callable[[], None], *, first: bool = False, last: bool = False) -> None:
        later = self._deferred_last if last else self._deferred
        (self._deferred_first if first else later).append(work)

    def _dispatch(self, name: str, node: Any, scope: Scope) -> Dispatch:
        """It goes by the node's type, unless a handler takes a list of its objects as one."""
        found = dispatch[type(node)]
        if found.node is Node.SEQUENCE and node:
            first = dispatch[type(node[0])]
            if first.node is Node.HANDLED and first.handler.takes_list(self, name, node, scope):
                return first
        return found

    def shared(self, factory: Callable[[Any], T]) -> T:
        if factory not in self._shared:
            self._shared[factory] = factory(self)
        made: T = self._shared[factory]
        return made

    def on_filled(self, work: Callable[[], object]) -> None:
        self._on_filled.append(work)

    def use_device(self, device: Device) -> None:
        if self._device not in (None, device):
            raise InvalidError("the state has tensors on the devices of two frameworks")
        self._device = device

    def _loose_weights(self) -> list[str]:
        """The names of the parameters that the state has outside any model."""
        within = tuple(f"{model}/" for model in self._models)
        return [
            name
            for names, nodes, _ in self._seen
            if not names[0].startswith(within)
            and getattr(dispatch[type(nodes[0])].handler, "is_weight", False)
            for name in names
        ]

    def _run_deferred(self) -> None:
        while waiting := self._deferred_first or self._deferred or self._deferred_last:
            waiting.pop(0)()

    def _finished_state(self) -> _core.State:
        if self._device is not None:
            self._device.mark_queued()
            self._state.set_device(self._device)
        self._state.set_models([*self._models, *self._loose_weights()], self._extras)
        self._state.finish()
        return self._state

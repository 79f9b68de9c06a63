"""Describes live objects to the core: names, addresses, shapes and strides."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from shardkeep import _core
from shardkeep._base.arguments import DEFAULT_TIMEOUT
from shardkeep._base.errors import InvalidError
from shardkeep._base.names import names_under
from shardkeep._core import Kind, Scope
from shardkeep._distributed.ranks import Ranks
from shardkeep._protocols.shards import Part

from .nodes import Node, handlings

_PARAMETERS = ("Parameter", "EagerParamBase")
SHARDED = " shard"  # Ends the type of a tensor that was saved in shards.


class Occasion(NamedTuple):
    """What an adapter may need to know of the call that it works for."""

    step: int | None = None  # That a Checkpointer saves.
    masters_only: bool = False  # Whether the working copies of master weights are left out.
    grows: bool = False  # Whether a weight may be longer than it was saved.
    overlaps: bool = False  # Whether steady tensors are copied after the call.
    foresees: bool = False  # Whether the state is only measured, with the slots that it will get.
    timeout: float = DEFAULT_TIMEOUT


class Builder:
    """Builds a core state, and keeps alive all that it points to."""

    def __init__(self, ranks: Ranks, occasion: Occasion, *, filling: bool) -> None:
        self.ranks = ranks
        self.occasion = occasion
        self.filling = filling
        self.state = _core.State(ranks.rank)
        self.forms: dict[Hashable, int] = {}
        # The tensors so far: names, nodes of one type, and their scope.
        self.batches: list[tuple[Sequence[str], Sequence[Any], Scope]] = []
        self.cache: dict[Hashable, Any] = {}  # For the adapters.
        self.models: set[str] = set()  # The names of the modules.
        self.extras: list[str] = []  # What they have beside weights, where no scope tells that.
        self.top: dict[str, Any] = {}  # The state's top level, by name.
        self.frozen: list[str] = []  # The names of the weights that need no gradient.
        self.at_last: list[Callable[[], None]] = []  # Run once every entry has been added.
        # Names a steady tensor that has changed.
        self.watch: Callable[[], str | None] | None = None
        self._staged: list[tuple[Any, Callable[[], object]]] = []
        self._deferred: list[Callable[[], None]] = []

    def start(self, state: Any) -> Mapping[Any, Any]:
        items = top_level(state)
        self.top = dict(zip(names_under("", items), items.values(), strict=True))
        return items

    def add_tensor(self, name: str, node: Any, scope: Scope, standing_for: Any = None) -> None:
        """Adds a tensor, a Shard or a FlatShard, which may be a copy of `standing_for`."""
        add = handlings[type(node)].add
        if add is not None:
            add(self, (name,), (node,), scope, None)
        elif (add := handlings[type(node.local)].add) is not None:
            add(self, (name,), (node.local,), scope, node)
        else:
            raise InvalidError(
                f"{name!r} is a shard of a {type(node.local).__name__}, not of a tensor"
            )
        self.batches.append(((name,), (node if standing_for is None else standing_for,), scope))

    def foresee(self, name: str, like: Any, scope: Scope) -> None:
        """Adds a tensor that is yet to be made, and will be held as `like` is."""
        self.add_tensor(name, like, scope)
        self.batches.pop()
        self.state.foresee_last()

    def add_if_tensors(self, names: Sequence[str], nodes: Sequence[Any], scope: Scope) -> bool:
        """Adds `nodes` in one go if they are all tensors of one type, and says whether they are."""
        kinds = set(map(type, nodes))
        add = handlings[kinds.pop()].add if len(kinds) == 1 else None
        if add is not None:
            add(self, names, nodes, scope, None)
            self.batches.append((names, nodes, scope))
        return add is not None

    def tensors(self) -> list[tuple[str, Any, Scope]]:
        """Each tensor or Part so far, with its name and scope."""
        found: list[tuple[str, Any, Scope]] = []
        for names, nodes, scope in self.batches:
            found += zip(names, nodes, itertools.repeat(scope))
        return found

    def add_plain(
        self, names: Sequence[str], kind: Kind, scope: Scope, json: str = "", type_name: str = ""
    ) -> None:
        key = (kind, scope, type_name)
        if key not in self.forms:
            self.forms[key] = self.state.add_plain_form(kind, scope, type_name)
        self.state.add_value(names, self.forms[key], json)

    @staticmethod
    def key_of(part: Part) -> Hashable:
        return part.global_shape, part._layout(), part._trained_in

    def add_form(
        self,
        key: Hashable,
        name: str,
        scope: Scope,
        types: tuple[str, str],
        local_shape: Sequence[int],
        byte_strides: Sequence[int],
        spread: Part | tuple[Sequence[int], _core.OnMesh] | None,
        trained_in: str = "",
    ) -> int:
        """Adds, under `key`, the form of a tensor. `types` are its framework and its dtype."""
        sharding: _core.Whole | _core.OnMesh | _core.ByHand
        shape: Sequence[int]
        if spread is None:
            shape, sharding = local_shape, _core.Whole()
        elif isinstance(spread, Part):
            shape, sharding = spread.global_shape, _core.ByHand(*spread._layout())
        else:
            shape, sharding = spread
        origin = types[0] if spread is None else types[0] + SHARDED
        if isinstance(spread, Part):
            trained_in = trained_in or spread._trained_in
        form = self.forms[key] = self.state.add_tensor_form(
            name, scope, origin, types[1], shape, sharding, local_shape, byte_strides, trained_in
        )
        return form

    def stage(self, stand_in: Any, copy_back: Callable[[], object]) -> None:
        """Notes a copy that stands in for a tensor whose own memory the core cannot use."""
        self._staged.append((stand_in, copy_back))

    def unstage(self) -> None:
        for _, copy_back in self._staged:
            copy_back()

    def defer(self, work: Callable[[], None]) -> None:
        """Runs `work` once the rest of the state has been seen."""
        self._deferred.append(work)

    def _loose_parameters(self) -> list[str]:
        """The names of PyTorch's and Paddle's parameters that the state has outside any model."""
        within = tuple(f"{model}/" for model in self.models)
        return [
            name
            for names, nodes, _ in self.batches
            if names and not names[0].startswith(within) and type(nodes[0]).__name__ in _PARAMETERS
            for name in names
        ]

    def finish(self) -> _core.State:
        while self._deferred:
            self._deferred.pop(0)()
        while self.at_last:
            self.at_last.pop(0)()
        self.state.freeze(self.frozen)
        self.state.set_models([*self.models, *self._loose_parameters()], self.extras)
        self.state.finish()
        return self.state


def top_level(state: Any) -> Mapping[Any, Any]:
    """The state's top-level keys and what is under each."""
    kind = handlings[type(state)].node
    if kind is Node.MAPPING:
        return state  # type: ignore[no-any-return]
    if kind is Node.SEQUENCE:
        return dict(enumerate(state))
    raise InvalidError(
        f"a state is a dict, a list or a tuple, not a {type(state).__name__}; "
        'give it a name, as in {"model": model}'
    )

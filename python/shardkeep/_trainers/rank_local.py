"""State that each rank has for itself, and that a job of another size can do without."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shardkeep._core import Scope
from shardkeep._state import values
from shardkeep._state.nodes import Handling, Node, handlings

if TYPE_CHECKING:
    from shardkeep._state.load_walk import Finish, Loader
    from shardkeep._state.save_walk import Saver


@dataclass
class Local:
    """Unlike a PerRank it loads at any size, and then has the lowest rank's value."""

    value: Any = None
    # A key of `value`, which is plain. A load distributes what the ranks that saved had there among
    # those that load, and gives this rank's as `shares`.
    distributed: str | None = None
    shares: list[Any] = field(default_factory=list)
    scope: Scope = Scope.BUFFER  # With COPIES, another size needs the ranks' values to agree.


def _save(saver: Saver, name: str, local: Local, _: Scope) -> None:
    saver.visit(name, local.value, local.scope, inner=True)


def _shares_of(loader: Loader, name: str, key: str) -> list[Any]:
    ranks = loader.builder.ranks
    own = range(ranks.rank, loader.stored.world_size, ranks.size)
    if loader.stored.find(place := f"{name}/{key}"):  # There are tensors beside it.
        return [values.decode(place, text) for text in loader.texts_of(place, own)]
    return [values.decode(name, text)[key] for text in loader.texts_of(name, own)]


def _load(loader: Loader, name: str, local: Local, _: Scope) -> Finish:
    build = loader.adopt(name, Scope.BUFFER) if loader.stored.has(name) else None
    if local.distributed is not None:
        local.shares = _shares_of(loader, name, local.distributed)
    if build is None:
        loader.ask_value(name, Scope.BUFFER)  # The core reports it as missing.

    def finish() -> Local:
        local.value = build() if build else local.value
        return local

    return finish


handlings[Local] = Handling(Node.ADAPTED, save=_save, load=_load)

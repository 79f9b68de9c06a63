"""State that each rank has for itself, and that a job of another size can do without."""

from dataclasses import dataclass, field
from typing import Any

from shardkeep.adapters import (
    Finish,
    Handler,
    LoadContext,
    Mode,
    ProcessGroup,
    SaveContext,
    Scope,
    Stored,
    register_handler,
)


@dataclass
class RankLocal:
    """Each rank's own value. Unlike a PerRank it loads on other ranks, with the lowest rank's."""

    value: Any = None
    # A key of `value` that holds a plain value. A load distributes the saving ranks' values under
    # that key among the loading ranks, and gives this rank's part of them as `shares`.
    distributed: str | None = None
    shares: list[Any] = field(default_factory=list)
    scope: Scope = Scope.BUFFER  # With COPIES, another size needs the ranks' values to agree.
    is_optional: bool = False  # Whether a checkpoint may lack it. `value` then stays as it is.


def _shares_of(stored: Stored, group: ProcessGroup, name: str, key: str) -> list[Any]:
    own = range(group.rank, stored.world_size, group.size)
    if stored.find(place := f"{name}/{key}"):  # There are tensors beside it.
        return list(stored.values_by_rank(place, own))
    return [value[key] for value in stored.values_by_rank(name, own)]


class _Handler(Handler):
    needs_object = False

    def save(self, context: SaveContext, name: str, node: RankLocal, scope: Scope) -> None:
        context.visit(name, node.value, node.scope)

    def load(
        self, context: LoadContext, name: str, node: RankLocal, scope: Scope, mode: Mode
    ) -> Finish | None:
        build = context.build(name, Scope.BUFFER) if context.stored.has(name) else None
        if build is None and node.is_optional:
            return None
        if node.distributed is not None:
            node.shares = _shares_of(context.stored, context.group, name, node.distributed)
        if build is None:
            context.request_value(name, Scope.BUFFER)  # The core reports it as missing.
            return None
        return lambda: setattr(node, "value", build())


register_handler(RankLocal, _Handler())

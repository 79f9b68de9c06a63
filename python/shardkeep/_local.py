"""State that each rank has for itself, and that a job of another size can do without."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ._core import Scope
from ._nodes import Handling, Node, handlings

if TYPE_CHECKING:
    from ._loading import Finish, Loader
    from ._saving import Saver


@dataclass
class Local:
    """Unlike a PerRank it loads at any size, and then has the lowest rank's value."""

    value: Any = None
    scope: Scope = Scope.BUFFER  # With COPIES, another size needs the ranks' values to agree.


def _save(saver: Saver, name: str, local: Local, _: Scope) -> None:
    saver.visit(name, local.value, local.scope, inner=True)


def _load(loader: Loader, name: str, local: Local, _: Scope) -> Finish:
    build = loader.adopt(name, Scope.BUFFER) if loader.stored.has(name) else None
    if build is None:
        loader.ask_value(name, Scope.BUFFER)  # The core reports it as missing.

    def finish() -> Local:
        local.value = build() if build else local.value
        return local

    return finish


handlings[Local] = Handling(Node.ADAPTED, save=_save, load=_load)

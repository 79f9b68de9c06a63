"""A state's tensors as they will be saved, so that its slots can be set up beforehand."""

from __future__ import annotations

from typing import Any

from ._batches import Batches
from ._core import Scope
from ._nodes import Node, handlings
from ._saving import Saver


class Forecaster(Saver):
    """It asks no object of the program's own for its state, since that may have effects."""

    def visit(self, name: str, node: Any, scope: Scope, *, inner: bool) -> None:
        if handlings[type(node)].node is not Node.RNG and not isinstance(node, Batches):
            super().visit(name, node, scope, inner=inner)

    def stateful(self, name: str, stateful: Any, scope: Scope) -> None:
        pass

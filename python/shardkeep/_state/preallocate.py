"""A state's tensors as they will be saved, so that its slots can be set up beforehand."""

from __future__ import annotations

from typing import Any

from shardkeep._core import Scope
from shardkeep._data.batches import Batches

from .nodes import Node, handlings
from .save_walk import Saver


class Forecaster(Saver):
    """It looks at modules and optimizers. Asking others, such as a loader, may have effects."""

    def visit(self, name: str, node: Any, scope: Scope, *, inner: bool) -> None:
        if handlings[type(node)].node is not Node.RNG and not isinstance(node, Batches):
            super().visit(name, node, scope, inner=inner)

    def stateful(self, name: str, stateful: Any, scope: Scope) -> None:
        pass

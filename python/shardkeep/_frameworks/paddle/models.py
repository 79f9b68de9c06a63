"""A state's layers and optimizers. They are handled together, once all of them have been seen."""

from collections.abc import Callable
from typing import Any

from shardkeep.adapters import (
    Context,
    Finish,
    Handler,
    InvalidError,
    LoadContext,
    Mode,
    SaveContext,
    Scope,
)

from . import optimizers, weights
from .layers import Contents
from .outsiders import check_outermost
from .slices import Slice
from .tensors import Weight, is_elsewhere
from .weights import Trained
from .wrapping import Stack, await_device


class _Seen:
    """The layers' weights and the optimizers of one call."""

    def __init__(self) -> None:
        self.weights: list[Weight] = []
        self.slices: dict[int, Slice] = {}  # Under sharding stage 3, by the id of the weight.
        # For each optimizer, a function that adds it to the call, given the weights.
        self.optimizers: list[Callable[[list[Weight]], list[Trained]]] = []

    def add_layer(self, context: Context, name: str, layer: Any, scope: Scope) -> Contents:
        context.mark_model(name)
        contents = Contents(name, layer, scope)
        self.weights += (w for w in contents.weights if not is_elsewhere(context, w.name, w.tensor))
        self.slices |= contents.slices
        return contents

    def add_optimizers(self) -> dict[int, Trained]:
        """Adds the optimizers, and returns what they say of each weight, by its id."""
        by_id: dict[int, Trained] = {}
        for add in self.optimizers:
            for trained in add(self.weights):
                parameter = trained.share.parameter
                first = by_id.setdefault(id(parameter), trained)
                if first is not trained and (first.has_master or trained.has_master):
                    raise InvalidError(
                        f"the parameter {parameter.name!r} is in two optimizers, and has a master "
                        "weight. A checkpoint has only one for each weight"
                    )
        return by_id


def _saving(context: SaveContext) -> _Seen:
    def conclude() -> None:
        trained = seen.add_optimizers()
        for weight in seen.weights:
            key = id(weight.tensor)
            weights.save(context, weight, trained.get(key), seen.slices.get(key))

    seen = _Seen()
    context.defer(conclude)
    return seen


def _loading(context: LoadContext) -> _Seen:
    seen = _Seen()
    await_device()
    context.defer(lambda: weights.load(context, seen.weights, seen.add_optimizers(), seen.slices))
    return seen


class LayerHandler(Handler):
    def save(self, context: SaveContext, name: str, layer: Any, scope: Scope) -> None:
        context.shared(_saving).add_layer(context, name, layer, scope)

    def load(self, context: LoadContext, name: str, layer: Any, scope: Scope, mode: Mode) -> Finish:
        contents = context.shared(_loading).add_layer(context, name, layer, scope)

        def finish() -> Any:
            contents.hand_back()
            return layer

        return finish


class OptimizerHandler(Handler):
    def save(self, context: SaveContext, name: str, optimizer: Any, scope: Scope) -> None:
        stack = Stack(context, name, optimizer)
        if context.options.dry_run:
            check_outermost(stack)
        context.shared(_saving).optimizers.append(
            lambda found: optimizers.save(context, stack, found, scope)
        )

    def load(
        self, context: LoadContext, name: str, optimizer: Any, scope: Scope, mode: Mode
    ) -> Finish:
        stack = Stack(context, name, optimizer)
        check_outermost(stack)
        restorer = optimizers.Restorer(context, stack, scope)
        context.shared(_loading).optimizers.append(restorer.request)

        def finish() -> Any:
            restorer.finish()
            return optimizer

        return finish

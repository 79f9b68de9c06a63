"""A state's layers and optimizers. They are handled together, once all of them have been seen."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from shardkeep._base.errors import InvalidError

from . import optimizers, weights
from .layers import Contents, Weight
from .tensors import is_elsewhere
from .weights import Trained
from .wrapping import Stack

if TYPE_CHECKING:
    from shardkeep._core import Scope
    from shardkeep._state.builder import Builder
    from shardkeep._state.load_walk import Finish, Loader
    from shardkeep._state.save_walk import Saver


@dataclass
class _Seen:
    weights: list[Weight] = field(default_factory=list)
    # For each optimizer, what adds it to the builder, given the weights.
    optimizers: list[Callable[[list[Weight]], list[Trained]]] = field(default_factory=list)

    def add_layer(self, builder: Builder, name: str, layer: Any, scope: Scope) -> Contents:
        builder.models.add(name)
        contents = Contents(name, layer, scope)
        self.weights += (w for w in contents.weights if not is_elsewhere(builder, w.name, w.tensor))
        return contents

    def add_optimizers(self) -> dict[int, Trained]:
        """Returns what they say of the weights, by the ids of those."""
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


def _seen_in(builder: Builder, conclude: Callable[[_Seen], None]) -> _Seen:
    if __name__ not in builder.cache:
        builder.cache[__name__] = _Seen()
        builder.defer(lambda: conclude(builder.cache[__name__]))
    return builder.cache[__name__]  # type: ignore[no-any-return]


def _saving(saver: Saver) -> _Seen:
    def conclude(seen: _Seen) -> None:
        trained = seen.add_optimizers()
        for weight in seen.weights:
            weights.save(saver.builder, weight, trained.get(id(weight.tensor)))

    return _seen_in(saver.builder, conclude)


def _loading(loader: Loader) -> _Seen:
    return _seen_in(
        loader.builder, lambda seen: weights.load(loader, seen.weights, seen.add_optimizers())
    )


def save_layer(saver: Saver, name: str, layer: Any, scope: Scope) -> None:
    _saving(saver).add_layer(saver.builder, name, layer, scope)


def load_layer(loader: Loader, name: str, layer: Any, scope: Scope) -> Finish:
    contents = _loading(loader).add_layer(loader.builder, name, layer, scope)

    def finish() -> Any:
        contents.hand_back()
        return layer

    return finish


def save_optimizer(saver: Saver, name: str, optimizer: Any, scope: Scope) -> None:
    stack = Stack(saver.builder, name, optimizer)
    _saving(saver).optimizers.append(lambda found: optimizers.save(saver, stack, found, scope))


def load_optimizer(loader: Loader, name: str, optimizer: Any, scope: Scope) -> Finish:
    restorer = optimizers.Restorer(loader, Stack(loader.builder, name, optimizer), scope)
    _loading(loader).optimizers.append(restorer.request)

    def finish() -> Any:
        restorer.finish()
        return optimizer

    return finish

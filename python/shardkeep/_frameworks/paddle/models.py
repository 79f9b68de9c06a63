"""A state's layers and optimizers. They are handled together, once all of them have been seen."""

import itertools
from collections.abc import Iterable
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

from . import weights
from .deferrable import mark_deferrable
from .layers import Contents
from .meshes import is_elsewhere
from .optimizer_saving import Outline, Saver
from .optimizers import Restorer
from .outsiders import check_outermost
from .reuse import add_reusing
from .slices import Slice
from .tensors import Weight
from .weights import Trained
from .wrapping import Stack, await_device


class _Seen:
    """The layers of one call."""

    def __init__(self) -> None:
        self.models: list[Contents] = []
        self.weights: list[Weight] = []
        self.slices: dict[int, Slice] = {}  # Under sharding stage 3, by the id of the weight.

    def add_layer(self, context: Context, name: str, layer: Any, scope: Scope) -> Contents:
        context.mark_model(name)
        self.models.append(contents := Contents(name, layer, scope))
        self.weights += (w for w in contents.weights if not is_elsewhere(context, w.name, w.tensor))
        self.slices |= contents.slices
        return contents


def _by_weight(by_optimizer: Iterable[list[Trained]]) -> dict[int, Trained]:
    """What the optimizers say of each weight, by its id."""
    by_id: dict[int, Trained] = {}
    for trained in itertools.chain.from_iterable(by_optimizer):
        parameter = trained.share.parameter
        first = by_id.setdefault(id(parameter), trained)
        if first is not trained and (first.has_master or trained.has_master):
            raise InvalidError(
                f"the parameter {parameter.name!r} is in two optimizers, and has a master "
                "weight. A checkpoint has only one for each weight"
            )
    return by_id


class _Saving(_Seen):
    def __init__(self, context: SaveContext) -> None:
        super().__init__()
        self.savers: list[Saver] = []
        self._context = context
        context.defer(self._conclude)

    def _conclude(self) -> None:
        context, tensors = self._context, [weight.tensor for weight in self.weights]
        surveys = [saver.survey() for saver in self.savers]
        held = [tensor for own, _ in surveys for tensor in own]
        facts = self._facts([own for _, own in surveys])
        frozen, outlines = add_reusing(context, tensors, held, facts, self._add_tensors)
        context.mark_frozen(frozen)
        for saver, outline in zip(self.savers, outlines, strict=True):
            saver.add_values(outline)
        if context.options.overlaps:
            mark_deferrable(context, self.models, [saver.stack for saver in self.savers])

    def _facts(self, of_optimizers: list[Any]) -> Any:
        """What `_add_tensors` goes by. Slices and parameters outside any layer leave that open."""
        own = [(name, id(one), scope, _is_frozen(one)) for name, one, scope in self.weights]
        stepped = {id(share.parameter) for saver in self.savers for share in saver.stack.shares}
        if self.slices or stepped.difference(fact[1] for fact in own):
            return None
        return own, of_optimizers, self._context.options.masters_only

    def _add_tensors(self) -> tuple[list[str], list[Outline]]:
        """Returns the names of the frozen weights, and each optimizer's outline."""
        added = [saver.add_tensors(self.weights) for saver in self.savers]
        by_weight, frozen = _by_weight(own for own, _ in added), []
        for weight in self.weights:
            trained = by_weight.get(key := id(weight.tensor))
            weights.save(self._context, weight, trained, self.slices.get(key))
            if _is_frozen(weight.tensor) and not (trained and trained.has_master):
                frozen.append(weight.name)
        return frozen, [outline for _, outline in added]


def _is_frozen(tensor: Any) -> bool:
    return not getattr(tensor, "trainable", True)


class _Loading(_Seen):
    def __init__(self, context: LoadContext) -> None:
        def conclude() -> None:
            trained = _by_weight(restorer.request(self.weights) for restorer in self.restorers)
            weights.load(context, self.weights, trained, self.slices)

        super().__init__()
        self.restorers: list[Restorer] = []
        await_device()
        context.defer(conclude)


class LayerHandler(Handler):
    def save(self, context: SaveContext, name: str, layer: Any, scope: Scope) -> None:
        context.shared(_Saving).add_layer(context, name, layer, scope)

    def load(self, context: LoadContext, name: str, layer: Any, scope: Scope, mode: Mode) -> Finish:
        contents = context.shared(_Loading).add_layer(context, name, layer, scope)

        def finish() -> Any:
            contents.hand_back()
            return layer

        return finish


class OptimizerHandler(Handler):
    def save(self, context: SaveContext, name: str, optimizer: Any, scope: Scope) -> None:
        stack = Stack(context, name, optimizer)
        if context.options.dry_run:
            check_outermost(stack)
        context.shared(_Saving).savers.append(Saver(context, stack, scope))

    def load(
        self, context: LoadContext, name: str, optimizer: Any, scope: Scope, mode: Mode
    ) -> Finish:
        stack = Stack(context, name, optimizer)
        check_outermost(stack)
        restorer = Restorer(context, stack, scope)
        context.shared(_Loading).restorers.append(restorer)

        def finish() -> Any:
            restorer.finish()
            return optimizer

        return finish

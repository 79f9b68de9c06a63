"""Megatron's optimizers, by parameter name. Their master weights are stored as the model's."""

from typing import Any

from shardkeep._frameworks.torch.optimizer_wrappers import WrapperHandler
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

from . import optimizer_state
from .classes import UnsupportedError
from .live import Model, live_in
from .shares import Shares, shares_of


def _enter(context: Context, name: str, optimizer: Any) -> Shares:
    try:
        shares = shares_of(optimizer)
    except UnsupportedError as error:
        raise InvalidError(
            f"{name!r} could not be restored, as {error}. Save it with Megatron's "
            "dist_checkpointing, which Shardkeep can read"
        ) from None
    context.shared(live_in).optimizers.append((optimizer, shares))
    return shares


def _model_for(context: Context, optimizer: Any, shares: Shares) -> Model | None:
    """None if the optimizer has to go by its state_dict."""
    live = context.shared(live_in)
    model = live.owner_of(shares)
    if model is None:
        live.optimizers[:] = [pair for pair in live.optimizers if pair[0] is not optimizer]
        live.by_position.append(optimizer)
    return model


def _explained(context: Context, error: InvalidError) -> InvalidError:
    obstacle = context.shared(live_in).obstacle
    return InvalidError(f"{error}. {obstacle}") if obstacle else error


class OptimizerHandler(Handler):
    """An optimizer is handled after the models, whose layout it follows."""

    def save(self, context: SaveContext, name: str, node: Any, scope: Scope) -> None:
        shares = _enter(context, name, node)

        def save() -> None:
            if model := _model_for(context, node, shares):
                optimizer_state.save(context, name, node, model, shares, scope)
                return
            try:
                WrapperHandler().save(context, name, node, scope)
            except InvalidError as error:
                raise _explained(context, error) from None

        context.defer(save)

    def load(self, context: LoadContext, name: str, node: Any, scope: Scope, mode: Mode) -> Finish:
        found = context.stored.find(name)
        if context.stored.has(name) and not (found and found.type.startswith("optimizer:")):
            context.shared(live_in).by_position.append(node)
            return WrapperHandler().load(context, name, node, scope, mode)
        shares = _enter(context, name, node)
        finishes: list[Finish] = []

        def request() -> None:
            if model := _model_for(context, node, shares):
                finishes.append(optimizer_state.load(context, name, node, model, shares, scope))
                return
            try:
                finishes.append(WrapperHandler().load(context, name, node, scope, mode))
            except InvalidError as error:
                raise _explained(context, error) from None

        context.defer(request)
        return lambda: (finishes[0](), node)[1]

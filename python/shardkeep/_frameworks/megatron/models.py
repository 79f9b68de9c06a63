"""A model, or a list of its chunks, under the names of Megatron's torch_dist format."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from shardkeep._frameworks.torch.modules import (
    ModuleHandler,
    buffer_scopes,
    modules_in,
    note_weights,
)
from shardkeep.adapters import (
    ROUNDED_SUFFIX,
    Context,
    Finish,
    Handler,
    InvalidError,
    LoadContext,
    Mode,
    SaveContext,
    Scope,
    names_under,
)

from . import extra_state, record, stored_names
from .classes import UnsupportedError, is_a, unwrapped
from .columns import save_column
from .layout import Piece, tensors_in
from .live import Model, is_model_parallel, is_whole_job, live_in
from .shares import Shares, is_distributed, leaves_of, members_of, optimizers_over, shares_of


def _chunks_of(node: Any) -> list[Any]:
    return list(node) if isinstance(node, Sequence) else [node]


def _described(context: Context, name: str, node: Any, scope: Scope) -> Model | None:
    """None if it is to be treated as any module."""
    if context.options.has_coordinates or scope is Scope.PER_RANK:
        return None
    chunks, live = _chunks_of(node), context.shared(live_in)
    try:
        if name not in live.described:
            live.described[name] = Model(context, name, chunks, scope)
        return live.described[name]
    except UnsupportedError as error:
        problem = f"{name!r} cannot be stored by its sharded_state_dict, as {error}"
        if is_model_parallel(chunks[0]):
            raise InvalidError(
                f"{problem}. Save it with Megatron's dist_checkpointing, which Shardkeep can read"
            ) from None
        live.obstacle = problem
        return None


def _shares_in_state(context: Context, model: Model) -> Shares:
    trainers = context.shared(live_in).trainers_of(model)
    return {key: share for _, shares in trainers for key, share in shares.items()}


def _add_weights(context: Context, model: Model, pieces: list[Piece], suffix: str = "") -> None:
    scopes = buffer_scopes(model.modules, model.scope) if pieces else {}
    for piece in pieces:
        tensor = model.tensor_of(piece)
        name = f"{model.name}/{model.label_of(piece)}{suffix}"
        context.tensor(name, piece.of(tensor), scopes.get(id(tensor), model.scope))


def _lagging_shares(context: SaveContext, model: Model) -> Shares:
    """With overlap_param_gather, only a rank's own range of a weight is up to date after a step."""
    known = context.recall(key := (_lagging_shares, model.name))
    facts = model.layout, [id(vars(tensor).get("main_param")) for tensor in model.tensors]
    if known is None or known[0] != facts:
        known = facts, list(map(weakref.ref, optimizers_over(model.tensors) or ()))
    context.remember(key, known)
    shares: Shares = {}
    for optimizer in (reference() for reference in known[1]):
        if is_distributed(optimizer) and optimizer.ddp_config.overlap_param_gather:
            shares |= shares_of(optimizer)
    return shares


def _save(context: SaveContext, model: Model) -> None:
    trainers = context.shared(live_in).trainers_of(model)
    shares = _shares_in_state(context, model)
    if not trainers and is_whole_job(context):
        shares = _lagging_shares(context, model)
    held = model.held(shares)
    weights = [model.tensor_of(piece) for piece, _ in held]
    values = [
        share.stepped
        if trainers
        else weight.detach().view(-1).narrow(0, share.start or 0, share.stepped.numel())
        for (_, share), weight in zip(held, weights, strict=True)
    ]
    names = [f"{model.name}/{piece.label}" for piece, _ in held]
    save_column(context, names, held, values, model.scope, [weight.dtype for weight in weights])
    others = [piece for piece in model.layout.pieces if id(model.tensor_of(piece)) not in shares]
    _add_weights(context, model, others)
    named = ((f"{model.name}/{piece.label}", model.tensor_of(piece)) for piece in others)
    note_weights(context, [x for x in named if isinstance(x[1], torch.nn.Parameter)], model.modules)
    extra_state.save(context, model)
    record.attach(context, model, [optimizer for optimizer, _ in trainers])


def _refresh_other_masters(context: LoadContext, name: str, tensors: list[torch.Tensor]) -> None:
    """An optimizer that the load leaves out would bring the old weights back at its next step."""
    live = context.shared(live_in)
    loaded = [*(optimizer for optimizer, _ in live.optimizers), *live.by_position]
    seen = {id(member) for optimizer in loaded for member in members_of(optimizer)}
    covered = {key for _, shares in live.optimizers for key in shares}
    others = optimizers_over([x for x in tensors if id(x) not in covered])
    if others is None and not live.by_position:
        raise InvalidError(
            f"{name!r} has master weights in an optimizer that gc.freeze has hidden. Put that into "
            'the state too; to load the weights alone, give sk.load only="model"'
        )
    for optimizer in others or ():
        if id(optimizer) not in seen and context.stored.has(name):
            _await_gathers([optimizer])
            context.on_filled(torch.no_grad()(optimizer.reload_model_params))


def _wrappers_of(optimizers: list[Any]) -> list[Any]:
    chunks = (c for one in optimizers if is_distributed(one) for c in one.model_chunks)
    return list({id(chunk): chunk for chunk in chunks}.values())


def _await_gathers(optimizers: list[Any]) -> None:
    """A gather that is under way would write old values over the loaded ones."""
    for chunk in _wrappers_of(optimizers):
        for group in (*chunk.bucket_groups, *chunk.expert_parallel_bucket_groups):
            if group.param_gather_handle is not None:
                group.start_param_sync(force_sync=True)


@torch.no_grad()
def _update_weights(optimizers: list[Any]) -> None:
    """Makes the weights from the masters, as a step does. It is a collective."""
    for optimizer in optimizers:
        if is_a(type(optimizer), "MixedPrecisionOptimizer") and not optimizer.is_stub_optimizer:
            optimizer._copy_main_params_to_model_params()
    for chunk in _wrappers_of(optimizers):
        chunk.start_param_sync(force_sync=True)


def _refresh_caches(model: Model) -> None:
    """Some modules keep what they have derived from their weights, for inference."""
    for module in model.modules:
        refresh = getattr(module, "refresh_cache", None)
        if refresh is not None and is_a(type(module), "MegatronModule"):
            refresh()


def _load_weights(context: LoadContext, model: Model) -> None:
    chains = [optimizer for optimizer, _ in context.shared(live_in).trainers_of(model)]
    optimizers = [leaf for chain in chains for leaf in leaves_of(chain)]
    shares = _shares_in_state(context, model)
    is_layer_wise = any(is_a(type(one), "LayerWiseDistributedOptimizer") for one in chains)
    gathers = is_whole_job(context) and not is_layer_wise
    _await_gathers(optimizers)
    for piece, share in model.held(shares):
        if gathers or share.stepped.dtype != model.tensor_of(piece).dtype:
            part = share.part(piece, share.stepped)
            context.tensor(f"{model.name}/{model.label_of(piece)}", part, model.scope)
    pieces = model.layout.pieces
    _add_weights(context, model, [x for x in pieces if id(model.tensor_of(x)) not in shares])
    if gathers:
        context.on_success(lambda: _update_weights(optimizers))
    else:
        trained = [piece for piece in pieces if id(model.tensor_of(piece)) in shares]
        _add_weights(context, model, trained, ROUNDED_SUFFIX)
    _refresh_other_masters(context, model.name, model.tensors)
    context.on_success(lambda: _refresh_caches(model))


def _was_saved_as_any_module(context: LoadContext, model: Model) -> bool:
    """Whether only the keys of its state_dict are stored, where its sharded keys are others."""
    if is_model_parallel(model.chunks[0]) or stored_names.has_all(context, model):
        return False
    names = names_under(model.name + "/", model.chunks[0].state_dict())
    return all(map(context.stored.has, names))


class ModelHandler(Handler):
    def takes_list(self, context: Any, name: str, items: Sequence[Any], scope: Scope) -> bool:
        """Megatron keeps a model as a list of its virtual stages, even if it has only one."""
        if not all(is_a(type(item), "MegatronModule") for item in items):
            return False
        stages = {getattr(unwrapped(item), "vp_stage", None) for item in items}
        if len(stages) < len(items) or (context.loading and context.stored.has(f"{name}/0")):
            return False
        return _described(context, name, items, scope) is not None

    def save(self, context: SaveContext, name: str, node: Any, scope: Scope) -> None:
        model = _described(context, name, node, scope)
        if model is None:
            ModuleHandler().save(context, name, node, scope)
            return
        context.mark_model(name)
        context.shared(live_in).models.append(model)
        context.defer(lambda: _save(context, model), first=True)

    def load(
        self, context: LoadContext, name: str, node: Any, scope: Scope, mode: Mode
    ) -> Finish | None:
        model = _described(context, name, node, scope)
        if model is not None:
            record.announce(context, model)
            stored_names.find_spellings(context, model)
        is_listed = isinstance(node, Sequence)
        if model is None or (not is_listed and _was_saved_as_any_module(context, model)):
            tensors = tensors_in(modules_in(node))
            context.defer(lambda: _refresh_other_masters(context, name, tensors), last=True)
            return ModuleHandler().load(context, name, node, scope, mode)
        context.mark_model(name)
        context.shared(live_in).models.append(model)
        stored_names.leave_out_spares(context, model)
        stored_names.fit_padding(context, model)
        context.defer(lambda: _load_weights(context, model), first=True)
        set_extra_state = extra_state.load(context, model)

        def finish() -> None:
            set_extra_state()
            record.keep_model_files(context, model)

        return finish

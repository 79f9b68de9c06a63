"""Modules: their state_dict, under names without the prefixes of wrappers."""

import copy
import inspect
import io
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep.adapters import (
    Context,
    Finish,
    Handler,
    InvalidError,
    Kind,
    LoadContext,
    Mode,
    SaveContext,
    Scope,
    escape,
    handler_of,
    names_under,
    or_else,
)

from . import fsdp1
from .deferrable import deferrable_in
from .pretrained.kinds import models_among
from .pretrained.loading import left_on_meta, prepare_load
from .pretrained.records import attach_records
from .tensors import DenseHandler
from .wrappers import unwrapped

# Their hooks only look after prefixes and padding, which filling in place does not disturb.
_BENIGN = (
    "torch._dynamo.",
    "torch.distributed._composable.",
    "torch.distributed.algorithms._checkpoint.",
    "torch.distributed.fsdp._fully_shard",
    "torch.nn.modules.",
)
STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})


def modules_in(root: torch.nn.Module) -> list[torch.nn.Module]:
    """Returns `root.modules()` in another order. It is faster, since it makes no names."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def _buffer_scopes(modules: Iterable[torch.nn.Module], scope: Scope) -> dict[int, Scope]:
    """The scope of each buffer, by its id.

    Any buffer may differ among ranks. Only for a norm layer's running statistics does any rank's
    copy serve another layout.
    """
    scopes = {}
    for module in modules:
        for key, buffer in module._buffers.items():
            is_statistic = key in STATISTICS and any(
                "Norm" in kind.__name__ for kind in type(module).__mro__
            )
            scopes[id(buffer)] = max(scope, Scope.BUFFER if is_statistic else Scope.COPIES)
    return scopes


def _is_pickled(extra_state: Any) -> bool:
    """A pickle of tensors has their addresses, so equal values give unequal bytes on each rank."""
    if isinstance(extra_state, torch.Tensor):
        return extra_state.dtype == torch.uint8 and extra_state.dim() == 1
    return isinstance(extra_state, bytes | bytearray | io.BytesIO)


def load_extra_state(context: LoadContext, name: str, node: Any, scope: Scope) -> Finish | None:
    """Loads a module's extra state. A pickle gets its saved length, not its present one."""
    found = context.stored.find(name) if isinstance(node, torch.Tensor) else None
    if (
        found
        and found.kind is Kind.TENSOR
        and _is_pickled(node)
        and tuple(found.shape) != node.shape
    ):
        return context.build(name, scope, framework="torch")
    return context.visit(name, node, scope, Mode.COPY)


def load_tensor(context: LoadContext, name: str, tensor: Any, scope: Scope) -> Finish | None:
    """Loads a module's tensor. If a Handler gives a new one, the module's own takes that over."""
    fix = context.visit(name, tensor, scope, Mode.EXACT)
    return fix and (lambda: DenseHandler(type(tensor)).assign(tensor, fix()))


def composites(_context: Context) -> list[tuple[str, Any, Scope]]:
    """The models' tensors of registered subclasses, each with its name and scope."""
    return []


def models_seen(_context: Context) -> list[tuple[str, torch.nn.Module, Scope]]:
    """The state's modules, each with its name and scope."""
    return []


class Contents:
    """A module's state_dict, with each entry's name and scope."""

    def __init__(self, name: str, modules: list[torch.nn.Module], scope: Scope) -> None:
        module = modules[0]
        parameters = inspect.signature(module.state_dict).parameters
        takes = "keep_vars" in parameters or any(
            p.kind is p.VAR_KEYWORD for p in parameters.values()
        )
        # First, because FSDP2 puts its sharded parameters back in place as this is called.
        self.state_dict = module.state_dict(keep_vars=True) if takes else module.state_dict()
        self.modules = modules
        scopes = _buffer_scopes(modules, scope)
        self.buffers = set(scopes)
        self.keys, self.nodes = list(self.state_dict), list(self.state_dict.values())
        plain = [unwrapped(module, key) if "mod" in key else key for key in self.keys]
        self.plain_keys, self.names = plain, names_under(name + "/", plain)
        for key, node in self.state_dict.items():
            if key.endswith("_extra_state") and _is_pickled(node):
                scopes[id(node)] = max(scope, Scope.OPAQUE)
        self.scopes = [scopes.get(id(node), scope) for node in self.nodes]

    def entries(self) -> Iterator[tuple[str, str, Any, Scope]]:
        return zip(self.keys, self.names, self.nodes, self.scopes, strict=True)

    def members(self) -> list[tuple[str, Any, Any]]:
        return list(zip(self.plain_keys, self.nodes, self.nodes, strict=True))

    def drop_unallocated(self) -> bool:
        """Leaves out what a forward pass or a load has yet to allocate, and says if there is any."""
        takes_meta = bool(models_among(self.modules))
        kept = [
            not (is_lazy(node) or (takes_meta and getattr(node, "is_meta", False)))
            for node in self.nodes
        ]
        for column in (self.keys, self.plain_keys, self.names, self.nodes, self.scopes):
            column[:] = itertools.compress(column, kept)  # type: ignore[arg-type]
        return not all(kept)

    def note_composites(self, context: Context) -> None:
        """Notes the tensors that a Handler takes apart, so that optimizers find their names."""
        tensors = (cls for cls in set(map(type, self.nodes)) if issubclass(cls, torch.Tensor))
        if own := {cls for cls in tensors if isinstance(handler_of(cls), Handler)}:
            context.shared(composites).extend(e[1:] for e in self.entries() if type(e[2]) in own)

    def add_to(self, context: SaveContext) -> None:
        self.note_composites(context)
        start = 0
        for scope, alike in itertools.groupby(self.scopes):
            run = slice(start, start := start + len(list(alike)))
            context.visit_all(self.names[run], self.nodes[run], scope)

    def handled_by_own_code(self) -> set[int]:
        """The ids of the tensors that code other than PyTorch's loads from the state_dict."""
        root = self.modules[0]
        found = [root] if _is_own(type(root).load_state_dict) else []
        for module in self.modules:
            hooks = (getattr(h, "hook", h) for h in module._load_state_dict_pre_hooks.values())
            if any(map(_is_own, (type(module)._load_from_state_dict, *hooks))):
                found.append(module)
        return {
            id(x) for module in found for x in (module, *module.parameters(), *module.buffers())
        }

    def needs_load_state_dict(self) -> bool:
        """Whether it has hooks to run after a load, or has given copies of its tensors."""
        own = self.buffers | {id(p) for m in self.modules for p in m._parameters.values()}
        own.discard(id(None))  # An absent bias is None, and so may extra state be.
        return any(id(node) not in own for node in self.state_dict.values()) or any(
            _is_own(hook) for m in self.modules for hook in m._load_state_dict_post_hooks.values()
        )


def _is_own(code: Any) -> bool:
    return not (getattr(code, "__module__", None) or "").startswith(_BENIGN)


def _check_engine(name: str, module: torch.nn.Module, loads: bool) -> None:
    """Refuses the module of a DeepSpeed engine, which keeps the real weights elsewhere."""
    if "deepspeed" not in sys.modules:
        return
    parameters = list(module.parameters())
    if any(hasattr(p, "ds_shape") and p.ds_shape != p.shape for p in parameters):
        raise InvalidError(
            f"{name!r} has only placeholders, as ZeRO 3 has partitioned its weights. Put the "
            "DeepSpeed engine into the state in its place"
        )
    if loads and any(hasattr(p, "_hp_mapping") or hasattr(p, "_z3_optimizer") for p in parameters):
        raise InvalidError(
            f"{name!r} belongs to a DeepSpeed engine, whose master weights would replace it at the "
            "next step. Put the engine into the state in its place; for the weights alone, give "
            'sk.load only="model"'
        )


def _fsdp1_members(
    context: Context, name: str, module: torch.nn.Module, handles: list[Any]
) -> list[tuple[str, Any, Any]]:
    entries = fsdp1.entries_of(context, name, module, handles)
    return [(unwrapped(module, key), node, tensor) for key, node, tensor in entries]


def _under_fsdp1(
    context: Context,
    name: str,
    module: torch.nn.Module,
    scope: Scope,
    members: list[tuple[str, Any, Any]],
) -> list[tuple[str, Any]]:
    """Adds the model's tensors, and returns its parameters by name."""
    weights = []
    scopes = _buffer_scopes(module.modules(), scope)
    for key, node, tensor in members:
        entry = f"{name}/{escape(key, name)}"
        is_weight = isinstance(tensor, torch.nn.Parameter)
        context.tensor(entry, node, scope if is_weight else scopes.get(id(tensor), scope))
        if is_weight:
            weights.append((entry, tensor))
    return weights


def note_weights(
    context: SaveContext, weights: list[tuple[str, Any]], modules: Iterable[torch.nn.Module]
) -> None:
    """Tells which of a model's parameters, by name, are frozen, and which are deferrable."""
    frozen = [entry for entry, weight in weights if not weight.requires_grad]
    context.mark_frozen(frozen)
    if deferrable := deferrable_in(context):
        deferrable.add_model(weights, len(frozen) < len(weights), modules)


class ModuleHandler(Handler):
    def save(self, context: SaveContext, name: str, module: torch.nn.Module, scope: Scope) -> None:
        _check_engine(name, module, loads=False)
        context.mark_model(name)
        modules = modules_in(module)
        if handles := fsdp1.handles_of(modules):
            members = _fsdp1_members(context, name, module, handles)
            note_weights(context, _under_fsdp1(context, name, module, scope, members), modules)
            attach_records(context, name, modules, scope, lambda: members)
            return
        contents = Contents(name, modules, scope)
        context.shared(models_seen).append((name, module, scope))
        if context.options.dry_run and contents.drop_unallocated():
            contents.add_to(context)
            return
        contents.add_to(context)
        kinds = {
            kind for kind in set(map(type, contents.nodes)) if issubclass(kind, torch.nn.Parameter)
        }
        entries = zip(contents.names, contents.nodes, strict=True)
        # A parameter that is a DTensor is marked as one, and isinstance is slow to see that.
        weights = [e for e in entries if type(e[1]) in kinds or getattr(e[1], "_is_param", False)]
        note_weights(context, weights, modules)
        attach_records(context, name, modules, scope, contents.members)
        if len(weights) < len(contents.names):
            context.mark_extra(
                entry
                for key, entry, node, own_scope in contents.entries()
                if key.endswith("_extra_state")
                or (own_scope is Scope.PER_RANK and id(node) in contents.buffers)
            )

    def load(
        self, context: LoadContext, name: str, module: torch.nn.Module, scope: Scope, mode: Mode
    ) -> Finish | None:
        _check_engine(name, module, loads=True)
        context.mark_model(name)
        modules = modules_in(module)
        if handles := fsdp1.handles_of(modules):
            fsdp1.drop_gathered(handles)
            members = _fsdp1_members(context, name, module, handles)
            prepare_load(context, name, modules, lambda: members)
            _under_fsdp1(context, name, module, scope, members)
            return None
        contents = Contents(name, modules, scope)
        if prepare_load(context, name, modules, contents.members):
            contents = Contents(name, modules, scope)
        context.shared(models_seen).append((name, module, scope))
        contents.note_composites(context)
        handled = contents.handled_by_own_code()
        fixes = {}
        for key, entry, node, own_scope in contents.entries():
            if id(node) in context.shared(left_on_meta):
                context.tensor(entry, torch.empty(0, device="cpu"), own_scope)
            elif id(node) in handled:
                fixes[key] = context.fill_copy(entry, node, own_scope)
            elif key.endswith("_extra_state"):
                fixes[key] = load_extra_state(context, entry, node, own_scope)
            elif isinstance(node, torch.Tensor):
                fixes[key] = load_tensor(context, entry, node, own_scope)
            else:
                fixes[key] = context.visit(entry, node, own_scope, Mode.COPY)
        needs_state_dict = handled or contents.needs_load_state_dict()
        if not needs_state_dict and not any(fixes.values()):
            return None

        def finish() -> torch.nn.Module:
            filled = copy.copy(contents.state_dict)
            filled.update({key: or_else(fix, filled[key]) for key, fix in fixes.items() if fix})
            if needs_state_dict:
                module.load_state_dict(filled)
            return module

        return finish

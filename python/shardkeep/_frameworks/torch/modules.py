"""Modules: their state_dict, under names without the prefixes of wrappers."""

import copy
import io
import itertools
import sys
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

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
from .adapting import Adaptation
from .completeness import check_complete, check_loadable
from .deferrable import deferrable_in
from .hooks import Hooks
from .outline import Structure, positions_of
from .placeholders import allocate_placeholders
from .pretrained.kinds import models_among
from .pretrained.loading import left_on_meta, prepare_load
from .pretrained.records import attach_records
from .quantized import Quantized
from .survey import Survey, state_dict_of, survey_of
from .tensors import DenseHandler
from .wrappers import unwrapped

STATISTICS = frozenset({"running_mean", "running_var", "num_batches_tracked"})
_SMALL = 1 << 14  # A hook may use the present value of a buffer of up to this many elements.


def modules_in(root: torch.nn.Module) -> list[torch.nn.Module]:
    """Returns `root.modules()` in another order. It is faster, since it makes no names."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


def buffer_scopes(modules: Iterable[torch.nn.Module], scope: Scope) -> dict[int, Scope]:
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
        # First, because FSDP2 puts its sharded parameters back in place as this is called.
        self.state_dict = state_dict_of(module)
        self.modules = modules
        scopes = buffer_scopes(modules, scope)
        self.buffers = set(scopes)
        self.keys, self.nodes = list(self.state_dict), list(self.state_dict.values())
        plain = [unwrapped(module, key) if "mod" in key else key for key in self.keys]
        self.plain_keys, self.names = plain, names_under(name + "/", plain)
        for key, node in self.state_dict.items():
            if key.endswith("_extra_state") and _is_pickled(node):
                scopes[id(node)] = max(scope, Scope.OPAQUE)
        self.scopes = [scopes.get(id(node), scope) for node in self.nodes]

    def with_nodes(self, modules: list[torch.nn.Module], nodes: list[Any]) -> "Contents":
        """A copy with the same names, which serves only to save them."""
        other = object.__new__(Contents)
        vars(other).update(vars(self), state_dict={}, modules=modules, nodes=nodes)
        return other

    def entries(self) -> Iterator[tuple[str, str, Any, Scope]]:
        return zip(self.keys, self.names, self.nodes, self.scopes, strict=True)

    def members(self) -> list[tuple[str, Any, Any]]:
        return list(zip(self.plain_keys, self.nodes, self.nodes, strict=True))

    def drop_unallocated(self) -> bool:
        """Leaves out what a forward pass or a load has yet to allocate. Says if there is any."""
        takes_meta = bool(models_among(self.modules))
        kept = [
            not (is_lazy(node) or (takes_meta and getattr(node, "is_meta", False)))
            for node in self.nodes
        ]
        self._keep(kept)
        return not all(kept)

    def drop(self, plain_keys: Collection[str]) -> None:
        if plain_keys:
            self._keep([key not in plain_keys for key in self.plain_keys])

    def _keep(self, kept: list[bool]) -> None:
        self.state_dict = copy.copy(self.state_dict)
        for key in itertools.compress(self.keys, (not keeps for keeps in kept)):
            del self.state_dict[key]
        for column in (self.keys, self.plain_keys, self.names, self.nodes, self.scopes):
            column[:] = itertools.compress(column, kept)  # type: ignore[arg-type]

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

    def has_copies(self) -> bool:
        """Whether any entry is something else than one of the model's tensors."""
        own = self.buffers | {id(p) for m in self.modules for p in m._parameters.values()}
        own.discard(id(None))  # An absent bias is None, and so may extra state be.
        return any(id(node) not in own for node in self.nodes)


def _surveyed(
    name: str, modules: list[torch.nn.Module], scope: Scope
) -> tuple[Contents, Survey | None]:
    survey = survey_of(modules)
    contents = Contents(name, modules, scope)
    if survey is not None and survey.keys != contents.keys:
        survey = survey_of(modules, anew=True)
    return contents, survey


class _Outline(NamedTuple):
    """A model's contents at the last save. It keeps nothing of the model alive."""

    modules: list[weakref.ref[torch.nn.Module]]
    facts: tuple[Any, ...]
    contents: Contents
    positions: list[int]  # Of the nodes, among the members of the structure.


def _recalled(
    context: SaveContext, name: str, root: torch.nn.Module, scope: Scope
) -> Contents | None:
    """Its contents, with no call of state_dict, if it is built as it was at the last save."""
    known = context.recall(key := (_Outline, name, scope))
    if known is None or known.modules[0]() is not root:
        return None
    modules: list[Any] = list(map(weakref.ref.__call__, known.modules))
    structure = None if type(None) in map(type, modules) else Structure.of(modules)
    if structure is None or structure.facts != known.facts:
        return None
    context.remember(key, known)
    nodes = list(map(structure.members.__getitem__, known.positions))
    contents: Contents = known.contents.with_nodes(modules, nodes)
    return contents


def _remember(context: SaveContext, name: str, contents: Contents, scope: Scope) -> None:
    """Call it after state_dict, which has FSDP2 put its parameters back."""
    modules = contents.modules
    structure = Structure.of(modules) if context.options.remembers else None
    if structure and (positions := positions_of(contents.nodes, modules, structure)) is not None:
        references, bare = list(map(weakref.ref, modules)), contents.with_nodes([], [])
        outline = _Outline(references, structure.facts, bare, positions)
        context.remember((_Outline, name, scope), outline)


def _check_engine(name: str, modules: list[torch.nn.Module], loads: bool) -> None:
    """Refuses the module of a DeepSpeed engine, which keeps the real weights elsewhere."""
    if "deepspeed" not in sys.modules:
        return
    parameters: list[Any] = [p for module in modules for p in module._parameters.values()]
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
    scopes = buffer_scopes(module.modules(), scope)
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
        contents, survey = _recalled(context, name, module, scope), None
        modules = contents.modules if contents else modules_in(module)
        _check_engine(name, modules, loads=False)
        context.mark_model(name)
        if handles := not contents and fsdp1.handles_of(modules):
            members = _fsdp1_members(context, name, module, handles)
            note_weights(context, _under_fsdp1(context, name, module, scope, members), modules)
            Quantized(name, modules).save(context, scope, ())
            attach_records(context, name, modules, scope, lambda: members)
            return
        if contents is None:
            contents, survey = _surveyed(name, modules, scope)
            if survey is None:
                _remember(context, name, contents, scope)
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
        quantized = Quantized(name, modules)
        quantized.save(context, scope, contents.plain_keys)
        if survey is None:
            return
        check_complete(context, name, module, survey)
        if not survey.is_loadable and (computed := survey.computed - quantized.keys):
            contents.drop(quantized.keys)
            hooks = Hooks(name, modules, survey)
            check_loadable(context, name, hooks, computed, contents.state_dict)

    def load(
        self, context: LoadContext, name: str, module: torch.nn.Module, scope: Scope, mode: Mode
    ) -> Finish | None:
        modules = modules_in(module)
        _check_engine(name, modules, loads=True)
        context.mark_model(name)
        if handles := fsdp1.handles_of(modules):
            fsdp1.drop_gathered(handles)
            members = _fsdp1_members(context, name, module, handles)
            prepare_load(context, name, modules, lambda: members)
            _under_fsdp1(context, name, module, scope, members)
            return Quantized(name, modules).load(context, scope)
        allocate_placeholders(context, name, modules)
        prepare_load(context, name, modules, lambda: Contents(name, modules, scope).members())
        context.shared(models_seen).append((name, module, scope))
        return _Load(context, name, modules, scope).request()


class _Load:
    """Fills a model in place. It calls load_state_dict only if that is not all it takes."""

    def __init__(
        self, context: LoadContext, name: str, modules: list[torch.nn.Module], scope: Scope
    ) -> None:
        self._context, self._root, self._scope = context, modules[0], scope
        self._contents, survey = _surveyed(name, modules, scope)
        self._quantized = Quantized(name, modules)
        self._hooks = Hooks(name, modules, survey)
        self._adaptation = Adaptation(context, name, self._root, self._hooks)
        self._fixes: dict[str, Finish | None] = {}
        self._copied: set[str] = set()  # The keys whose entries are not filled in place.

    def request(self) -> Finish | None:
        contents, hooks, adaptation = self._contents, self._hooks, self._adaptation
        known = set(contents.plain_keys)
        contents.drop(self._quantized.keys)
        contents.note_composites(self._context)
        if hooks.prefixes:
            adaptation.find(contents.state_dict, known)
        dropped = [unwrapped(self._root, key) for key in adaptation.dropped]
        contents.drop(set(dropped))
        seen = zip(contents.plain_keys, contents.nodes, strict=True)
        hooked = {id(node) for key, node in seen if hooks.see(key)} if hooks.prefixes else set()
        for key, entry, node, scope in contents.entries():
            self._fixes[key] = self._request(key, entry, node, scope, id(node) in hooked)
        for key in adaptation.taken.keys() - self._fixes.keys():
            self._fixes[key] = adaptation.request(key, max(self._scope, Scope.COPIES))
        self._copied.update(adaptation.taken)
        set_states = self._quantized.load(self._context, self._scope)
        has_hooks = hooks.prefixes or hooks.run_afterwards() or contents.has_copies()
        if not (has_hooks or set_states or any(self._fixes.values())):
            return None

        def finish() -> None:
            filled = copy.copy(contents.state_dict)
            filled.update({k: or_else(fix, filled.get(k)) for k, fix in self._fixes.items() if fix})
            if set_states:
                set_states()
            if has_hooks:
                hooks.load(filled, lambda key: key not in self._copied, dropped)

        return finish

    def _request(
        self, key: str, entry: str, node: Any, scope: Scope, is_hooked: bool
    ) -> Finish | None:
        context = self._context
        if id(node) in context.shared(left_on_meta) or is_lazy(node):  # Nothing is stored for it.
            context.tensor(entry, torch.empty(0, device="cpu"), scope)
            return None
        if key in self._adaptation.taken:
            return self._adaptation.request(key, scope)
        if key.endswith("_extra_state"):
            self._copied.add(key)
            return load_extra_state(context, entry, node, scope)
        if not isinstance(node, torch.Tensor):
            return context.visit(entry, node, scope, Mode.COPY)
        is_small = id(node) in self._contents.buffers and node.numel() <= _SMALL
        is_view = unwrapped(self._root, key) in self._hooks.survey.views if is_hooked else False
        if is_hooked and not is_view and is_small:
            self._copied.add(key)
            return context.fill_copy(entry, node, scope)
        return load_tensor(context, entry, node, scope)

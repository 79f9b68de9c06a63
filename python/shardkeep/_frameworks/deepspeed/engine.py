"""An engine as a model, an optimizer, a scheduler and its own counters. Nothing is gathered."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardkeep._frameworks.torch.deferrable import deferrable_in
from shardkeep._frameworks.torch.held_state import refuse_blocks
from shardkeep._frameworks.torch.modules import load_extra_state, load_tensor, note_weights
from shardkeep._frameworks.torch.optimizer_saving import algorithm_of
from shardkeep._frameworks.torch.optimizers import check_algorithm
from shardkeep._frameworks.torch.pretrained.loading import prepare_load
from shardkeep._frameworks.torch.pretrained.records import attach_records
from shardkeep._frameworks.torch.quantized import Quantized
from shardkeep.adapters import (
    Context,
    Finish,
    FlatShard,
    Handler,
    InvalidError,
    LoadContext,
    Mode,
    SaveContext,
    Scope,
    or_else,
    unescape,
)

from . import optimizer_state, progress
from .accelerated import catch_up, scheduler_beside
from .flats import Flat, flats_of, inner_optimizer, slice_of, update_weights
from .names import OWN_KEY, Member, members_of


@dataclass
class EngineView:
    """Stands in a state for an engine, or for a part of one."""

    engine: Any
    # Leaves out all but the model. A save then has the weights that compute, not the masters.
    has_only_model: bool = False
    # Picks, by name and value, the parameters that a save leaves out and a load can do without.
    may_lack: Callable[[str, Any], bool] | None = None


def is_engine_class(cls: type) -> bool:
    base = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())
    return issubclass(cls, base) or cls is EngineView


def _view_of(node: Any) -> EngineView:
    return node if isinstance(node, EngineView) else EngineView(node)


def _is_sole(context: Context, name: str) -> bool:
    """Whether it is the one engine at the top level of the state, and so needs no key."""
    engines = [key for key, node in context.top_level.items() if is_engine_class(type(node))]
    return engines == [name]


def engines_seen(_context: Context) -> list[Any]:
    """For `context.shared`: the engines in the state."""
    return []


def _is_or_wraps(node: Any, attribute: str, inner: Any) -> bool:
    return node is inner or getattr(node, attribute, ...) is inner


def _scheduler_of(context: Any, engine: Any, prefix: str) -> Any:
    """The engine's own, or else the one that Accelerate steps for it, where that is stored."""
    if engine.lr_scheduler is not None or (not prefix and "scheduler" in context.top_level):
        return engine.lr_scheduler
    is_stored = not context.loading or context.stored.has(prefix + "scheduler")
    return scheduler_beside(engine) if is_stored else None


class _Parts:
    def __init__(
        self, context: Context, name: str, view: EngineView, scope: Scope, prefix: str
    ) -> None:
        if scope is not Scope.SHARED:
            raise InvalidError(f"{name!r} is a DeepSpeed engine, which cannot be in a PerRank")
        self.prefix, self._view, engine = prefix, view, view.engine
        self.inner = None if view.has_only_model else inner_optimizer(engine)
        self.flats = [] if view.has_only_model and not context.loading else flats_of(engine)
        self.members = members_of(engine.module, scope)
        self.scheduler = None if view.has_only_model else _scheduler_of(context, engine, prefix)
        context.shared(engines_seen).append(engine)
        self._masters: dict[int, Any] = {}
        self._members_of: dict[int, list[Member]] = {}
        for member in self.members:
            self._members_of.setdefault(id(member.node), []).append(member)
        for flat in self.flats:
            for own in flat.slices:
                if id(own.parameter) not in self._members_of:
                    raise InvalidError(
                        f"{name!r} trains a parameter of shape {list(own.shape)} that is not in "
                        "its module's state_dict"
                    )
                self._masters[id(own.parameter)] = self._master(own.of(flat.master), own.parameter)
        if prefix:
            return
        if _is_or_wraps(context.top_level.get("scheduler"), "scheduler", self.scheduler):
            self.scheduler = None
        for key in (*self.keys(), OWN_KEY):
            other = context.top_level.get(key)
            is_own = other is not None and getattr(other, "optimizer", ...) is engine.optimizer
            if key in context.top_level and key != name and not (key == "optimizer" and is_own):
                raise InvalidError(
                    f"the engine {name!r} is stored as {key!r}, which the state has too"
                )

    @staticmethod
    def _master(part: Any, parameter: torch.Tensor) -> Any:
        if part is parameter:
            return part
        if not isinstance(part, FlatShard):
            part = (
                FlatShard(part.detach().view(-1), part.shape, 0) if part.is_contiguous() else part
            )
        if isinstance(part, FlatShard):
            part.trained_in = str(parameter.dtype).removeprefix("torch.")
        return part

    def keys(self) -> list[str]:
        present = {"model": self, "optimizer": self.inner, "scheduler": self.scheduler}
        return [key for key, part in present.items() if part is not None]

    def lacks_scheduler(self, context: LoadContext) -> bool:
        """Whether a load fills the optimizer, and neither it nor the state sees to a scheduler."""
        is_seen_to = self._view.engine.lr_scheduler is not None or "scheduler" in context.top_level
        if self.inner is None or is_seen_to or context.stored.has(self.prefix + "scheduler"):
            return False
        found = context.stored.find(self.prefix + "optimizer")
        return found is not None and found.loadable

    def may_lack(self, member: Member) -> bool:
        picks, node = self._view.may_lack, member.node
        return bool(picks and isinstance(node, torch.nn.Parameter) and picks(member.key, node))

    def weight_of(self, member: Member) -> Any:
        """The member's master weight, or else what this rank has of the member."""
        node = member.node
        if id(node) not in self._masters and hasattr(node, "ds_tensor"):
            if node.ds_numel and (not node.ds_tensor.numel() or node.ds_tensor.dtype != node.dtype):
                raise InvalidError(
                    f"{member.key!r} is quantized or on NVMe, which is not supported"
                )
            self._masters[id(node)] = slice_of(node).of(node.ds_tensor)
        return self._masters.get(id(node), node)

    def quantized(self) -> Quantized:
        """None of its layers, if their frozen weights may be left out."""
        modules = [] if self._view.may_lack else list(self._view.engine.module.modules())
        return Quantized(self.prefix + "model", modules)

    def plain_members(self) -> list[tuple[str, Any, Any]]:
        return [(unescape(member.label), member.node, member.node) for member in self.members]

    def members_in(self, flat: Flat) -> list[tuple[Any, list[Member]]]:
        return [(own, self._members_of[id(own.parameter)]) for own in flat.slices]

    def name(self, key: str, member: Member, *, own_stage: bool = True) -> str:
        return f"{self.prefix}{member.stage_prefix if own_stage else ''}{key}/{member.label}"


def _save_optimizer(
    context: SaveContext, parts: _Parts, inner: torch.optim.Optimizer, scope: Scope
) -> None:
    refuse_blocks(parts.prefix + "optimizer", inner, "DeepSpeed")
    kind = f"optimizer:{algorithm_of(inner)}:{parts.prefix}model"
    context.container(parts.prefix + "optimizer", kind, scope)
    named = [
        [(own, parts.name("optimizer", m[0])) for own, m in parts.members_in(f) if not m[0].is_copy]
        for f in parts.flats
    ]
    for number, group in enumerate(inner.param_groups):
        own = (n for flat, n in zip(parts.flats, named, strict=True) if flat.group == number)
        optimizer_state.save_settings(context, group, (label for n in own for _, label in n), scope)
    for flat, labels in zip(parts.flats, named, strict=True):
        optimizer_state.save(context, inner, flat, labels, scope)


class EngineHandler(Handler):
    def save(self, context: SaveContext, name: str, node: Any, scope: Scope) -> None:
        view, engine = _view_of(node), _view_of(node).engine
        parts = _Parts(context, name, view, scope, "" if _is_sole(context, name) else name + "/")
        context.mark_model(parts.prefix + "model")
        weights = []
        for member in parts.members:
            if not member.is_copy and not parts.may_lack(member):
                entry = parts.name("model", member)
                context.visit(entry, parts.weight_of(member), member.scope)
                if isinstance(member.node, torch.nn.Parameter):
                    weights.append((entry, member.node))
        modules = list(engine.module.modules())
        note_weights(context, weights, modules)
        parts.quantized().save(context, scope, (unescape(m.label) for m in parts.members))
        attach_records(context, parts.prefix + "model", modules, scope, parts.plain_members)
        if parts.inner is not None:
            if deferrable := deferrable_in(context):
                deferrable.add_optimizer(entry for entry, _ in weights)
            _save_optimizer(context, parts, parts.inner, scope)
        if parts.scheduler is not None:
            context.visit(parts.prefix + "scheduler", parts.scheduler, scope)
        if not view.has_only_model:
            progress.save(context, f"{parts.prefix}{OWN_KEY}/", engine, scope)

    def load(self, context: LoadContext, name: str, node: Any, scope: Scope, mode: Mode) -> Finish:
        stored, view, engine = context.stored, _view_of(node), _view_of(node).engine
        spread = _is_sole(context, name) and not stored.has(name + "/model")
        parts = _Parts(context, name, view, scope, "" if spread else name + "/")
        context.mark_model(parts.prefix + "model")
        prepare_load(
            context, parts.prefix + "model", list(engine.module.modules()), parts.plain_members
        )
        if spread:
            # OWN_KEY is left out, since other releases and stages keep more there.
            context.replace_key(name, parts.keys())

        def stored_name(key: str, members: list[Member]) -> str:
            names = [parts.name(key, m, own_stage=own) for own in (True, False) for m in members]
            return next(filter(stored.has, names), parts.name(key, members[0], own_stage=False))

        extras: dict[str, Finish | None] = {}
        quantized = parts.quantized()
        steps: list[Any] = [quantized.load(context, scope)]
        for member in parts.members:
            if unescape(member.label) in quantized.keys:
                continue
            entry = stored_name("model", [member])
            if parts.may_lack(member) and not stored.has(entry):
                continue
            if member.key.endswith("_extra_state"):
                extras[member.key] = load_extra_state(context, entry, member.node, member.scope)
            elif isinstance(weight := parts.weight_of(member), torch.Tensor):
                steps.append(load_tensor(context, entry, weight, member.scope))
            else:
                context.tensor(entry, weight, member.scope)
        if parts.inner is not None:
            check_algorithm(stored, parts.prefix + "optimizer", parts.inner)
            for flat in parts.flats:
                named = [(own, stored_name("optimizer", m)) for own, m in parts.members_in(flat)]
                steps.append(optimizer_state.load(context, parts.inner, flat, named, scope))
            for part in stored.children(parts.prefix + "optimizer"):
                if part.startswith("@group"):
                    context.request_value(f"{parts.prefix}optimizer/{part}", scope)
        if parts.scheduler is not None:
            steps.append(
                context.visit(parts.prefix + "scheduler", parts.scheduler, scope, Mode.COPY)
            )
        step = stored.step if stored.has(parts.prefix + "optimizer") else None
        if not view.has_only_model:
            steps.append(progress.load(context, f"{parts.prefix}{OWN_KEY}/", engine, scope, step))
        context.on_success(lambda: update_weights(engine, parts.flats))
        if parts.lacks_scheduler(context):
            context.on_success(lambda: catch_up(engine, context.group.size))

        def finish() -> Any:
            for key, fix in extras.items():
                if fix is not None and (value := or_else(fix, ...)) is not ...:
                    engine.module.get_submodule(key.rpartition(".")[0]).set_extra_state(value)
            for work in filter(None, steps):
                work()
            return node

        return finish

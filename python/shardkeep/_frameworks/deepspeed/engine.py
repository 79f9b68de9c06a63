"""An engine as a model, an optimizer, a scheduler and its own counters. Nothing is gathered."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from shardkeep._base.errors import InvalidError
from shardkeep._core import Scope
from shardkeep._frameworks.torch.deferrable import steady_of
from shardkeep._frameworks.torch.modules import load_extra_state, note_weights
from shardkeep._frameworks.torch.optimizers import algorithm_of, check_algorithm
from shardkeep._protocols.shards import FlatShard
from shardkeep._state.load_walk import Mode
from shardkeep._state.nodes import handlings

from . import optimizer_state as slots
from . import progress
from .flats import Flat, flats_of, inner_optimizer, slice_of, update_weights
from .names import OWN_KEY, Member, members_of

if TYPE_CHECKING:
    from shardkeep._state.builder import Builder
    from shardkeep._state.load_walk import Finish, Loader
    from shardkeep._state.save_walk import Saver


def _is_sole(builder: Builder, name: str, engine: Any) -> bool:
    """Whether it is the one engine at the top level of the state, and so needs no key."""
    own = handlings[type(engine)]
    engines = [key for key, node in builder.top.items() if handlings[type(node)] == own]
    return engines == [name]


class _Parts:
    def __init__(self, builder: Builder, name: str, engine: Any, scope: Scope, prefix: str) -> None:
        if scope is not Scope.SHARED:
            raise InvalidError(f"{name!r} is a DeepSpeed engine, which cannot be in a PerRank")
        self.prefix = prefix
        self.inner = inner_optimizer(engine)
        self.flats = flats_of(engine)
        self.members = members_of(engine.module, scope)
        self.scheduler = engine.lr_scheduler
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
        if builder.top.get("scheduler", ...) is self.scheduler:
            self.scheduler = None
        for key in (*self.keys(), OWN_KEY):
            if key in builder.top and key != name:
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
            part._trained_in = str(parameter.dtype).removeprefix("torch.")
        return part

    def keys(self) -> list[str]:
        present = {"model": self, "optimizer": self.inner, "scheduler": self.scheduler}
        return [key for key, part in present.items() if part is not None]

    def weight_of(self, member: Member) -> Any:
        """Its master, or else what this rank has of it."""
        node = member.node
        if id(node) not in self._masters and hasattr(node, "ds_tensor"):
            if node.ds_numel and (not node.ds_tensor.numel() or node.ds_tensor.dtype != node.dtype):
                raise InvalidError(
                    f"{member.key!r} is quantized or on NVMe, which is not supported"
                )
            self._masters[id(node)] = slice_of(node).of(node.ds_tensor)
        return self._masters.get(id(node), node)

    def members_in(self, flat: Flat) -> list[tuple[Any, list[Member]]]:
        return [(own, self._members_of[id(own.parameter)]) for own in flat.slices]

    def name(self, key: str, member: Member, *, own_stage: bool = True) -> str:
        return f"{self.prefix}{member.stage_prefix if own_stage else ''}{key}/{member.label}"


def save(saver: Saver, name: str, engine: Any, scope: Scope) -> None:
    builder = saver.builder
    parts = _Parts(
        builder, name, engine, scope, "" if _is_sole(builder, name, engine) else name + "/"
    )
    builder.models.add(parts.prefix + "model")
    weights = []
    for member in parts.members:
        if not member.is_copy:
            entry, node = parts.name("model", member), member.node
            saver.visit(entry, parts.weight_of(member), member.scope, inner=True)
            if isinstance(node, torch.nn.Parameter):
                weights.append((entry, node))
    note_weights(builder, weights, engine.module.modules())
    steady = steady_of(builder)
    if steady and parts.inner is not None:  # The step of any other kind of optimizer has no hook.
        has_hook = isinstance(parts.inner, torch.optim.Optimizer)
        steady.add_optimizer(entry for entry, _ in weights if has_hook)
    if parts.inner is not None:
        kind = f"optimizer:{algorithm_of(parts.inner)}:{parts.prefix}model"
        saver.container(parts.prefix + "optimizer", kind, scope)
        named = [
            [
                (own, parts.name("optimizer", m[0]))
                for own, m in parts.members_in(flat)
                if not m[0].is_copy
            ]
            for flat in parts.flats
        ]
        for number, group in enumerate(parts.inner.param_groups):
            own = (n for flat, n in zip(parts.flats, named, strict=True) if flat.group == number)
            slots.save_settings(saver, group, (label for n in own for _, label in n), scope)
        for flat, labels in zip(parts.flats, named, strict=True):
            slots.save(saver, parts.inner, flat, labels, scope)
    if parts.scheduler is not None:
        saver.visit(parts.prefix + "scheduler", parts.scheduler, scope, inner=True)
    progress.save(saver, f"{parts.prefix}{OWN_KEY}/", engine, scope)


def load(loader: Loader, name: str, engine: Any, scope: Scope) -> Finish:
    builder, stored = loader.builder, loader.stored
    spread = _is_sole(builder, name, engine) and not stored.has(name + "/model")
    parts = _Parts(builder, name, engine, scope, "" if spread else name + "/")
    builder.models.add(parts.prefix + "model")
    if spread:
        # Not the engine's own key: what other releases and stages keep there may stay unused.
        loader.keys[:] = [key for key in loader.keys if key != name] + parts.keys()

    def stored_name(key: str, members: list[Member]) -> str:
        names = [parts.name(key, m, own_stage=own) for own in (True, False) for m in members]
        return next(filter(stored.has, names), parts.name(key, members[0], own_stage=False))

    extras: dict[str, Finish | None] = {}
    for member in parts.members:
        entry = stored_name("model", [member])
        if member.key.endswith("_extra_state"):
            extras[member.key] = load_extra_state(loader, entry, member.node, member.scope)
        else:
            builder.add_tensor(entry, parts.weight_of(member), member.scope)
    steps: list[Any] = []
    if parts.inner is not None:
        check_algorithm(stored, parts.prefix + "optimizer", parts.inner)
        for flat in parts.flats:
            named = [(own, stored_name("optimizer", m)) for own, m in parts.members_in(flat)]
            steps.append(slots.load(loader, parts.inner, flat, named, scope))
        for part in stored.children(parts.prefix + "optimizer"):
            if part.startswith("@group"):
                loader.ask_value(f"{parts.prefix}optimizer/{part}", scope)
    if parts.scheduler is not None:
        steps.append(loader.visit(parts.prefix + "scheduler", parts.scheduler, scope, Mode.COPY))
    step = stored.step if stored.has(parts.prefix + "optimizer") else None
    steps.append(progress.load(loader, f"{parts.prefix}{OWN_KEY}/", engine, scope, step))
    loader.afterwards.append(lambda: update_weights(engine, parts.flats))

    def finish() -> Any:
        for key, fix in extras.items():
            if fix is not None and (value := loader.or_else(fix, ...)) is not ...:
                engine.module.get_submodule(key.rpartition(".")[0]).set_extra_state(value)
        for work in filter(None, steps):
            work()
        return engine

    return finish

"""The inner optimizer's state for a flat tensor, as that of each of its parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardkeep._frameworks.optimizer_dicts import GROUP, settings_in, settings_of, state_keys_under
from shardkeep._frameworks.torch.deferrable import deferrable_in
from shardkeep._frameworks.torch.optimizer_saving import algorithm_of, expected_tensors
from shardkeep._frameworks.torch.optimizers import IMPLEMENTATION, SCALARS
from shardkeep.adapters import (
    Finish,
    FlatShard,
    InvalidError,
    Kind,
    LoadContext,
    SaveContext,
    Scope,
    escape,
    unescape,
)

from .flats import Flat, Slice

# Each slice of a flat tensor, and the name of its parameter's state.
Named = list[tuple[Slice, str]]


_MOMENTUM = "momentum_buffer"
_RECOMPUTED = "RMS"  # Adafactor works it out from its partition at each step, before it is used.


def _unsplit(flat: Flat, buffer: torch.Tensor) -> dict[int, torch.Tensor]:
    """Muon's momentum of each parameter that the partition touches, by the parameter's id."""
    touched = [own.parameter for own in flat.slices if own.count]
    parts = buffer.split([parameter.numel() for parameter in touched])
    return {id(p): part.view(p.shape) for p, part in zip(touched, parts, strict=True)}


def _save_unsplit(
    context: SaveContext, flat: Flat, buffer: Any, named: Named, scope: Scope
) -> None:
    whole = _unsplit(flat, buffer)
    for own, name in named:
        if own.count:
            part = whole[id(own.parameter)].view(-1).narrow(0, own.start, own.count)
            context.tensor(f"{name}/{_MOMENTUM}", FlatShard(part, own.shape, own.start), scope)


def _load_unsplit(context: LoadContext, flat: Flat, dtype: str, named: Named, scope: Scope) -> Any:
    size = sum(own.parameter.numel() for own in flat.slices if own.count)
    buffer = flat.master.new_zeros(size, dtype=getattr(torch, dtype))
    whole = _unsplit(flat, buffer)
    for own, name in named:
        if own.count:
            context.tensor(f"{name}/{_MOMENTUM}", whole[id(own.parameter)], scope)
    return buffer


def _is_layout(key: str) -> bool:
    """Whether a setting describes the job's layout, as the name of a group of experts does."""
    return key in ("name", "moe") or key.startswith("_ds_")


def _counts_in_python(inner: Any) -> bool:
    """Whether it counts steps in an int, for each parameter or for each group."""
    return type(inner).__module__.startswith(("deepspeed.ops.", "apex."))


def save_settings(
    context: SaveContext, group: dict[str, Any], names: Iterable[str], scope: Scope
) -> None:
    if places := [f"{name}/{GROUP}" for name in names]:
        context.value(places, settings_in(group), scope)


def save(context: SaveContext, inner: Any, flat: Flat, named: Named, scope: Scope) -> None:
    state = dict(inner.state.get(flat.master, {}))
    if state and "step" in inner.param_groups[flat.group]:  # Some count steps by group.
        state.setdefault("step", inner.param_groups[flat.group]["step"])
    if context.options.dry_run and not state:
        for number in range(expected_tensors(inner.param_groups[flat.group])):
            for own, name in named:
                context.preallocate(f"{name}/@expected{number}", own.of(flat.master), scope)
    deferrable = deferrable_in(context)
    for key, item in state.items():
        names = [f"{name}/{escape(key, name)}" for _, name in named]
        if not names or key == _RECOMPUTED:
            continue
        if not isinstance(item, torch.Tensor):
            context.value(names, item, scope)
        elif flat.has_unsplit_momentum and key == _MOMENTUM:
            _save_unsplit(context, flat, item, named, scope)
        elif item.shape == flat.master.shape and key != "step":
            for (own, _), name in zip(named, names, strict=True):
                context.tensor(name, own.of(item), scope)
            if deferrable:
                deferrable.add_optimizer(names)
        elif item.numel() == 1:  # Untied, since other layouts count for each parameter.
            copies = item.detach().reshape(1).cpu().repeat(len(names)).unbind()
            context.visit_all(names, copies, scope if key == "step" else Scope.COPIES)
        else:
            raise InvalidError(
                f"{names[0]!r} is not laid out as the master weights are, so "
                f"{type(inner).__name__} is not supported under DeepSpeed"
            )


def _scalar(inner: Any, flat: Flat, key: str, values: dict[str, Any]) -> Any:
    (first_name, first), *others = values.items()
    for name, value in others:
        if bool(value != first):
            raise InvalidError(
                f"{first_name!r} and {name!r} differ, but DeepSpeed has one for all of a group; "
                "put their parameters into different groups"
            )
    group = inner.param_groups[flat.group]
    if not algorithm_of(inner):
        return int(first) if key == "step" and _counts_in_python(inner) else first
    if key not in SCALARS:
        return first
    on_device = group.get("fused") or group.get("capturable")
    return torch.tensor(float(first), device=flat.master.device if on_device else "cpu")


def load(
    context: LoadContext, inner: Any, flat: Flat, named: Named, scope: Scope
) -> Callable[[], None]:
    stored = context.stored
    present = inner.state.get(flat.master, {})
    tensors: dict[str, torch.Tensor] = {}
    scalars: dict[str, dict[str, Finish]] = {}
    parts = {p: (own, name) for own, name in named for p in state_keys_under(context, name, scope)}
    for part, (example, owner) in parts.items():
        key, found = unescape(part), stored.find(f"{owner}/{part}")
        is_tensor = found is not None and found.kind is Kind.TENSOR
        if found and is_tensor and flat.has_unsplit_momentum and key == _MOMENTUM:
            tensors[key] = _load_unsplit(context, flat, found.dtype, named, scope)
        elif found and is_tensor and key not in SCALARS and (found.shape or not example.shape):
            item = present.get(key)
            fits = isinstance(item, torch.Tensor) and item.shape == flat.master.shape
            tensors[key] = item if fits else torch.zeros_like(flat.master, requires_grad=False)
            for own, name in named:
                context.tensor(f"{name}/{part}", own.of(tensors[key]), scope)
        else:
            names = [f"{name}/{part}" for _, name in named if stored.has(f"{name}/{part}")]
            own_scope = scope if key == "step" else Scope.COPIES
            scalars[key] = {x: context.build(x, own_scope, framework="torch") for x in names}
    groups = [f"{name}/{GROUP}" for _, name in named]
    for name in groups:
        context.request_value(name, scope)

    def finish() -> None:
        if not any(map(context.loaded_text, groups)) and not parts:
            return
        group = inner.param_groups[flat.group]
        settings = settings_of(context, groups)
        group.update(
            (key, value)
            for key, value in settings.items()
            if not _is_layout(key) and not (key in IMPLEMENTATION and key in group)
        )
        state: dict[str, Any] = dict(tensors)
        for key, finishes in scalars.items():
            state[key] = _scalar(inner, flat, key, {name: f() for name, f in finishes.items()})
        if "step" in state and "step" not in settings and _counts_in_python(inner):
            group["step"] = state["step"]
        inner.state.pop(flat.master, None)
        if state:
            inner.state[flat.master] = state

    return finish

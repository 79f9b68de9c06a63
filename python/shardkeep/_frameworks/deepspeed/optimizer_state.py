"""The inner optimizer's state for a flat tensor, as that of each of its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from shardkeep._base.errors import InvalidError
from shardkeep._base.names import escape, unescape
from shardkeep._core import Kind, Scope
from shardkeep._frameworks.optimizer_dicts import GROUP, settings_of, slots_under
from shardkeep._frameworks.torch.deferrable import steady_of
from shardkeep._frameworks.torch.optimizers import (
    IMPLEMENTATION,
    MEMBERS,
    SCALARS,
    algorithm_of,
    slots_to_come,
)

from .flats import Flat, Slice

if TYPE_CHECKING:
    from shardkeep._state.load_walk import Finish, Loader
    from shardkeep._state.save_walk import Saver

# Each slice of a flat tensor, and the name of its parameter's state.
Named = list[tuple[Slice, str]]


def _is_layout(key: str) -> bool:
    """DeepSpeed finds the process group of experts by their group's name."""
    return key in ("name", "moe") or key.startswith("_ds_")


def _counts_in_python(inner: Any) -> bool:
    """These have an int for the step, of each parameter or of each group."""
    return type(inner).__module__.startswith(("deepspeed.ops.", "apex."))


def save_settings(saver: Saver, group: dict[str, Any], names: Iterable[str], scope: Scope) -> None:
    settings = {key: value for key, value in group.items() if key not in MEMBERS}
    if places := [f"{name}/{GROUP}" for name in names]:
        saver.value(places, settings, scope)


def save(saver: Saver, inner: Any, flat: Flat, named: Named, scope: Scope) -> None:
    state = dict(inner.state.get(flat.master, {}))
    if state and "step" in inner.param_groups[flat.group]:  # Some count steps by group.
        state.setdefault("step", inner.param_groups[flat.group]["step"])
    if saver.builder.occasion.foresees and not state:
        for number in range(slots_to_come(inner.param_groups[flat.group])):
            for own, name in named:
                saver.builder.foresee(f"{name}/@slot{number}", own.of(flat.master), scope)
    steady = steady_of(saver.builder) if isinstance(inner, torch.optim.Optimizer) else None
    for key, slot in state.items():
        names = [f"{name}/{escape(key, name)}" for _, name in named]
        if not names:
            continue
        if not isinstance(slot, torch.Tensor):
            saver.value(names, slot, scope)
        elif slot.shape == flat.master.shape and key != "step":
            for (own, _), name in zip(named, names, strict=True):
                saver.builder.add_tensor(name, own.of(slot), scope)
            if steady:
                steady.add_optimizer(names)
        elif slot.numel() == 1:  # Apart, since each parameter counts its own steps elsewhere.
            copies = slot.detach().reshape(1).cpu().repeat(len(names)).unbind()
            saver.builder.add_if_tensors(names, copies, scope)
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


def load(loader: Loader, inner: Any, flat: Flat, named: Named, scope: Scope) -> Callable[[], None]:
    stored = loader.stored
    present = inner.state.get(flat.master, {})
    tensors: dict[str, torch.Tensor] = {}
    scalars: dict[str, dict[str, Finish]] = {}
    parts = {p: (own, name) for own, name in named for p in slots_under(loader, name, scope)}
    for part, (example, owner) in parts.items():
        key, found = unescape(part), stored.find(f"{owner}/{part}")
        is_tensor = found is not None and found.kind is Kind.TENSOR
        if found and is_tensor and key not in SCALARS and (found.shape or not example.shape):
            slot = present.get(key)
            fits = isinstance(slot, torch.Tensor) and slot.shape == flat.master.shape
            tensors[key] = slot if fits else torch.zeros_like(flat.master, requires_grad=False)
            for own, name in named:
                loader.builder.add_tensor(f"{name}/{part}", own.of(tensors[key]), scope)
        else:
            names = [f"{name}/{part}" for _, name in named if stored.has(f"{name}/{part}")]
            scalars[key] = {name: loader.adopt(name, scope, into="torch") for name in names}
    groups = [f"{name}/{GROUP}" for _, name in named]
    for name in groups:
        loader.ask_value(name, scope)

    def finish() -> None:
        if not any(stored_name in loader.texts for stored_name in groups) and not parts:
            return
        group = inner.param_groups[flat.group]
        settings = settings_of(loader, groups)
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

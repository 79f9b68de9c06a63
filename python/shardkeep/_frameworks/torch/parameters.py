"""The names of an optimizer's parameters, found among the tensors of the state."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardkeep._frameworks.common import entries_seen, model_of
from shardkeep.adapters import Context, InvalidError, Part, Scope, escape

from .completeness import optimized
from .flattening import innermost
from .modules import composites, models_seen
from .wrappers import WRAPPED, unwrapped


@dataclass(slots=True)
class Parameter:
    tensor: torch.Tensor
    names: list[str]  # Its names in the state: several if it is tied.
    label: str  # Its name below the optimizer's name.
    part: Part | None  # If it is sharded by hand.
    scope: Scope

    def wrap(self, state: Any) -> Any:
        """Shards optimizer state as its parameter is sharded by hand, if it has that shape."""
        if state is self.tensor and (is_lazy(state) or state.is_meta):
            return torch.empty(0, device="cpu")  # A dry run cannot tell its size yet.
        if self.part is not None and getattr(state, "shape", None) == self.tensor.shape:
            return self.part.with_local(state)
        return state


def _place(tensor: torch.Tensor) -> tuple[Any, ...]:
    local = innermost(tensor)
    if is_lazy(local) or local.is_meta:
        return (id(tensor),)
    return local.device, local.data_ptr(), local.dtype, tensor.shape, local.stride()


def _entries_for(context: Context, tensors: list[torch.Tensor]) -> list[list[Any]]:
    """For each tensor, the entries of the state that hold it."""
    by_id: dict[int, list[Any]] = {}
    entries = entries_seen(context) + context.shared(composites)
    for entry in entries:
        node = entry[1]
        by_id.setdefault(id(node.local if isinstance(node, Part) else node), []).append(entry)
    by_place: dict[tuple[Any, ...], list[Any]] = {}
    if any(id(tensor) not in by_id for tensor in tensors):  # The state has detached views of them.
        for entry in entries:
            node = entry[1].local if isinstance(entry[1], Part) else entry[1]
            if isinstance(node, torch.Tensor):
                by_place.setdefault(_place(node), []).append(entry)
    found = [by_id.get(id(tensor)) or by_place.get(_place(tensor), []) for tensor in tensors]
    if all(found):
        return found
    unlisted = _by_attribute(context)
    return [own or unlisted.get(id(x), []) for own, x in zip(found, tensors, strict=True)]


def _by_attribute(context: Context) -> dict[int, list[Any]]:
    """The models' parameters under their own names, which a state_dict hook may not have kept."""
    entries: dict[int, list[Any]] = {}
    for name, module, scope in context.shared(models_seen):
        for key, tensor in module.named_parameters(remove_duplicate=False):
            entry = f"{name}/{escape(unwrapped(module, key), name)}"
            entries.setdefault(id(tensor), []).append((entry, tensor, scope))
    return entries


def sole_model(groups: list[list[Parameter]]) -> str:
    """The key of the one model that has all of the parameters; empty if there is none."""
    models = {model_of(p.names[0]) for group in groups for p in group if p.names}
    return models.pop() if len(models) == 1 else ""


def named_groups(
    context: Context, name: str, optimizer: torch.optim.Optimizer
) -> list[list[Parameter]]:
    """Each group's parameters. Their labels have their model's key if there are several."""
    groups = [group["params"] for group in optimizer.param_groups]
    tensors = [tensor for group in groups for tensor in group]
    context.shared(optimized).append(tensors)
    found = _entries_for(context, tensors)
    given = [
        n for g in optimizer.param_groups for n in g.get("param_names", [None] * len(g["params"]))
    ]
    for position, (tensor, entries) in enumerate(zip(tensors, found, strict=True)):
        if not entries and given[position] is None:
            raise InvalidError(
                f"parameter {position} of {name!r}, of shape {list(tensor.shape)}, is nowhere in "
                "the state. Optimizer state is stored by parameter name, so put the model in the "
                "state too, and create the optimizer after the model is sharded or a parameter is "
                "replaced"
            )

    models = {tuple([entry[0].rpartition("/")[0] for entry in entries]) for entries in found}
    sets = [set(own) for own in models if own]
    shared = set.intersection(*sets) if sets else set()
    common = min(list(filter(context.is_model, shared)) or shared, default=None)
    parameters = []
    for tensor, entries, fallback in zip(tensors, found, given, strict=True):
        if not entries:
            plain = ".".join(part for part in fallback.split(".") if part not in WRAPPED)
            parameters.append(Parameter(tensor, [], escape(plain, name), None, Scope.SHARED))
            continue
        entry, node, scope = entries[0]
        names = [entry]
        if len(entries) > 1:
            entry, node, scope = next((e for e in entries if model_of(e[0]) == common), entries[0])
            names = [entry, *(e[0] for e in entries if e[0] != entry)]
        label = entry if common is None else entry.rpartition("/")[2]
        part = node if isinstance(node, Part) else None
        parameters.append(Parameter(tensor, names, label, part, scope))
    remaining = iter(parameters)
    return [[next(remaining) for _ in group] for group in groups]

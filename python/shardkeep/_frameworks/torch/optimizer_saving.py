"""Saves an optimizer by parameter name, and keeps the names from one save to the next."""

import itertools
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shardkeep._frameworks.optimizer_dicts import GROUP, empty_group, settings_in
from shardkeep.adapters import InvalidError, Part, SaveContext, Scope, escape

from .completeness import optimized
from .deferrable import deferrable_in
from .held_state import check_whole, refuse_blocks
from .modules import composites
from .parameters import Parameter, named_groups, sole_model
from .partitioned import view_of
from .subclass_state import announce, low_bit_in, save_uneven

_flat = itertools.chain.from_iterable


def extras_of(state_dict: dict[str, Any]) -> dict[str, Any]:
    """What a subclass keeps beside the state and groups."""
    extras = {k: v for k, v in state_dict.items() if k not in ("state", "param_groups")}
    if loose := {k: v for k, v in state_dict["state"].items() if not isinstance(k, int)}:
        extras["state"] = loose
    return extras


def algorithm_of(optimizer: torch.optim.Optimizer) -> str:
    """The name of the torch.optim class whose state it has; empty if it is of none."""
    builtin = [k for k in type(optimizer).__mro__ if k.__module__.startswith("torch.optim")]
    return builtin[-2].__name__.replace("AdamW", "Adam") if len(builtin) > 1 else ""


def expected_tensors(group: dict[str, Any]) -> int:
    """Guesses, from its settings, how many state tensors each parameter of a group will get."""
    pairs = any(key in group for key in ("betas", "etas", "rho"))
    return 2 * pairs + sum(bool(group.get(k)) for k in ("momentum", "alpha", "amsgrad", "centered"))


def checked_state_dict(name: str, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    state_dict = optimizer.state_dict()
    if not {"state", "param_groups"} <= state_dict.keys():
        raise InvalidError(
            f"{name!r} is a {type(optimizer).__name__}, whose state cannot be matched with its "
            "parameters; put the optimizer that it wraps into the state"
        )
    return state_dict


@dataclass
class _Names:
    """What an optimizer is stored under. It has none of its tensors."""

    name: str
    type_name: str
    # For each group, the names of its settings, and their scope.
    settings: list[tuple[list[str], Scope]] = field(default_factory=list)
    # The names of its state, and their positions among all of it. They are by scope and by key, so
    # that most neighbours are of one type.
    columns: dict[tuple[Scope, Any], tuple[list[str], list[int]]] = field(default_factory=dict)
    stepped: set[str] = field(default_factory=set)  # Those of its parameters and its state.

    def add_item(self, parameter: Parameter, key: Any, scope: Scope, position: int) -> None:
        prefix = f"{self.name}/{parameter.label}"
        names, positions = self.columns.setdefault((scope, key), ([], []))
        names.append(f"{prefix}/{escape(key, prefix)}")
        positions.append(position)
        self.stepped.add(names[-1])

    def add_to(
        self, context: SaveContext, groups: list[dict[str, Any]], items: list[Any], scope: Scope
    ) -> None:
        context.container(self.name, self.type_name, scope)
        for (names, own_scope), group in zip(self.settings, groups, strict=True):
            context.value(names, settings_in(group), own_scope)
        for (own_scope, _), (names, positions) in self.columns.items():
            context.visit_all(names, list(map(items.__getitem__, positions)), own_scope)
        if deferrable := deferrable_in(context):
            deferrable.add_optimizer(self.stepped)


class _Structure(NamedTuple):
    """All that the names of one of PyTorch's own optimizers follow from."""

    parameters: list[torch.Tensor]
    items: list[Any]  # Their state.
    facts: tuple[Any, ...]  # They keep no tensor alive.

    @classmethod
    def of(cls, context: SaveContext, optimizer: torch.optim.Optimizer) -> "_Structure | None":
        if (
            not type(optimizer).__module__.startswith("torch.optim")
            or "state_dict" in vars(optimizer)
            or optimizer._optimizer_state_dict_pre_hooks
            or optimizer._optimizer_state_dict_post_hooks
            or context.shared(composites)
            or any(isinstance(nodes[0], Part) for _, nodes, _ in context.tensors_seen())
        ):
            return None
        groups = [group["params"] for group in optimizer.param_groups]
        parameters = list(_flat(groups))
        by_id = dict(zip(map(id, optimizer.state), optimizer.state.values(), strict=True))
        ids = list(map(id, parameters))
        states = list(map(by_id.get, ids, itertools.repeat({})))
        facts = (
            type(optimizer),
            (list(map(len, groups)), ids, list(by_id)),
            (list(map(len, states)), list(_flat(states))),
            [
                (list(names), list(map(id, nodes)), own)
                for names, nodes, own in context.tensors_seen()
            ],
        )
        return cls(parameters, list(_flat(map(operator.methodcaller("values"), states))), facts)

    def explains(self, items: list[Any]) -> bool:
        """Whether the state has the parameters themselves, and `items` are their very state."""
        seen = set(_flat(ids for _, ids, _ in self.facts[-1]))
        is_same = list(map(id, items)) == list(map(id, self.items))
        return is_same and seen.issuperset(map(id, self.parameters))


def _preallocate(
    context: SaveContext, name: str, parameter: Parameter, group: dict[str, Any], scope: Scope
) -> None:
    for count in range(expected_tensors(group) if parameter.tensor.requires_grad else 0):
        place = f"{name}/{parameter.label}/@expected{count}"
        context.preallocate(place, parameter.wrap(parameter.tensor), scope)


def _save_afresh(
    context: SaveContext, name: str, optimizer: torch.optim.Optimizer, scope: Scope
) -> tuple[_Names, list[Any]] | None:
    """Returns its names and its state, unless it has more than those."""
    view = view_of(context, name, optimizer)
    state_dict = checked_state_dict(name, view.plain)
    groups = named_groups(context, name, view.plain)
    names = _Names(name, f"optimizer:{algorithm_of(view.plain)}:{sole_model(groups)}")
    check_whole(context, name, view.plain, state_dict)
    items: list[Any] = []
    low_bit = low_bit_in(view.plain)
    if low_bit is not None and context.options.dry_run and scope is not Scope.PER_RANK:
        if any(parameter.part for parameters in groups for parameter in parameters):
            refuse_blocks(name, low_bit, "sk.Shard")
        announce(context, name, low_bit)
    for number, (parameters, group) in enumerate(
        zip(groups, state_dict["param_groups"], strict=True)
    ):
        if not parameters:
            names.settings.append(([empty_group(name, number)], max(scope, Scope.BUFFER)))
            continue
        names.settings.append(([f"{name}/{p.label}/{GROUP}" for p in parameters], scope))
        for parameter, index in zip(parameters, group["params"], strict=True):
            own_scope = Scope.PER_RANK if parameter.scope is Scope.PER_RANK else scope
            names.stepped.update(parameter.names)
            own = state_dict["state"].get(index) or {}
            if own and low_bit is not None:
                own = save_uneven(context, f"{name}/{parameter.label}", low_bit, own)
            elif not own and context.options.dry_run and id(parameter.tensor) not in view.elsewhere:
                _preallocate(context, name, parameter, group, own_scope)
            for key, item in own.items():
                names.add_item(parameter, key, own_scope, len(items))
                is_whole = parameter.part is None or key == "step"
                items.append(item if is_whole else parameter.wrap(item))
    names.add_to(context, state_dict["param_groups"], items, scope)
    if extras := extras_of(state_dict):
        context.visit(f"{name}/@extra", extras, scope)
    return None if extras or view.plain is not optimizer else (names, items)


def save_optimizer(
    context: SaveContext, name: str, optimizer: torch.optim.Optimizer, scope: Scope
) -> None:
    """The rest of the state must have been seen."""
    key = _Names, name, scope
    structure = _Structure.of(context, optimizer) if context.options.remembers else None
    known = context.recall(key)
    if structure and known and known[0] == structure.facts:
        context.shared(optimized).append(structure.parameters)
        known[1].add_to(context, optimizer.param_groups, structure.items, scope)
        context.remember(key, known)
        return
    saved = _save_afresh(context, name, optimizer, scope)
    if saved and structure and structure.explains(saved[1]):
        context.remember(key, (structure.facts, saved[0]))

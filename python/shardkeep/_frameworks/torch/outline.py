"""A module's state_dict without its tensors, so that later saves need not ask for it again."""

import collections
import itertools
import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .wrappers import is_own_code

_Module = torch.nn.Module
_flat = itertools.chain.from_iterable
_HOOKS = ("_state_dict_hooks", "_state_dict_pre_hooks")
_tables = operator.itemgetter(
    "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", *_HOOKS
)
_TABLES = {dict, collections.OrderedDict, set}
_methods = operator.attrgetter("state_dict", "_save_to_state_dict", "get_extra_state")


class Structure(NamedTuple):
    """All that a state_dict follows from, unless the model has code of its own for that."""

    members: list[Any]  # The submodules, parameters and buffers, of which some may be None.
    facts: tuple[Any, ...]  # They keep nothing of the model alive.

    @classmethod
    def of(cls, modules: list[_Module]) -> "Structure | None":
        """None for a model that keeps them in another way, as a scripted one does."""
        attributes = list(map(vars, modules))
        try:
            tables = list(_flat(map(_tables, attributes)))
        except KeyError:
            return None
        if not _TABLES.issuperset(map(type, tables)):
            return None
        used = list(filter(None, tables))
        members = list(_flat(table.values() for table in used if type(table) is not set))
        kinds = list(map(type, modules))
        facts = (
            list(map(len, tables)),
            list(_flat(used)),
            list(map(id, members)),
            list(map(type, members)),
            kinds[0],
            list(map(_methods, dict.fromkeys(kinds))),
            any(map(operator.contains, attributes, itertools.repeat("state_dict"))),
        )
        return cls(members, facts)


def _has_plain_state_dict(modules: Iterable[_Module]) -> bool:
    return not any(
        type(module).get_extra_state is not _Module.get_extra_state
        or any(map(is_own_code, module._state_dict_pre_hooks.values()))
        for module in modules
    )


def positions_of(
    nodes: list[Any], modules: list[_Module], structure: Structure
) -> list[int] | None:
    """Where the values of a state_dict that has no survey are among the members, if all are."""
    places = {id(member): at for at, member in enumerate(structure.members)}
    if not (_has_plain_state_dict(modules) and all(id(node) in places for node in nodes)):
        return None
    return [places[id(node)] for node in nodes]

"""Notices an optimizer's state_dict that was taken once, before training, and is saved for ever."""

import itertools
from collections.abc import Iterator
from typing import Any

from shardkeep._base.errors import InvalidError

_MOST_ITEMS = 32  # That are looked at in each container.


def is_untrained_optimizer_dict(node: Any) -> bool:
    """Whether it is the state_dict of an optimizer that has no state yet."""
    state = node.get("state") if type(node) is dict and "param_groups" in node else None
    return type(state) is dict and not state


def _untrained_groups(node: Any, keys: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    if is_untrained_optimizer_dict(node):
        yield "/".join(map(str, keys)), node["param_groups"]
    elif isinstance(node, dict | list | tuple) and len(keys) < 2:
        items = node.items() if isinstance(node, dict) else enumerate(node)
        for key, item in itertools.islice(items, _MOST_ITEMS):
            yield from _untrained_groups(item, (*keys, key))


class StaleCheck:
    """Each call of state_dict makes a new list of groups, so the same list means an old call."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._groups: dict[str, Any] = {}

    def check(self, step: int, state: Any) -> None:
        groups = dict(_untrained_groups(state))
        for name, own in groups.items():
            if step != self._step and own is self._groups.get(name):
                raise InvalidError(
                    f"{name!r} is the same optimizer state_dict that step {self._step} had, with "
                    "no state, so it does not follow the training. Put the model, the optimizer "
                    "and the scheduler themselves into the state, not their state_dict()"
                )
        self._step, self._groups = step, groups

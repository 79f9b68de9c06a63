"""What the built-in adapters have in common."""

import itertools
import logging
from typing import Any

from shardkeep.adapters import Context, Scope

logger = logging.getLogger("shardkeep")


def model_of(name: str) -> str:
    return name.rpartition("/")[0]


def entries_seen(context: Context) -> list[tuple[str, Any, Scope]]:
    """Each tensor or shard of the state so far, with its name and scope."""
    found: list[tuple[str, Any, Scope]] = []
    for names, nodes, scope in context.tensors_seen():
        found += zip(names, nodes, itertools.repeat(scope))
    return found

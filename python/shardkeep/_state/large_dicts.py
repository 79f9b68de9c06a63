"""A dict of very many plain values is one value, since a name costs more than a small value.

Ranks may hold different keys of a dict, as they may of a small one. So it is stored for each rank
where they differ, and a job of another size gets the items of all.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from shardkeep._base.errors import InvalidError

from . import values

TYPE = "large dict"  # The type of such a dict's entry in the catalog.
MOST_NAMES = 1000


def _names_in(mapping: dict[Any, Any]) -> int:
    """Counts the names that it would take. A large dict within it takes one."""
    count = len(mapping)
    if count <= MOST_NAMES:
        for item in mapping.values():
            if isinstance(item, dict) and all(isinstance(key, str) for key in item):
                inner = _names_in(item)
                count += inner - 1 if 0 < inner <= MOST_NAMES else 0
    return count


def is_large(mapping: Mapping[Any, Any], *, inner: bool) -> bool:
    """Whether a plain dict would take too many names. With `inner`, each item takes one."""
    return (
        isinstance(mapping, dict) and (len(mapping) if inner else _names_in(mapping)) > MOST_NAMES
    )


def united(name: str, parts: Iterable[dict[Any, Any]]) -> dict[Any, Any]:
    """The first of the ranks' dicts, with the items of the others."""
    union, *others = parts
    for other in others:
        for key, item in other.items():
            place = f"{name}/{key}"
            if key not in union:
                union[key] = item
            elif isinstance(item, dict) and isinstance(union[key], dict):
                united(place, (union[key], item))
            elif values.encode(place, item) != values.encode(place, union[key]):
                raise InvalidError(
                    f"{place!r} differs among the ranks that saved it. Load it on as many ranks, "
                    "or read every rank's with sk.open"
                )
    return union

"""Names: a state's keys, joined with "/"."""

import re
from collections.abc import Collection
from typing import Any

from .errors import InvalidError

_ESCAPED = re.compile("%(2F|25|40)")
_INTEGER = re.compile("0|-?[1-9][0-9]*")


def escape(key: Any, parent: str) -> str:
    """Returns a key as a part of a name. A leading "@" is kept for names that adapters make up.

    Args:
        key: A str or an int.
        parent: The name of the key's container, for the error message.

    Raises:
        InvalidError: If `key` is of another type.

    Examples:
        >>> sk.adapters.escape("a/b", "model")
        'a%2Fb'
    """
    if isinstance(key, str):
        part = key.replace("%", "%25").replace("/", "%2F") if "/" in key or "%" in key else key
        return "%40" + part[1:] if part[:1] == "@" else part
    if type(key) is int:
        return str(key)
    raise InvalidError(
        f"{parent or 'the state'!r} has the key {key!r}. The keys of the state, and of any dict "
        "in it that holds tensors, must be str or int"
    )


def names_under(prefix: str, keys: Collection[Any]) -> list[str]:
    """Returns the names of a dict's items. It is fast for many keys.

    Args:
        prefix: The dict's name, followed by "/".
        keys: The dict's keys.

    Examples:
        >>> sk.adapters.names_under("model/", ["weight", 0])
        ['model/weight', 'model/0']
    """
    if set(map(type, keys)) <= {str}:
        joined = "".join(keys)
        if not any(mark in joined for mark in "/%@"):
            return [prefix + key for key in keys] if prefix else list(keys)
    return [prefix + escape(key, prefix[:-1]) for key in keys]


def unescape(part: str) -> str:
    """Returns the key that `escape` has turned into `part`, as a str.

    Examples:
        >>> sk.adapters.unescape("a%2Fb")
        'a/b'
    """
    return _ESCAPED.sub(lambda match: chr(int(match[1], 16)), part)


def is_integer(part: str) -> bool:
    return _INTEGER.fullmatch(part) is not None

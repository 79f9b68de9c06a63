"""The members of enums, which go by their names."""

import enum
import functools
import operator
from typing import Any


class UnknownMember:
    """A stored member whose enum the program does not have under that name."""

    def __init__(self, record: str, name: str | None, value: Any) -> None:
        self.record, self.name, self.value = record, name, value


def member_of(kind: type[enum.Enum], name: str | None, value: Any) -> enum.Enum | None:
    if name is not None and name in kind.__members__:
        return kind.__members__[name]
    if not issubclass(kind, enum.Flag) or not isinstance(value, int) or not kind.__members__:
        return None
    flags: list[Any] = list(kind.__members__.values())
    parts = [flag for flag in flags if flag.value & value == flag.value]
    parts += [value] * issubclass(kind, int)  # An IntFlag may have bits with no name.
    joined: enum.Enum = functools.reduce(operator.or_, parts, flags[0] ^ flags[0])
    return joined if joined.value == value else None

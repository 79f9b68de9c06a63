"""Checks of what users pass, so that a mistake gets a message that names it."""

import numbers
import operator
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from shardkeep import _core

from .errors import InvalidError

PathLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

DEFAULT_TIMEOUT = 600.0
DEFAULT_MEMORY = "128MiB"


def refuse_url(what: str, path: Any) -> None:
    if isinstance(path, str | bytes) and _core.is_url(os.fsencode(path)):
        raise InvalidError(
            f"{what} must be on a file system, not a URL. Only the Checkpointer, save, load, open, "
            "the storage classes for DCP and the program take URLs"
        )


def path_of(path: PathLike, what: str) -> bytes:
    place = place_of(path)
    refuse_url(what, place)
    return place


def place_of(path: PathLike) -> bytes:
    """A URL, or an absolute path, so that a later change of directory does not move a run."""
    try:
        encoded = os.fsencode(path)
    except (TypeError, UnicodeError):
        raise InvalidError(f"expected a path, not {type(path).__name__}") from None
    if not encoded or b"\0" in encoded:
        raise InvalidError(f"{path!r} is not a path")
    if _core.is_url(encoded):
        return _core.normal_url(encoded)
    if re.match(rb"(s3|gs|az|abfs|hdfs):/", encoded):
        raise InvalidError("a Path drops one slash of a URL's '://'; give the URL as a str")
    encoded = os.path.expanduser(encoded)
    return encoded if os.path.isabs(encoded) else os.path.join(os.getcwdb(), encoded)


def whole_number(what: str, value: Any, least: int | None = None, most: int = 2**63 - 1) -> int:
    """`value` as an int. A numpy or 0-d torch integer will do."""
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or abs(number) > most or (least is not None and number < least):
        bound = "" if least is None else f" of at least {least}"
        raise InvalidError(f"{what} must be a whole number{bound}, not {value!r:.80}")
    return number


def seconds(timeout: Any, what: str = "timeout", *, may_be_zero: bool = False) -> float:
    """A span of time. Infinity becomes a year, which every clock can add to the present."""
    if hasattr(timeout, "total_seconds"):
        timeout = timeout.total_seconds()
    number = float(timeout) if isinstance(timeout, numbers.Real) else -1.0
    if not (number > 0 or (number == 0 and may_be_zero)):
        kind = "a number of seconds" if may_be_zero else "a positive number of seconds"
        raise InvalidError(f"{what} must be {kind}, not {timeout!r}")
    return min(number, 365 * 86400.0)


def share_or_none(what: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < 1):
        raise InvalidError(
            f"{what} must be a share between 0 and 1, such as 0.01 for 1%, not {value!r:.80}"
        )
    return None if value is None else float(value)


def count_or_none(what: str, value: Any, most: int = 2**63 - 1) -> int | None:
    return None if value is None else whole_number(what, value, 1, most)


def thread_count(threads: int | None) -> int:
    """The core takes 0 for this rank's share of the machine."""
    return 0 if threads is None else whole_number("threads", threads, 1, 4096)


def memory_bound(max_memory: int | str) -> int:
    """A number of bytes, or a text such as "256MiB"."""
    size = _core.parse_bytes(max_memory) if isinstance(max_memory, str) else max_memory
    return whole_number("max_memory, in bytes,", size, 2 << 20)


def rate_or_zero(rate: int | str | None) -> int:
    """Bytes in a second, or a text such as "200MB" or "200MB/s". The core takes 0 for no cap."""
    if isinstance(rate, str):
        rate = _core.parse_bytes(rate.strip().removesuffix("/s"))
    elif isinstance(rate, float) and rate.is_integer():
        rate = int(rate)
    return 0 if rate is None else whole_number("max_write_rate, in bytes a second,", rate, 10**6)


def _is_text(text: Any) -> bool:
    """The core takes UTF-8, which has no lone surrogates."""
    return isinstance(text, str) and re.search("[\ud800-\udfff]", text) is None


def globs(only: Any, what: str = "only") -> list[str]:
    """Empty for all names."""
    found = list(only) if isinstance(only, Iterable) and not isinstance(only, str) else [only]
    if only is not None and not (found and all(map(_is_text, found))):
        raise InvalidError(
            f"{what} must be a glob such as '*.weight', or a list of them, not {only!r}"
        )
    return [] if only is None else found


def copy_choices(copies: Any) -> list[tuple[str, int]]:
    """Globs, each with the number of the copy to take where the ranks' copies differ."""
    if copies is None:
        return []
    pairs = list(copies.items()) if isinstance(copies, Mapping) else [("*", copies)]
    if not all(isinstance(glob, str) for glob, _ in pairs):
        raise InvalidError(
            f"copies must be a number or a dict such as {{'*.bias': 0}}, not {copies!r}"
        )
    return [(glob, whole_number("copies", number, 0, 2**31 - 1)) for glob, number in pairs]


def renames(rename: Any) -> list[tuple[str, str]]:
    pairs: list[Any] = list(rename.items()) if isinstance(rename, Mapping) else [(rename, None)]
    if rename is not None and not all(_is_text(text) for pair in pairs for text in pair):
        raise InvalidError(f"rename must be a dict such as {{'ema': 'model'}}, not {rename!r}")
    return [] if rename is None else pairs

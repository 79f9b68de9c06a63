"""Tells Megatron's classes by name, since their modules move between releases."""

import functools
from typing import Any

from shardkeep.adapters import InvalidError


class UnsupportedError(InvalidError):
    """A model or an optimizer keeps its state in a way that cannot be described."""


@functools.cache
def _bases(kind: type) -> frozenset[str]:
    # In a class of classes, `__module__` may be a descriptor.
    return frozenset(k.__name__ for k in kind.__mro__ if str(k.__module__).startswith("megatron."))


def is_a(kind: Any, *names: str) -> bool:
    """Whether the class `kind` derives from one of Megatron's with any of these names."""
    return not _bases(kind).isdisjoint(names)


def unwrapped(chunk: Any) -> Any:
    """The model within the wrappers for data parallelism and for 16-bit floats."""
    while is_a(type(chunk), "_BaseDataParallel", "Float16Module"):
        chunk = chunk.module
    return chunk

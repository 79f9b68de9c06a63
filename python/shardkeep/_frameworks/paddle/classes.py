"""Paddle's classes by name, since their modules move between releases."""

import functools
from collections.abc import Callable


def _class_names(kind: type) -> frozenset[str]:
    """The names of its bases that are Paddle's own."""
    return frozenset(k.__name__ for k in kind.__mro__ if str(k.__module__).startswith("paddle."))


class_names: Callable[[type], frozenset[str]] = functools.cache(_class_names)

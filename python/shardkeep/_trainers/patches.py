"""Adds the hooks that a trainer lacks, as for a restore, or for a complete batch or epoch."""

import functools
from collections.abc import Callable
from typing import Any


class Patches:
    """Methods of single objects that are replaced for one call of the Trainer."""

    def __init__(self) -> None:
        self._replaced: list[tuple[Any, str, Any]] = []

    def around(self, holder: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method, and then its arguments."""
        self._replaced.append((holder, name, vars(holder).get(name)))
        setattr(holder, name, functools.partial(wrapper, getattr(holder, name)))

    def after(self, holder: Any, name: str, work: Callable[[], object]) -> None:
        def wrapper(method: Callable[..., None], *arguments: Any) -> None:
            method(*arguments)
            work()

        self.around(holder, name, wrapper)

    def undo(self) -> None:
        while self._replaced:
            holder, name, own = self._replaced.pop()
            if own is None:
                delattr(holder, name)
            else:
                setattr(holder, name, own)

"""The callbacks through which the core reaches a state during one operation."""

from __future__ import annotations

import gc
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from shardkeep import _core
from shardkeep._base.errors import DamagedError, Error, InvalidError, as_error
from shardkeep._distributed.ranks import Ranks
from shardkeep._state.builder import Occasion
from shardkeep._state.load_walk import Loader
from shardkeep._state.preallocate import Forecaster
from shardkeep._state.save_walk import Saver

from .overlap import Copy
from .placement import Station

T = TypeVar("T")


class Call:
    """Keeps a state's memory alive, and turns any failure of the program's code into an Error.

    The core shares an Error with the other ranks, so that none is left waiting. As a context
    manager, it puts the original exception back as the cause on the rank where it happened.
    """

    def __init__(
        self,
        state: Any,
        ranks: Ranks,
        occasion: Occasion,
        problem: Error | None = None,
        station: Station | None = None,
    ) -> None:
        self._state = state
        self._ranks = ranks
        self._occasion = occasion
        self._problem = problem
        self._station = station
        self._described: _core.State | None = None
        self._saver: Saver | None = None
        self._loader: Loader | None = None
        self._cause: BaseException | None = None
        self._collects = False

    def __enter__(self) -> Call:
        # A state's description is many objects that soon go again. They would set off a full
        # collection, which with a framework loaded takes longer than the whole save.
        self._collects = gc.isenabled()
        gc.disable()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, Error) and self._cause is not None:
            error.__cause__ = self._cause
        self._saver = self._loader = self._cause = self._described = None
        if self._collects:
            gc.enable()

    def describe(self) -> _core.State:
        if self._problem is not None:
            self._cause = self._problem.__cause__
            raise self._problem
        saver = self._saver = Saver(self._ranks, self._occasion)
        state = self._guarded("reading the state", lambda: saver.describe(self._state))
        self._described = self._station.place(state) if self._station else state
        return self._described

    def foresee(self, occasion: Occasion) -> _core.State:
        saver = self._saver = Forecaster(self._ranks, occasion._replace(foresees=True))
        state = self._guarded("reading the state", lambda: saver.describe(self._state))
        self._described = self._station.place(state, checks=False) if self._station else state
        return self._described

    def describe_for(self, copy: Copy) -> _core.State:
        state = self.describe()
        assert self._saver is not None
        copy.begin((self._saver.builder, state), self._saver.builder.watch)
        return state

    def request(self, checkpoint: _core.Checkpoint) -> tuple[_core.State, list[str]]:
        loader = self._loader = Loader(checkpoint, self._ranks, self._occasion)
        return self._guarded("reading the state", lambda: loader.request(self._state))

    def accept(self, values: list[tuple[str, str]]) -> None:
        loader = self._loader
        assert loader is not None
        self._guarded("putting the values into the state", lambda: loader.accept(values))

    def conclude(self) -> None:
        """For when a load has succeeded on all ranks."""
        for work in self._loader.afterwards if self._loader else ():
            self._guarded("putting the values into the state", work)

    def _guarded(self, doing: str, work: Callable[[], T]) -> T:
        try:
            return work()
        except DamagedError as error:
            # A restore sets a damaged step aside, and the program may have read another checkpoint.
            if self._loader is not None and error is self._loader.damage:
                raise
            self._cause = error
            raise as_error(doing, error) from error
        except Error:
            raise
        except RecursionError:
            raise InvalidError("the state contains itself, or is nested too deeply") from None
        except Exception as error:
            self._cause = error
            raise as_error(doing, error) from error

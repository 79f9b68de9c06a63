"""The callbacks through which the core reaches a state during one operation."""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from shardkeep import _core
from shardkeep._base.errors import DamagedError, Error, InvalidError, as_error
from shardkeep._protocols.contexts import CallOptions
from shardkeep._protocols.groups import ProcessGroup
from shardkeep._state.load_walk import LoadWalk, Request
from shardkeep._state.save_walk import SaveWalk

from .overlap import Copying
from .placement import Placement

T = TypeVar("T")


class StateCallbacks:
    """Keeps a state's memory alive, and turns any failure of the program's code into an Error.

    The core shares an Error with the other ranks, so that none is left waiting. As a context
    manager, it puts the original exception back as the cause on the rank where it happened.
    """

    def __init__(
        self,
        state: Any,
        ranks: ProcessGroup,
        options: CallOptions,
        problem: Error | None = None,
        placement: Placement | None = None,
        memos: dict[Hashable, Any] | None = None,
    ) -> None:
        self._memos = memos
        self._state = state
        self._ranks = ranks
        self._options = options
        self._problem = problem
        self._placement = placement
        self._described: _core.State | None = None
        self._saver: SaveWalk | None = None
        self._loader: LoadWalk | None = None
        self._cause: BaseException | None = None
        self._collects = False

    def __enter__(self) -> StateCallbacks:
        # A state's description is many objects that soon go again. They would set off a full
        # collection, which with a framework loaded takes longer than the whole save.
        self._collects = gc.isenabled()
        gc.disable()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Error) and self._cause is not None:
            error.__cause__ = self._cause
        self._take_back()
        if self._loader is not None:
            self._loader.release()
        self._saver = self._loader = self._cause = self._described = None
        if self._collects:
            gc.enable()

    def describe(self) -> _core.State:
        if self._problem is not None:
            self._cause = self._problem.__cause__
            raise self._problem
        return self._describe(self._options)

    def dry_run(self, options: CallOptions) -> _core.State:
        """Describes the state as a later save with `options` will, to check and measure it."""
        if self._loader is not None:
            self._loader.release()
        return self._describe(options._replace(dry_run=True))

    def _describe(self, options: CallOptions) -> _core.State:
        saver = self._saver = SaveWalk(self._ranks, options, self._memos)
        state = self._guarded("reading the state", lambda: saver.describe(self._state))
        if self._placement:
            state = self._placement.place(state, checks=not options.dry_run)
        self._described = state
        return state

    def describe_for(self, copying: Copying) -> _core.State:
        state = self.describe()
        assert self._saver is not None
        copying.kept = self._saver, state
        copying.save.begin(self._saver.watches)
        return state

    def request(self, checkpoint: _core.Checkpoint) -> Request:
        self._take_back()  # A restore goes on from a damaged step to the one before.
        loader = self._loader = LoadWalk(checkpoint, self._ranks, self._options)
        return self._guarded("reading the state", lambda: loader.request(self._state))

    def accept(self, values: list[tuple[str, str]]) -> None:
        loader = self._loader
        assert loader is not None
        self._guarded("putting the values into the state", lambda: loader.accept(values))

    def conclude(self) -> None:
        """Runs what the handlers have left until the load has succeeded on all ranks."""
        if self._loader is None:
            return
        self._loader.after_failure.clear()
        for work in self._loader.after_success:
            self._guarded("putting the values into the state", work)

    def _take_back(self) -> None:
        while self._loader and self._loader.after_failure:
            self._loader.after_failure.pop()()

    def _guarded(self, doing: str, work: Callable[[], T]) -> T:
        try:
            return work()
        except DamagedError as error:
            # A restore quarantines a damaged step, but the program's own code may have read
            # another checkpoint.
            if self._loader is not None and error is self._loader.stored.damage:
                raise
            self._cause = error
            raise as_error(doing, error) from error
        except Error:
            raise
        except RecursionError:
            raise InvalidError(
                "the state contains itself, or is nested too deeply; or a to_state of sk.register "
                "returns an object of its own class"
            ) from None
        except Exception as error:
            self._cause = error
            raise as_error(doing, error) from error

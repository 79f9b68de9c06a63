"""The snapshots that are being copied while training goes on, and the waits for them."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from shardkeep import _core
from shardkeep._base.errors import logger
from shardkeep._base.waiting import polls
from shardkeep._protocols import registry

_NOTICEABLE_BYTES = 16 << 20
_LONGEST_OPERATION = 5.0  # The most seconds to wait for a write to a tensor to end.


class OverlappedSave:
    """One save with overlap=True, from the side of the thread that trains."""

    def __init__(self, core: _core.Checkpointer, step: int) -> None:
        self.core, self.step = core, step
        self.saved: _core.Saved | None = None
        self._watches: Sequence[Callable[[], str | None]] = ()
        self._thread = threading.get_ident()
        self._is_awaited = threading.Event()

    def changed(self) -> str | None:
        """The name of a deferrable tensor that has been written since the save."""
        return next((name for watch in self._watches if (name := watch()) is not None), None)

    def begin(self, watches: Sequence[Callable[[], str | None]]) -> None:
        """Makes optimizers wait from now on, so that no interrupt leaves a copy unguarded.

        There are `watches` if the state has deferrable tensors.
        """
        self._watches = watches
        _copying.pop(self.core, None)
        if watches:
            _copying[self.core] = self
            prepare()

    def accept(self, saved: _core.Saved) -> None:
        self.saved = saved
        if self.core not in _copying and saved.bytes > _NOTICEABLE_BYTES:
            _warn_once(
                "overlap=True has no effect, as the state has no model that is being trained, in a "
                "framework that supports it. Put the model and its optimizer into the state, not "
                "their state_dict"
            )
        if not saved.overlaps:
            _copying.pop(self.core, None)

    def _position(self) -> tuple[int, int] | None:
        frame = sys._current_frames().get(self._thread)
        return None if frame is None else (id(frame), frame.f_lasti)

    def changed_by_the_end(self) -> str | None:
        """Returns `changed()`. The core calls it, on its own thread, once the bytes are copied.

        A write is counted only when it is over, so the training thread's operation must end first.
        """
        start = self._position()
        for _ in polls(_LONGEST_OPERATION):
            has_ended = self._is_awaited.is_set() or start is None or self._position() != start
            if (name := self.changed()) is not None or has_ended:
                break
        return name

    def pause(self) -> None:
        """Notes that the training thread is about to wait for the core, and writes nothing."""
        if threading.get_ident() == self._thread:
            self._is_awaited.set()

    def end(self) -> None:
        self.pause()
        self.core.await_snapshot()
        if _copying.get(self.core) is self:
            _copying.pop(self.core, None)


class Copying:
    """What the core holds while it copies. So its thread lets go of the state, and not training."""

    def __init__(self, core: _core.Checkpointer, step: int) -> None:
        self.save = OverlappedSave(core, step)
        self.kept: object = None

    def __call__(self) -> str | None:
        return self.save.changed_by_the_end()


# The last save of each Checkpointer, until it has been awaited.
_copying: dict[_core.Checkpointer, OverlappedSave] = {}
_told: set[str] = set()
os.register_at_fork(after_in_child=_copying.clear)


def prepare() -> None:
    """Makes the optimizers of every framework wait for the copies before each step."""
    for framework in registry.frameworks().values():
        framework.before_each_step(_before_a_step, _is_any_copying)


def pause(core: _core.Checkpointer) -> None:
    if copy := _copying.get(core):
        copy.pause()


def end(core: _core.Checkpointer, saved: _core.Saved | None = None) -> None:
    """Waits for the copy of the last save. With `saved`, it waits only for that save."""
    if (copy := _copying.get(core)) and saved in (None, copy.saved):
        copy.end()


def forget(core: _core.Checkpointer) -> None:
    pause(core)
    _copying.pop(core, None)


def end_all() -> None:
    for copy in list(_copying.values()):
        copy.end()


def _warn_once(message: str, *arguments: Any) -> None:
    if message not in _told:
        _told.add(message)
        logger.warning(message, *arguments)


def _is_any_copying() -> bool:
    return bool(_copying)


def _before_a_step() -> None:
    for copy in list(_copying.values()):
        copy.end()
        # Whether such a write comes before or after the end of the copy is chance.
        if (name := copy.changed()) is not None:
            _warn_once(
                "%r was changed between the save of step %d and the optimizer's step. With "
                "overlap=True that fails each snapshot which is still being copied; call "
                "wait_for_snapshot() before such a write",
                name,
                copy.step,
            )

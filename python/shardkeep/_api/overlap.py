"""The snapshots that are being copied while training goes on, and the waits for them."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from shardkeep import _core
from shardkeep._base.errors import logger
from shardkeep._base.waiting import polls

_NOTICEABLE_BYTES = 16 << 20
_LONGEST_OPERATION = 5.0  # Seconds, of one that writes to a tensor.


class Copy:
    """One save with overlap=True, from the side of the thread that trains."""

    def __init__(self, core: _core.Checkpointer, step: int) -> None:
        self.core, self.step = core, step
        self.saved: _core.Saved | None = None
        self.changed: Callable[[], str | None] = lambda: None  # Names a tensor that was written.
        self._kept: object = None
        self._thread = threading.get_ident()
        self._is_awaited = threading.Event()

    def begin(self, kept: object, changed: Callable[[], str | None] | None) -> None:
        """Once the state is described, so that no interrupt can leave a copy with nobody waiting.

        `kept` keeps the state alive. There is `changed` if that has steady tensors.
        """
        self._kept = kept
        _copying.pop(self.core, None)
        if changed is not None:
            self.changed = changed
            _copying[self.core] = self
            prepare()

    def accept(self, saved: _core.Saved) -> None:
        self.saved = saved
        if self.core not in _copying and saved.bytes > _NOTICEABLE_BYTES:
            _warn_once(
                "overlap=True has no effect, as the state has no PyTorch model that is being "
                "trained. Put the model and its optimizer into the state, not their state_dict"
            )
        if not saved.overlaps:
            _copying.pop(self.core, None)

    def _position(self) -> tuple[int, int] | None:
        frame = sys._current_frames().get(self._thread)
        return None if frame is None else (id(frame), frame.f_lasti)

    def __call__(self) -> str | None:
        """For the core, on its own thread, once the bytes are copied: the name of a tensor that
        has changed. A write is counted only when it is over, so the operation that training is in
        has to end first."""
        start = self._position()
        for _ in polls(_LONGEST_OPERATION):
            has_ended = self._is_awaited.is_set() or start is None or self._position() != start
            if (name := self.changed()) is not None or has_ended:
                break
        return name

    def pause(self) -> None:
        """For when the calling thread is about to wait for the core."""
        if threading.get_ident() == self._thread:
            self._is_awaited.set()

    def end(self) -> None:
        self.pause()
        self.core.await_snapshot()
        if _copying.get(self.core) is self:
            _copying.pop(self.core, None)


_copying: dict[_core.Checkpointer, Copy] = {}  # The last of each Checkpointer, until it is awaited.
_told: set[str] = set()
os.register_at_fork(after_in_child=_copying.clear)


def prepare() -> None:
    """Has optimizers wait for the copies."""
    if "torch" in sys.modules:
        from shardkeep._frameworks.torch import deferrable

        deferrable.call_before_each_step(_before_a_step, _is_any_copying)


def pause(core: _core.Checkpointer) -> None:
    if copy := _copying.get(core):
        copy.pause()


def end(core: _core.Checkpointer, saved: _core.Saved | None = None) -> None:
    """Waits for its copy; with `saved`, only if it is that one."""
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

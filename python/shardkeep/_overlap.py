"""The snapshots that are being copied while training goes on, and the waits for them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import TypeAlias

from . import _core
from ._errors import logger

_Watch: TypeAlias = Callable[[], str | None]
_NOTICEABLE_BYTES = 16 << 20

# For each Checkpointer that may be copying: its last save, and what tells of writes.
_copying: dict[_core.Checkpointer, tuple[_core.Saved, _Watch]] = {}
_told: set[str] = set()
os.register_at_fork(after_in_child=_copying.clear)


def prepare() -> None:
    """Has optimizers wait for the copies."""
    if "torch" in sys.modules:
        from ._torch import steady

        steady.call_before_each_step(_before_a_step)


def follow(core: _core.Checkpointer, saved: _core.Saved, watch: _Watch | None) -> None:
    """After each save with overlap=True. There is a `watch` if the state has steady tensors."""
    forget(core)
    if watch is not None and saved.overlaps:
        _copying[core] = saved, watch
        prepare()
    elif watch is None and saved.bytes > _NOTICEABLE_BYTES:
        _warn_once(
            "overlap=True has no effect, as the state has no PyTorch model that is being trained. "
            "Put the model and its optimizer into the state themselves, not their state_dict"
        )


def end(core: _core.Checkpointer, saved: _core.Saved | None = None) -> None:
    """Waits for its copy, if that is of `saved` or there is no such."""
    copy = _copying.get(core)
    if copy is not None and saved in (None, copy[0]):
        core.await_snapshot(copy[0])
        forget(core)


def forget(core: _core.Checkpointer) -> None:
    _copying.pop(core, None)


def end_all() -> None:
    for core in list(_copying):
        end(core)


def _warn_once(message: str, *arguments: object) -> None:
    if message not in _told:
        _told.add(message)
        logger.warning(message, *arguments)


def _before_a_step() -> None:
    for core, (saved, watch) in list(_copying.items()):
        end(core, saved)
        # Whether such a write comes before or after the end of the copy is chance.
        if (name := watch()) is not None:
            _warn_once(
                "%r was changed between the save of step %d and the optimizer's step. With "
                "overlap=True that fails each snapshot which is still being copied; call "
                "wait_for_snapshot() before such a write",
                name,
                saved.step,
            )

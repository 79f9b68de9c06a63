"""Tells whether the run in a trainer's folder is the one that a script means to go on with."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardkeep._base.errors import InvalidError
from shardkeep.adapters import Handler, LoadContext, Mode, Scope, register_handler

from .rank_local import Local

_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


@dataclass
class Intent:
    """In a state that is restored, it checks what `record` has saved, before any tensor changes.

    Without Shardkeep, a trainer starts anew where it was not asked to resume.
    """

    folder: Path
    way_in: str  # The argument that asks for a resume.
    resume: bool | None  # None leaves it to what the folder has.
    origin: str | None  # The checkpoint elsewhere that the script names, or the run began with.
    settings: dict[str, Any]  # If one of these has changed, the script may well mean a new run.
    limits: tuple[Any, ...]  # On the length of the run.
    prepare: Callable[[Any], None] | None = None  # Gets the record's `own`.

    def record(self, step: int, *, is_over: bool, own: Any = None) -> Local:
        known = {"step": step, "origin": self.origin, "settings": self.settings, "own": own}
        return Local(known | {"ended_at": self.limits if is_over else None})

    def check(self, record: dict[str, Any]) -> None:
        if why := self._doubt(record):
            raise InvalidError(
                f"{str(self.folder)!r} has a run at step {record['step']}, {why}. Pass "
                f"{self.way_in} to take it up; for a new run, use another folder or delete that one"
            )
        self.origin = record["origin"]
        if self.prepare:
            self.prepare(record["own"])

    def _doubt(self, record: dict[str, Any]) -> str:
        if self.resume is False:
            return "but the script asks not to resume"
        if self.origin not in (None, record["origin"]):
            return f"which did not begin with {self.origin!r}"
        if self.resume:
            return ""
        saved = record["settings"].items()
        if changed := [f"{k}={v!r}" for k, v in saved if self.settings.get(k, v) != v]:
            return f"with other settings ({', '.join(changed)})"
        was_restarted = any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS)
        return (
            "which is finished" if record["ended_at"] == self.limits and not was_restarted else ""
        )


class _Handler(Handler):
    def load(self, context: LoadContext, name: str, node: Intent, scope: Scope, mode: Mode) -> None:
        context.request_value(name, Scope.BUFFER)
        if context.stored.find(name):
            node.check(context.stored.value(name))


register_handler(Intent, _Handler())

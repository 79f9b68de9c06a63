"""What a script asks to resume, and whether the run in its folder is the one that it means."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardkeep import InvalidError
from shardkeep.adapters import Handler, LoadContext, Mode, Scope, register_handler

from .fingerprint import has_same_base, has_same_frozen
from .folders import step_in

_RESTART_COUNTS = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")


@dataclass(frozen=True)
class ResumeRequest:
    """The meaning of `resume_from_checkpoint` or `ckpt_path`."""

    resume: bool | None = None  # None resumes the run if it looks like this script's.
    step: int | None = None  # A step of the run to roll back to.
    source: Path | None = None  # The checkpoint that a new run begins with.
    trainer_loads_source: bool = False  # The source is in the trainer's own format.
    names_source: bool = False  # The script has named the source, which was not just found.
    needs_checkpoint: bool = False  # To find neither a run nor a source is an error.

    @classmethod
    def for_path(cls, path: Path, run: Path, *, trainer_loads: bool) -> ResumeRequest:
        """The request of a script that names `run`, one of its steps, or another checkpoint."""
        if path == run or (step_in(run, path) is not None):
            return cls(True, step_in(run, path))
        return cls(True, source=path, trainer_loads_source=trainer_loads, names_source=True)


@dataclass
class ResumeGuard:
    """Refuses to resume a run that the script may not mean.

    Without Shardkeep a trainer starts anew unless it is asked to resume, so a script that reuses a
    folder may expect that. Each step stores a `record`. A guard in the state that is restored
    checks the stored record before any tensor changes.
    """

    folder: Path
    request: ResumeRequest
    resume_argument: str  # What the script passes to insist on a resume.
    settings: dict[str, Any]  # If one of these has changed, the script may mean a new run.
    limits: tuple[Any, ...]  # On the run's length. With other limits, a finished run goes on.
    rebuild: Callable[[Any], None] | None = None  # Gets the record's `structure` before the load.
    origin: str | None = None  # The checkpoint that the run began with.
    base_path: str | None = None  # Where the pretrained model is from. It may be moved.
    is_pretrained: bool = False  # Otherwise its weights may be random, under the same path.
    compares_weights: bool = True  # It need not, if the script always says whether to resume.
    fingerprint: dict[str, Any] | None = None  # Of the weights, as the script has made them.

    def record(self, step: int, *, is_finished: bool, structure: Any = None) -> dict[str, Any]:
        return {
            "step": step,
            "origin": self.origin,
            "settings": self.settings,
            "base_path": self.base_path,
            "fingerprint": self.fingerprint,
            "own": structure,
            "ended_at": self.limits if is_finished else None,
        }

    def check(self, record: dict[str, Any]) -> None:
        if objection := self._objection_to(record):
            raise InvalidError(
                f"{str(self.folder)!r} has a run at step {record['step']}, {objection}. Pass "
                f"{self.resume_argument} to resume it; for a new run, use another folder or delete "
                "that one"
            )
        self.origin = record["origin"]
        if self.fingerprint and record.get("fingerprint") and not self.is_pretrained:
            self.fingerprint["probes"] = record["fingerprint"]["probes"]  # Ours may be trained.
        if self.rebuild:
            self.rebuild(record["own"])

    def _objection_to(self, record: dict[str, Any]) -> str | None:
        request = self.request
        if request.resume is False:
            return "but the script asks not to resume"
        if request.names_source and record["origin"] != str(request.source):
            return f"which did not begin with {str(request.source)!r}"
        if request.resume:
            return None
        pairs = ((k, v, self.settings.get(k, v)) for k, v in record["settings"].items())
        if changed := [f"{k}={v!r}" for k, v, now in pairs if now != v and repr(now) != repr(v)]:
            return f"with other settings ({', '.join(changed)})"
        if (weights := record.get("fingerprint")) and self.fingerprint:
            if not has_same_frozen(weights, self.fingerprint):
                return "which began with other frozen weights (random ones need a seed)"
            base = record["base_path"]
            is_in_doubt = self.is_pretrained or base != self.base_path
            if is_in_doubt and not has_same_base(weights, self.fingerprint):
                return f"which began with another model ({base!r})"
        was_restarted = any(os.environ.get(name, "0") != "0" for name in _RESTART_COUNTS)
        if record["ended_at"] == self.limits and not was_restarted:
            return "which is finished"
        return None


class _GuardHandler(Handler):
    def load(
        self, context: LoadContext, name: str, node: ResumeGuard, scope: Scope, mode: Mode
    ) -> None:
        if context.stored.find(name):
            context.request_value(name, Scope.BUFFER)
            node.check(context.stored.value(name))
        else:  # A stored run may have no record. Then only a refusal to resume can be checked.
            origin = str(node.request.source) if node.request.names_source else None
            node.check(
                node.record(context.stored.step or 0, is_finished=False) | {"origin": origin}
            )


register_handler(ResumeGuard, _GuardHandler())

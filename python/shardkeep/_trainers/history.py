"""How a run keeps the log and the best checkpoint of a Trainer's state."""

from pathlib import Path
from typing import Any

from shardkeep._state import values

_NAME = "trainer/log_history"


class History:
    """The log as one text, in which each entry is encoded only once."""

    def __init__(self) -> None:
        self._lines: list[str] = []

    def encode(self, entries: list[Any]) -> str:
        if len(self._lines) > len(entries):
            self._lines.clear()
        self._lines += [values.encode(_NAME, entry) for entry in entries[len(self._lines) :]]
        return "\n".join(self._lines)

    @staticmethod
    def decode(text: str) -> list[Any]:
        return [values.decode(_NAME, line) for line in text.splitlines()]


def best_in(run: Path, checkpoint: str | None) -> str | None:
    """Names one of the run's steps from within, since the run may be moved."""
    if not checkpoint:
        return checkpoint
    best = Path(checkpoint)
    return best.name if best.parent == run else str(best.absolute())


def best_from(run: Path, stored: str | None) -> str | None:
    return stored and str(run / stored)

"""What `Checkpointer.save` returns."""

from shardkeep import _core

from . import overlap


class SaveHandle:
    """One call of `save`. Its figures are this rank's."""

    def __init__(self, owner: _core.Checkpointer, saved: _core.Saved) -> None:
        self._owner = owner
        self._saved = saved

    @property
    def step(self) -> int:
        return self._saved.step

    @property
    def skipped(self) -> bool:
        """Whether nothing was saved, on any rank, because of `skip_if_busy`."""
        return self._saved.skipped

    @property
    def nbytes(self) -> int:
        """How much this rank copied, and writes if the save is persistent."""
        return self._saved.bytes

    @property
    def stall_seconds(self) -> float:
        """How long training was kept waiting: by `save`, and with overlap by the copy since."""
        return self._saved.stall_seconds

    @property
    def wait_seconds(self) -> float:
        """The part of the stall in which no slot was free."""
        return self._saved.wait_seconds

    @property
    def snapshot_seconds(self) -> float:
        """The part of the stall in which the state was copied."""
        return self._saved.snapshot_seconds

    @property
    def persist_seconds(self) -> float | None:
        """From the start of writing to the commit; None until then, or if there is none."""
        return self._saved.persist_seconds

    @property
    def commit_seconds(self) -> float | None:
        """From the call of `save` to the commit; None until then, or if there is none."""
        return self._saved.commit_seconds

    @property
    def bytes_per_second(self) -> float | None:
        """`nbytes` over `persist_seconds`; None while that is."""
        seconds = self.persist_seconds
        return None if seconds is None else self.nbytes / max(seconds, 1e-6)

    def done(self) -> bool:
        """Whether `wait` would return, or raise, at once."""
        return self._saved.done

    def wait(self) -> None:
        """Waits until the step is committed, or raises why it was not. One rank may call it alone.

        A save to memory only is waited for until it is copied.
        """
        overlap.end(self._owner, self._saved)
        self._owner.wait_for(self._saved)

"""What `Checkpointer.save` returns."""

from shardkeep import _core

from . import overlap


class SaveHandle:
    """What `Checkpointer.save` returns. Its figures are this rank's.

    Examples:
        >>> with sk.Checkpointer("run") as ckpt:
        ...     handle = ckpt.save(1, {"weights": np.ones(1000, "float32")})
        ...     handle.wait()
        >>> handle.nbytes >= 4000, handle.commit_seconds > 0
        (True, True)
    """

    def __init__(self, owner: _core.Checkpointer, saved: _core.Saved) -> None:
        self._owner = owner
        self._saved = saved

    @property
    def step(self) -> int:
        """The step that was saved."""
        return self._saved.step

    @property
    def skipped(self) -> bool:
        """Whether nothing was saved, on any rank, because of `max_overhead` or `skip_if_busy`."""
        return self._saved.skipped

    @property
    def nbytes(self) -> int:
        """The bytes that this rank copied, and that it writes if the save is persistent."""
        return self._saved.bytes

    @property
    def stall_seconds(self) -> float:
        """How long training has waited: in `save`, and with `overlap` for the copy since."""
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
        """The time from the start of writing to the commit, or None until the commit."""
        return self._saved.persist_seconds

    @property
    def commit_seconds(self) -> float | None:
        """The time from the call of `save` to the commit, or None until the commit."""
        return self._saved.commit_seconds

    @property
    def bytes_per_second(self) -> float | None:
        """`nbytes` over `persist_seconds`, or None until the commit."""
        seconds = self.persist_seconds
        return None if seconds is None else self.nbytes / max(seconds, 1e-6)

    def done(self) -> bool:
        """Returns whether `wait` would return, or raise, at once.

        Examples:
            >>> with sk.Checkpointer("run") as ckpt:
            ...     ckpt.save(1, {"epoch": 0}, persist=False).done()
            True
        """
        return self._saved.done

    def wait(self) -> None:
        """Waits until the step is committed. One rank may call it alone.

        For a save with `persist=False`, it waits only until the state is copied.

        Raises:
            Error: If the save has failed.

        Examples:
            >>> with sk.Checkpointer("run") as ckpt:
            ...     ckpt.save(1, {"epoch": 0}).wait()
            ...     sk.open("run").step
            1
        """
        overlap.end(self._owner, self._saved)
        self._owner.wait_for(self._saved)

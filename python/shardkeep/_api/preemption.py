"""Turns a signal into a last save, and then into the end of the program."""

import os
import signal
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any, ClassVar

from shardkeep._base.errors import InvalidError


class Preempted(SystemExit):
    """Raised by `save` on every rank, once the step at which the job stops is committed.

    If nothing catches it, the program ends quietly, with the status 128 plus the signal's number.

    Attributes:
        step: The committed step.
        signal: The signal that stopped the job.

    Examples:
        >>> import signal
        >>> try:
        ...     with sk.Checkpointer("run", preempt=signal.SIGUSR1) as ckpt:
        ...         signal.raise_signal(signal.SIGUSR1)
        ...         ckpt.save(8, {"epoch": 1}, persist=False)
        ... except sk.Preempted as stop:
        ...     print(stop)
        stopped by SIGUSR1; step 8 is committed
    """

    __module__ = "shardkeep"

    def __init__(self, step: int, signum: int) -> None:
        super().__init__(128 + signum)
        self.step = step
        self.signal = signal.Signals(signum)

    def __reduce__(self) -> tuple[type["Preempted"], tuple[int, int]]:
        return Preempted, (self.step, self.signal)

    def __str__(self) -> str:
        return f"stopped by {self.signal.name}; step {self.step} is committed"


def _signals_of(preempt: Any) -> list[signal.Signals]:
    if preempt is None or isinstance(preempt, bool):
        return [signal.SIGTERM] if preempt else []
    try:
        given = preempt if isinstance(preempt, Iterable) else [preempt]
        signals = list(dict.fromkeys(signal.Signals(number) for number in given))
    except ValueError:
        raise InvalidError(
            f"preempt must be True, a signal or a list of them, not {preempt!r}"
        ) from None
    for number in {signal.SIGKILL, signal.SIGSTOP}.intersection(signals):
        raise InvalidError(f"preempt cannot be {number.name}, which no program can catch")
    return signals


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class Preemption:
    """Notes the signals that `preempt` stands for, from `install` until `uninstall`."""

    _installed: ClassVar[list["Preemption"]] = []
    # Signals whose Checkpointer ended by an exception before it could act. The next one acts.
    _pending: ClassVar[list[signal.Signals]] = []

    def __init__(self, preempt: Any) -> None:
        self.received: signal.Signals | None = None
        self._signals = _signals_of(preempt)
        self.is_armed = bool(self._signals)
        self._previous: dict[signal.Signals, Any] = {}
        self._process: int | None = None
        self._stopped = False
        if self._signals and not _on_main_thread():
            raise InvalidError("with preempt=, the Checkpointer must be created on the main thread")

    def install(self) -> None:
        self._process = os.getpid()
        self._installed.append(self)
        for number in self._signals:
            self._previous[number] = signal.signal(number, self._handle) or signal.SIG_DFL
            if number in self._pending:
                self._pending.remove(number)
                self.received = number

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        number = signal.Signals(signum)
        waiting = [p for p in self._installed if p._process == os.getpid() and number in p._signals]
        for preemption in waiting:
            preemption.received = preemption.received or number
        forked = self._process not in (None, os.getpid())
        # A scheduler may signal all of a job's processes, which must not end the loader's workers.
        if waiting or (forked and number not in (signal.SIGTERM, signal.SIGINT)):
            return
        if callable(previous := self._previous[number]):
            previous(signum, frame)
        else:
            signal.signal(number, previous)
            signal.raise_signal(number)

    def stop_at(self, step: int) -> Preempted:
        """Returns the exception to raise, also if only another rank has had the signal."""
        number, self.received = self.received, None
        self._stopped = True
        return Preempted(step, number or next(iter(self._signals), signal.SIGTERM))

    def uninstall(self) -> None:
        self._process = None
        self._installed.remove(self)
        if self.received is not None and not self._stopped:
            self._pending.append(self.received)
        for number, previous in self._previous.items():
            if _on_main_thread() and signal.getsignal(number) == self._handle:
                signal.signal(number, previous)

    def pass_on(self) -> None:
        """After `uninstall`, raises again a signal that came too late for any save."""
        number, self.received = self.received, None
        if number is not None and number in self._pending:
            self._pending.remove(number)
            signal.raise_signal(number)

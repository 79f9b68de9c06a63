"""Sheets that ranks sign, and decisions that they share, in the job's key-value store."""

import threading
from concurrent.futures import Future, wait
from typing import Any

from paddle.base import core

from shardkeep._frameworks.roll_call import GRACE
from shardkeep.adapters import polls

_RANKS_PER_WORD = 62
_LEAST_TIMEOUT = 10.0

_one_at_a_time = threading.Lock()  # A process has one connection to the store.
_overdue: list[Future[Any]] = []


class Board:
    """A part of the store. Only its `add` can look for a key without waiting for it."""

    def __init__(self, prefix: str, timeout: float) -> None:
        self._prefix = prefix
        self._timeout = max(timeout, _LEAST_TIMEOUT)

    def _ask(self, method: str, key: str, *arguments: Any) -> Any:
        """On a thread that can be left behind, as a store that is cut off never answers."""
        answer: Future[Any] = Future()
        request = getattr(core.create_or_get_global_tcp_store(), method)

        def ask() -> None:
            try:
                with _one_at_a_time:
                    answer.set_result(request(self._prefix + key, *arguments))
            except Exception as error:
                answer.set_exception(error)

        if all(earlier.done() for earlier in _overdue):
            try:
                threading.Thread(target=ask, name="shardkeep-store", daemon=True).start()
            except RuntimeError:  # No thread is to be had, as at exit.
                ask()
            if wait([answer], self._timeout).done:
                return answer.result()
            _overdue[:] = [answer]
        raise TimeoutError("the store does not answer")

    def sign(self, sheet: str, rank: int) -> None:
        word, bit = divmod(rank, _RANKS_PER_WORD)
        self.add(f"{sheet}/{word}", 1 << bit)

    def missing_from(self, sheet: str, size: int) -> list[int]:
        words = [self.add(f"{sheet}/{word}", 0) for word in range(-(-size // _RANKS_PER_WORD))]
        places = (divmod(rank, _RANKS_PER_WORD) for rank in range(size))
        return [rank for rank, (word, bit) in enumerate(places) if not words[word] >> bit & 1]

    def add(self, key: str, number: int) -> int:
        return int(self._ask("add", key, number))

    def decide(self, key: str, text: str) -> str:
        """The first text that any rank gives counts."""
        if self.add(f"{key}/claims", 1) == 1:
            self._ask("set", key, text)
            self.add(f"{key}/made", 1)
            return text
        return next(filter(None, (self.decision(key) for _ in polls(GRACE))), text)

    def decision(self, key: str) -> str | None:
        return self._ask("get", key).decode() if self.add(f"{key}/made", 0) else None

"""Connections beside one of the job's groups, so that training's collectives are never disturbed.

The ranks find each other at the job's key-value store. Those that wait also sign in there, which
shows who is missing. It is too slow for more, as it takes tens of milliseconds to answer. Paddle's
gloo cannot serve: it gives up after 30 s, and all of its groups meet under the same keys, so making
a second one fails at random.
"""

import contextlib
import time
import weakref
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base import core

from shardkeep._frameworks.roll_call import GRACE, RollCall, Verdict, lost_store
from shardkeep.adapters import InvalidError, ProcessGroup, TimedOutError, polls

from .tree import Tree

_PATIENCE = 1.0  # Seconds until a waiting rank signs in, and between its looks for a verdict.
_RANKS_PER_WORD = 62
_FAILURES = (RuntimeError, OSError, ValueError)  # As Paddle reports a lost connection.


class _Board:
    """A part of the store. Only its `add` can look for a key without waiting for it."""

    def __init__(self, store: Any, prefix: str) -> None:
        self._store = store
        self._prefix = prefix

    def sign(self, sheet: str, rank: int) -> None:
        word, bit = divmod(rank, _RANKS_PER_WORD)
        self.add(f"{sheet}/{word}", 1 << bit)

    def missing_from(self, sheet: str, size: int) -> list[int]:
        words = [self.add(f"{sheet}/{word}", 0) for word in range(-(-size // _RANKS_PER_WORD))]
        places = (divmod(rank, _RANKS_PER_WORD) for rank in range(size))
        return [rank for rank, (word, bit) in enumerate(places) if not words[word] >> bit & 1]

    def add(self, key: str, number: int) -> int:
        return int(self._store.add(self._prefix + key, number))

    def decide(self, key: str, text: str) -> str:
        """The first text that any rank gives counts."""
        if self.add(f"{key}/claims", 1) == 1:
            self._store.set(self._prefix + key, text)
            self.add(f"{key}/made", 1)
            return text
        return next(filter(None, (self.decision(key) for _ in polls(GRACE))), text)

    def decision(self, key: str) -> str | None:
        return self._store.get(self._prefix + key).decode() if self.add(f"{key}/made", 0) else None


class _Wait(RollCall):
    """One rank's wait for one sum, and the roll call if that fails."""

    def __init__(self, board: _Board, sheet: str, group: ProcessGroup, timeout: float) -> None:
        self.timeout = timeout
        self._board = board
        self._sheet = sheet
        self._rank, self._size = group.rank, group.size
        self._deadline = time.monotonic() + timeout
        self._next_look = time.monotonic() + _PATIENCE
        self._is_signed = False

    def sign_in(self) -> None:
        if not self._is_signed:
            self._is_signed = True
            self._board.sign(self._sheet, self._rank)

    def missing(self) -> list[int]:
        return self._board.missing_from(self._sheet, self._size)

    def read(self) -> str | None:
        return self._board.decision("verdict")

    def propose(self, text: str) -> str:
        return self._board.decide("verdict", text)

    def idle(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError("there was no answer")
        if time.monotonic() > self._next_look:
            self.sign_in()
            if self.verdict():
                raise TimeoutError("another rank has given up")
            self._next_look = time.monotonic() + _PATIENCE


class SideGroup(ProcessGroup):
    def __init__(self, group: Any) -> None:
        self._positions = {rank: position for position, rank in enumerate(group.ranks)}
        self.rank = self._positions[dist.get_rank()]
        self.size = len(self._positions)
        self._store = core.create_or_get_global_tcp_store()
        self._name = f"shardkeep/{group.id}/{group.ranks[0]}"
        self._attempt = 0  # Each has a tree and a board of its own, and ends with a verdict.
        self._sums = 0  # In this attempt.
        self._tree: Tree | None = None

    def position_of(self, job_rank: int) -> int:
        return self._positions.get(job_rank, -1)

    @property
    def _board(self) -> _Board:
        return _Board(self._store, f"{self._name}/{self._attempt}/")

    def _end_attempt(self) -> None:
        if self._tree is not None:
            self._tree.close()
        self._tree, self._attempt, self._sums = None, self._attempt + 1, 0

    def abort(self, phase: str) -> None:
        with contextlib.suppress(*_FAILURES):
            _Wait(self._board, "", self, 0).report_interrupt(self.rank, phase)
        self._end_attempt()

    def sum(self, words: bytearray, phase: str, timeout: float) -> None:
        while True:
            self._sums += 1
            wait = _Wait(self._board, f"sum{self._sums}", self, timeout)
            total = bytearray(words)
            try:
                tree = self._tree or self._connect(wait)
                tree.idle = wait.idle
                tree.sum(total)
            except _FAILURES as error:
                broken_in, message = self._give_up(wait, phase, error)
                if broken_in == phase:  # Else this rank never arrived at an earlier one.
                    raise TimedOutError(message) from None
            else:
                words[:] = total
                return

    def _give_up(self, wait: _Wait, phase: str, cause: Exception) -> Verdict:
        if self._tree is not None:
            self._tree.close()  # Its neighbours then fail at once.
        try:
            return wait.take(phase, wait.timeout, cause)
        except _FAILURES as error:
            raise TimedOutError(lost_store(phase, error)) from error
        finally:
            self._end_attempt()

    def _connect(self, wait: _Wait) -> Tree:
        """Listens only at the launcher's address for this rank, and only until all have come."""
        host = dist.ParallelEnv().current_endpoint.rpartition(":")[0]
        tree = self._tree = Tree(self.rank, self.size, host)
        tree.idle, board = wait.idle, self._board
        if tree.address:
            board.decide(f"address{self.rank}", tree.address)
        if tree.parent is not None:
            for _ in polls(float("inf")):
                if address := board.decision(f"address{tree.parent}"):
                    tree.join(address, wait.timeout)
                    break
                wait.idle()
        tree.admit()
        return tree


_side_groups: weakref.WeakKeyDictionary[Any, SideGroup] = weakref.WeakKeyDictionary()


def side_group(group: Any) -> SideGroup:
    """The one side group of `group`, or of the whole job for None. It connects on first use."""
    if not paddle.in_dynamic_mode():
        raise InvalidError(
            "Paddle is in static mode, which is not supported; train in dynamic mode"
        )
    group = dist.get_group(0) if group is None else group
    if not isinstance(group, dist.communication.group.Group) or dist.get_rank() not in group.ranks:
        raise InvalidError(
            f"group= must be a process group that this rank is a member of, not {group!r}"
        )
    if group not in _side_groups:
        _side_groups[group] = SideGroup(group)
    return _side_groups[group]

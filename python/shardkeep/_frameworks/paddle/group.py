"""Connections beside one of the job's groups, so that training's collectives are never disturbed.

The ranks find each other at the job's key-value store. Those that wait also sign in there, which
shows who is missing. It is too slow for more, as it takes tens of milliseconds to answer. Paddle's
gloo cannot serve: it gives up after 30 s, and all of its groups meet under the same keys, so making
a second one fails at random.

Sums go over a tree that needs nothing installed. Bytes go over links, if all ranks have pyzmq.
"""

import contextlib
import time
import weakref
from typing import TYPE_CHECKING, Any

import paddle
import paddle.distributed as dist

from shardkeep._frameworks.common import logger
from shardkeep._frameworks.roll_call import RollCall, Verdict, lost_store
from shardkeep.adapters import (
    Channel,
    InvalidError,
    PeerBuffers,
    ProcessGroup,
    TimedOutError,
    polls,
)

from .board import Board
from .meeting import meet, own_host
from .tree import Tree

if TYPE_CHECKING:
    from .links import Links

_PATIENCE = 1.0  # Seconds until a waiting rank signs in, and between its looks for a failure.
_FAILURES = (RuntimeError, OSError, ValueError)  # As Paddle reports a lost connection.


class _Wait(RollCall):
    """One rank's wait for one sum or exchange, and the roll call if that fails."""

    def __init__(self, group: "SideGroup", sheet: str, timeout: float) -> None:
        self.timeout = timeout
        self.board = group.board(timeout)
        self._sheet = sheet
        self._rank, self._size, self._hosts = group.rank, group.size, group.hosts
        self._deadline = time.monotonic() + timeout
        self._next_look = time.monotonic() + _PATIENCE
        self._is_signed = False

    def sign_in(self) -> None:
        if not self._is_signed:
            self._is_signed = True
            self.board.sign(self._sheet, self._rank)

    def missing(self) -> list[int]:
        return self.board.missing_from(self._sheet, self._size)

    def read(self) -> str | None:
        return self.board.decision("verdict")

    def propose(self, text: str) -> str:
        return self.board.decide("verdict", text)

    def hosts_of(self, ranks: list[int]) -> list[str]:
        return sorted({self._hosts[rank] for rank in ranks} - {"", self._hosts[self._rank]})

    def raise_alarm(self) -> None:
        self.board.add("alarm", 1)

    def heed_alarm(self) -> None:
        if time.monotonic() > self._next_look:
            if self.board.add("alarm", 0):
                raise TimeoutError("another rank has given up")
            self._next_look = time.monotonic() + _PATIENCE

    def idle(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError("there was no answer")
        if time.monotonic() > self._next_look:
            self.sign_in()
            self.heed_alarm()


class SideGroup(ProcessGroup):
    def __init__(self, group: Any) -> None:
        self._positions = {rank: position for position, rank in enumerate(group.ranks)}
        self.rank = self._positions[dist.get_rank()]
        self.size = len(self._positions)
        self.hosts = [""] * self.size  # Their names, once the ranks have met.
        self._name = f"shardkeep/{group.id}/{group.ranks[0]}"
        self._attempt = 0  # Each has its own tree, links and board, and ends with a verdict.
        self._sums = 0  # In this attempt.
        self._tree: Tree | None = None
        self._links: Links | None = None

    def position_of(self, job_rank: int) -> int:
        return self._positions.get(job_rank, -1)

    def board(self, timeout: float) -> Board:
        return Board(f"{self._name}/{self._attempt}/", timeout)

    def _disconnect(self) -> None:
        for connections in (self._tree, self._links):
            if connections is not None:
                connections.close()

    def _end_attempt(self) -> None:
        self._disconnect()
        self._tree, self._links, self._attempt, self._sums = None, None, self._attempt + 1, 0

    def abort(self, phase: str) -> None:
        with contextlib.suppress(*_FAILURES):
            wait = _Wait(self, "", 0)
            wait.report_interrupt(self.rank, phase)
            wait.raise_alarm()
        self._end_attempt()

    def sum(self, words: bytearray, phase: str, timeout: float) -> None:
        while True:
            self._sums += 1
            wait = _Wait(self, f"sum{self._sums}", timeout)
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

    def exchange(
        self, sent: PeerBuffers, received: PeerBuffers, phase: str, timeout: float
    ) -> None:
        if self._links is None:
            return super().exchange(sent, received, phase, timeout)
        # The ranks that take no part wait at the next sum, and sign in there.
        wait = _Wait(self, f"sum{self._sums + 1}", timeout)
        try:
            return self._links.transfer(sent, received, timeout, wait.heed_alarm)
        except _FAILURES as error:
            raise TimedOutError(self._give_up(wait, phase, error).message) from None

    def open_channel(self, phase: str, timeout: float) -> Channel:
        _, links, trouble = meet(self, lambda w: self.sum(w, phase, timeout), has_heartbeats=True)
        if links is None:
            raise InvalidError(f"{phase} failed, since {trouble}")
        return links

    def _give_up(self, wait: _Wait, phase: str, cause: Exception) -> Verdict:
        self._disconnect()  # Its neighbours then fail at once.
        try:
            wait.raise_alarm()
            return wait.take(phase, wait.timeout, cause)
        except _FAILURES as error:
            raise TimedOutError(lost_store(phase, error)) from error
        finally:
            self._end_attempt()

    def _connect(self, wait: _Wait) -> Tree:
        tree = self._tree = Tree(self.rank, self.size, own_host())
        tree.idle, board = wait.idle, wait.board
        if tree.address:
            board.decide(f"address{self.rank}", tree.address)
        if tree.parent is not None:
            for _ in polls(float("inf")):
                if address := board.decision(f"address{tree.parent}"):
                    tree.join(address, wait.timeout)
                    break
                wait.idle()
        tree.admit()
        self.hosts[:], self._links, trouble = meet(self, tree.sum, has_heartbeats=False)
        self.can_exchange = self._links is not None
        if trouble and self.rank == 0:
            logger.warning("%s. So each rank can read only what its own machine sees", trouble)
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

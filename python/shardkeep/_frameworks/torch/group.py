"""A gloo group beside one of the job's own, so that training's collectives are never disturbed.

Gloo names no rank when it times out, and stays broken afterwards. So ranks record their arrival in
the job's key-value store when a collective fails, and meet there again to build a new group.
"""

from __future__ import annotations

import atexit
import contextlib
import datetime
import os
import socket
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from shardkeep._base.errors import InvalidError, TimedOutError
from shardkeep._base.waiting import GRACE, MOST_NAMED, absence, lateness, lost_store, polls

from .links import Links, Parcels, transfer


@contextlib.contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """Those started within take no core as they wake. Otherwise gloo's receiver displaces its own
    sender, and spins on that one's lock until the next tick: 4 ms for a collective of 0.3."""
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class SideGroup:
    def __init__(self, group: Any) -> None:
        self._group = weakref.ref(group)
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        self._positions = {r: i for i, r in enumerate(dist.get_process_group_ranks(group))}
        store = dist.distributed_c10d._get_process_group_store(group)
        self._store: Any = PrefixStore("shardkeep", store)
        self._session: Any = None  # A part of the store that only this gloo group uses.
        self._gloo: Any = None
        self.phase: str | None = None
        _owners[self] = os.getpid()

    def position_of(self, job_rank: int) -> int:
        return self._positions.get(job_rank, -1)

    def break_off(self) -> None:
        """The others may be at any collective of the phase, and this rank's next is another."""
        if self._gloo is None or self.phase is None:
            return
        message = f"rank {self.rank} was interrupted in {self.phase}"
        with contextlib.suppress(RuntimeError):
            self._session.compare_set("verdict", "", f"{self.phase}\n{message}")
        self._gloo = None

    def sum(self, words: bytearray, phase: str, timeout: float) -> None:
        self.phase = phase
        try:
            while not self._try_sum(words, phase, timeout):
                pass
        except RuntimeError as error:
            self._gloo = None
            raise TimedOutError(lost_store(phase, error)) from error

    def _try_sum(self, words: bytearray, phase: str, timeout: float) -> bool:
        """False if the group broke in an earlier phase, at which this rank never arrived."""
        if self._gloo is None:
            self._connect(phase, timeout)
        options = dist.AllreduceOptions()
        options.timeout = datetime.timedelta(seconds=timeout)
        total = torch.frombuffer(bytearray(words), dtype=torch.int64)
        try:
            self._gloo.allreduce([total], options).wait()
        except RuntimeError as error:
            self._gloo = None
            cause = error
        else:
            words[:] = total.numpy().tobytes()
            return True
        if self._session.check(["verdict"]):
            broken_in, _, message = self._session.get("verdict").decode().partition("\n")
            if broken_in != phase:
                return False
            raise TimedOutError(message)
        raise TimedOutError(self._roll_call(phase, timeout, cause)) from cause

    def exchange(self, sent: Parcels, received: Parcels, phase: str, timeout: float) -> None:
        """Only after a `sum`. Whatever it raises, the memory is not touched afterwards."""
        failure = transfer(self._gloo, sent, received, timeout)
        if failure is None:
            return
        self._gloo = None
        try:
            message = self._roll_call(phase, timeout, failure[1])
        except RuntimeError as error:
            message = lost_store(phase, error)
        raise TimedOutError(message)

    def twin(self, phase: str, timeout: float) -> Links:
        other = SideGroup(self._group())
        other._store = PrefixStore("twin", self._store)
        other.sum(bytearray(8), phase, timeout)
        return Links(other.rank, other.size, other._gloo)

    def _absence(self, ranks: list[int], phase: str, timeout: float) -> str:
        keys = (f"joined/{rank}" for rank in ranks[:MOST_NAMED])
        hosts = {self._session.get(key).decode() for key in keys}
        return absence(ranks, phase, timeout, sorted(hosts - {socket.gethostname()}))

    def _roll_call(self, phase: str, timeout: float, cause: object) -> str:
        self._session.set(f"arrived/{self.rank}", "")
        missing = list(range(self.size))
        for _ in polls(GRACE):
            missing = [r for r in missing if not self._session.check([f"arrived/{r}"])]
            if not missing or self._session.check(["verdict"]):
                break
        message = lateness(phase, timeout, cause)
        if missing:
            message = self._absence(missing, phase, timeout)
        verdict: str = self._session.compare_set("verdict", "", f"{phase}\n{message}").decode()
        return verdict.partition("\n")[2]

    def _connect(self, phase: str, timeout: float) -> None:
        """The store may hold keys from before a restart, so each side shows a fresh token."""
        session = self._invite(phase, timeout) if self.rank == 0 else self._join(phase, timeout)
        self._session = session
        with _threads_that_wait_their_turn():
            self._gloo = dist.ProcessGroupGloo(
                PrefixStore("gloo", session),
                self.rank,
                self.size,
                datetime.timedelta(seconds=max(timeout, 30)),
            )

    def _invite(self, phase: str, timeout: float) -> Any:
        name = uuid.uuid4().hex
        session = PrefixStore(name, self._store)
        session.set("joined/0", socket.gethostname())
        missing = list(range(1, self.size))
        for _ in polls(timeout):
            missing = [r for r in missing if not session.check([f"joined/{r}"])]
            if not missing:
                break
            for rank in missing:
                if self._store.check([f"token/{rank}"]):
                    self._store.set(f"answer/{self._store.get(f'token/{rank}').decode()}", name)
        outcome = absence(missing, phase, timeout) if missing else "complete"
        session.set("outcome", outcome)
        if missing:
            raise TimedOutError(outcome)
        return session

    def _join(self, phase: str, timeout: float) -> Any:
        token = uuid.uuid4().hex
        self._store.set(f"token/{self.rank}", token)
        if any(self._store.check([f"answer/{token}"]) for _ in polls(timeout)):
            session = PrefixStore(self._store.get(f"answer/{token}").decode(), self._store)
            session.set(f"joined/{self.rank}", socket.gethostname())
            if any(session.check(["outcome"]) for _ in polls(timeout + GRACE)):
                if (outcome := session.get("outcome").decode()) != "complete":
                    raise TimedOutError(outcome)
                return session
        raise TimedOutError(absence([0], phase, timeout))


_side_groups: weakref.WeakKeyDictionary[Any, SideGroup] = weakref.WeakKeyDictionary()
_owners: weakref.WeakKeyDictionary[SideGroup, int] = weakref.WeakKeyDictionary()  # Their processes.


@atexit.register
def _join_threads() -> None:
    """One of gloo's threads may have yet to free the last collective's tensor. It needs the GIL for
    that, and asking for it once the interpreter is ending aborts the process."""
    for side, process in list(_owners.items()):
        if process == os.getpid():
            side._gloo = None


def side_group(group: Any) -> SideGroup:
    """The one side group of `group`, or of the whole job for None. It connects on first use."""
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise InvalidError(
            f"group= must be a process group that this rank is a member of, not {group!r}"
        )
    if group not in _side_groups:
        _side_groups[group] = SideGroup(group)
    return _side_groups[group]

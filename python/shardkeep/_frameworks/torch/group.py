"""A gloo group beside one of the job's own, so that training's collectives are never disturbed.

Gloo names no rank when it times out, and stays broken afterwards. So ranks record their arrival in
the job's key-value store when a collective fails, and meet there again to build a new group.
"""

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

from shardkeep._frameworks.roll_call import GRACE, RollCall, absence, lost_store
from shardkeep.adapters import (
    Channel,
    InvalidError,
    PeerBuffers,
    ProcessGroup,
    TimedOutError,
    polls,
)

from .links import GlooChannel, transfer


@contextlib.contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads that are started within it do not take a core from another as they wake.

    Otherwise gloo's receiver displaces its own sender, and spins on the sender's lock until the
    next tick: 4 ms for a collective of 0.3 ms.
    """
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class _StoreRollCall(RollCall):
    def __init__(self, session: Any, rank: int, size: int) -> None:
        self._session, self._rank, self._missing = session, rank, list(range(size))

    def sign_in(self) -> None:
        self._session.set(f"arrived/{self._rank}", "")

    def missing(self) -> list[int]:
        self._missing = [r for r in self._missing if not self._session.check([f"arrived/{r}"])]
        return self._missing

    def read(self) -> str | None:
        return self._session.get("verdict").decode() if self._session.check(["verdict"]) else None

    def propose(self, text: str) -> str:
        return str(self._session.compare_set("verdict", "", text).decode())

    def hosts_of(self, ranks: list[int]) -> list[str]:
        hosts = {self._session.get(f"joined/{rank}").decode() for rank in ranks}
        return sorted(hosts - {socket.gethostname()})


class SideGroup(ProcessGroup):
    can_exchange = True

    def __init__(self, group: Any) -> None:
        self._group = weakref.ref(group)
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self._positions = {r: i for i, r in enumerate(dist.get_process_group_ranks(group))}
        store = dist.distributed_c10d._get_process_group_store(group)
        self._store: Any = PrefixStore("shardkeep", store)
        self._roll_call: RollCall  # Each gloo group has its own.
        self._gloo: Any = None
        _owners[self] = os.getpid()

    def position_of(self, job_rank: int) -> int:
        return self._positions.get(job_rank, -1)

    def abort(self, phase: str) -> None:
        if self._gloo is not None:
            with contextlib.suppress(RuntimeError):
                self._roll_call.report_interrupt(self.rank, phase)
            self._gloo = None

    def sum(self, words: bytearray, phase: str, timeout: float) -> None:
        try:
            while not self._try_sum(words, phase, timeout):
                pass
        except RuntimeError as error:
            self._gloo = None
            raise TimedOutError(lost_store(phase, error)) from error

    def _try_sum(self, words: bytearray, phase: str, timeout: float) -> bool:
        """Returns False if the group broke in an earlier phase, which this rank never reached."""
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
        if (earlier := self._roll_call.verdict()) and earlier.phase != phase:
            return False
        raise TimedOutError(self._roll_call.take(phase, timeout, cause).message) from cause

    def exchange(
        self, sent: PeerBuffers, received: PeerBuffers, phase: str, timeout: float
    ) -> None:
        failure = transfer(self._gloo, sent, received, timeout)
        if failure is None:
            return
        self._gloo = None
        try:
            message = self._roll_call.take(phase, timeout, failure[1]).message
        except RuntimeError as error:
            message = lost_store(phase, error)
        raise TimedOutError(message)

    def open_channel(self, phase: str, timeout: float) -> Channel:
        other = SideGroup(self._group())
        other._store = PrefixStore("channel", self._store)
        other.sum(bytearray(8), phase, timeout)
        return GlooChannel(other._gloo)

    def _connect(self, phase: str, timeout: float) -> None:
        """Meets under fresh names, since the store may hold keys from before a restart."""
        session = self._invite(phase, timeout) if self.rank == 0 else self._join(phase, timeout)
        self._roll_call = _StoreRollCall(session, self.rank, self.size)
        with _batch_scheduling():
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
    """Ends gloo's threads while the interpreter is still alive.

    One of them may have yet to free the last collective's tensor. It needs the GIL for that, and
    asking for the GIL while the interpreter ends aborts the process.
    """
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
        if dist.get_backend(group) == dist.Backend.MPI:
            raise InvalidError(
                "the process group has the MPI backend, which lacks the key-value store in which "
                'Shardkeep\'s ranks meet. Call init_process_group with "nccl" or "gloo"; mpirun '
                "can still start ranks that set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
            )
        _side_groups[group] = SideGroup(group)
    return _side_groups[group]

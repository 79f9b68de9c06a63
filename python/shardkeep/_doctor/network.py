"""Checks that the ranks reach each other as a Checkpointer does, and see the same storage."""

import contextlib
import datetime
import fcntl
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from shardkeep import Error, _core
from shardkeep._distributed.ranks import ranks_for
from shardkeep._protocols.groups import ProcessGroup

from .findings import Finding, Severity, first_line

_TIMEOUT = 20.0
_PHASE = "the doctor's check"
_BYTES = 32 << 20
_SLOW_COLLECTIVE, _SLOW_LINK = 0.05, 100e6
_OTHER_INTERFACE = "set GLOO_SOCKET_IFNAME to the interface of the cluster's fast network"


def _gathered(own: Any) -> list[Any]:
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    return found


def _seconds_of_a_sum(ranks: ProcessGroup) -> float:
    start = time.perf_counter()
    ranks.sum(bytearray(96), _PHASE, _TIMEOUT)
    return time.perf_counter() - start


def _bytes_a_second(ranks: ProcessGroup) -> float:
    """Each rank sends to the one half the job away, which is on another machine if any is."""
    apart = ranks.size // 2
    sent, received = ((ranks.rank + way) % ranks.size for way in (apart, -apart))
    buffers = memoryview(bytearray(_BYTES)), memoryview(bytearray(_BYTES))
    start = time.perf_counter()
    ranks.exchange([(sent, buffers[0])], [(received, buffers[1])], _PHASE, _TIMEOUT)
    return _BYTES / (time.perf_counter() - start)


def _links(ranks: ProcessGroup, machines: int) -> Finding:
    latency = statistics.median(_seconds_of_a_sum(ranks) for _ in range(9))
    rate = min(_gathered(_bytes_a_second(ranks)))
    found = (
        f"{ranks.size} ranks on {machines} machine{'s' * (machines > 1)} agree in "
        f"{1000 * latency:.1f} ms, and the slowest sends {rate / 1e6:.0f} MB/s"
    )
    if machines == 1 or (latency < _SLOW_COLLECTIVE and rate > _SLOW_LINK):
        return Finding("network", Severity.OK, found)
    advice = f"Every save and every replica goes that way, so {_OTHER_INTERFACE}"
    return Finding("network", Severity.WARNING, found, advice)


def _can_lock(file: Any) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def _look_at(file: Path) -> tuple[bool, bool]:
    """Whether this rank sees the file that rank 0 has locked, and whether it can lock it too."""
    try:
        os.scandir(file.parent).close()  # NFS then asks its server.
        with file.open("r+b") as opened:
            return True, _can_lock(opened)
    except OSError:
        return False, False


def _shared_folder(rank: int, path: str) -> Iterator[Finding]:
    whole = Path(path).absolute()
    folder = next(one for one in (whole, *whole.parents) if one.exists())
    with contextlib.ExitStack() as stack:
        name = None
        with contextlib.suppress(OSError):  # The check of the storage reports that.
            if rank == 0:
                file = stack.enter_context(
                    tempfile.NamedTemporaryFile(dir=folder, prefix=".shardkeep-doctor-")
                )
                name = _can_lock(file) and Path(file.name).name
        if not (name := _gathered(name)[0]):
            return
        looks = _gathered((True, False) if rank == 0 else _look_at(folder / name))
    if blind := [number for number, (sees, _) in enumerate(looks) if not sees]:
        found = f"{len(blind)} of the ranks, such as rank {blind[0]}, do not see rank 0's folder"
        advice = "Use storage that all machines mount, or pass node_local=True and replicas=1"
        yield Finding("shared folder", Severity.WARNING, found, advice)
    elif any(locks for _, locks in looks):
        found = "all ranks see the folder, but a lock does not hold for all of them"
        advice = "Mount Lustre with flock, and NFS without local_lock; or start one job at a time"
        yield Finding("shared folder", Severity.WARNING, found, advice)
    else:
        yield Finding("shared folder", Severity.OK, "all ranks see the same folder and its locks")


def _has_only_loopback() -> bool:
    """Whether gloo would offer the other machines an address that is theirs too."""
    with contextlib.suppress(OSError):
        is_local = socket.gethostbyname(socket.gethostname()).startswith("127.")
        return is_local and "GLOO_SOCKET_IFNAME" not in os.environ
    return False


def check_network(rank: int, size: int, path: str) -> Iterator[Finding]:
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        advice = "Set MASTER_ADDR and MASTER_PORT, as for a job"
        yield Finding("network", Severity.WARNING, "the ranks have nowhere to meet", advice)
        return
    try:
        timeout = datetime.timedelta(seconds=_TIMEOUT)
        dist.init_process_group("gloo", timeout=timeout, rank=rank, world_size=size)
        yield _links(ranks_for(None, local=False), len(set(_gathered(socket.gethostname()))))
        if not _core.is_url(os.fsencode(path)):
            yield from _shared_folder(rank, path)
        dist.barrier()
    except (RuntimeError, ValueError, Error) as error:
        advice = f"Check that all ranks were started and reach MASTER_ADDR, and {_OTHER_INTERFACE}"
        if _has_only_loopback():
            advice += ". Without that, gloo goes by the host's name, which is loopback here"
        found = f"the ranks cannot reach each other: {first_line(error)}"
        yield Finding("network", Severity.PROBLEM, found, advice)

"""Takes the measurements, on each of the ranks."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

import torch
import torch.distributed as dist
from contenders import (
    Contender,
    PlainCopy,
    RawDirectFile,
    RawFile,
    Safetensors,
    Shardkeep,
    ShardkeepMemory,
    ShardkeepSync,
)
from dcp_contenders import Dcp, DcpAsync
from dlrover_contender import DlRover
from torch.distributed.device_mesh import init_device_mesh
from torch_checkpointing_contender import TorchCheckpointing
from workloads import WORKLOADS, State

# By contender and column: one figure for each round.
Samples: TypeAlias = dict[tuple[str, str], list[float]]

BLOCKED, DURABLE, WARM, COLD, RESHARD, RECOVER = COLUMNS = (
    "blocked",
    "durable",
    "load warm",
    "load cold",
    "as Shard(1)",
    "from memory",
)
WARM_UP = 2
_LEAD = 0.02  # The seconds in which all ranks hear of a start.

CONTENDERS = [
    DlRover,
    PlainCopy,
    RawFile,
    RawDirectFile,
    Shardkeep,
    ShardkeepMemory,
    ShardkeepSync,
    Dcp,
    DcpAsync,
    TorchCheckpointing,
    Safetensors,
]
# For the variants of the first workload. The largest leaves no memory for more.
FEW_CONTENDERS: dict[str, list[type[Contender]]] = {
    "large": [PlainCopy, RawFile, Shardkeep, Safetensors],
    "many": [PlainCopy, RawFile, Shardkeep, DcpAsync, TorchCheckpointing, Safetensors],
}


def largest(figure: float) -> float:
    tensor = torch.tensor(figure, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def start_together() -> float:
    """Returns at one instant on all ranks. A barrier lets them go milliseconds apart."""
    start = largest(time.perf_counter() + _LEAD) if dist.get_world_size() > 1 else 0
    while time.perf_counter() < start:
        pass
    return time.perf_counter()


def _files_in(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if file.is_file()]


def _evict(folder: Path) -> None:
    dist.barrier()
    for file in _files_in(folder):
        with file.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _drop_cache(folder: Path) -> None:
    """Reads the files first, so that every contender's load finds as much memory just freed.

    A virtual machine's host takes idle memory back, and is slow to give it again.
    """
    dist.barrier()
    for file in _files_in(folder):
        with file.open("rb", buffering=0) as stream:
            while stream.read(1 << 20):
                pass
    _evict(folder)


def _fill_caches(contender: Contender) -> None:
    """One save that is not timed, for its plans and buffers."""
    contender.prepare()
    dist.barrier()
    if wait := contender.save():
        wait()
    dist.barrier()


def _one_round(contender: Contender, other: State, version: int) -> dict[str, float]:
    """Each figure is that of the slower rank."""
    state = contender.state
    state.set(version)
    dist.barrier()
    contender.prepare()
    os.sync()  # No contender pays for what another left unwritten.
    start = start_together()
    wait = contender.save()
    blocked = time.perf_counter() - start
    if wait is not None:
        wait()
    figures = {DURABLE: largest(time.perf_counter() - start), BLOCKED: largest(blocked)}
    if not contender.stores:
        del figures[DURABLE]

    loads = [(COLD, state), (WARM, state)] * contender.loads
    loads += [(RESHARD, other)] * (contender.reshards and other is not state)
    loads += [(RECOVER, state)] * contender.recovers
    contender.crash()
    _drop_cache(contender.folder)
    for column, target in loads:
        target.clear()
        start = start_together()
        (contender.recover if column == RECOVER else contender.load)(target)
        figures[column] = largest(time.perf_counter() - start)
        target.check(version)
    _evict(contender.folder)  # All contenders' files and buffers would not fit in memory.
    dist.barrier()
    return figures


def _set_up(workload: str) -> tuple[State, State, Sequence[type[Contender]]]:
    """Its state, the same cut the other way, and the contenders."""
    shapes = WORKLOADS[workload]()
    if workload == "paddle":
        import paddle_contenders

        group = paddle_contenders.join(dist.get_rank(), dist.get_world_size())
        state, other = (paddle_contenders.PaddleState(shapes, group, dim) for dim in (0, 1))
        return state, other, paddle_contenders.CONTENDERS
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    if workload in FEW_CONTENDERS:
        only = State(shapes, mesh, 0)
        return only, only, FEW_CONTENDERS[workload]
    return State(shapes, mesh, 0), State(shapes, mesh, 1), CONTENDERS


def times(workload: str, folder: Path, rounds: int, wanted: Callable[[str], bool]) -> Samples:
    """The contenders take turns, and the values change between any two saves."""
    state, other, kinds = _set_up(workload)
    contenders = [kind(folder, state) for kind in kinds if wanted(kind.name)]
    samples: Samples = defaultdict(list)
    version = 0
    for number in range(-WARM_UP, rounds):
        for contender in contenders:
            if workload == "small" and contender.slow_on_small and number != 0:
                if number == -1:
                    _fill_caches(contender)
                continue
            version += 1
            for column, seconds in _one_round(contender, other, version).items():
                if number >= 0:
                    samples[contender.name, column].append(seconds)
    for contender in contenders:
        contender.close()
    return dict(samples)


def status_of(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key + ":"))


def memory_beyond_slots(workload: str, folder: Path) -> float:
    """The most bytes by which a rank grows while it saves and loads, less its shared memory."""
    state, other, _ = _set_up(workload)
    state.set(0)
    other.set(0)
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_of("VmRSS") - status_of("RssShmem")
    contender = Shardkeep(folder / "memory", state)
    for _ in range(3):
        contender.save()()
    contender.load(state)
    contender.load(other)
    growth = status_of("VmHWM") - status_of("RssShmem") - before
    contender.close()
    return largest(growth)

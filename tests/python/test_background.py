"""What a Checkpointer does beside training: setting slots up, and writing without doing harm."""

import ctypes
import mmap
import os
import signal
import tempfile
import time

import numpy as np
import pytest
import torch
from helpers import data_files, eventually, node_of, run_ranks, steps_of
from slots import own_slots, ready_slots
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import shardkeep as sk

OPTIMIZERS = {
    "adam": torch.optim.AdamW,
    "amsgrad": lambda p: torch.optim.Adam(p, amsgrad=True),
    "sgd": torch.optim.SGD,
    "momentum": lambda p: torch.optim.SGD(p, momentum=0.9),
    "rmsprop": lambda p: torch.optim.RMSprop(p, momentum=0.9, centered=True),
    "adadelta": torch.optim.Adadelta,
    "zero": lambda p: ZeroRedundancyOptimizer(p, torch.optim.Adam),
}


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("ranks", "kind", "shards"),
    [(1, kind, False) for kind in OPTIMIZERS if kind != "zero"]
    + [(2, "adam", False), (2, "adam", True), (2, "zero", False)],
)
def test_the_first_saves_find_their_slots_ready(path, ranks, kind, shards):
    def work(_, expected):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1200, 1400), nn.Linear(1400, 1200))
        if shards:
            fully_shard(model)
        state = {"model": model, "optimizer": OPTIMIZERS[kind](model.parameters()), "rng": sk.RNG()}
        with sk.Checkpointer(path) as ckpt:
            assert ckpt.restore(state) == expected
            slots = eventually(ready_slots)
            model(torch.ones(1200)).sum().backward()
            state["optimizer"].step()
            for step in (1, 2):
                size = ckpt.save((expected or 0) + step, state, persist=False).nbytes
            assert own_slots().keys() == slots.keys()
            assert all(has < size * 1.04 + (5 << 20) for has, _ in slots.values())

    run_ranks(ranks, work, None)
    if kind == "adam":
        run_ranks(ranks, work, 2)


def test_a_restart_from_memory_maps_the_slots_that_it_has_taken_over(path):
    state = {"w": np.ones(4 << 20)}

    def crash(_):
        ckpt = sk.Checkpointer(path)
        ckpt.save(1, state, persist=False)
        (path.parent / "slots").write_text(" ".join(sorted(own_slots())))
        os.kill(os.getpid(), signal.SIGKILL)

    def restart(_):
        with sk.Checkpointer(path) as ckpt:
            assert (ckpt.restore(state), ckpt.restored_from) == (1, "memory")
            return " ".join(sorted(eventually(ready_slots)))

    run_ranks(1, crash, may_die=[0])
    assert run_ranks(1, restart) == [(path.parent / "slots").read_text()]


def test_the_forecast_disturbs_nothing_and_may_be_wrong(path):
    class Loader:
        asked = 0

        def __iter__(self):
            return iter(())

        def state_dict(self):
            self.asked += 1
            return {"buffer": np.ones(4 << 20)}

        def load_state_dict(self, _):
            pass

    loader = Loader()
    with sk.Checkpointer(path) as ckpt:
        assert ckpt.restore({"loader": loader, "w": np.ones(3)}) is None
        assert loader.asked == 0
        ckpt.save(1, {"loader": loader})
    with sk.Checkpointer(path.with_name("lazy")) as ckpt:
        assert ckpt.restore({"model": nn.LazyLinear(3)}) is None
    with sk.Checkpointer(path.with_name("unused")) as ckpt:
        ckpt.restore({"w": np.ones(4 << 20)})
    assert sk.open(path)["loader/buffer"][...].all()
    assert node_of(path.with_name("unused")) is None


@pytest.mark.parametrize("memory", ["/dev/shm", "/dev/shm/none"])
def test_the_rate_is_capped_for_the_machine_without_timing_out(path, memory):
    def work(rank):
        state = {"w": sk.Shard(np.ones(1 << 20, np.uint8), (2 << 20,), (rank << 20,))}
        with sk.Checkpointer(
            path, max_write_rate="2MiB/s", timeout=0.8, shared_memory=memory
        ) as ckpt:
            torch.distributed.barrier()
            start = time.monotonic()
            ckpt.save(1, state).wait()
            return time.monotonic() - start

    assert max(run_ranks(2, work)) >= 1


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGUSR1])
def test_the_cap_is_lifted_when_the_job_ends(path, end):
    def work(_):
        state = {"w": np.ones(150 << 20, np.uint8)}  # Longer than the test may take.
        with (
            pytest.raises(sk.Preempted),
            sk.Checkpointer(path, max_write_rate=1e6, preempt=signal.SIGUSR1) as ckpt,
        ):
            ckpt.save(1, state)
            os.kill(os.getpid(), end)
            ckpt.save(2, state)

    run_ranks(1, work, may_die=[0])
    eventually(lambda: steps_of(path) == ([1] if end == signal.SIGKILL else [1, 2]))


@pytest.mark.parametrize("rate", [0, -1, 200, "fast", True, 1.5, "200"])
def test_a_wrong_rate_is_named(path, rate):
    with pytest.raises(sk.Error, match=r"max_write_rate|'fast' is not a size"):
        sk.Checkpointer(path, max_write_rate=rate)


def cached_bytes(file):
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as view:
        pages = np.zeros(-(-len(view) // mmap.PAGESIZE), np.uint8)
        address = ctypes.c_void_p(np.frombuffer(view, np.uint8).ctypes.data)
        assert ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(view)), pages.ctypes) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


def test_saves_leave_the_page_cache_alone():
    """The third compares the frozen file before it links to it. /tmp may be in memory."""
    model = nn.Sequential(nn.Linear(2000, 2000), nn.Linear(2000, 2000).requires_grad_(False))
    with tempfile.TemporaryDirectory(dir="/var/tmp") as run:
        with sk.Checkpointer(run) as ckpt:
            for step in (1, 2, 3):
                ckpt.save(step, {"model": model}).wait()
        files = data_files(run)
        assert max(file.stat().st_nlink for file in files) == 2
        assert sum(map(cached_bytes, files)) < 1 << 20
        assert len(max(files, key=os.path.getsize).read_bytes()) <= sum(map(cached_bytes, files))

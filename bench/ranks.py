"""The ranks of a benchmark, as processes of this machine."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

RANKS = 2


def on_ranks(work: Callable[[], Any], ranks: int = RANKS) -> Any:
    """Runs `work` in new processes, and returns rank 0's result."""
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def main(rank: int, rendezvous: str) -> None:
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // ranks))
        dist.init_process_group("gloo", f"file://{rendezvous}/store", rank=rank, world_size=ranks)
        result = work()
        if rank == 0:
            results.put(result)
        if dist.is_initialized():
            dist.barrier()

    with tempfile.TemporaryDirectory() as rendezvous:
        processes = [context.Process(target=main, args=(r, rendezvous)) for r in range(ranks)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit("a rank failed")
    return results.get()

"""What comparing replicated tensors in full adds to the time for which a save blocks, under DDP.

Every rank has the same state. Saves to memory, which sample it, take turns with persistent saves,
which compare all of it. The last row is the same state in shards, with nothing to compare.
"""

import argparse
import functools
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from measure import WARM_UP, largest
from ranks import RANKS, on_ranks
from workloads import WORKLOADS

import shardkeep as sk


def _in_shards(state: dict[str, torch.Tensor]) -> dict[str, sk.FlatShard]:
    rank, size = dist.get_rank(), dist.get_world_size()
    shards = {}
    for name, tensor in state.items():
        begin, end = (tensor.numel() * at // size for at in (rank, rank + 1))
        shards[name] = sk.FlatShard(tensor.view(-1)[begin:end], tensor.shape, begin)
    return shards


def _blocked(ckpt: sk.Checkpointer, step: int, state: dict[str, Any], persist: bool) -> float:
    """The slowest rank's time."""
    dist.barrier()
    start = time.perf_counter()
    ckpt.save(step, state, persist)
    seconds = time.perf_counter() - start
    ckpt.wait()
    return largest(seconds)


def _measure(workload: str, folder: Path, rounds: int) -> dict[str, list[float]]:
    shapes = WORKLOADS[workload]()
    state = {name: torch.full(shape, float(n)) for n, (name, shape) in enumerate(shapes.items())}
    with (
        sk.Checkpointer(folder / "replicated", keep=1, slots=2) as replicated,
        sk.Checkpointer(folder / "sharded", keep=1, slots=2) as sharded,
    ):
        cases: dict[str, tuple[sk.Checkpointer, dict[str, Any], bool]] = {
            "replicated, to memory (sampled)": (replicated, state, False),
            "replicated, persistent (in full)": (replicated, state, True),
            "sharded, persistent (no comparison)": (sharded, _in_shards(state), True),
        }
        samples: dict[str, list[float]] = {name: [] for name in cases}
        for number in range(WARM_UP + rounds):
            for place, (name, (ckpt, own, persist)) in enumerate(cases.items()):
                samples[name].append(_blocked(ckpt, number * len(cases) + place, own, persist))
    return {name: seconds[WARM_UP:] for name, seconds in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=sorted(WORKLOADS), default="gpt2")
    parser.add_argument("--ranks", type=int, default=RANKS)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="where the runs are written (default: a temporary folder)")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.folder) as folder:
        work = functools.partial(_measure, given.workload, Path(folder), given.rounds)
        samples = on_ranks(work, given.ranks)
    print(f"{given.workload} on {given.ranks} ranks: ms blocked, median (least to most)")
    for name, seconds in samples.items():
        figures = (1e3 * pick(seconds) for pick in (statistics.median, min, max))
        print("{:38}{:7.1f} ({:.1f} to {:.1f})".format(name, *figures))


if __name__ == "__main__":
    main()

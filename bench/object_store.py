"""Shardkeep beside s3fs's own parallel copy and DCP, on two ranks and an S3 server on loopback."""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import s3fs
import seaweed
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from measure import largest
from ranks import RANKS, on_ranks
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.device_mesh import init_device_mesh
from workloads import NoisyState, gpt2_with_adam

import shardkeep as sk

CLIENT, DCP = "s3fs put, get", "DCP"
TARGETS = {CLIENT: 0.8, DCP: 1.0}
ROOT = f"s3://{seaweed.BUCKET}/bench"

Action = Callable[[], object]


def _timed(action: Action) -> float:
    os.sync()  # No contender pays for what the server has not yet written of another's.
    dist.barrier()
    start = time.perf_counter()
    action()
    return largest(time.perf_counter() - start)


class Contest:
    """The client copies the rank's files of a Shardkeep checkpoint, from and to a tmpfs."""

    def __init__(self, options: dict[str, Any], memory: Path) -> None:
        shapes = {k: shape for k, shape in gpt2_with_adam().items() if k.startswith("param.")}
        self.state = NoisyState(shapes, init_device_mesh("cpu", (RANKS,)), 0)
        self.state.set(1)
        sk.save(memory / "files", self.state.tensors)
        self.bytes = sum(file.stat().st_size for file in (memory / "files").iterdir())
        self._files = sorted((memory / "files").glob(f"rank-{dist.get_rank():05}.*"))
        self._copies = memory / f"copies-{dist.get_rank()}"
        self._options = options
        self._fs = s3fs.S3FileSystem(**options, use_listings_cache=False)
        self.checkpointer = sk.Checkpointer(
            f"{ROOT}/run", storage_options=options, shared_memory=memory
        )

    def contenders(self, step: int) -> dict[str, tuple[Action, Action]]:
        tensors, options = self.state.tensors, self._options
        keys = [f"{ROOT}/client-{step}/{file.name}" for file in self._files]
        copies = [str(self._copies / file.name) for file in self._files]
        ours, theirs = f"{ROOT}/save-{step}", f"{ROOT}/dcp-{step}"
        # Its default of one thread is slower.
        writer = FsspecWriter(theirs, thread_count=4, sync_files=False, **options)
        return {
            "Checkpointer": (
                lambda: self.checkpointer.save(step, tensors).wait(),
                lambda: sk.load(f"{ROOT}/run", tensors, storage_options=options),
            ),
            "sk.save, sk.load": (
                lambda: sk.save(ours, tensors, storage_options=options),
                lambda: sk.load(ours, tensors, storage_options=options),
            ),
            CLIENT: (
                lambda: self._fs.put([str(file) for file in self._files], keys),
                lambda: self._fs.get(keys, copies),
            ),
            DCP: (
                lambda: dcp.save(tensors, storage_writer=writer),  # type: ignore[attr-defined]
                lambda: dcp.load(  # type: ignore[attr-defined]
                    tensors, storage_reader=FsspecReader(theirs, **options)
                ),
            ),
        }

    def race(self, name: str, write: Action, read: Action) -> tuple[float, float]:
        self.state.set(1)
        written = _timed(write)
        self.state.clear()
        taken = _timed(read)
        if name == CLIENT:
            shutil.rmtree(self._copies)
        else:
            self.state.check(1)
        return written, taken


def _measure(options: dict[str, Any], memory: Path, rounds: int) -> Any:
    contest = Contest(options, memory)
    times = defaultdict(list)
    with contest.checkpointer:
        for step in range(rounds + 1):  # The first warms up.
            entries = list(contest.contenders(step).items())
            first = step % len(entries)
            for name, actions in entries[first:] + entries[:first]:
                times[name].append(contest.race(name, *actions))
    return contest.bytes, {name: pairs[1:] for name, pairs in times.items()}


def _report(size: int, times: dict[str, list[tuple[float, float]]]) -> None:
    print(f"GPT-2's weights, {size / 1e6:.0f} MB, on {RANKS} ranks; medians, in MB/s")
    print(f"{'':18}{'write':>8}{'read':>8}")
    for name, pairs in times.items():
        rates = [size / 1e6 / statistics.median(column) for column in zip(*pairs, strict=True)]
        print(f"{name:18}{rates[0]:8.0f}{rates[1]:8.0f}")
    print("\nTimes as fast as the peer: the median of the rounds' ratios, and their range")
    for ours in (name for name in times if name not in TARGETS):
        for peer, least in TARGETS.items():
            for at, column in enumerate(("write", "read")):
                ratios = [p[at] / o[at] for o, p in zip(times[ours], times[peer], strict=True)]
                ratio = statistics.median(ratios)
                print(
                    f"{ours:18}{column:7}{peer:15}{ratio:5.2f} ({min(ratios):.2f} to "
                    f"{max(ratios):.2f})  target {least}: {'met' if ratio >= least else 'MISSED'}"
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 21), metavar="N")
    parser.add_argument("--tls", action="store_true", help="reach the server by https")
    arguments = parser.parse_args()
    isolated = seaweed.isolating_environment()
    os.environ.clear()
    os.environ.update(isolated)
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory(dir="/dev/shm") as memory,
    ):
        server = seaweed.Seaweed(Path(folder))
        server.start()
        options = server.tls_options if arguments.tls else server.options
        try:
            _report(*on_ranks(lambda: _measure(options, Path(memory), arguments.rounds)))
        finally:
            server.kill()


if __name__ == "__main__":
    main()

"""Saves and loads of tensors on a GPU, beside one large pinned copy and beside other libraries."""

import argparse
import contextlib
import functools
import itertools
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from contenders import fsync
from ranks import on_ranks
from stand_in import STAND_IN, install_stand_in
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save
from workloads import WORKLOADS

import shardkeep as sk

DOWN, UP = "one pinned copy to the host", "one pinned copy to the GPU"
SNAPSHOT, LOAD = "Shardkeep, save to memory", "Shardkeep, sk.load"
RESTORE, FROZEN = "Shardkeep, restore after a crash", "Shardkeep, save of frozen weights"
# The least speed, as a share of the pinned copy's.
TARGETS = ((SNAPSHOT, DOWN, 0.9), (LOAD, UP, 0.8), (RESTORE, UP, 0.8), (FROZEN, DOWN, 2))


class Rounds:
    """Times the contenders on one state, whose every element is checked after each load."""

    def __init__(self, workload: str, device: str, folder: Path) -> None:
        self.device, self.folder = device, folder
        shapes = WORKLOADS[workload]()
        self.state = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
        self.expected = [tensor.clone() for tensor in self.state.values()]
        self.size = sum(tensor.nbytes for tensor in self.expected)
        self.samples: dict[str, list[float]] = defaultdict(list)
        self._steps = itertools.count(1)

    def _now(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        self.samples[name].append(self._now() - start)

    @contextlib.contextmanager
    def loading(self, name: str) -> Iterator[None]:
        torch._foreach_zero_(list(self.state.values()))
        with self.timed(name):
            yield
        if not all(map(torch.equal, self.state.values(), self.expected)):
            raise AssertionError(f"{name} has loaded wrong values")

    def in_memory(self, rounds: int) -> None:
        whole = torch.randint(256, (self.size,), dtype=torch.uint8, device=self.device)
        pinned = torch.empty(self.size, dtype=torch.uint8, pin_memory=self.device == "cuda")
        pinned.copy_(whole)
        with sk.Checkpointer(self.folder / "run", keep=1) as ckpt:
            with self.timed("Shardkeep, preparing two slots"):
                ckpt.restore(self.state)
                ckpt.wait_for_snapshot()
            for _ in range(2):
                ckpt.save(next(self._steps), self.state, persist=False)
            for _ in range(rounds):
                with self.timed(DOWN):
                    pinned.copy_(whole)
                with self.timed(UP):
                    whole.copy_(pinned)
                with self.timed(SNAPSHOT):
                    ckpt.save(next(self._steps), self.state, persist=False)

    def frozen(self, rounds: int) -> None:
        weights = [torch.nn.Parameter(tensor, False) for tensor in self.state.values()]
        state = {"model": torch.nn.ParameterList(weights)}
        with sk.Checkpointer(self.folder / "frozen") as ckpt:
            for step in range(rounds + 2):
                with self.timed(FROZEN) if step >= 2 else contextlib.nullcontext():
                    ckpt.save(step, state, persist=False)
            ckpt.save(rounds + 2, {"done": True}, persist=False)  # `close` writes the newest.

    def after_crashes(self, rounds: int) -> None:
        for number in range(rounds + 1):
            with contextlib.suppress(InterruptedError), contextlib.ExitStack() as job:
                with self.loading(RESTORE if number else "first"):
                    ckpt = job.enter_context(sk.Checkpointer(self.folder / "run", keep=1))
                    ckpt.restore(self.state)
                if ckpt.restored_from != ("memory" if number else "storage"):
                    raise AssertionError(f"it was restored from {ckpt.restored_from}")
                if number == 0:
                    ckpt.save(next(self._steps), self.state).wait()
                if number < rounds:
                    raise InterruptedError
        del self.samples["first"]

    def _files(self, name: str, save: Callable[[Path], Any], load: Callable[[Path], Any]) -> None:
        path = self.folder / "files"
        path.mkdir()
        with self.timed(name.format("save")):
            save(path)
            for file in path.rglob("*"):
                fsync(file)
        load(path)  # Into the page cache.
        for _ in range(3):
            with self.loading(name.format("load")):
                load(path)
        shutil.rmtree(path)

    def _fill(self, loaded: dict[str, torch.Tensor]) -> None:
        for name, tensor in loaded.items():
            self.state[name].copy_(tensor)

    def on_storage(self, with_peers: bool) -> None:
        state = self.state
        self._files("Shardkeep, sk.{}", lambda p: sk.save(p, state), lambda p: sk.load(p, state))
        if not with_peers:
            return
        self._files(
            "safetensors, {}",
            lambda p: safetensors.torch.save_file(state, p / "file"),
            lambda p: self._fill(safetensors.torch.load_file(p / "file")),
        )
        self._files(
            "DCP, {}",
            lambda p: dcp_save(dict(state), checkpoint_id=p),
            lambda p: dcp_load(dict(state), checkpoint_id=p),
        )


def measure(workload: str, device: str, folder: Path, rounds: int, with_peers: bool) -> None:
    if device == STAND_IN:
        install_stand_in()
    job = Rounds(workload, device, folder)
    job.in_memory(rounds)
    job.frozen(rounds)
    job.after_crashes(3)
    job.on_storage(with_peers)
    print(f"\n{WORKLOADS[workload].__doc__} On {device}; medians, and the range of the rounds.\n")
    median = {name: statistics.median(each) for name, each in job.samples.items()}
    for name, each in job.samples.items():
        speed = job.size / median[name] / 1e9
        print(
            f"{name:36}{median[name]:8.3f} s{speed:7.1f} GB/s   {min(each):.3f} to {max(each):.3f}"
        )
    print()
    for name, copy, least in TARGETS:
        ratio = median[copy] / median[name]
        verdict = "met" if ratio >= least else "MISSED"
        print(f"{name:36}{ratio:.2f}x the pinned copy's speed   at least {least}x   {verdict}")
    print(end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=["large", "many"])
    parser.add_argument("--device", choices=["cuda", STAND_IN], default="cuda")
    parser.add_argument("--folder", type=Path, default="build", help="for the files")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--no-peers", action="store_true", help="leave out the other libraries")
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        print("\nThe benchmark of the GPU is skipped, as there is none.")
        return
    for workload in arguments.workload:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            options = Path(folder), arguments.rounds, not arguments.no_peers
            on_ranks(functools.partial(measure, workload, arguments.device, *options), 1)


if __name__ == "__main__":
    main()

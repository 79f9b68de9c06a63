"""What a save at every step costs a real training loop: blocking, with overlap, and the first."""

import argparse
import functools
import itertools
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from measure import largest, start_together
from ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

NOTHING, COPY, BLOCKING, OVERLAP = "no save", "plain copy", "Shardkeep", "Shardkeep, overlap"
STEPS = 2  # That are timed in each turn. One more comes first, so that each follows a save.

LOOPS = {"step": "waits for the GPU before each save", "ahead": "never waits for the GPU"}


class Setting(NamedTuple):
    title: str
    ranks: int
    config: dict[str, Any]
    batch: tuple[int, int]


SETTINGS = {
    "cpu": Setting("GPT-2 small and AdamW under FSDP2, on 2 CPU ranks", 2, {}, (1, 128)),
    "cuda": Setting(
        "A GPT-2 of 1.1B parameters and AdamW, on one GPU",
        1,
        {"n_embd": 2048, "n_layer": 20, "n_head": 16},
        (4, 1024),
    ),
}


class Job:
    def __init__(self, device: str, setting: Setting, accumulation: int) -> None:
        self.device, self._accumulation = device, accumulation
        with torch.device(device):
            self.model: Any = transformers.GPT2LMHeadModel(
                transformers.GPT2Config(**setting.config)
            )
            self._tokens = torch.randint(999, setting.batch)
        if setting.ranks > 1:
            mesh = init_device_mesh(device, (setting.ranks,))
            for module in (*self.model.transformer.h, self.model):
                fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=device != "cpu")
        self.state = {"model": self.model, "optimizer": self.optimizer, "rng": sk.RNG()}
        self._reached = 0.0
        # The hooks of one optimizer run after those for all.
        self.optimizer.register_step_pre_hook(self._note_time)

    def _note_time(self, *_: Any) -> None:
        self._reached = time.perf_counter()

    def step(self) -> float:
        """Returns how long it was held up before the optimizer's step."""
        # First, or glibc would give the gradients' pages back in whichever call next frees memory.
        self.optimizer.zero_grad()
        for _ in range(self._accumulation):
            with torch.autocast(self.device, torch.bfloat16, enabled=self.device != "cpu"):
                loss = self.model(self._tokens, labels=self._tokens).loss
            loss.backward()
        start = time.perf_counter()
        self.optimizer.step()
        return self._reached - start

    def settle(self) -> float:
        if self.device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    def start(self) -> float:
        self.settle()
        return start_together()

    def plain_copy(self) -> Callable[[], None]:
        """Of each tensor into a reused buffer; on a GPU, of as many bytes in one pinned piece."""
        slots = [slot for own in self.optimizer.state.values() for slot in own.values()]
        tensors = [
            getattr(t, "_local_tensor", t).detach() for t in (*self.model.parameters(), *slots)
        ]
        if self.device != "cpu":
            size = sum(tensor.nbytes for tensor in tensors)
            tensors = [torch.zeros(size, dtype=torch.uint8, device=self.device)]
        pins = self.device != "cpu"
        pairs = [(torch.zeros(t.shape, dtype=t.dtype, pin_memory=pins), t) for t in tensors]

        def copy() -> None:
            for buffer, tensor in pairs:
                buffer.copy_(tensor)

        return copy


def _first_save(job: Job, checkpointer: sk.Checkpointer, restores: bool) -> float:
    if restores:
        checkpointer.restore(job.state)
    for _ in range(STEPS):
        job.step()
    start = job.start()
    checkpointer.save(0, job.state, persist=False)
    stall = time.perf_counter() - start
    checkpointer.save(1, job.state, persist=False)
    checkpointer.wait_for_snapshot()  # Both slots are ready for the steps that are timed.
    return largest(stall)


def _steps_running_ahead(job: Job, save: Callable[[], object]) -> list[float]:
    """The steps of a loop that never waits for the GPU, as the GPU times them."""
    ends = [torch.cuda.Event(enable_timing=True) for _ in range(STEPS + 1)]
    for end in ends:
        save()
        job.step()
        end.record()
    job.settle()
    return [before.elapsed_time(after) / 1000 for before, after in itertools.pairwise(ends)]


def _close(checkpointer: sk.Checkpointer) -> None:
    """`close` writes the newest step, so a small one comes last."""
    checkpointer.save(10**6, {"done": True}, persist=False)
    checkpointer.close()


def measure(
    device: str, folder: Path, rounds: int, accumulation: int
) -> dict[tuple[str, str], list[float]]:
    job = Job(device, SETTINGS[device], accumulation)
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    unprepared = sk.Checkpointer(folder / "unprepared")
    samples[BLOCKING, "unprepared"].append(_first_save(job, unprepared, restores=False))
    _close(unprepared)
    blocking = sk.Checkpointer(folder / "blocking")
    overlapping = sk.Checkpointer(folder / "overlap", overlap=True)
    samples[BLOCKING, "first"].append(_first_save(job, blocking, restores=True))
    _first_save(job, overlapping, restores=True)
    os.sync()
    numbers = itertools.count(2)
    saves: dict[str, Callable[[], object]] = {
        NOTHING: lambda: None,
        COPY: job.plain_copy(),
        BLOCKING: lambda: blocking.save(next(numbers), job.state, persist=False),
        OVERLAP: lambda: overlapping.save(next(numbers), job.state, persist=False),
    }
    for _, (name, save) in itertools.product(range(rounds), saves.items()):
        for number in range(-1, STEPS):
            start = job.start()
            save()
            stall = time.perf_counter() - start
            stall += job.step()
            whole = job.settle() - start
            if number >= 0:
                samples[name, "stall"].append(largest(stall))
                samples[name, "step"].append(largest(whole))
        if device != "cpu":
            samples[name, "ahead"] += _steps_running_ahead(job, save)
    _close(blocking)
    _close(overlapping)
    return dict(samples)


def report(device: str, samples: dict[tuple[str, str], list[float]]) -> None:
    median = {key: statistics.median(figures) for key, figures in samples.items()}
    print(f"\n{SETTINGS[device].title}. A save to memory at every step; seconds, medians.\n")
    print(f"{'':20}{'stall':>9}{'step':>9}{'loss':>9}   middle half of the steps")
    loss = {}
    for name in (NOTHING, COPY, BLOCKING, OVERLAP):
        loss[name] = 1 - median[NOTHING, "step"] / median[name, "step"]
        low, _, high = statistics.quantiles(samples[name, "step"])
        figures = f"{median[name, 'stall']:9.4f}{median[name, 'step']:9.3f}{loss[name]:9.1%}"
        print(f"{name:20}{figures}   {low:.3f} to {high:.3f}")
    print()
    copy = median[COPY, "stall"]
    for name, bound in ((BLOCKING, 0.75 if device == "cpu" else 1 / 0.9), (OVERLAP, 0.05)):
        ratio, each = median[name, "stall"] / copy, sorted(samples[name, "stall"])
        verdict = "met" if ratio <= bound else "MISSED"
        print(
            f"{name:20}stall {ratio:.3f}x the plain copy   steps {each[0] / copy:.3f} to "
            f"{each[-1] / copy:.3f}   at most {bound:.2f}x   {verdict}"
        )
    for key, loop in LOOPS.items() if device != "cpu" else ():
        lost = 1 - median[NOTHING, key] / median[OVERLAP, key]
        steps = [
            f"{median[name, key]:.4f} "
            f"({min(samples[name, key]):.4f} to {max(samples[name, key]):.4f})"
            for name in (OVERLAP, NOTHING)
        ]
        verdict = "met" if lost < 0.01 else "MISSED"
        print(f"{OVERLAP:20}loses {lost:.2%} if the loop {loop}   under 1%   {verdict}")
        print(f"{'':20}a step takes {' in place of '.join(steps)}")
    first, unprepared = (
        median[BLOCKING, k] / median[BLOCKING, "stall"] for k in ("first", "unprepared")
    )
    print(f"{'first save':20}{first:.2f}x a later one after restore, and {unprepared:.1f}x without")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SETTINGS, default="cpu")
    parser.add_argument("--folder", type=Path, default="build", help="for the runs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--accumulation", type=int, help="batches in a step; on a GPU 8, else 1")
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        print("\nThe benchmark of the GPU is skipped, as there is none.")
        return
    transformers.logging.set_verbosity_error()
    accumulation = arguments.accumulation or (1 if device == "cpu" else 8)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        work = functools.partial(measure, device, Path(folder), arguments.rounds, accumulation)
        report(device, on_ranks(work, SETTINGS[device].ranks))


if __name__ == "__main__":
    main()

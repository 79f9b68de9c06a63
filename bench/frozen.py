"""A blocking save of a model whose weights are nearly all frozen, beside a plain copy of it."""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from measure import WARM_UP, largest, start_together
from ranks import on_ranks
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

TIME_BOUND, MEMORY_BOUND = 0.5, 1.2
LAYERS, WIDTH, RANK = 88, 2048, 3  # Of the adapters, which with their moments are 0.9% of it all.


def job() -> dict[str, Any]:
    layers: list[Any] = []
    for _ in range(LAYERS):
        base = torch.nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
        down, up = torch.nn.Linear(WIDTH, RANK, False), torch.nn.Linear(RANK, WIDTH, False)
        layers.append(fully_shard(torch.nn.Sequential(base, down, up)))
    model = torch.nn.Sequential(*layers)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    for weight in trained:
        weight.grad = torch.ones_like(weight)
    return {"model": model, "optimizer": torch.optim.AdamW(trained)}


def shared_bytes(run: Path) -> int:
    """Of all files in the run's folder in shared memory."""
    program = Path(sys.executable).with_name("shardkeep")
    status = json.loads(subprocess.check_output([program, "status", run, "--json"]))
    return sum(file.stat().st_size for file in Path(status["runs"][0]["path"]).iterdir())


def measure(folder: Path, rounds: int) -> None:
    state = job()
    state["optimizer"].step()
    weights = list(state["model"].parameters())
    moments = [x for own in state["optimizer"].state.values() for x in own.values() if x.ndim]
    size, frozen = (
        sum(x.nbytes for x in some)
        for some in (weights + moments, [x for x in weights if not x.requires_grad])
    )
    pairs = [(x.to_local().detach().clone(), x.to_local().detach()) for x in weights + moments]
    copies, saves = [], []
    with sk.Checkpointer(folder, keep=1) as ckpt:
        ckpt.restore(state)
        for step in range(WARM_UP + rounds):
            state["optimizer"].step()
            start = start_together()
            for buffer, tensor in pairs:
                buffer.copy_(tensor)
            copies.append(largest(time.perf_counter() - start))
            start = start_together()
            handle = ckpt.save(step, state)
            saves.append(largest(time.perf_counter() - start))
            handle.wait()
        memory = shared_bytes(folder) / size
    if dist.get_rank() != 0:
        return
    copies, saves = copies[WARM_UP:], saves[WARM_UP:]
    copy, save = statistics.median(copies), statistics.median(saves)
    each = sorted(a / b for a, b in zip(saves, copies, strict=True))
    print(f"\n{size / 1e6:,.0f} MB under FSDP2, {frozen / size:.1%} of it frozen. Medians.\n")
    print(f"plain copy     {copy:.3f} s\nShardkeep      {save:.3f} s\n")
    spread = f"rounds {each[0]:.2f} to {each[-1]:.2f}"
    for what, found, ratio, bound in (
        ("blocked", f"the time of the plain copy   {spread}", save / copy, TIME_BOUND),
        ("shared memory", "the size of the state", memory, MEMORY_BOUND),
    ):
        verdict = "met" if ratio <= bound else "MISSED"
        print(f"{what:15}{ratio:.2f}x {found:48}   at most {bound}x   {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="build", help="for the run")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        on_ranks(functools.partial(measure, Path(folder), arguments.rounds))


if __name__ == "__main__":
    main()

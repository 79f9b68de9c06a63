"""Saves of a job of the real megatron-core, beside a plain copy and Megatron's own two formats."""

import argparse
import functools
import logging
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import megatron_on_cpu
import torch
import torch.distributed as dist
from measure import BLOCKED, DURABLE, WARM_UP, Samples, largest, start_together, status_of
from ranks import on_ranks

import shardkeep as sk

with warnings.catch_warnings(action="ignore"):
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.module import Float16Module

COPY, SHARDKEEP = "plain copy", "Shardkeep"
FORMATS = ("dp_reshardable", "fully_reshardable")
TIME_BOUND, MEMORY_BOUND = 1.0, 256 << 20
LAYERS, WIDTH, VOCABULARY = 6, 1024, 16384
Wait = Callable[[], object]


class Job:
    """A Llama in bfloat16 with the distributed optimizer, on data-parallel ranks."""

    def __init__(self, folder: Path) -> None:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        megatron_on_cpu.stand_in_for_cuda()
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        halves = {"bf16": True, "params_dtype": torch.bfloat16}
        config = TransformerConfig(
            num_layers=LAYERS,
            hidden_size=WIDTH,
            ffn_hidden_size=WIDTH * 11 // 4,
            num_attention_heads=16,
            num_query_groups=4,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            normalization="RMSNorm",
            add_bias_linear=False,
            use_cpu_initialization=True,
            **halves,
        )
        layers = get_gpt_decoder_block_spec(config, False, config.normalization)
        self.core = GPTModel(config, layers, VOCABULARY, 16, position_embedding_type="rope")
        sharding = DistributedDataParallelConfig(use_distributed_optimizer=True)
        self.model = DistributedDataParallel(config, sharding, Float16Module(config, self.core))
        settings = OptimizerConfig(lr=1e-3, use_distributed_optimizer=True, **halves)
        self.optimizer = get_megatron_optimizer(settings, [self.model])
        self.state = {"model": [self.model], "optimizer": self.optimizer}
        self.folder, self.steps = folder, 0
        for buffer in self.model.buffers:
            buffer.grad_data.normal_()
        self.step()

    def step(self) -> None:
        for part in self.optimizer.chained_optimizers:
            part.prepare_grads()
            part.step_with_ready_grads()
        self.steps += 1

    def own_tensors(self) -> list[torch.Tensor]:
        """This rank's master weights and moments."""
        parts = self.optimizer.chained_optimizers
        states = [pair for part in parts for pair in part.optimizer.state.items()]
        return [x.detach() for master, own in states for x in (master, *own.values()) if x.ndim]

    def save_as_megatron(self, sharding: str, *, in_background: bool) -> Wait:
        folder = self.folder / f"{sharding}-{self.steps}"
        folder.mkdir(exist_ok=True)
        metadata = {"distrib_optim_sharding_type": sharding, "chained_optim_avoid_prefix": True}
        state = {"model": self.core.sharded_state_dict()}
        state["optimizer"] = self.optimizer.sharded_state_dict(state, metadata=metadata)
        request = dist_checkpointing.save(state, str(folder), async_sharded_save=in_background)
        queue = AsyncCallsQueue()
        if in_background:
            queue.schedule_async_request(request)
        return lambda: queue.maybe_finalize_async_calls(blocking=True)

    def clean(self) -> None:
        dist.barrier()
        for folder in self.folder.glob("*_reshardable-*") if dist.get_rank() == 0 else ():
            shutil.rmtree(folder)
        os.sync()


def times(folder: Path, rounds: int) -> tuple[Samples, int]:
    """Also returns the state's size. The contenders take turns, with a step before each save."""
    job, samples = Job(folder), defaultdict(list)
    pairs = [(tensor.clone(), tensor) for tensor in job.own_tensors()]

    def copy() -> None:
        for buffer, tensor in pairs:
            buffer.copy_(tensor)

    with sk.Checkpointer(folder / "run", keep=1) as ckpt:
        ckpt.restore(job.state)
        saves: dict[str, Callable[[], Wait | None]] = {
            COPY: copy,
            SHARDKEEP: lambda: ckpt.save(job.steps, job.state).wait,
        }
        for name in FORMATS:
            saves[name] = functools.partial(job.save_as_megatron, name, in_background=True)
        for _ in range(WARM_UP + rounds):
            copy()  # Megatron's writer forks, and the next write to each page is slow.
            for name, save in saves.items():
                job.step()
                start = start_together()
                wait = save()
                blocked = time.perf_counter() - start
                if wait is not None:
                    wait()
                    samples[name, DURABLE].append(largest(time.perf_counter() - start))
                samples[name, BLOCKED].append(largest(blocked))
                job.clean()
    size = sum(tensor.nbytes for _, tensor in pairs) * dist.get_world_size()
    return {key: own[WARM_UP:] for key, own in samples.items()}, size


def memory(folder: Path, name: str) -> float:
    """The most bytes by which a rank grows while it saves, less its shared memory."""
    job = Job(folder)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_of("VmRSS") - status_of("RssShmem")
    with sk.Checkpointer(folder / f"memory-{name}", keep=1) as ckpt:
        for step in range(3):
            if name == SHARDKEEP:
                ckpt.save(step, job.state).wait()
            else:  # In this process, so that the writer's memory counts.
                job.save_as_megatron(name, in_background=False)
                job.clean()
        return largest(status_of("VmHWM") - status_of("RssShmem") - before)


def report(samples: Samples, size: int, growth: dict[str, float]) -> None:
    medians: dict[Any, float] = {key: statistics.median(own) for key, own in samples.items()}
    copy = medians[COPY, BLOCKED]
    print(f"\n{size / 1e6:,.0f} MB of masters and moments under megatron-core. Medians.\n")
    print(f"{'':20}{BLOCKED:>9}{'x copy':>9}{DURABLE:>10}{'memory':>12}\n{COPY:20}{copy:7.3f} s")
    for name, grown in growth.items():
        blocked, durable = medians[name, BLOCKED], medians[name, DURABLE]
        line = f"{name:20}{blocked:7.3f} s{blocked / copy:8.2f}x{durable:8.2f} s"
        print(f"{line}{grown / 2**20:8.0f} MiB")
    each = sorted(
        a / b for a, b in zip(*(samples[x, BLOCKED] for x in (SHARDKEEP, COPY)), strict=True)
    )
    ratio = medians[SHARDKEEP, BLOCKED] / copy
    for line, is_met in (
        (
            f"\nblocked at most {TIME_BOUND}x (rounds {each[0]:.2f} to {each[-1]:.2f})",
            ratio <= TIME_BOUND,
        ),
        (
            f"memory under {MEMORY_BOUND >> 20} MiB beyond the slots",
            growth[SHARDKEEP] < MEMORY_BOUND,
        ),
    ):
        print(f"{line}: {'met' if is_met else 'MISSED'}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="build", help="for the checkpoints")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(dir=arguments.folder) as text:
        folder = Path(text)
        samples, size = on_ranks(functools.partial(times, folder, arguments.rounds))
        growth = {x: on_ranks(functools.partial(memory, folder, x)) for x in (SHARDKEEP, *FORMATS)}
    report(samples, size, growth)


if __name__ == "__main__":
    main()

"""How long Hugging Face's Trainer pauses for a checkpoint, with its own saving and Shardkeep's."""

import argparse
import functools
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from measure import WARM_UP, largest
from ranks import RANKS, on_ranks

import shardkeep.transformers

BOUND = 10
STAGES = {"ddp": None, "zero2": 2, "zero3": 3}


class Stopwatch(transformers.TrainerCallback):
    """From the end of a step until its checkpoint lets the slower rank go on."""

    def __init__(self) -> None:
        self.pauses: list[float] = []
        self._start = 0.0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        os.sync()  # No save pays for what the one before has left unwritten.
        dist.barrier()
        self._start = time.perf_counter()

    def on_save(self, *_: Any, **__: Any) -> None:
        self.pauses.append(largest(time.perf_counter() - self._start))


def deepspeed_config(stage: int) -> dict[str, Any]:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would have to be compiled.
    deepspeed.utils.logger.setLevel("ERROR")
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    sizes = {"reduce_bucket_size": 50_000_000, "allgather_bucket_size": 50_000_000}
    return {"zero_optimization": {"stage": stage} | sizes, "train_micro_batch_size_per_gpu": "auto"}


def pauses_of(kind: Any, stage: int | None, folder: Path, rounds: int) -> list[float]:
    rank, size = str(dist.get_rank()), str(RANKS)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS=str(torch.get_num_threads()))
    steps, watch = WARM_UP + rounds, Stopwatch()
    samples = [{"input_ids": row, "labels": row} for row in torch.randint(999, (RANKS * steps, 16))]
    with tempfile.TemporaryDirectory(dir=folder) as own:
        shared = [own]
        dist.broadcast_object_list(shared)
        arguments = transformers.TrainingArguments(
            shared[0],
            per_device_train_batch_size=1,
            max_steps=steps,
            save_steps=1,
            save_total_limit=2,
            use_cpu=True,
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
            report_to=[],
            deepspeed=deepspeed_config(stage) if stage else None,
        )
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
        trainer = kind(model, arguments, train_dataset=samples, callbacks=[watch])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
        dist.barrier()
    return watch.pauses[WARM_UP:]


def compare(strategy: str, folder: Path, rounds: int) -> None:
    title = f"ZeRO {STAGES[strategy]}" if STAGES[strategy] else "DDP"
    print(f"\nTrainer, GPT-2 small and AdamW under {title}: 1,493 MB. Seconds for a checkpoint.\n")
    medians = []
    kinds = {"its own saving": transformers.Trainer, "Shardkeep": shardkeep.transformers.Trainer}
    for name, kind in kinds.items():
        pauses = on_ranks(functools.partial(pauses_of, kind, STAGES[strategy], folder, rounds))
        medians.append(statistics.median(pauses))
        print(f"{name:16}{medians[-1]:7.3f}   rounds {min(pauses):.3f} to {max(pauses):.3f}")
    ratio = medians[0] / medians[1]
    verdict = "met" if ratio >= BOUND else "MISSED"
    print(f"\npause           {ratio:.1f}x shorter   at least {BOUND}x   {verdict}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strategy", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--folder", type=Path, default="build", help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for strategy in arguments.strategy:
        compare(strategy, arguments.folder, arguments.rounds)


if __name__ == "__main__":
    main()

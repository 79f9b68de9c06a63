"""The parts that the trainers' examples share: a model, its data, and a way to crash."""

import argparse
import os
import signal
from typing import Any

import torch
import transformers


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("run", help="the folder of the run")
    parser.add_argument("--crash-after", type=int, help="the ranks kill themselves after this step")
    return parser.parse_args()


def small_gpt2() -> Any:
    sizes: dict[str, Any] = {"vocab_size": 64, "n_embd": 32, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, n_positions=16, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def sequences() -> Any:
    """Returns 120 sequences of consecutive tokens."""
    return (torch.arange(120)[:, None] + torch.arange(16)) % 64


def crash() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)

"""What the checkpoints in tests/data/format-2 hold, and the program that wrote them.

They have copies that differ among ranks, and a model's record. Those files are never written again,
and the values here never change. `python format_2.py FOLDER` writes their like.
"""

import pathlib
import sys

import numpy as np
import torch
from format_1 import numbers
from helpers import run_ranks

import shardkeep as sk

RANKS = 4


def state_of(rank, seed):
    """Ranks 0 and 2 hold the first rows of `rows`, and ranks 1 and 3 the others."""
    model = torch.nn.Module()
    model.register_buffer("seen", torch.tensor(numbers(seed, rank + 1)))
    return {
        "same": numbers(1, 3),
        "drifted": np.full(3, 0.5 + seed * 2**-24, np.float32),
        "rows": sk.Shard(numbers(seed, 2, 3), (4, 3), (2 * (rank % 2), 0)),
        "loss": float(seed),
        "model": model,
    }


def write_run(rank, folder):
    with sk.Checkpointer(folder / "run", keep=1) as ckpt:
        ckpt.save(1, state_of(rank, 0))
        ckpt.save(2, state_of(rank, rank))


def mixtral():
    import transformers

    sizes = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes)).eval()
    for name, parameter in model.named_parameters():
        parameter.data = torch.tensor(numbers(len(name), *parameter.shape)) / 64 - 0.75
    return model


if __name__ == "__main__":
    import conftest  # noqa: F401  It sets PyTorch up for forked ranks.

    target = pathlib.Path(sys.argv[1])
    target.mkdir(parents=True)
    run_ranks(RANKS, write_run, target)
    sk.save(target / "recorded", {"model": mixtral()})

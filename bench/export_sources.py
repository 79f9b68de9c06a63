"""Writes the checkpoints that export.py converts: `export_sources.py zero|dcp|hf FOLDER COPIES`.

The first two have GPT-2 small and Adam's moments, COPIES times over, from two ranks. The last is
GPT-2 small with COPIES times its layers.
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from workloads import Shapes, gpt2_with_adam

SLOTS = ("exp_avg", "exp_avg_sq")


def parameters() -> Shapes:
    shapes = gpt2_with_adam().items()
    return {key[6:].replace(".", "_"): shape for key, shape in shapes if key.startswith("param.")}


def write_dcp(folder: Path, copies: int) -> None:
    """The copies share their memory, and DCP writes each."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    one = {
        name: distribute_tensor(torch.rand(shape), mesh, [Shard(0)])
        for name, shape in parameters().items()
    }
    model = {f"{number}.{name}": one[name] for number in range(copies) for name in one}
    optimizer = {
        "state": {name: dict.fromkeys(SLOTS, tensor) for name, tensor in model.items()},
        "param_groups": [{"lr": 0.001, "params": list(model)}],
    }
    dcp.save({"model": model, "optim": optimizer}, checkpoint_id=folder)  # type: ignore[attr-defined]


def write_zero(folder: Path) -> None:
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would have to be compiled.
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_SIZE=size)
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            for name, shape in parameters().items():
                self.register_parameter(name, torch.nn.Parameter(torch.rand(shape)))

        def forward(self) -> torch.Tensor:
            return torch.stack([p.square().sum() for p in self.parameters()]).sum()

    model = Model()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3, "reduce_bucket_size": 50_000_000},
    }
    engine = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config
    )[0]
    engine.backward(engine())
    engine.step()
    engine.save_checkpoint(str(folder))


def multiply_zero(folder: Path, copies: int) -> None:
    """Repeats the flat group in DeepSpeed's files, as the machine cannot train so large a model."""

    def numbered(named: dict[str, Any], number: int) -> dict[str, Any]:
        return {f"{number}.{name}": value for name, value in named.items()}

    def again(tensor: torch.Tensor) -> torch.Tensor:
        """With the same memory, but a storage that torch.save takes for another."""
        return torch.from_numpy(tensor.detach().numpy())

    for file in sorted(folder.glob("*/*.pt")):
        state = torch.load(file, weights_only=False)
        if "module" in state:
            state["module"] = {
                k: v for n in range(copies) for k, v in numbered(state["module"], n).items()
            }
            state["param_shapes"] = [numbered(state["param_shapes"][0], n) for n in range(copies)]
        else:
            zero = state["optimizer_state_dict"]
            inner = zero["optimizer_state_dict"]
            zero["fp32_flat_groups"] = [again(zero["fp32_flat_groups"][0]) for _ in range(copies)]
            inner["state"] = {
                n: {k: again(v) for k, v in inner["state"][0].items()} for n in range(copies)
            }
            inner["param_groups"][0]["params"] = list(range(copies))
        torch.save(state, file)


def write_hf(folder: Path, copies: int) -> None:
    import transformers

    config = transformers.GPT2Config(n_layer=12 * copies)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)


def main(kind: str, folder: Path, copies: int) -> None:
    if kind == "hf":
        write_hf(folder, copies)
        return
    on_ranks(lambda: write_dcp(folder, copies) if kind == "dcp" else write_zero(folder))
    if kind == "zero" and copies > 1:
        multiply_zero(folder, copies)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))

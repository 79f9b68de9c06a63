"""Saves and resumes FSDP2 through torch.distributed.checkpoint, in Shardkeep's format.

torchrun --nproc-per-node 2 examples/with_dcp.py runs/dcp
torchrun --nproc-per-node 3 examples/with_dcp.py runs/dcp
"""

import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from shardkeep.dcp import StorageReader, StorageWriter  # In place of FileSystemReader and -Writer.


def main(path: Path) -> None:
    model = torch.nn.Linear(8, 8)
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)

    def state_at(step: int) -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    state = state_at(0)
    if path.exists():
        load(state, storage_reader=StorageReader(path))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    for step in range(state["step"] + 1, state["step"] + 6):
        loss = (model(torch.eye(8)) - 1).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step:2}  loss {loss.item():.4f}", flush=True)
    save(state_at(step), storage_writer=StorageWriter(path, overwrite=True))


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(Path(sys.argv[1]))
    dist.destroy_process_group()

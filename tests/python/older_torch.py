"""Gives PyTorch 2.4 and 2.5 the public names under which the tests import FSDP2 and DTensor."""

import importlib

MOVED = {
    "torch.distributed.fsdp": ("fully_shard", "torch.distributed._composable.fsdp"),
    "torch.distributed.tensor": ("DTensor", "torch.distributed._tensor"),
}


def add_public_names():
    for public, (first, private) in MOVED.items():
        names = vars(importlib.import_module(public))
        if first not in names:
            names.update(vars(importlib.import_module(private)) | names)

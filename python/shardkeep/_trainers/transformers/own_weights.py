"""Loads the weights of a checkpoint that the Trainer wrote without Shardkeep."""

from pathlib import Path
from typing import Any

import transformers

from shardkeep._trainers.session import load_checkpoint

_FILES = ("model.safetensors", "pytorch_model.bin")


def load_own_weights(trainer: Any, checkpoint: Path) -> bool:
    """Collective. Returns False if they are an adapter's or FSDP's, which the Trainer loads itself.

    The Trainer would take the names in the files for those of the state_dict, and so would silently
    leave out all that transformers renames, such as experts.
    """
    files = (checkpoint / (name + end) for name in _FILES for end in ("", ".index.json"))
    file = next((file for file in files if file.is_file()), None)
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if file is None or not isinstance(model, transformers.PreTrainedModel):
        return False
    load_checkpoint(file, {"model": model}, trainer._checkpointer_options)
    return True

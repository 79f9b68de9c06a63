"""Refuses the releases, and the options of the Trainer, that Checkpointing does not support."""

from typing import Any

from transformers.utils.import_utils import is_sagemaker_mp_enabled

from shardkeep import InvalidError
from shardkeep._frameworks.versions import require

from .objects import adapts


def check_supported(trainer: Any) -> None:
    for name in ("torch", "transformers", "accelerate"):
        require(name)
    if adapts(trainer):
        require("peft")
    if trainer.is_deepspeed_enabled:
        require("deepspeed")
    args, parallel = trainer.args, getattr(trainer.accelerator, "parallelism_config", None)
    refused = {
        "sequence parallelism under DeepSpeed": (
            trainer.is_deepspeed_enabled and getattr(parallel, "sp_enabled", False),
            "its loader has no position to save",
        ),
        "XLA": (args.device.type == "xla", ""),
        "SageMaker's model parallelism": (is_sagemaker_mp_enabled(), ""),
        "auto_find_batch_size": (args.auto_find_batch_size, "give the size of a batch"),
        "save_on_each_node": (args.save_on_each_node, "all nodes need one shared folder"),
        "enable_jit_checkpoint": (
            getattr(args, "enable_jit_checkpoint", False),
            'pass checkpointer={"preempt": True} in its place',
        ),
        "push_to_hub at each save": (
            args.push_to_hub and args.hub_strategy != "end" and args.save_strategy != "no",
            'set hub_strategy="end"',
        ),
        "dataloader_in_order=False": (
            not getattr(args, "dataloader_in_order", True),
            "it has no position to save",
        ),
        f"optim={args.optim.value!r}": (
            args.optim.value.endswith("_layerwise"),
            "its state is hidden in hooks",
        ),
    }
    for option, (is_used, hint) in refused.items():
        if is_used:
            refuse(option, hint)


def refuse(option: str, hint: str) -> None:
    raise InvalidError(
        f"the Trainer's {option} is not supported with Checkpointing{hint and '; '}{hint}"
    )

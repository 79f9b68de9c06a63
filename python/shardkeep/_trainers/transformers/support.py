"""Refuses the versions and options of the Trainer that Checkpointing does not support."""

from typing import Any

import transformers
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from shardkeep import InvalidError


def check_supported(trainer: Any) -> None:
    if not hasattr(trainer, "_run_epoch") or not hasattr(trainer, "get_resumed_dataloader"):
        raise InvalidError(
            f"the Trainer of transformers {transformers.__version__} is too old for Checkpointing, "
            "which is tested with 5.27"
        )
    args, fsdp = trainer.args, getattr(trainer.accelerator.state, "fsdp_plugin", None)
    refused = {
        "deepspeed": (
            trainer.is_deepspeed_enabled,
            "use FSDP2, or a Checkpointer in your own loop",
        ),
        "FSDP1": (fsdp is not None and fsdp.fsdp_version != 2, "use FSDP2"),
        "XLA": (args.device.type == "xla", ""),
        "SageMaker's model parallelism": (is_sagemaker_mp_enabled(), ""),
        "auto_find_batch_size": (args.auto_find_batch_size, "give the size of a batch"),
        "save_on_each_node": (args.save_on_each_node, "all nodes need one shared folder"),
        "enable_jit_checkpoint": (
            args.enable_jit_checkpoint,
            'pass checkpointer={"preempt": True} in its place',
        ),
        "push_to_hub at each save": (
            args.push_to_hub and args.hub_strategy != "end" and args.save_strategy != "no",
            'set hub_strategy="end"',
        ),
        "dataloader_in_order=False": (not args.dataloader_in_order, "it has no position to save"),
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

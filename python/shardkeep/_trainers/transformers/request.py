"""What a script asks for: where to resume from, and options that cannot be served."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import get_last_checkpoint
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from shardkeep._base.arguments import refuse_url
from shardkeep._base.errors import InvalidError
from shardkeep._trainers import training

_SETTINGS = ("learning_rate", "lr_scheduler_type", "optim", "weight_decay", "seed", "data_seed")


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


def settings_of(args: Any, samples: int | None) -> dict[str, Any]:
    values = {name: getattr(args, name) for name in _SETTINGS}
    return {name: getattr(v, "value", v) for name, v in values.items()} | {"samples": samples}


@dataclass
class Request:
    """The meaning of `resume_from_checkpoint`."""

    resume: bool | None  # None leaves it to what the output folder has.
    step: int | None = None  # Of this run, to roll back to.
    source: Path | None = None  # Where a new run starts from.
    names_source: bool = False

    @classmethod
    def of(cls, given: str | os.PathLike[str] | bool | None, output_dir: str) -> Request:
        if given is None or given is False:
            return cls(given)
        refuse_url("resume_from_checkpoint", given)
        run = training.folder_in(output_dir).resolve()
        if given is True or (path := Path(given).resolve()) in (run, Path(output_dir).resolve()):
            last = get_last_checkpoint(output_dir) if Path(output_dir).is_dir() else None
            return cls(True, source=Path(last).resolve() if last else None)
        if (step := training.step_in(run, path)) is not None:
            return cls(True, step=step)
        inner = training.folder_in(path)
        return cls(True, source=inner if inner.is_dir() else path, names_source=True)


def is_trainers_own(checkpoint: Path) -> bool:
    return (checkpoint / "trainer_state.json").is_file()

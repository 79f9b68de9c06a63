"""Loads the tensors of a checkpoint that the Trainer wrote without Shardkeep."""

from pathlib import Path
from typing import Any

import transformers

from shardkeep import InvalidError
from shardkeep._trainers.session import load_checkpoint

from .objects import adapts, model_of, optimizer_of, scheduler_of

_FILES = ("model.safetensors", "pytorch_model.bin")


def is_trainers_own(checkpoint: Path) -> bool:
    return (checkpoint / "trainer_state.json").is_file()


def _partitions_in(checkpoint: Path) -> Path | None:
    """The folder that DeepSpeed has written there."""
    return next((path for path in checkpoint.glob("global_step*[0-9]") if path.is_dir()), None)


def _is_frozen(_name: str, parameter: Any) -> bool:
    return not parameter.requires_grad


def load_own_weights(trainer: Any, checkpoint: Path) -> bool:
    """Collective. Returns False if they are an adapter's or FSDP's, which the Trainer loads itself.

    The Trainer would take the names in the files for those of the state_dict, and so would silently
    leave out all that transformers renames, such as experts.
    """
    files = (checkpoint / (name + end) for name in _FILES for end in ("", ".index.json"))
    source = next((file for file in files if file.is_file()), None)
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if trainer.is_deepspeed_enabled:  # Its partitions have the master weights.
        source = _partitions_in(checkpoint) or source
    elif not isinstance(model, transformers.PreTrainedModel):
        return False
    if source is None:
        return False
    if trainer.is_deepspeed_enabled:
        model = model_of(trainer, alone=True, may_lack=_is_frozen if adapts(trainer) else None)
    load_checkpoint(source, {"model": model}, trainer._checkpointer_options)
    return True


def load_own_checkpoint(trainer: Any, checkpoint: Path) -> None:
    """Collective. Loads the model, the optimizer, the scheduler and the loss scale."""
    path, partitions = str(checkpoint), _partitions_in(checkpoint)
    has_scheduler = (checkpoint / "scheduler.pt").exists()
    with trainer._collectively("look at its own checkpoint"):
        if partitions is None and not has_scheduler:
            raise InvalidError(
                f"{path!r} has no optimizer and scheduler to resume. To start from its weights, "
                "give it to from_pretrained"
            )
        if trainer.is_deepspeed_enabled == (partitions is None):
            way = "without" if partitions is None else "with"
            raise InvalidError(
                f"the Trainer has saved {path!r} {way} DeepSpeed. Resume from it {way} DeepSpeed "
                "too; once the run has a step of Shardkeep's, it resumes either way"
            )
    if partitions is None:
        has_weights = load_own_weights(trainer, checkpoint)
    else:
        state = {"model": model_of(trainer, may_lack=_is_frozen if adapts(trainer) else None)}
        state |= optimizer_of(trainer)
        if not has_scheduler:
            state["scheduler"] = scheduler_of(trainer)
        load_checkpoint(partitions, state, trainer._checkpointer_options)
        has_weights = True
    with trainer._collectively("load of its own checkpoint"):
        if not has_weights:
            trainer._load_from_checkpoint(path)
        if has_scheduler:
            trainer._load_optimizer_and_scheduler(path)
        trainer._load_scaler(path)

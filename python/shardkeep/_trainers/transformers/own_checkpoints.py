"""Loads the tensors of a checkpoint that the Trainer wrote without Shardkeep."""

from pathlib import Path
from typing import Any

import transformers
from torch.distributed.fsdp import FullyShardedDataParallel
from transformers.trainer_utils import get_last_checkpoint

from shardkeep import InvalidError
from shardkeep._trainers.session import load_checkpoint

from .objects import adapts, model_of, optimizer_of, scheduler_of

_FILES = ("model.safetensors", "pytorch_model.bin")
_FSDP_FILES = ("pytorch_model_fsdp.bin", "pytorch_model_fsdp_0")
_FSDP_MOMENTS = "optimizer_0"


def is_trainers_own(checkpoint: Path) -> bool:
    return (checkpoint / "trainer_state.json").is_file()


def last_in(folder: str) -> str | None:
    return get_last_checkpoint(folder) if Path(folder).is_dir() else None


def _partitions_in(checkpoint: Path) -> Path | None:
    """The folder that DeepSpeed has written there."""
    return next((path for path in checkpoint.glob("global_step*[0-9]") if path.is_dir()), None)


def _is_frozen(_name: str, parameter: Any) -> bool:
    return not parameter.requires_grad


def _load(trainer: Any, source: Path, others: dict[str, Any] | None = None) -> None:
    """Loads the model, and with `others` what DeepSpeed's engine has besides.

    Of an adapter's base, DeepSpeed saves only placeholders under the second names of tied weights.
    """
    options, may_lack = trainer._checkpointer_options, None
    if adapts(trainer) and trainer.is_deepspeed_enabled:
        every = trainer.model.named_parameters(remove_duplicate=False)
        first = dict(trainer.model.named_parameters())
        tied = [f"!model/{k}" for k, x in every if k not in first and not x.requires_grad]
        options, may_lack = options | ({"only": tied} if tied else {}), _is_frozen
    model = model_of(trainer, alone=others is None, may_lack=may_lack)
    load_checkpoint(source, {"model": model} | (others or {}), options)


def _weights_in(trainer: Any, checkpoint: Path) -> Path | None:
    names = [name + end for name in _FILES for end in ("", ".index.json")]
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if trainer.is_deepspeed_enabled:
        if (partitions := _partitions_in(checkpoint)) is not None:  # They have the master weights.
            return partitions
    elif isinstance(trainer.model, FullyShardedDataParallel) and adapts(trainer):
        names = list(_FSDP_FILES)
    elif not isinstance(model, transformers.PreTrainedModel):
        return None
    return next((checkpoint / name for name in names if (checkpoint / name).exists()), None)


def load_own_weights(trainer: Any, checkpoint: Path) -> bool:
    """Collective. Returns False if the Trainer is to load them itself.

    The Trainer would take the names in the files for those of the state_dict, and so would silently
    leave out all that transformers renames, such as experts, and all of an adapter under FSDP1.
    """
    if (source := _weights_in(trainer, checkpoint)) is not None:
        _load(trainer, source)
    return source is not None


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
        _load(trainer, partitions, {} if has_scheduler else {"scheduler": scheduler_of(trainer)})
        has_weights = True
    with trainer._collectively("load of its own checkpoint"):
        if not has_weights:
            trainer._load_from_checkpoint(path)
        if has_scheduler:
            trainer._load_optimizer_and_scheduler(path)
        trainer._load_scaler(path)
    if (
        isinstance(trainer.model, FullyShardedDataParallel)
        and (checkpoint / _FSDP_MOMENTS).is_dir()
    ):
        # Accelerate reads only the state that the optimizer has, and a new one has none.
        state = {"model": trainer.model, **optimizer_of(trainer)}
        options = trainer._checkpointer_options | {"only": "optimizer"}
        load_checkpoint(checkpoint / _FSDP_MOMENTS, state, options)

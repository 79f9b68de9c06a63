"""The position in the Trainer's own data loader."""

from typing import Any

from accelerate import skip_first_batches

from shardkeep._trainers.accelerate.position import Position
from shardkeep._trainers.training_arguments import DATA_ADVICE


def position_in(trainer: Any, loader: Any) -> Position:
    per_step, size = trainer.args.gradient_accumulation_steps, trainer._train_batch_size
    whole = trainer.get_total_train_batch_size(trainer.args) // per_step
    return Position(
        loader,
        DATA_ADVICE,
        per_step=per_step,
        sizes=(size, size if trainer.accelerator.split_batches else whole),
        skip=getattr(trainer, "get_resumed_dataloader", skip_first_batches),
    )

"""The Trainer's model, optimizer and scheduler, as they go into a state."""

from collections.abc import Callable
from typing import Any

from shardkeep._trainers.accelerate.wrappers import unwrapped_optimizer, unwrapped_scheduler


def adapts(trainer: Any) -> bool:
    """Whether it trains an adapter of PEFT's."""
    return bool(getattr(trainer.model, "peft_config", None))


def engine_of(trainer: Any) -> Any:
    """DeepSpeed's engine, if the Trainer has one by now."""
    return trainer.deepspeed if trainer.is_deepspeed_enabled else None


def model_of(
    trainer: Any, *, alone: bool = False, may_lack: Callable[[str, Any], bool] | None = None
) -> Any:
    """Under DeepSpeed it is the engine, which has the optimizer too, unless `alone`."""
    if (engine := engine_of(trainer)) is None:
        return trainer.model
    from shardkeep._frameworks.deepspeed.engine import EngineView

    return EngineView(engine, has_only_model=alone, may_lack=may_lack)


def optimizer_of(trainer: Any) -> dict[str, Any]:
    if engine_of(trainer) is not None:
        return {}
    optimizer, scaler = unwrapped_optimizer(trainer.optimizer), trainer.accelerator.scaler
    return {"optimizer": optimizer} | ({} if scaler is None else {"scaler": scaler})


def scheduler_of(trainer: Any) -> Any:
    return unwrapped_scheduler(trainer.lr_scheduler)

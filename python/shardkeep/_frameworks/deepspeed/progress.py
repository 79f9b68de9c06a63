"""An engine's counters and its loss scale."""

from collections.abc import Callable
from typing import Any

import torch

from shardkeep.adapters import LoadContext, SaveContext, Scope

_COUNTERS = ("global_steps", "global_samples", "skipped_steps")
# The rest of a scaler is settings, which come from the config.
_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def _dynamic_scaler(engine: Any) -> Any:
    """The engine's loss scaler, or None if the scale is fixed."""
    wrapper = engine.optimizer
    scaler = getattr(wrapper, "loss_scaler", None) or getattr(wrapper, "loss_scale_config", wrapper)
    is_dynamic = getattr(scaler, "dynamic", False) or getattr(scaler, "dynamic_loss_scale", False)
    return scaler if is_dynamic else None


def save(context: SaveContext, prefix: str, engine: Any, scope: Scope) -> None:
    for key in _COUNTERS:
        context.value([prefix + key], getattr(engine, key), scope)
    if (scaler := _dynamic_scaler(engine)) is not None:
        plain = {k: v for k, v in vars(scaler).items() if isinstance(v, int | float | torch.dtype)}
        context.value([prefix + "loss_scaler"], plain, scope)


def load(
    context: LoadContext, prefix: str, engine: Any, scope: Scope, step: int | None
) -> Callable[[], None]:
    """Asks for the counters. Another trainer's checkpoint has none, and then `step` counts."""
    stored = [key for key in (*_COUNTERS, "loss_scaler") if context.stored.find(prefix + key)]
    for key in stored:
        context.request_value(prefix + key, scope)

    def finish() -> None:
        values = {key: context.loaded_value(prefix + key, exact=False) for key in stored}
        if (steps := values.get("global_steps", step)) is not None:
            engine.global_steps = steps
            engine.global_samples = values.get("global_samples", steps * engine.train_batch_size())
            engine.skipped_steps = values.get("skipped_steps", 0)
            engine.micro_steps = steps * engine.gradient_accumulation_steps()
        scaler, saved = _dynamic_scaler(engine), values.get("loss_scaler", {})
        if scaler is not None and "cur_iter" in saved:
            for key in _SCALER_STATE:
                if key in saved and hasattr(scaler, key):
                    setattr(scaler, key, saved[key])

    return finish

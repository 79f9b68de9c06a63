"""What tells one job of the Trainer from another, besides its arguments and its weights."""

import weakref
from collections.abc import Iterator
from typing import Any

import transformers

from shardkeep._frameworks.torch.pretrained.kinds import base_of
from shardkeep._trainers.settings import as_json, optimizer_settings

# The Trainer or a load sets these itself, or they do not change what the model learns.
_NOT_THE_MODELS = {"use_cache", "torch_dtype", "gradient_checkpointing"}
_trained: weakref.WeakSet[Any] = weakref.WeakSet()


def _base(trainer: Any) -> Any:
    return base_of(trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False))


def begins_pretrained(trainer: Any) -> bool:
    """Whether the weights are known to be those of files. It is true only once for each model.

    transformers 4 leaves no mark on a model that it has loaded.
    """
    model = _base(trainer)
    is_untouched = model not in _trained
    _trained.add(model)
    return is_untouched and hasattr(model, "_weight_conversions")


def _model_settings(prefix: str, config: dict[str, Any], common: set[str]) -> Iterator[Any]:
    for key, value in config.items():
        if key in common or key.startswith("_") or key.endswith("_token_id"):
            continue
        if isinstance(value, dict):
            yield from _model_settings(f"{prefix}{key}.", value, common)
        else:
            yield prefix + key, value


def settings_of(trainer: Any) -> dict[str, Any]:
    """A resume would bring back the saved optimizer's settings, and keep this model's config."""
    settings = optimizer_settings("optimizer", trainer.optimizer)
    if isinstance(config := getattr(_base(trainer), "config", None), transformers.PretrainedConfig):
        common = transformers.PretrainedConfig().to_dict().keys() - {"model_type"}
        settings |= _model_settings("config.", as_json(config.to_dict()), common | _NOT_THE_MODELS)
    return settings

"""Gives its first values to an adapter that was added to a model on the meta device."""

import logging
import math
from typing import Any

import torch

from . import blanks
from .adapted import adapters_of
from .blanks import Place


def _lora_values(model: Any, name: str, like: torch.Tensor) -> torch.Tensor | None:
    """As LoRA begins: one factor is random and the other is zero, so the model is its base."""
    for adapter, config in adapters_of(model).items():
        how = getattr(config, "init_lora_weights", None)
        if how not in (True, "gaussian"):
            continue
        values = torch.zeros(like.shape, device="cpu")
        if name.endswith(f".lora_A.{adapter}.weight") and how is True:
            return torch.nn.init.kaiming_uniform_(values, a=math.sqrt(5))
        if name.endswith(f".lora_A.{adapter}.weight"):
            return values.normal_(std=1 / len(values))
        if name.endswith(f".lora_embedding_B.{adapter}"):
            return values.normal_()
        if f".lora_B.{adapter}." in name or name.endswith(f".lora_embedding_A.{adapter}"):
            return values
    return None


def initialize(model: Any, lacking: dict[str, Place], originals: dict[str, Place]) -> None:
    """Collective. `originals` has what each module that is trained in full is a copy of."""
    unknown = []
    for name, place in lacking.items():
        tensor = place.tensor
        if name in originals:
            with torch.no_grad():
                tensor.copy_(originals[name].tensor)
            blanks.mark_filled([tensor])
            continue
        values = _lora_values(model, name, tensor)
        if values is None and tensor.is_floating_point():
            unknown.append(name)
            values = torch.full(tensor.shape, math.nan, device="cpu")
        if values is not None:
            blanks.put(tensor, values.to(tensor.dtype), is_collective=True)
    if unknown:
        logging.getLogger("shardkeep").warning(
            "only PEFT can compute the first values of %r and its like, so they are NaN until you "
            "load an adapter. For a new adapter of this kind, call get_peft_model after the load",
            unknown[0],
        )

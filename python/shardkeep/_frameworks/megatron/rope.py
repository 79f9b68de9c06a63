"""A live model's RoPE, under the keys of a config of transformers."""

import math
from typing import Any

# Megatron fixes these three.
_LLAMA3 = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
_YARN = ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")


def _yarn(holder: Any, factor: float) -> dict[str, Any]:
    if factor == 1:
        return {}
    truncates = getattr(holder, "correction_range_round_to_int", True)
    settings = {key: getattr(holder, key) for key in _YARN}
    return {"rope_type": "yarn", "factor": factor, "truncate": truncates} | settings


def _llama3(frequencies: Any, base: float) -> dict[str, Any]:
    """Megatron does not keep the factor, so it is worked out from the lowest frequency."""
    low, high, length = _LLAMA3.values()
    unscaled = base ** (1 / len(frequencies) - 1)
    kept = max(0, (length * unscaled / (2 * math.pi) - low) / (high - low))  # The rest is divided.
    ratio = float(frequencies[-1]) / unscaled
    factor = round((1 - kept) / (ratio - kept), 2) if kept < 0.9 else None
    return {"rope_type": "llama3", "factor": factor} | _LLAMA3


def rope_settings(chunk: Any) -> dict[str, Any]:
    """A setting that cannot be told is None, or absent."""
    config, kind = chunk.config, getattr(chunk, "position_embedding_type", None)
    if getattr(config, "multi_latent_attention", False):
        factor = config.rotary_scaling_factor if config.rope_type == "yarn" else 1
        return {"rope_theta": config.rotary_base, "rope_type": "default"} | _yarn(config, factor)
    if kind not in ("rope", "yarn"):
        return {}
    base, rope = getattr(chunk, "rotary_base", None), getattr(chunk, "rotary_pos_emb", None)
    settings = {
        "rope_theta": base,
        "rope_type": "default",
        "partial_rotary_factor": getattr(chunk, "rotary_percent", None),
    }
    if rope is None:
        return settings
    if kind == "yarn":
        return settings | _yarn(rope, rope.scaling_factor)
    if base and getattr(chunk, "rotary_scaling", False):
        return settings | _llama3(rope.inv_freq, base)
    if (linear := getattr(rope, "seq_len_interpolation_factor", None)) not in (None, 1):
        return settings | {"rope_type": "linear", "factor": linear}
    return settings

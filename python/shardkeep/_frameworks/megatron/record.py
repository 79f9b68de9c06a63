"""What goes with a model's weights for an export: its sizes, and the files that it started from."""

import json
import math
import weakref
from collections.abc import Sequence
from typing import Any

from shardkeep._frameworks.common import logger
from shardkeep.adapters import LoadContext, SaveContext, unescape

from .live import Model
from .shares import is_distributed, leaves_of

_SIZES_FILE = "megatron"
# Stored tensors are whole, and a config's vocabulary may leave out added tokens.
_NOT_RECORDED = ("expert_tensor_parallel_size", "vocab_size")
_USUAL_MULTIPLE = 128

# For each model's first chunk, the config and the tokenizer of the checkpoint that has filled it.
_model_files: weakref.WeakKeyDictionary[Any, dict[str, bytes]] = weakref.WeakKeyDictionary()


def sizes_of(model: Model) -> dict[str, int]:
    """Under the names of Megatron-LM's arguments, which the guides go by."""
    chunk = model.chunks[0]
    config = getattr(chunk, "config", None)
    settings = getattr(config, "__dict__", {})
    sizes = {k: int(x) for k, x in settings.items() if type(x) in (int, bool) and abs(x) < 2**63}
    for key in _NOT_RECORDED:
        sizes.pop(key, None)
    if "num_query_groups" in sizes:
        sizes["num_key_value_heads"] = sizes["num_query_groups"]
    if "qk_head_dim" in sizes:  # In transformers that name has the rotary part too.
        sizes["qk_nope_head_dim"] = sizes.pop("qk_head_dim")
    activation = getattr(settings.get("activation_func"), "__name__", "")
    sizes["quick_geglu"] = int(bool(sizes.get("gated_linear_unit")) and activation == "quick_gelu")
    if hasattr(chunk, "share_embeddings_and_output_weights"):
        is_tied = chunk.share_embeddings_and_output_weights
        sizes["untie_embeddings_and_output_weights"] = int(not is_tied)
    return sizes


def attach(context: SaveContext, model: Model, optimizers: Sequence[Any]) -> None:
    if context.group.rank != 0:
        return
    files = _model_files.get(model.chunks[0], {})
    facts = model.layout, list(map(id, optimizers))
    known = context.recall(key := (attach, model.name))
    if known is None or known[0] != facts:
        sizes = sizes_of(model)
        if any(".layers." in piece.label for piece in model.layout.pieces):
            sizes["stacked_layers"] = int(model.layout.stacks_layers)
        if leaves := [leaf for optimizer in optimizers for leaf in leaves_of(optimizer)]:
            sizes["use_distributed_optimizer"] = int(any(map(is_distributed, leaves)))
        known = facts, json.dumps(sizes).encode()
    context.remember(key, known)
    context.attach(model.name + "/", files | {_SIZES_FILE: known[1]})


def announce(context: LoadContext, model: Model) -> None:
    if model.name == "model":  # Guides are for that key.
        pieces = (piece for piece in model.layout.pieces if model.tensor_of(piece).requires_grad)
        context.expect_megatron_model(sizes_of(model), [unescape(x.label) for x in pieces])


def possible_tensor_ranks(context: LoadContext, name: str) -> Sequence[int]:
    """The tensor-parallel sizes for which the stored weight `name` may have been padded."""
    if (sizes := context.stored.attachment(name, _SIZES_FILE)) is not None:
        return [json.loads(sizes).get("tensor_model_parallel_size", 1)]
    return range(1, context.stored.world_size + 1) if context.stored.format == "megatron" else [1]


def _differing_setting(model: Model, config: dict[str, Any]) -> str | None:
    """A key of transformers' config that the live model differs in, with no shape to show it."""
    chunk, own = model.chunks[0], model.chunks[0].config
    rotary = config | (config.get("rope_scaling") or {}) | (config.get("rope_parameters") or {})
    is_latent = getattr(own, "multi_latent_attention", False)
    kinds = getattr(chunk, "position_embedding_type", ""), is_latent and own.rope_type
    is_scaled = getattr(chunk, "rotary_scaling", False) or "yarn" in kinds
    if is_scaled != (rotary.get("rope_type", rotary.get("type", "default")) != "default"):
        return "rope_type"
    for key, value in (
        ("rope_theta", getattr(own if is_latent else chunk, "rotary_base", None)),
        ("rms_norm_eps", own.layernorm_epsilon),
        ("num_experts_per_tok", own.moe_router_topk),
    ):
        if value is not None and not math.isclose(rotary.get(key) or value, value):
            return key
    rows = getattr(chunk, "vocab_size", None)
    spare = rows - config.get("vocab_size", rows) if rows else 0
    return None if 0 <= spare < _USUAL_MULTIPLE * own.tensor_model_parallel_size else "vocab_size"


def keep_model_files(context: LoadContext, model: Model) -> None:
    """Later saves have them too, so that an export needs no config."""
    names = (f"{model.name}/{model.label_of(piece)}" for piece in model.layout.pieces)
    name = next(filter(context.stored.find, names), None)
    if context.group.rank != 0 or name is None:
        return
    _model_files.pop(model.chunks[0], None)
    files = context.stored.model_files(name)
    if "config.json" not in files:
        return
    if key := _differing_setting(model, json.loads(files["config.json"])):
        message = "%r has another %s than the checkpoint's config, so an export will need --config"
        logger.warning(message, model.name, key)
    else:
        _model_files[model.chunks[0]] = files

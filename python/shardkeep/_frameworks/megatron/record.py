"""What goes with a model's weights for an export: its sizes, and the files that it started from."""

import json
import math
import weakref
from collections.abc import Sequence
from typing import Any

from shardkeep._frameworks.common import logger
from shardkeep.adapters import LoadContext, SaveContext, unescape

from .classes import is_a
from .live import Model
from .rope import rope_settings
from .shares import is_distributed, leaves_of

_SIZES_FILE = "megatron"
# Stored tensors are whole, and a config's vocabulary may leave out added tokens.
_NOT_RECORDED = ("expert_tensor_parallel_size", "vocab_size")
USUAL_MULTIPLE = 128  # The default of --make-vocab-size-divisible-by.
_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "relu": "relu", "squared_relu": "relu2"}

# For each model's first chunk, the config and the tokenizer of the checkpoint that has filled it.
_model_files: weakref.WeakKeyDictionary[Any, dict[str, bytes]] = weakref.WeakKeyDictionary()


def _sizes_of(model: Model) -> dict[str, int]:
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


def _in_transformers(chunk: Any) -> dict[str, Any]:
    """What a config of transformers must say of this model, where no shape shows it."""
    config, longest = chunk.config, getattr(chunk, "max_sequence_length", None)
    settings = rope_settings(chunk) | {
        "hidden_act": _ACTIVATIONS.get(getattr(config.activation_func, "__name__", "")),
        "rms_norm_eps": config.layernorm_epsilon,
    }
    if longest:
        window = config.window_size[0] + 1 if config.window_size else 0
        settings["sliding_window"] = min(window or longest, longest)
    if config.softmax_scale and not math.isclose(config.softmax_scale, config.kv_channels**-0.5):
        settings["softmax_scale"] = config.softmax_scale
    if config.num_moe_experts:
        settings["num_experts_per_tok"] = config.moe_router_topk
        settings["routed_scaling_factor"] = config.moe_router_topk_scaling_factor or 1
    return {key: value for key, value in settings.items() if value is not None}


def _record_of(model: Model, **more_sizes: int) -> str:
    chunk = model.chunks[0]
    record: dict[str, Any] = _sizes_of(model) | more_sizes
    if is_a(type(getattr(chunk, "config", None)), "TransformerConfig"):
        record["in_transformers"] = list(_in_transformers(chunk).items())
    if longest := getattr(chunk, "max_sequence_length", None):
        record["max_sequence_length"] = longest
    return json.dumps(record)


def attach(context: SaveContext, model: Model, optimizers: Sequence[Any]) -> None:
    if context.group.rank != 0:
        return
    files = _model_files.get(model.chunks[0], {})
    facts = model.layout, list(map(id, optimizers))
    known = context.recall(key := (attach, model.name))
    if known is None or known[0] != facts:
        sizes = {}
        if any(".layers." in piece.label for piece in model.layout.pieces):
            sizes["stacked_layers"] = int(model.layout.stacks_layers)
        if leaves := [leaf for optimizer in optimizers for leaf in leaves_of(optimizer)]:
            sizes["use_distributed_optimizer"] = int(any(map(is_distributed, leaves)))
        known = facts, _record_of(model, **sizes).encode()
    context.remember(key, known)
    context.attach(model.name + "/", files | {_SIZES_FILE: known[1]})


def announce(context: LoadContext, model: Model) -> None:
    if model.name == "model":  # Guides are for that key.
        pieces = (piece for piece in model.layout.pieces if model.tensor_of(piece).requires_grad)
        context.expect_megatron_model(_record_of(model), [unescape(x.label) for x in pieces])


def saved_tensor_ranks(context: LoadContext, name: str) -> int | None:
    """None unless a live model has saved the weight `name`."""
    sizes = context.stored.attachment(name, _SIZES_FILE)
    return None if sizes is None else json.loads(sizes).get("tensor_model_parallel_size", 1)


def possible_tensor_ranks(context: LoadContext, name: str) -> Sequence[int]:
    """The tensor-parallel sizes for which the stored weight `name` may have been padded."""
    if ranks := saved_tensor_ranks(context, name):
        return [ranks]
    return range(1, context.stored.world_size + 1) if context.stored.format == "megatron" else [1]


def _has_its_vocabulary(model: Model, config: dict[str, Any]) -> bool:
    """Otherwise an export by that config would cut tokens that the job has added."""
    chunk = model.chunks[0]
    rows = getattr(chunk, "vocab_size", None)
    spare = rows - config.get("vocab_size", rows) if rows else 0
    return bool(0 <= spare < USUAL_MULTIPLE * chunk.config.tensor_model_parallel_size)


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
    if not _has_its_vocabulary(model, json.loads(files["config.json"])):
        message = "%r has another vocabulary than the config, so an export will need --config"
        logger.warning(message, model.name)
    else:
        _model_files[model.chunks[0]] = files

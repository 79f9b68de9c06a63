"""Builds any model of transformers small, and compares Shardkeep with transformers on it."""

import contextlib
import copy
import inspect
import json
import warnings

import safetensors.torch
import torch
import transformers
from helpers import ROOT, bits, cli, differing, python

import shardkeep as sk

# The sizes differ where they can, so that a wrong transpose shows.
SIZES = {
    48: "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim hidden_dim lru_width "
    "word_embed_proj_dim embedding_dim input_embedding_size output_embedding_size true_hidden_size "
    "out_hidden_size projection_dim text_hidden_size vision_output_dim projector_input_dim "
    "projector_output_dim attention_hidden_size output_dim",
    40: "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "d_inner dff intermediate_size_mlp dense_intermediate_size feed_forward_size mlp_dim "
    "shared_intermediate_size block_ff_dim",
    20: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size expert_intermediate_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads attention_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts num_key_value_heads num_kv_heads zero_expert_num",
    12: "head_dim d_kv d_head v_head_dim kv_channels",
    16: "kv_lora_rank q_lora_rank hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace",
    128: "vocab_size vocab_size_per_layer_input",
    64: "max_position_embeddings n_positions",
}
LAYERS = (
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers"
)
NEEDED = {
    "head_dim",
    "num_key_value_heads",
    "n_routed_experts",
    "num_experts_per_tok",
    "num_experts",
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_GEMMA_4 = {
    "model_type": "gemma4_text",
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "vocab_size": 128,
}
_GEMMA_4 |= {
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "num_kv_shared_layers": 2,
}
# By model_type, what a config needs besides.
SPECIAL = {
    "bamba": {"mamba_n_heads": 4, "mamba_d_head": 24, "attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 10},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2},
        "ffn_config": {"hidden_size": 48, "ffn_hidden_size": 20},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 40},
    "gemma3n_vision": {"model_args": {"channel_multiplier": 0.05}},
    "gemma4_assistant": {"text_config": _GEMMA_4},
    "granitemoehybrid": {"mamba_n_heads": 4, "mamba_d_head": 24},
    "inkling2_text": {"unpadded_vocab_size": 120},
    "inkling2_loop_text": {"unpadded_vocab_size": 120},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "mamba2": {"num_heads": 8, "head_dim": 12},
    "reformer": {"is_decoder": True, "axial_pos_embds_dim": [16, 32], "axial_pos_shape": [8, 8]},
}
MOST_ELEMENTS = 60_000_000


def _shrunk(config, layers, keys):
    """The arguments that make a config small."""
    given, settings = {}, dict(vars(config))
    settings |= {old: settings[new] for old, new in config.attribute_map.items() if new in settings}
    accepted = inspect.signature(type(config).__init__).parameters
    counts = {settings.get(key) for key in LAYERS.split() if key in accepted}
    for key in accepted.keys() & settings.keys():
        value = settings[key]
        size = next((size for size, names in SIZES.items() if key in names.split()), None)
        if isinstance(value, transformers.PreTrainedConfig):
            given[key] = type(value)(**_shrunk(value, layers, keys))
        elif type(value) is int and key in LAYERS.split() and layers:
            given[key] = min(value, layers)
        elif size in keys and (type(value) is int or (value is None and key in NEEDED)):
            given[key] = size
        elif type(value) is int and key.endswith(("token_id", "token_index")) and 128 in keys:
            given[key] = value % 128
        elif isinstance(value, list) and layers and len(value) > layers and counts == {len(value)}:
            given[key] = value[:layers]
    return given | copy.deepcopy(SPECIAL.get(config.model_type, {}))


def small_config(cls, **settings):
    """Tries ever fewer changes, until the class takes them. None if it stays large."""
    every = set(SIZES)
    special = SPECIAL["gemma4_assistant"] if cls.__name__.startswith("Gemma4Assistant") else {}
    for keys in (every, every - {12, 8, 16}, {40, 20, 128, 64}, {128}, set()):
        for layers in (2, 4, None):
            with contextlib.suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                usual = cls.config_class(**copy.deepcopy(special))
                config = cls.config_class(**_shrunk(usual, layers, keys) | settings)
                with torch.device("meta"):
                    model = cls(copy.deepcopy(config))
                if sum(x.numel() for x in (*model.parameters(), *model.buffers())) < MOST_ELEMENTS:
                    return config
    return None


def small_model(name, seed=0, **settings):
    """No two of its weights are alike. None if the class cannot be built small."""
    cls = getattr(transformers, name)
    if (config := small_config(cls, **settings)) is None:
        return None
    torch.manual_seed(seed)
    model = cls(config).eval()
    unsaved = model._keys_to_ignore_on_save or ()
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point() and key not in unsaved:
            tensor.add_(torch.rand_like(tensor), alpha=0.05)
    for key, buffer in model.named_buffers():
        if key.endswith("balancing_biases"):
            buffer[-1] = -1  # from_pretrained sets this, whatever Zaya's files say.
    return model


def anew(model):
    config = copy.deepcopy(model.config)
    if isinstance(config.dtype, str):  # save_pretrained leaves it so.
        config.dtype = getattr(torch, config.dtype)
    return type(model)(config).eval()


def on_meta(model):
    with torch.device("meta"):
        return anew(model)


def tensors_of(model):
    """With the buffers that no state_dict has."""
    tensors = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict()
    return {k: bits(x) for k, x in tensors.items()}


def ties_of(model):
    names = {}
    for name, tensor in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(tensor), set()).add(name)
    return {frozenset(tie) for tie in names.values() if len(tie) > 1}


def stored_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {k: bits(x) for file in files for k, x in safetensors.torch.load_file(file).items()}


def logits_of(model):
    with torch.no_grad():
        return model.eval()(input_ids=torch.arange(24).reshape(2, 12) * 5).logits


def check_load(model, folder):
    """Into a model on the meta device, and into one that has other weights."""
    expected = type(model).from_pretrained(folder)
    for new in (on_meta(model), anew(model)):
        sk.load(folder, {"model": new})
        assert not differing(tensors_of(new), tensors_of(expected))
        assert ties_of(new) == ties_of(expected)


def _changed_keys(before, after):
    """An export may add keys, also to the configs of a model's parts."""
    return [
        key
        for key, value in before.items()
        if (_changed_keys(value, after[key]) if isinstance(value, dict) else value != after[key])
    ]


def check_export(model, folder, run, out):
    """With no config, and no Python to ask."""
    sk.save(run, {"model": model})
    assert "not checked" not in cli("convert", run, out, "--to", "hf", asks=False)
    assert not differing(stored_in(out), stored_in(folder))
    assert {file.name for file in out.iterdir()} == {file.name for file in folder.iterdir()}
    ours, theirs = (type(model.config).from_pretrained(f).to_dict() for f in (out, folder))
    assert not _changed_keys(theirs, ours)
    for file in folder.glob("generation_config.json"):
        assert json.loads((out / file.name).read_text()) == json.loads(file.read_text())


def check_round_trip(name, folder):
    (model := small_model(name)).save_pretrained(folder / "theirs")
    check_load(model, folder / "theirs")
    check_export(model, folder / "theirs", folder / "run", folder / "out")


_TORCHVISION = """
import torch
for name in ("nms", "qnms"):  # This build of torchvision cannot load its own operators.
    torch.library.define("torchvision::" + name, "(Tensor a, Tensor b, float c) -> Tensor")
"""


def python_with_timm(code, *args):
    paths = f"{ROOT / '.venv/timm'}:{ROOT / 'tests/python'}"
    return python(_TORCHVISION + code, *args, env={"PYTHONPATH": paths})

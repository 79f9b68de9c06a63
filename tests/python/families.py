"""Small models of transformers, one for each built-in guide, with no two weights alike."""

import torch
import transformers
from foreign import contents
from helpers import differing

SHARED = {"vocab_size": 131, "bos_token_id": 0, "eos_token_id": 0}
LLAMA = SHARED | {
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16,
}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(
        n_embd=32, n_layer=4, n_head=4, n_positions=16, **SHARED
    ),
    "bloom": lambda: transformers.BloomConfig(hidden_size=32, n_layer=4, n_head=4, **SHARED),
    "llama": lambda: transformers.LlamaConfig(**LLAMA),
    "mistral": lambda: transformers.MistralConfig(**LLAMA),
    "qwen2": lambda: transformers.Qwen2Config(tie_word_embeddings=True, **LLAMA),
    "mixtral": lambda: transformers.MixtralConfig(num_local_experts=4, **LLAMA),
}
# No two of the sizes are alike, so a wrong transpose or a wrong cut shows.
WIDE_HEADS = LLAMA | {"head_dim": 12}
MOE = {"moe_intermediate_size": 20, "num_experts_per_tok": 2}
BALANCED = MOE | {"n_routed_experts": 6, "n_group": 2, "topk_group": 1, "n_shared_experts": 3}
BALANCED |= {"routed_scaling_factor": 2.5, "first_k_dense_replace": 1}
LATENT = LLAMA | BALANCED | {"num_key_value_heads": 8, "kv_lora_rank": 16, "v_head_dim": 7}
LATENT |= {"qk_nope_head_dim": 10, "qk_rope_head_dim": 12}
# After a "-" comes the name of a variant.
NEWER = {
    "qwen3": lambda: transformers.Qwen3Config(tie_word_embeddings=True, **WIDE_HEADS),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        num_experts=6, norm_topk_prob=True, **WIDE_HEADS, **MOE
    ),
    "qwen3_moe-mixed": lambda: transformers.Qwen3MoeConfig(
        num_experts=6, mlp_only_layers=[1, 2], **WIDE_HEADS, **MOE
    ),
    "deepseek_v3": lambda: transformers.DeepseekV3Config(q_lora_rank=36, **LATENT),
    "deepseek_v3-plain_q": lambda: transformers.DeepseekV3Config(q_lora_rank=None, **LATENT),
    "glm4_moe": lambda: transformers.Glm4MoeConfig(
        attention_bias=True, use_qk_norm=True, **WIDE_HEADS, **BALANCED
    ),
    "glm4_moe-air": lambda: transformers.Glm4MoeConfig(
        attention_bias=True, **WIDE_HEADS, **BALANCED
    ),
    "gpt_oss": lambda: transformers.GptOssConfig(
        num_local_experts=6,
        num_experts_per_tok=2,
        sliding_window=5,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        **WIDE_HEADS,
    ),
}
TOKENS = (torch.arange(24).reshape(2, 12) * 37) % 131


def saved_model(family, folder, dtype=torch.float32):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config((CONFIGS | NEWER)[family]()).eval()
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * 0.3 + (parameter.ndim == 1)
    model.to(dtype)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias = torch.randn(len(module.weight)) * 0.3
    model.save_pretrained(folder)
    return model


def changed(original, other):
    """The weights that differ. transformers leaves a tied head out, and Shardkeep remembers it."""
    expected, found = contents(original), contents(other)
    if found.get("model/lm_head.weight") in expected.values():
        expected.setdefault("model/lm_head.weight", found["model/lm_head.weight"])
    return differing(expected, found)

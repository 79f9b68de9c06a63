"""Runs the real megatron-core on CPU ranks. Only its calls for a GPU are turned to the CPU."""

import types
import warnings

import megatron_on_cpu
import torch
import torch.distributed as dist

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.fusions.fused_bias_geglu import quick_gelu
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import (
        MLATransformerConfig,
        TransformerConfig,
        multi_latent_attention,
    )
    from megatron.core.transformer.dot_product_attention import DotProductAttention

__all__ = ["dist_checkpointing"]


def start(tp=1, pp=1, ep=1, chunks=None, whole_experts=False):
    """Call it in a forked rank, as it changes torch."""
    warnings.simplefilter("ignore")
    megatron_on_cpu.stand_in_for_cuda()
    multi_latent_attention.HAVE_TE = False  # It forgets this where there is no Transformer Engine.
    multi_latent_attention.QuantizedTensor = ()
    # Latent attention passes two widths that only Transformer Engine's attention takes. This one
    # reads them from its inputs.
    build = DotProductAttention.__init__
    DotProductAttention.__init__ = lambda self, k_channels=None, v_channels=None, **options: build(
        self, **options
    )
    parallel_state.initialize_model_parallel(
        tp,
        pp,
        chunks,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=1 if whole_experts else tp,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(1)


def place():
    """The arguments of this rank's sk.Coordinates."""
    kinds = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}
    return {
        axis: (
            getattr(parallel_state, f"get_{kind}_model_parallel_rank")(),
            getattr(parallel_state, f"get_{kind}_model_parallel_world_size")(),
        )
        for axis, kind in kinds.items()
    }


def folder_of_rank():
    (tp, _), *others = place().values()
    return f"mp_rank_{tp:02}" + "".join(f"_{rank:03}" for rank, size in others if size > 1)


def padded(vocabulary, tp):
    return -(-vocabulary // (128 * tp)) * 128 * tp


def has_whole_experts():
    return parallel_state.get_expert_tensor_parallel_world_size() == 1


def saves_a_file():
    """As Megatron-LM decides it."""
    ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_expert_data_parallel_rank()
    return 0 in ranks


def _attention_options(hf):
    options = {
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": getattr(hf, "head_dim", None),
        "add_qkv_bias": hf.model_type == "qwen2" or getattr(hf, "attention_bias", False),
        "qk_layernorm": hf.model_type.startswith("qwen3") or getattr(hf, "use_qk_norm", False),
    }
    if hf.model_type == "deepseek_v3":
        options |= {
            "qk_layernorm": True,
            "q_lora_rank": hf.q_lora_rank,
            "kv_lora_rank": hf.kv_lora_rank,
            "qk_head_dim": hf.qk_nope_head_dim,
            "qk_pos_emb_head_dim": hf.qk_rope_head_dim,
            "v_head_dim": hf.v_head_dim,
            "kv_channels": hf.v_head_dim,
            "rope_type": "rope",
        }
    if hf.model_type == "gpt_oss":
        options |= {
            "softmax_type": "learnable",
            "window_size": (hf.sliding_window - 1, 0),
            "window_attn_skip_freq": 2,
        }
    return options


def _expert_options(hf):
    if not getattr(hf, "num_local_experts", None):
        return {}
    options = {
        "num_moe_experts": hf.num_local_experts,
        "moe_ffn_hidden_size": getattr(hf, "moe_intermediate_size", hf.intermediate_size),
        "moe_router_topk": hf.num_experts_per_tok,
        "moe_token_dispatcher_type": "allgather",
    }
    if hf.model_type == "qwen3_moe":
        options["moe_router_pre_softmax"] = not hf.norm_topk_prob
    dense = getattr(hf, "mlp_only_layers", range(getattr(hf, "first_k_dense_replace", 0)))
    if dense:
        options["moe_layer_freq"] = [int(n not in dense) for n in range(hf.num_hidden_layers)]
    if hasattr(hf, "n_shared_experts"):
        options |= {
            "moe_shared_expert_intermediate_size": hf.moe_intermediate_size * hf.n_shared_experts,
            "moe_router_score_function": "sigmoid",
            "moe_router_enable_expert_bias": True,
            "moe_router_num_groups": hf.n_group,
            "moe_router_group_topk": hf.topk_group,
            "moe_router_topk_scaling_factor": hf.routed_scaling_factor,
        }
    if hf.model_type == "gpt_oss":
        options |= {
            "add_bias_linear": True,
            "activation_func": quick_gelu,
            "activation_func_clamp_value": hf.swiglu_limit,
            "glu_linear_offset": 1.0,
        }
    return options


def model_for(hf, dtype=torch.float32, chunk=None, rows=None, rope=(), **settings):
    """This rank's part of the model that a config of transformers describes.

    `rope` has pairs of arguments for GPTModel, and of the attributes that it reads for YaRN.
    """
    (_, tp), (stage, pp), (_, ep) = place().values()
    is_gpt2 = hf.model_type == "gpt2"
    options = {"activation_func": lambda x: torch.nn.functional.gelu(x, approximate="tanh")}
    if not is_gpt2:
        options = {
            "ffn_hidden_size": hf.intermediate_size,
            "normalization": "RMSNorm",
            "layernorm_epsilon": hf.rms_norm_eps,
            "gated_linear_unit": True,
            "activation_func": torch.nn.functional.silu,
            "add_bias_linear": False,
        }
        options |= _attention_options(hf) | _expert_options(hf)
    options |= {"num_layers": hf.num_hidden_layers, "num_attention_heads": hf.num_attention_heads}
    rotary = {} if is_gpt2 else hf.rope_parameters
    chunks = parallel_state.get_virtual_pipeline_model_parallel_world_size()
    config = (MLATransformerConfig if "kv_lora_rank" in options else TransformerConfig)(
        hidden_size=hf.hidden_size,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        virtual_pipeline_model_parallel_size=chunks,
        expert_model_parallel_size=ep,
        expert_tensor_parallel_size=parallel_state.get_expert_tensor_parallel_world_size(),
        use_cpu_initialization=True,
        pipeline_dtype=dtype,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        **({"hidden_dropout": 0.0, "attention_dropout": 0.0} | options | settings),
    )
    vars(config).update(pair for pair in rope if pair[0].startswith("yarn_"))
    positions = {
        "position_embedding_type": "learned_absolute" if is_gpt2 else "rope",
        "rotary_base": rotary.get("rope_theta", 10000),
        "rotary_percent": rotary.get("partial_rotary_factor", 1.0),
    }
    positions.update(pair for pair in rope if not pair[0].startswith("yarn_"))
    model = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, False, config.normalization, vp_stage=chunk),
        rows or padded(hf.vocab_size, tp),
        hf.max_position_embeddings,
        pre_process=stage == 0 and not chunk,
        post_process=stage == pp - 1 and chunk in (None, (chunks or 1) - 1),
        parallel_output=False,
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        vp_stage=chunk,
        **positions,
    )
    return model.to(dtype).eval()


def arguments_for(hf):
    """Those of Megatron-LM's that say what the model is."""
    sizes = {"tp": "tensor", "pp": "pipeline", "ep": "expert"}
    return types.SimpleNamespace(
        num_layers=hf.num_hidden_layers,
        num_attention_heads=hf.num_attention_heads,
        group_query_attention=hf.model_type != "gpt2",
        num_query_groups=getattr(hf, "num_key_value_heads", 1),
        swiglu=hf.model_type not in ("gpt2", "gpt_oss"),
        quick_geglu=hf.model_type == "gpt_oss",
        expert_tensor_parallel_size=parallel_state.get_expert_tensor_parallel_world_size(),
        untie_embeddings_and_output_weights=not hf.tie_word_embeddings,
        make_vocab_size_divisible_by=128,
        vocab_size=hf.vocab_size - 1,
        **{f"{sizes[axis]}_model_parallel_size": size for axis, (_, size) in place().items()},
    )


@torch.no_grad()
def logits_of(model, tokens):
    """A forward pass through all ranks. Only those of the last stage get a result."""
    length = tokens.shape[1]
    if not model.pre_process:
        hidden = torch.empty(length, len(tokens), model.config.hidden_size)
        dist.recv(hidden, parallel_state.get_pipeline_model_parallel_prev_rank())
        model.set_input_tensor(hidden)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    output = model(tokens, torch.arange(length).expand_as(tokens), mask)
    if model.post_process:
        return output
    dist.send(output.contiguous(), parallel_state.get_pipeline_model_parallel_next_rank())
    return None


def trained_optimizer(model, distributed=False):
    """After one step with the weights themselves for gradients. A slot then tells its weight."""
    settings = DistributedDataParallelConfig(use_distributed_optimizer=distributed)
    wrapped = DistributedDataParallel(model.config, settings, model)
    config = OptimizerConfig(
        lr=0.0, bf16=True, params_dtype=torch.bfloat16, clip_grad=0.0, adam_beta1=0.5,
        use_distributed_optimizer=distributed,
    )  # fmt: skip
    optimizer = get_megatron_optimizer(config, [wrapped])
    for parameter in model.parameters():
        parameter.main_grad.copy_(parameter.detach())
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        part._copy_model_grads_to_main_grads()
        part.optimizer.step()
    return optimizer

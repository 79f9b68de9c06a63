"""--merge-adapter, against PEFT's own merge and the logits of the model with its adapter."""

import copy
import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from helpers import cli

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore:The following alpha_pattern"),
]

TOKENS = torch.arange(50).reshape(2, 25)
SIZES = {"vocab_size": 53, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
DECODER = SIZES | {
    "hidden_size": 40,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
}
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def causal(model_type, sizes=DECODER, **settings):
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def llama(**settings):
    return causal("llama", **settings)


def gpt2():
    return causal("gpt2", SIZES, n_positions=31, n_embd=20, n_inner=44, n_layer=2, n_head=2)


def with_biases():
    """Its q_proj and o_proj are square."""
    return llama(attention_bias=True, mlp_bias=True, head_dim=10)


def tied():
    return llama(tie_word_embeddings=True)


def shake(parameters):
    for parameter in parameters:
        parameter.data += 0.1 * torch.randn_like(parameter)


def adapt(folder, base, vocabulary=None, save_base=None, **settings):
    """Saves `base`, and an adapter for it that has been trained. Returns the model with both."""
    import peft

    torch.manual_seed(0)
    shake(base.parameters())
    (save_base or type(base).save_pretrained)(base, folder / "base")
    base.name_or_path = str(folder / "base")
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | settings))
    shake(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained(folder / "adapter")
    return model.eval()


def merge(folder, *options, to="hf", status=0):
    arguments = [folder / "adapter", folder / "merged", "--to", to, "--merge-adapter"]
    return cli("convert", *arguments, *options, status=status, asks=True)


def merged_model(folder, kind, **settings):
    merge(folder)
    model, info = kind.from_pretrained(folder / "merged", output_loading_info=True, **settings)
    assert not any(info.values()), info
    return model


def assert_same_logits(ours, theirs):
    with torch.no_grad():
        found, expected = ours(TOKENS).logits.float(), theirs(TOKENS).logits.float()
    noise = 30 * torch.finfo(ours.dtype).eps
    assert (found - expected).norm() <= noise * expected.norm()


def assert_within_a_rounding(ours, theirs):
    """One unit in the last place of the largest element. DoRA's norms are sums in another order."""
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert (ours[name].dtype, ours[name].shape) == (expected.dtype, expected.shape), name
        unit = torch.finfo(expected.dtype).eps * expected.abs().max().item()
        units = 3 if expected.dtype == torch.float32 else 1
        assert (ours[name].double() - expected.double()).abs().max() <= units * unit, name


ALL = {"target_modules": "all-linear"}
EMBEDDING = {"target_modules": ["embed_tokens", "q_proj"]}
BOTH_ENDS = {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}
PATTERNS = {
    "rank_pattern": {"^model.layers.1.mlp.up_proj": 7, "proj": 9, "[kv]_proj": 2},
    "alpha_pattern": {r"0\.self_attn\..*": 11, "q_proj": 0.5, "^layers.1.mlp.down_proj": 99},
}
CASES = {
    "plain": (llama, ALL),
    "rslora": (llama, ALL | {"use_rslora": True}),
    "dora": (llama, ALL | {"use_dora": True}),
    "patterns": (llama, ALL | PATTERNS),
    "patterns of rslora": (llama, ALL | PATTERNS | {"use_rslora": True}),
    "embeddings": (llama, BOTH_ENDS),
    "dora of embeddings": (llama, BOTH_ENDS | {"use_dora": True}),
    "conv1d": (gpt2, ALL),
    "square conv1d alone": (gpt2, {"target_modules": r".*attn\.c_proj"}),
    "dora of conv1d": (gpt2, ALL | {"use_dora": True}),
    "square linear": (with_biases, ALL),
    "lora_bias": (with_biases, ALL | {"lora_bias": True}),
    "all biases": (with_biases, {"target_modules": ["q_proj"], "bias": "all"}),
    "biases of lora": (with_biases, {"target_modules": ["q_proj"], "bias": "lora_only"}),
    "saved modules": (llama, ALL | {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    "saved module with a bias": (
        with_biases,
        {"target_modules": ["q_proj"], "modules_to_save": ["mlp"], "bias": "all"},
    ),
    "grown": (llama, ALL | {"vocabulary": 59}),
    "grown and saved": (llama, ALL | {"vocabulary": 59, "modules_to_save": ["embed_tokens"]}),
    "grown and adapted": (llama, BOTH_ENDS | {"vocabulary": 59}),
    "tokens": (llama, ALL | {"trainable_token_indices": [40, 0, 41, 7]}),
    "grown tokens": (llama, ALL | {"vocabulary": 59, "trainable_token_indices": [58, 53, 2]}),
    "tokens by module": (
        llama,
        ALL | {"trainable_token_indices": {"embed_tokens": [3, 1], "lm_head": [52]}},
    ),
    "matrix as a parameter": (
        with_biases,
        {"target_modules": ["k_proj"], "target_parameters": ["q_proj.weight", "up_proj.weight"]},
    ),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("case", CASES)
def test_a_merge_is_pefts(tmp_path, case, dtype):
    make, settings = CASES[case]
    base = make().to(dtype)
    model = adapt(tmp_path, base, **settings)
    ours = merged_model(tmp_path, type(base))
    assert_same_logits(ours, model)
    assert_within_a_rounding(ours.state_dict(), model.merge_and_unload().state_dict())


# Settings, and whether the tie lasts. PEFT's own merge is no judge: it writes into the one tensor.
TIED_CASES = {
    "untouched": (ALL, True),
    "embedding": (EMBEDDING, False),
    "head": ({"target_modules": ["lm_head"]}, False),
    "both": (BOTH_ENDS, False),
    "both as one": (BOTH_ENDS | {"ensure_weight_tying": True}, True),
    "dora": (EMBEDDING | {"use_dora": True}, False),
    "saved embedding": (ALL | {"modules_to_save": ["embed_tokens"]}, False),
    "saved head": (ALL | {"modules_to_save": ["lm_head"]}, False),
    "saved both": (ALL | {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
    "saved as one": (
        ALL | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        True,
    ),
    "grown": (ALL | {"vocabulary": 59}, True),
    "grown embedding": (EMBEDDING | {"vocabulary": 59}, False),
    "grown head": ({"target_modules": ["lm_head"], "vocabulary": 59}, False),
    "grown and saved": (ALL | {"vocabulary": 59, "modules_to_save": ["embed_tokens"]}, False),
    "grown and saved head": (ALL | {"vocabulary": 59, "modules_to_save": ["lm_head"]}, False),
    "tokens": (ALL | {"trainable_token_indices": [5, 2]}, True),
    "grown tokens": (ALL | {"vocabulary": 59, "trainable_token_indices": [57, 2]}, True),
    "grown tokens by module": (
        ALL | {"vocabulary": 59, "trainable_token_indices": {"embed_tokens": [57]}},
        True,
    ),
    "same tokens": (ALL | {"trainable_token_indices": {"embed_tokens": [4], "lm_head": [4]}}, True),
    "own tokens": (ALL | {"trainable_token_indices": {"embed_tokens": [4], "lm_head": [9]}}, False),
    "head's tokens": (ALL | {"trainable_token_indices": {"lm_head": [9]}}, False),
}


def save_head_too(base, folder):
    base.save_pretrained(folder)
    weights = {name: tensor.clone() for name, tensor in base.state_dict().items()}
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("save_base", [None, save_head_too])
@pytest.mark.parametrize("case", TIED_CASES)
def test_a_tied_head_gives_the_adapters_logits(tmp_path, case, save_base):
    settings, stays_tied = TIED_CASES[case]
    model = adapt(tmp_path, tied(), save_base=save_base, **settings)
    ours = merged_model(tmp_path, transformers.LlamaForCausalLM)
    assert_same_logits(ours, model)
    assert ours.config.tie_word_embeddings == stays_tied


def test_linear_layers_beside_conv1d_are_not_transposed(tmp_path):
    """PEFT saves fan_in_fan_out as it is for the last layer, which is the head."""
    model = adapt(tmp_path, gpt2(), target_modules=["c_proj", "lm_head", "wte"])
    assert not json.loads((tmp_path / "adapter/adapter_config.json").read_text())["fan_in_fan_out"]
    assert_same_logits(merged_model(tmp_path, transformers.GPT2LMHeadModel), model)


def save_as_in_memory(base, folder):
    base.save_pretrained(folder, save_original_format=False)


STACKS = ["experts.gate_up_proj", "experts.down_proj"]
EXPERTS = {
    "qwen3": ("qwen3_moe", {"num_experts": 5, "moe_intermediate_size": 14}),
    "square down": ("qwen3_moe", {"num_experts": 5, "moe_intermediate_size": 40}),
    "transposed": ("gpt_oss", {"num_local_experts": 5}),
    "transposed and square": ("gpt_oss", {"num_local_experts": 5, "intermediate_size": 40}),
}


def mixture(case):
    model_type, sizes = EXPERTS[case]
    return causal(model_type, num_experts_per_tok=2, experts_implementation="eager", **sizes)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("case", EXPERTS)
def test_stacked_experts_are_merged(tmp_path, case, dtype):
    base = mixture(case).to(dtype)
    settings = {"target_parameters": STACKS, "rank_pattern": {"experts.down_proj": 2}}
    model = adapt(tmp_path, base, None, save_as_in_memory, target_modules=["q_proj"], **settings)
    ours = merged_model(tmp_path, type(base), experts_implementation="eager")
    if dtype == torch.float32:  # With less, a rounding may choose another expert.
        assert_same_logits(ours, model)
    assert_within_a_rounding(ours.to(dtype).state_dict(), model.merge_and_unload().state_dict())


def test_square_experts_alone_are_refused(tmp_path):
    base = mixture("transposed and square")
    adapt(tmp_path, base, target_modules=[], target_parameters=STACKS[1:])
    assert "in more than one way" in merge(tmp_path, status=2)


def save_weights(base, folder):
    folder.mkdir()
    safetensors.torch.save_file(base.state_dict(), folder / "model.safetensors")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"lora_bias": True}], ids=str)
def test_convolutions_are_merged(tmp_path, settings, dtype):
    layers = [
        torch.nn.Conv1d(4, 6, 5),
        torch.nn.Conv2d(7, 9, (2, 5)),
        torch.nn.Conv2d(8, 8, 1),
        torch.nn.Conv3d(2, 11, (4, 1, 5)),
    ]
    base = torch.nn.Sequential(*layers).to(dtype)
    model = adapt(tmp_path, base, None, save_weights, target_modules=list("0123"), **settings)
    merge(tmp_path, "--base", tmp_path / "base")
    ours = safetensors.torch.load_file(tmp_path / "merged/model.safetensors")
    assert_within_a_rounding(ours, model.merge_and_unload().state_dict())


def test_a_convolution_in_groups_is_refused(tmp_path):
    base = torch.nn.Sequential(torch.nn.Conv2d(6, 9, 2, groups=3))
    adapt(tmp_path, base, None, save_weights, target_modules=["0"])
    assert "in groups" in merge(tmp_path, "--base", tmp_path / "base", status=2)


def test_a_new_head_is_added(tmp_path):
    def save_encoder(base, folder):
        base.save_pretrained(folder)
        weights = safetensors.torch.load_file(folder / "model.safetensors")
        del weights["classifier.weight"], weights["classifier.bias"]
        safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})

    sizes = {"hidden_size": 24, "intermediate_size": 38, "num_attention_heads": 2, "num_labels": 3}
    config = transformers.BertConfig(vocab_size=53, num_hidden_layers=2, **sizes)
    base = transformers.BertForSequenceClassification(config)
    model = adapt(tmp_path, base, None, save_encoder, task_type="SEQ_CLS")
    assert_same_logits(merged_model(tmp_path, type(base)), model)


def test_another_dtype_is_rounded_once(tmp_path):
    model = adapt(tmp_path, llama().bfloat16(), modules_to_save=["norm"], **ALL)
    expected = model.float().merge_and_unload()
    for name, dtype in ("fp32", torch.float32), ("fp16", torch.float16):
        merge(tmp_path, "--dtype", name, "--force")
        ours = safetensors.torch.load_file(tmp_path / "merged/model.safetensors")
        assert_within_a_rounding(ours, copy.deepcopy(expected).to(dtype).state_dict())


@pytest.mark.parametrize("to", ["megatron", "dcp", "shardkeep"])
def test_a_merge_goes_to_other_formats(tmp_path, to):
    model = adapt(tmp_path, tied(), **EMBEDDING)
    merge(tmp_path, *["--tp", 2] * (to == "megatron"), to=to)
    if to != "megatron":  # Only that format has a config.
        config = json.loads((tmp_path / "base/config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    cli("convert", tmp_path / "merged", tmp_path / "back", "--to", "hf")
    assert_same_logits(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "back"), model)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_a_base_that_the_initialization_has_changed_is_refused(tmp_path, start):
    model = adapt(tmp_path, llama(), init_lora_weights=start, **ALL)
    assert f"initialized by '{start}'" in merge(tmp_path, status=2)
    # The message's advice.
    shutil.rmtree(tmp_path / "base")
    copy.deepcopy(model).unload().save_pretrained(tmp_path / "base")
    config = tmp_path / "adapter/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"init_lora_weights": True}))
    assert_same_logits(merged_model(tmp_path, transformers.LlamaForCausalLM), model)

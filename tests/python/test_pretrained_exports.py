"""--to hf writes what save_pretrained writes, and refuses what the model would not take."""

import json
import os
import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from helpers import ROOT, cli, cli_json, data_files, differing, python, run_ranks
from small_models import (
    check_export,
    logits_of,
    python_with_timm,
    small_model,
    stored_in,
    tensors_of,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

MOE = "Qwen3MoeForCausalLM"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(source, *options, out="out", **more):
    return cli("convert", source, out, "--to", "hf", *options, **more)


def exported(out="out", **options):
    cls = transformers.AutoModelForCausalLM
    model, info = cls.from_pretrained(out, output_loading_info=True, **options)
    assert not any(info.values()), info
    return model


def without_a_record(model, state=None, path="plain"):
    """As an older release or another system has it, with the config in "base"."""
    sk.save(path, {"model": dict(model.state_dict() if state is None else state)})
    model.config.save_pretrained("base")
    return path


@pytest.mark.parametrize(
    "name", [MOE, "GptOssForCausalLM", "ViTModel", "T5ForConditionalGeneration"]
)
def test_a_live_save_exports_as_save_pretrained_saves(name, tmp_path):
    (model := small_model(name)).save_pretrained("theirs")
    check_export(model, tmp_path / "theirs", "run", tmp_path / "out")


def _train_sharded(rank):
    model = small_model(MOE)
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    with sk.Checkpointer("run", keep=None) as checkpointer:
        checkpointer.save(1, {"model": torch.compile(model)})
        model.generation_config.max_length = 33
        checkpointer.save(2, {"model": torch.compile(model)})


def test_each_step_of_a_sharded_run_has_its_own_configs(tmp_path):
    run_ranks(3, _train_sharded)
    small_model(MOE).save_pretrained("theirs")
    for step, length in zip(sorted(tmp_path.glob("run/step-*")), (None, 33), strict=True):
        export(step, "--force", asks=False)
        assert stored_in(tmp_path / "out") == stored_in(tmp_path / "theirs")
        assert exported().generation_config.max_length == length
        assert exported().config.architectures == [MOE]


def test_the_record_has_no_name_and_follows_its_model(tmp_path):
    model, ema = small_model(MOE), small_model("MixtralForCausalLM")
    sk.save("run", {"model": model, "ema": torch.nn.ModuleDict({"net": ema})})
    assert len(sk.open("run")) == len(model.state_dict()) + len(ema.state_dict())
    cli("convert", "run", "copy", "--only", "ema", "--rename", "ema=model")
    export("copy", asks=False)
    assert torch.equal(logits_of(exported()), logits_of(ema))
    sk.save("alone", {"model": ema})
    cli("convert", "alone", "megatron", "--to", "megatron", "--ep", "2")
    export("megatron", out="back")
    assert torch.equal(logits_of(exported("back")), logits_of(ema))


def test_a_model_beside_other_weights_must_be_chosen():
    model = small_model("LlamaForCausalLM")
    sk.save("run", {"model": torch.nn.ModuleDict({"lm": model, "value": torch.nn.Linear(2, 1)})})
    (glob,) = re.findall(r"--only '(.*?)'", export("run", status=2))
    export("run", "--only", glob)
    assert torch.equal(logits_of(exported()), logits_of(model))


def test_what_the_class_would_not_take_is_refused_before_anything_is_written(tmp_path):
    model = small_model("LlamaForCausalLM")
    sk.save("run", {"model": model})
    assert "random values for 'model/lm_head.weight'" in export(
        "run", "--only", "!*head*", status=2, asks=False
    )
    wrong = ("--rename", "self_attn=attention")
    (rule,) = re.findall(
        r"--rename '(.*?)'", export("run", *wrong, "--dry-run", status=2, asks=False)
    )
    model.lm_head = torch.nn.Linear(48, 3, bias=False)
    sk.save("head", {"model": model})
    assert "has the shape [3, 48], but the config's LlamaForCausalLM takes [128, 48]" in export(
        "head", status=2
    )
    model.lm_head = torch.nn.Linear(48, 128)
    sk.save("bias", {"model": model})
    assert "would not take 'model/lm_head.bias'" in export("bias", status=2)
    assert sorted(os.listdir()) == ["bias", "head", "run"]
    export("run", *wrong, "--rename", rule)
    assert torch.equal(logits_of(exported()), logits_of(small_model("LlamaForCausalLM")))
    export("bias", "--allow", "other-class", out="allowed")
    assert "lm_head.bias" in stored_in(tmp_path / "allowed")


def test_a_config_with_other_heads_of_the_same_shapes_is_refused():
    sk.save("run", {"model": (model := small_model("LlamaForCausalLM"))})
    config = model.config
    config.num_attention_heads *= 2
    config.num_key_value_heads *= 2
    config.head_dim //= 2
    config.save_pretrained("base")
    assert "where the saved model had" in export("run", "--config", "base", status=2)


def test_transformers_is_asked_about_other_sources(tmp_path):
    model = small_model("MixtralForCausalLM", tie_word_embeddings=True)
    model.config.save_pretrained("base")
    model.resize_token_embeddings(140, mean_resizing=False)
    dcp.save({"model": model.state_dict()}, checkpoint_id="dcp", no_dist=True)
    model.save_pretrained("theirs")
    assert "not checked" not in export("dcp", "--config", "base", asks=True)
    assert stored_in(tmp_path / "out") == stored_in(tmp_path / "theirs")
    assert torch.equal(logits_of(exported()), logits_of(model))
    assert exported().config.architectures == ["MixtralForCausalLM"]


@pytest.mark.slow
def test_an_answer_shows_the_likely_rename_and_the_class_that_fits():
    model = small_model("LlamaForSequenceClassification", pad_token_id=0)
    source = without_a_record(model, {f"net.{k}": x for k, x in model.state_dict().items()})
    small_model("LlamaForCausalLM").save_pretrained("base")
    (rule,) = re.findall(
        r"--rename '(.*?)'", export(source, "--config", "base", status=2, asks=True)
    )
    export(source, "--config", "base", "--rename", rule, asks=True)
    config = transformers.AutoConfig.from_pretrained("out")
    assert config.architectures == ["LlamaForSequenceClassification"]
    without_head = ("--only", "!*score*", "--rename", rule, "--force")
    assert "lm_head" in export(source, "--config", "base", *without_head, status=2, asks=True)


@pytest.mark.slow
def test_a_folder_keeps_its_names_and_what_transformers_ignores(tmp_path):
    import safetensors.torch

    small_model("DeepseekV3ForCausalLM").save_pretrained("theirs")
    file = "theirs/model.safetensors"
    tensors = {k: x.clone() for k, x in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(tensors | {"model.layers.61.enorm.weight": torch.ones(48)}, file)
    export("theirs", asks=True)
    assert stored_in(tmp_path / "out") == stored_in(tmp_path / "theirs")


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["experts.1.", "experts.3.", "experts.3.up_proj"])
def test_a_folder_that_has_lost_an_expert_is_refused(lost):
    import safetensors.torch

    small_model(MOE).save_pretrained("theirs")
    file = "theirs/model.safetensors"
    tensors = {k: x.clone() for k, x in safetensors.torch.load_file(file).items() if lost not in k}
    safetensors.torch.save_file(tensors, file)
    assert "experts" in export("theirs", status=2, asks=True)
    assert not os.path.exists("out")


def test_floats_do_not_go_out_under_a_quantized_models_config(tmp_path):
    source = without_a_record(small_model("LlamaForCausalLM"))
    config = json.loads((file := tmp_path / "base/config.json").read_text())
    file.write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    assert "no weight is quantized" in export(source, "--config", "base", status=2)


def test_version_4s_keys_for_the_rope_need_no_python(tmp_path):
    source = without_a_record(small_model("LlamaForCausalLM", rope_parameters=dict(LLAMA3)))
    export(source, "--config", "base", asks=False)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config["rope_scaling"] | {"rope_theta": config["rope_theta"]} == LLAMA3


def test_ropes_that_version_4_would_not_read_are_refused_with_no_python():
    source = without_a_record(model := small_model("Olmo3ForCausalLM"))
    options = source, "--config", "base"
    assert "--allow rope-scaling" in export(*options, asks=False, status=2)
    export(*options, "--allow", "rope-scaling", asks=False)
    assert torch.equal(logits_of(exported()), logits_of(model))


@pytest.mark.slow
def test_no_code_that_a_config_names_is_run(tmp_path):
    source = without_a_record(small_model("LlamaForCausalLM"))
    (tmp_path / "base/modeling_own.py").write_text("open('ran', 'w')")
    (tmp_path / "transformers.py").write_text("open('ran', 'w')")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "modeling_own.Config"}}
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    assert "not checked against the config: transformers" in export(
        source, "--config", "base", asks=True
    )
    assert not (tmp_path / "ran").exists()


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "name",
    [
        "DeepseekV3ForCausalLM", "MixtralForCausalLM", "DeepseekV2ForCausalLM", MOE,
        "Glm4MoeForCausalLM", "OlmoeForCausalLM", "Qwen2MoeForCausalLM", "Qwen3NextForCausalLM",
        "Gemma3ForConditionalGeneration", "LlavaForConditionalGeneration",
        "Qwen2VLForConditionalGeneration", "Qwen2_5_VLForConditionalGeneration",
        "GPTNeoXForCausalLM",
    ],
)  # fmt: skip
def test_the_built_in_guides_serve_with_no_python(name, tmp_path):
    (model := small_model(name)).save_pretrained("theirs")
    assert "not checked" in export(without_a_record(model), "--config", "base", asks=False)
    assert not differing(stored_in(tmp_path / "out"), stored_in(tmp_path / "theirs"))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(("source", "asks"), [("run", False), ("theirs", False), ("theirs", True)])
def test_a_cast_leaves_in_fp32_what_transformers_does(source, asks, tmp_path):
    model = small_model("DeepseekV3ForCausalLM")
    model.save_pretrained("theirs")
    sk.save("run", {"model": model})
    exported("theirs", dtype=torch.bfloat16).save_pretrained("expected")
    export(source, "--dtype", "bf16", asks=asks)
    assert not differing(stored_in(tmp_path / "out"), stored_in(tmp_path / "expected"))
    rows = cli_json(
        "convert", source, "dry", "--to", "hf", "--dtype", "bf16", "--dry-run", asks=False
    )
    assert [row["dtype"] for row in rows["tensors"]].count("float32") == 2


def test_a_head_that_has_come_apart_is_written_and_the_config_says_so():
    model = small_model("LlamaForCausalLM", tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(128, 48))
    sk.save("run", {"model": model})
    export("run")
    assert not exported().config.tie_word_embeddings
    assert torch.equal(logits_of(exported()), logits_of(model))


def test_flan_t5s_config_says_to_version_4_that_its_head_is_its_own(tmp_path):
    model = small_model("T5ForConditionalGeneration", tie_word_embeddings=False)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    sk.save("run", {"model": model})
    export("run", asks=False)
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] is False
    assert not differing(tensors_of(type(model).from_pretrained("out")), tensors_of(model))


def test_a_model_that_needs_more_than_its_config_is_exported_unchecked(tmp_path):
    class Scaled(transformers.MixtralForCausalLM):
        def __init__(self, config, scale):
            super().__init__(config)

    model = Scaled(small_model("MixtralForCausalLM").config, 2)
    model.save_pretrained("theirs")
    sk.save("run", {"model": model})
    assert "not checked" in export("run")
    assert stored_in(tmp_path / "out") == stored_in(tmp_path / "theirs")


def test_a_damaged_record_stops_the_export(tmp_path):
    sk.save("run", {"model": small_model(MOE)})
    (file,) = data_files(tmp_path / "run")
    file.write_bytes(file.read_bytes().replace(b'"rms_norm_eps": 1e-06', b'"rms_norm_eps": 1e-01'))
    assert "fail their checksum" in export("run", status=2)


OLDER = """
import sys, peft, torch, transformers
assert transformers.__version__.startswith("4.57") and peft.__version__.startswith("0.17")
for name in sys.argv[1:]:
    model, info = transformers.AutoModelForCausalLM.from_pretrained(name, output_loading_info=True)
    assert not any(info.values()), (name, info)
    with torch.no_grad():
        logits = model(input_ids=torch.arange(24).reshape(2, 12) * 5).logits
    torch.testing.assert_close(logits, torch.load(name + ".pt"), msg=lambda text: name + text)
"""
LLAMA3 = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0,
    "high_freq_factor": 4.0, "original_max_position_embeddings": 16,
}  # fmt: skip
BY_LAYER = {
    "full_attention": {"rope_type": "linear", "rope_theta": 300.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}


@pytest.mark.heavy
def test_transformers_4_gives_the_same_logits():
    plain = {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}}
    models = {
        "LlamaForCausalLM": {"rope_parameters": LLAMA3},
        "Gemma3ForCausalLM": {
            "rope_parameters": BY_LAYER,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "GPT2LMHeadModel": {},
        "GptOssForCausalLM": {},
        **dict.fromkeys([MOE, "MixtralForCausalLM", "DeepseekV3ForCausalLM"], plain),
        **dict.fromkeys(["Glm4MoeForCausalLM", "Qwen3ForCausalLM", "PhiForCausalLM"], plain),
    }
    for name, settings in models.items():
        model = small_model(name, initializer_range=0.2, **json.loads(json.dumps(settings)))
        torch.save(logits_of(model), name + ".pt")
        sk.save("run", {"model": model}, overwrite=True)
        export("run", out=name, asks=False)
        assert torch.equal(logits_of(exported(name)), logits_of(model))
        if name.startswith("Gemma3"):
            export(without_a_record(model), "--config", "base", out="by guide", asks=False)
            torch.save(logits_of(model), "by guide.pt")
            assert torch.equal(logits_of(exported("by guide")), logits_of(model))
    python(OLDER, *models, "by guide", env={"PYTHONPATH": str(ROOT / ".venv/older")})


UNDER_OLDER = """
import torch, transformers, shardkeep as sk
config = transformers.GPT2Config(vocab_size=128, n_embd=8, n_head=2, n_layer=1)
transformers.GPT2Model(config).save_pretrained("bare")
sk.load("bare", {"model": (model := transformers.GPT2LMHeadModel(config))})
sk.save("run", {"model": model})
"""


@pytest.mark.heavy
def test_a_job_under_transformers_4_loads_and_records():
    python(UNDER_OLDER, env={"PYTHONPATH": str(ROOT / ".venv/older")})
    assert "not checked" not in export("run", asks=False)
    assert torch.equal(logits_of(exported()), logits_of(exported("bare")))


@pytest.mark.heavy
def test_diffusers(tmp_path):
    import diffusers

    def unet():
        blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"]}
        return diffusers.UNet2DModel(8, block_out_channels=[8], norm_num_groups=2, **blocks)

    (model := unet()).save_pretrained("theirs")
    sk.save("run", {"model": model})
    assert "not checked" not in export("run", asks=False)
    assert stored_in(tmp_path / "out") == stored_in(tmp_path / "theirs")
    assert sorted(os.listdir("out")) == sorted(os.listdir("theirs"))
    sk.load("out", {"model": (new := unet())})
    noise = torch.randn(1, 3, 8, 8)
    for other in (new, diffusers.UNet2DModel.from_pretrained("out")):
        assert not differing(tensors_of(other), tensors_of(model))
        torch.testing.assert_close(other(noise, 3).sample, model(noise, 3).sample)


TIMM = """
import subprocess, sys, torch, timm, shardkeep as sk
model = timm.create_model("vit_tiny_patch16_224", num_classes=3, depth=2, img_size=32).eval()
timm.models._hub.save_for_hf(model, "theirs", safe_serialization=True)
sk.save("run", {"model": model})
subprocess.run([sys.argv[1], "convert", "run", "out", "--to", "hf"], check=True)
image = torch.randn(1, 3, 32, 32)
assert torch.equal(timm.create_model("local-dir:out", pretrained=True).eval()(image), model(image))
"""


@pytest.mark.heavy
def test_timm(tmp_path):
    from helpers import PROGRAM

    assert "not checked" not in python_with_timm(TIMM, PROGRAM)
    assert stored_in(tmp_path / "out") == stored_in(tmp_path / "theirs")
    assert sorted(os.listdir("out")) == sorted(os.listdir("theirs"))

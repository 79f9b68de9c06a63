"""Against PaddleNLP's real Trainer: the folders that it writes, and its resuming from ours."""

import functools
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from families import LLAMA, TOKENS, saved_model
from foreign import contents
from helpers import cli, differing
from paddlenlp_jobs import exact, job, stored

import shardkeep as sk

pytestmark = pytest.mark.heavy
SIZES = LLAMA | {"vocab_size": 160, "num_hidden_layers": 2, "intermediate_size": 64}
FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
MODELS = {
    "llama": ("Llama", {"tie_word_embeddings": False}),
    "fused llama": ("Llama", {"tie_word_embeddings": False} | FUSED),
    "tied qwen2": ("Qwen2", {"tie_word_embeddings": True}),
    "fused qwen2": ("Qwen2", {"tie_word_embeddings": False} | FUSED),
}
BF16 = {"bf16": True, "fp16_opt_level": "O2", "amp_master_grad": True}
TP = {"ranks": 2, "tensor_parallel_degree": 2}
PP = {"ranks": 2, "pipeline_parallel_degree": 2}
SHARDING = {"ranks": 2, "sharding": "stage1", "sharding_parallel_degree": 2}
SPLIT = SHARDING | BF16 | {"sharding_parallel_config": "split_param"}
UNMERGED = {"unified_checkpoint_config": "ignore_merge_optimizer"}
PICKLES = {"unified_checkpoint": False}
WITH_META = PICKLES | {"save_sharded_model": True}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """The folder of a model that has not been trained."""

    @functools.cache
    def make(model):
        folder, (family, settings) = tmp_path_factory.mktemp("start"), MODELS[model]
        job("make_model", folder, family, **SIZES, **settings)
        return folder

    return make


@pytest.fixture(scope="module")
def alone(start, tmp_path_factory):
    """The Unified Checkpoint of one process, and the state that it had in memory."""

    @functools.cache
    def train(model="llama", bf16=False, steps=2):
        folder = tmp_path_factory.mktemp("alone")
        state = job("train", start(model), folder, steps, **(BF16 if bf16 else {}))
        return folder / f"checkpoint-{steps}", exact(state)

    return train


@pytest.mark.smoke("paddlenlp")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama", {}),
        ("tied qwen2", BF16),
        ("fused llama", TP | BF16),
        ("tied qwen2", TP),
        ("llama", PP),
        ("llama", SHARDING),
        ("llama", SPLIT),
        ("llama", TP | SPLIT | {"ranks": 4}),
        ("llama", SHARDING | BF16 | {"unified_checkpoint_config": "skip_save_model_weight"}),
        ("llama", SHARDING | UNMERGED),
        ("llama", SPLIT | UNMERGED),
        ("fused llama", TP | BF16 | UNMERGED),
        ("llama", PICKLES),
        ("tied qwen2", PICKLES | BF16),
        ("fused qwen2", PICKLES | TP),
        ("llama", PICKLES | PP),
        ("llama", WITH_META | SHARDING | BF16),
        ("llama", WITH_META | SPLIT),
        ("fused llama", WITH_META | TP | SPLIT | {"ranks": 4}),
    ],
    ids=lambda one: one if isinstance(one, str) else ",".join(map(str, one.values())),
)
def test_every_layout_opens_as_the_state_of_one_process(start, alone, tmp_path, model, options):
    job("train", start(model), tmp_path, **options)
    bf16 = "bf16" in options
    assert not differing(stored(tmp_path / "checkpoint-2"), alone(model, bf16)[1])
    found = sk.open(tmp_path / "checkpoint-2")
    steps = {t[...].item() for name, t in found.items() if name.endswith("/step")}
    assert (found.step, steps) == (2, {2})
    assert found.plain_values()["scheduler/last_epoch"] == 2
    cli("verify", tmp_path / "checkpoint-2")
    cli("convert", tmp_path / "checkpoint-2", tmp_path / "hf", "--to", "hf")
    dtypes = {tensor.dtype.name for tensor in sk.open(tmp_path / "hf").values()}
    assert dtypes == {"bfloat16" if bf16 else "float32"}


def test_without_masters_the_weights_are_the_model(start, alone, tmp_path):
    config = {"unified_checkpoint_config": "remove_master_weight"}
    job("train", start("llama"), tmp_path, **SHARDING, **BF16, **config)
    found, (whole, state) = stored(tmp_path / "checkpoint-2"), alone("llama", True)
    weights = stored(whole / "model.safetensors.index.json")
    assert {dtype for dtype, *_ in weights.values()} == {"bfloat16"}
    assert not differing(found, state | weights)


@pytest.mark.parametrize("stage", ["O1", "O2"])
def test_quantized_moments_are_what_the_trainer_makes_of_them(start, tmp_path, caplog, stage):
    job("train", start("llama"), tmp_path, **SHARDING, ckpt_quant_stage=stage)
    found = sk.open(tmp_path / "checkpoint-2")
    assert "quantized" in caplog.text
    expected = job("dequantized", tmp_path / "checkpoint-2", stage)
    assert len(expected) > 40
    for name, moment in expected.items():
        np.testing.assert_allclose(found[name][...], moment, rtol=2e-6, err_msg=name)


def test_an_adapter_opens_and_stays_one(start, tmp_path):
    state = exact(job("train", start("llama"), tmp_path / "run", lora=True))
    assert all("lora_" in name for name in state)
    assert not differing(stored(tmp_path / "run/checkpoint-2"), state)
    cli("convert", tmp_path / "run/checkpoint-2", tmp_path / "ours", "--to", "paddle-unified")
    theirs, ours = (
        exact(job("train", start("llama"), tmp_path / "on", 3, folder, lora=True))
        for folder in (tmp_path / "run/checkpoint-2", tmp_path / "ours")
    )
    assert not differing(theirs, ours)


@pytest.mark.parametrize(
    ("model", "options"),
    [("llama", {}), ("tied qwen2", BF16), ("fused llama", TP | BF16), ("llama", SPLIT)],
    ids=["one card", "tied", "tensor parallel", "split param"],
)
def test_the_trainer_resumes_from_what_we_write(start, alone, tmp_path, model, options):
    bf16 = "bf16" in options
    cli("convert", alone(model, bf16)[0], tmp_path / "native")
    shards = ("--max-shard-size", "20KB", "--allow", "several-shards") if "ranks" in options else ()
    cli("convert", tmp_path / "native", tmp_path / "ours", "--to", "paddle-unified", *shards)
    job("train", start(model), tmp_path, 4, tmp_path / "ours", **options)
    assert not differing(stored(tmp_path / "checkpoint-4"), alone(model, bf16, 4)[1])


def in_pytorch(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model, torch.optim.AdamW(model.parameters())


@pytest.mark.parametrize("model", MODELS)
def test_a_model_and_its_moments_go_to_pytorch_and_back(alone, start, tmp_path, model):
    source, state = alone(model)
    family, settings = MODELS[model]
    guide = sk.Guide.open(f"paddle-{family.lower()}", config=source)
    cli("convert", source, tmp_path / "hf", "--to", "hf")
    module, optimizer = in_pytorch(tmp_path / "hf")
    expected = job("logits", source, TOKENS.numpy())
    torch.testing.assert_close(module(TOKENS).logits, torch.tensor(expected), atol=1e-4, rtol=1e-4)

    live = {"model": module, "optimizer": optimizer}
    sk.load(source, live, guide=guide, only=["model", "optimizer"])
    assert {slots["step"].item() for slots in optimizer.state.values()} == {2}
    assert optimizer.param_groups[0]["betas"] == (0.9, 0.95)
    sk.save(tmp_path / "torch", live)
    fused = [f"--set={name}=1" for name in FUSED if name in settings]
    back = ("--to", "paddle-unified", "--config", tmp_path / "hf", *fused)
    cli("convert", tmp_path / "torch", tmp_path / "back", *back)
    assert not differing(stored(tmp_path / "back"), state)
    assert np.array_equal(job("logits", tmp_path / "back", TOKENS.numpy()), expected)
    cli("convert", tmp_path / "hf", tmp_path / "dist", "--to", "paddle-dist", *fused)
    found = job("logits_from_distributed", start(model), tmp_path / "dist", TOKENS.numpy())
    assert np.array_equal(found, expected)

    # The next step is the same in both, which it is only if each moment is where its weight is.
    for parameter in module.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.param_groups[0].update(lr=0.01, weight_decay=0)
    optimizer.step()
    after = sk.open(alone(model, steps=3)[0], guide=guide)
    for name, parameter in module.named_parameters():
        np.testing.assert_allclose(parameter.detach(), after[f"model/{name}"][...], atol=2e-6)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear"},
        {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_paddlenlp_applies_the_rope_scaling_that_crosses(tmp_path, rope):
    model = saved_model("llama", tmp_path / "hf")
    model.config.rope_parameters |= rope | {"factor": 4.0}
    model.config.save_pretrained(tmp_path / "hf")
    expected = in_pytorch(tmp_path / "hf")[0](TOKENS).logits
    assert not torch.allclose(model(TOKENS).logits, expected, atol=1e-2)
    cli("convert", tmp_path / "hf", tmp_path / "paddle", "--to", "paddle-unified")
    found = torch.tensor(job("logits", tmp_path / "paddle", TOKENS.numpy()))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def without_key(file, key):
    tensors = safetensors.numpy.load_file(file)
    del tensors[key]
    safetensors.numpy.save_file(tensors, file, {"format": "np"})


def test_verify_names_each_missing_file_and_key(start, tmp_path):
    job("train", start("llama"), tmp_path, **TP, **BF16)
    whole = tmp_path / "checkpoint-2"
    files = sorted(file.name for file in whole.glob("*.safetensors*"))
    assert len(files) == 9
    for name in files:
        copy = shutil.copytree(whole, tmp_path / name)
        (copy / name).unlink()
        assert name in cli("verify", copy, status=1)

    lost = []
    for stem in ("model", "optimizer", "master_weights"):
        homes = json.loads((whole / f"{stem}.safetensors.index.json").read_text())["weight_map"]
        key, file = min(homes.items(), key=lambda home: home[::-1])
        without_key(whole / file, key)
        (whole / max(homes.values())).unlink()
        lost += [f"'{file}' lacks '{key}'", f"'{max(homes.values())}' is missing"]
    report = cli("verify", whole, status=1)
    assert [what for what in lost if what not in report] == []


def test_a_key_that_the_index_has_lost_too_is_named(alone, tmp_path):
    copy = shutil.copytree(alone()[0], tmp_path / "copy")
    index, key = copy / "optimizer.safetensors.index.json", "llama.norm.weight/moment2_0"
    listed = json.loads(index.read_text())
    without_key(copy / listed["weight_map"].pop(key), key)
    index.write_text(json.dumps(listed))
    assert key in cli("verify", copy, status=1)
    assert contents(copy) == {k: v for k, v in alone()[1].items() if k.startswith("model/")}


@pytest.mark.parametrize("options", [WITH_META | SPLIT, SPLIT | UNMERGED, PICKLES | TP])
def test_a_missing_rank_is_named_even_if_it_is_the_last(start, tmp_path, options):
    job("train", start("llama"), tmp_path, **options)
    for file in (tmp_path / "checkpoint-2").glob("*01.*"):
        copy = shutil.copytree(file.parent, tmp_path / file.name)
        (copy / file.name).unlink()
        assert file.name in cli("verify", copy, status=1)

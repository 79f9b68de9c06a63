"""PEFT's models: their adapters go out and come in as PEFT itself has them."""

import json
import os
import shutil

import pytest
import torch
import transformers
from helpers import ROOT, cli, differing, python, run_ranks
from small_models import logits_of, on_meta, small_model, stored_in, tensors_of
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

LLAMA = "LlamaForCausalLM"
LORAS = {
    "plain": {},
    "named": {"name": "policy"},
    "head": {"modules_to_save": ["lm_head", "model.norm"]},
    "dora": {"use_dora": True},
    "embedding": {"target_modules": ["embed_tokens", "o_proj"]},
    "tokens": {"trainable_token_indices": [5, 10]},
    "biases": {"bias": "all", "base": {"attention_bias": True}},
    "patterns": {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {"q_proj": 3}},
}
OTHERS = {
    "experts": {"kind": "Qwen3MoeForCausalLM", "target_modules": "all-linear"},
    "ia3": {
        "method": "IA3Config",
        "target_modules": ["k_proj", "down_proj"],
        "feedforward_modules": ["down_proj"],
    },
    "prompt": {"method": "PromptTuningConfig", "num_virtual_tokens": 3},
}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def base_for(kind=LLAMA, base=None, **_):
    return small_model(kind, **base or {})


def adapted(model=None, *, trained=True, name="default", method="LoraConfig", **options):
    import peft

    model = base_for(**options) if model is None else model
    options = {key: value for key, value in options.items() if key not in ("kind", "base")}
    if method == "LoraConfig":
        options = {"r": 3, "target_modules": ["q_proj", "v_proj"]} | options
    config = getattr(peft, method)(task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(model, config, adapter_name=name).eval()
    for parameter in model.parameters() if trained else ():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) * 0.2
    return model


def served(folder, base):
    import peft

    return logits_of(peft.PeftModel.from_pretrained(base, folder))


def export(source, *options, out="out", **more):
    return cli("convert", source, out, "--to", "hf", *options, **more)


def config_in(folder):
    config = json.loads((folder / "adapter_config.json").read_text())
    return {k: sorted(x, key=str) if isinstance(x, list) else x for k, x in config.items()}


@pytest.mark.parametrize("case", LORAS | OTHERS)
def test_an_adapter_goes_out_and_comes_in(case, tmp_path):
    options = (LORAS | OTHERS)[case]
    (model := adapted(**options)).save_pretrained("theirs")
    theirs = tmp_path / "theirs" / options.get("name", "")
    sk.save("run", {"model": model})
    assert "not checked" not in export("run", asks=False)
    assert not differing(stored_in(tmp_path / "out"), stored_in(theirs))
    assert config_in(tmp_path / "out") == config_in(theirs)
    assert sorted(os.listdir("out")) == ["adapter_config.json", "adapter_model.safetensors"]
    assert torch.equal(served("out", base_for(**options)), logits_of(model))
    sk.load(theirs, {"model": (new := adapted(trained=False, **options))})
    assert torch.equal(logits_of(new), logits_of(model))


@pytest.mark.parametrize("case", LORAS)
def test_a_lora_without_a_record_is_exported_by_its_names(case, tmp_path):
    (model := adapted(**LORAS[case])).save_pretrained("theirs")
    theirs = tmp_path / "theirs" / LORAS[case].get("name", "")
    torch.save(model.state_dict(), "model.pt")
    export("model.pt", "--config", theirs / "adapter_config.json")
    assert not differing(stored_in(tmp_path / "out"), stored_in(theirs))


@pytest.mark.parametrize("source", ["run", "folder", "no record"])
@pytest.mark.parametrize("case", [*LORAS, "experts"])
def test_a_merge_gives_what_peft_gives(case, source, tmp_path):
    options = (LORAS | OTHERS)[case]
    base_for(**options).save_pretrained("base")
    (model := adapted(**options)).save_pretrained("theirs")
    theirs = tmp_path / "theirs" / options.get("name", "")
    sk.save("run", {"model": model if source == "run" else dict(model.state_dict())})
    if source == "no record":
        export("run", "--config", theirs / "adapter_config.json", out="adapter")
    more = () if source == "run" else ("--base", "base")
    export(
        {"run": "run", "folder": theirs, "no record": "adapter"}[source],
        "--merge-adapter",
        *more,
        asks=source != "run",
    )
    expected = logits_of(model)
    model.merge_and_unload().save_pretrained("merged")
    assert stored_in(tmp_path / "out").keys() == stored_in(tmp_path / "merged").keys()
    merged = transformers.AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(merged.state_dict(), model.get_base_model().state_dict())
    torch.testing.assert_close(logits_of(merged), expected, atol=1e-4, rtol=1e-4)


def _train_wrapped(rank, fsdp):
    model = adapted(**LORAS["head"])
    layers = model.base_model.model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    if fsdp == 1:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
    else:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    sk.save("run", {"model": torch.compile(model)})


@pytest.mark.smoke("peft")
@pytest.mark.parametrize("fsdp", [2, 1])
def test_wrappers_and_shards_do_not_show_in_an_adapter(fsdp):
    run_ranks(2, _train_wrapped, fsdp)
    export("run")
    assert torch.equal(served("out", base_for()), logits_of(adapted(**LORAS["head"])))


def _start_sharded(rank):
    with torch.device("meta"):
        model = adapted(on_meta(base_for()), trained=False, **LORAS["head"])
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    with pytest.raises(sk.InvalidError, match=r"lacks '.*lora_A"):
        sk.load("base", {"model": model})
    sk.load("base", {"model": model}, strict=False)
    sk.load("theirs", {"model": model})
    return logits_of(model)


def test_a_sharded_model_on_the_meta_device_takes_its_base_and_then_its_adapter():
    base_for().save_pretrained("base")
    (model := adapted(**LORAS["head"])).save_pretrained("theirs")
    assert all(torch.equal(got, logits_of(model)) for got in run_ranks(2, _start_sharded))


def test_several_adapters_and_one_that_transformers_holds(tmp_path):
    import peft

    model = adapted()
    model.add_adapter(
        "other", peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
    )
    model.save_pretrained("theirs")
    sk.save("run", {"model": model})
    export("run")
    for folder in ("", "other"):
        assert stored_in(tmp_path / "out" / folder) == stored_in(tmp_path / "theirs" / folder)
    (own := base_for()).add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
    sk.save("own", {"model": own})
    export("own", out="injected")
    assert torch.equal(served("injected", base_for()), logits_of(own))


def resized(size=140):
    model = transformers.AutoModelForCausalLM.from_pretrained("base")
    model.resize_token_embeddings(size, mean_resizing=False)
    return model


@pytest.mark.parametrize("base_is_gone", [False, True])
def test_a_grown_vocabulary_goes_with_the_adapter(base_is_gone):
    base_for().save_pretrained("base")
    model, other, new = adapted(resized()), resized(), adapted(resized(), trained=False)
    if base_is_gone:
        shutil.rmtree("base")
    sk.save("run", {"model": model})
    assert ("has the embeddings too" in export("run")) == base_is_gone
    assert torch.equal(served("out", other), logits_of(model))
    sk.load("out", {"model": new})
    assert not differing(tensors_of(new), tensors_of(model))


@pytest.mark.parametrize("source", ["run", "model.pt"])
@pytest.mark.parametrize("size", [128, 140, 125])
@pytest.mark.parametrize(
    ("case", "tied"), [("plain", 0), ("plain", 1), ("embedding", 0), ("embedding", 1), ("head", 0)]
)
def test_an_adapter_has_embeddings_only_if_they_were_resized(case, tied, size, source, tmp_path):
    base_for(base={"tie_word_embeddings": bool(tied)}).save_pretrained("base")
    (model := adapted(resized(size), **LORAS[case])).save_pretrained("theirs")
    sk.save("run", {"model": model})
    torch.save(model.state_dict(), "model.pt")
    assert "vocabulary" not in export(source, "--config", "theirs")
    if size == 128 or case == "plain":  # Otherwise PEFT lacks the head, or has it twice.
        assert not differing(stored_in(tmp_path / "out"), stored_in(tmp_path / "theirs"))
    assert torch.equal(served("out", resized(size)), logits_of(model))
    for folder in ["out"] if case == "embedding" else ["out", "theirs"]:
        sk.load(folder, {"model": (new := adapted(resized(size), trained=False, **LORAS[case]))})
        assert torch.equal(logits_of(new), logits_of(model))


def small_gpt2(positions):
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=128, n_positions=positions, n_embd=16, n_layer=1, n_head=2
        )
    )


@pytest.mark.parametrize("positions", [64, 128, 512])
def test_resized_embeddings_are_told_from_those_of_positions(positions, tmp_path):
    small_gpt2(positions).save_pretrained("base")
    (model := adapted(resized(), target_modules=["c_attn"])).save_pretrained("theirs")
    torch.save(model.state_dict(), "model.pt")
    export("model.pt", "--config", "theirs")
    assert not differing(stored_in(tmp_path / "out"), stored_in(tmp_path / "theirs"))


@pytest.mark.parametrize("size", [128, 140])
@pytest.mark.parametrize("case", ["plain", "head", "gpt2"])
def test_without_a_record_or_the_base_an_adapter_has_the_embeddings(case, size):
    (small_gpt2(512) if case == "gpt2" else base_for()).save_pretrained("base")
    options = LORAS.get(case, {"target_modules": ["c_attn"]})
    model, other = adapted(resized(size), **options), resized(size)
    new = adapted(resized(size), trained=False, **options)
    model.peft_config["default"].save_pretrained("step")
    torch.save(model.state_dict(), "step/model.pt")
    shutil.rmtree("base")
    assert "has the embeddings too" in export("step/model.pt")
    assert torch.equal(served("out", other), logits_of(model))
    sk.load("out", {"model": new})
    assert torch.equal(logits_of(new), logits_of(model))


@pytest.mark.parametrize("size", [128, 140])
def test_a_base_is_found_in_the_hubs_cache(size, tmp_path, monkeypatch):
    base_for().save_pretrained("base")
    (model := adapted(resized(size))).save_pretrained("theirs")
    config = config_in(tmp_path / "theirs")
    config |= {"base_model_name_or_path": "team/base", "revision": "v2"}
    (tmp_path / "theirs/adapter_config.json").write_text(json.dumps(config))
    torch.save(model.state_dict(), "model.pt")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
    assert "no folder here" in export("theirs", "--merge-adapter", asks=True, status=2)
    (refs := tmp_path / "cache/models--team--base/refs").mkdir(parents=True)
    (refs / "v2").write_text(commit := "a" * 40)
    shutil.copytree("base", snapshot := refs.parent / "snapshots" / commit)
    export("model.pt", "--config", "theirs", asks=True)
    assert not differing(stored_in(tmp_path / "out"), stored_in(tmp_path / "theirs"))
    export("theirs", "--merge-adapter", asks=True, out="merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(logits_of(merged), logits_of(model))
    (snapshot / "model.safetensors").write_bytes(b"")
    export("model.pt", "--config", "theirs", asks=True, out="whole")
    assert torch.equal(served("whole", resized(size)), logits_of(model))


def test_an_adapter_of_a_model_with_no_vocabulary_is_as_peft_writes_it(tmp_path):
    import peft

    small_model("ViTModel").save_pretrained("base")
    base = transformers.ViTModel.from_pretrained("base")
    target = next(name for name, x in base.named_modules() if isinstance(x, torch.nn.Linear))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=[target]))
    model.save_pretrained("theirs")
    torch.save(model.state_dict(), "model.pt")
    export("model.pt", "--config", "theirs")
    assert not differing(stored_in(tmp_path / "out"), stored_in(tmp_path / "theirs"))


@pytest.mark.parametrize(("has_names", "kind"), [(1, "AdamW"), (0, "AdamW"), (0, "Adafactor")])
@pytest.mark.parametrize("case", ["head", "biases"])
def test_without_a_record_the_optimizer_shows_what_else_was_trained(case, has_names, kind):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    (model := adapted(**LORAS[case])).save_pretrained("theirs")
    for step in ("frozen", "thawed"):
        optimizer = getattr(torch.optim, kind)(model.parameters())
        model(input_ids=torch.arange(8)[None]).logits.sum().backward()
        optimizer.step()
        if has_names:
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=step)
        else:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, step)
        model.base_model.model.model.layers[0].input_layernorm.requires_grad_()
    export("frozen", "--config", "theirs")
    error = export("thawed", "--config", "theirs", out="wrong", status=2)
    assert "were trained too" in error
    assert "input_layernorm.weight" in error


@pytest.mark.parametrize(
    ("changed", "dtypes"),
    [
        ("model.norm", [torch.float32]),
        ("model.embed_tokens", [torch.bfloat16, torch.float32]),
        ("model.layers.1.mlp.up_proj", [torch.float16]),
    ],
)
def test_without_a_record_the_base_shows_what_else_was_trained(changed, dtypes):
    base_for().save_pretrained("base")
    (model := adapted(resized(128))).save_pretrained("theirs")
    for dtype in dtypes:
        model.to(dtype)
    torch.save(model.state_dict(), "frozen.pt")
    export("frozen.pt", "--config", "theirs")
    weight = model.get_base_model().get_submodule(changed).weight.data
    (weight[-1] if "embed" in changed else weight).mul_(1.01)
    torch.save(model.state_dict(), "thawed.pt")
    assert changed in export("thawed.pt", "--config", "theirs", out="merged", status=2)
    export("thawed.pt", "--config", "theirs", "--merge-adapter", out="merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    expected = model.merge_and_unload().state_dict()
    torch.testing.assert_close(merged.state_dict(), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("source", ["run", "model.pt"])
def test_the_statistics_of_a_batch_norm_go_with_the_adapter(source):
    import peft

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("base")

    def base():
        return transformers.ResNetForImageClassification.from_pretrained("base")

    lora = {"r": 2, "target_modules": ["convolution"], "init_lora_weights": False}
    model, new = (peft.get_peft_model(base(), peft.LoraConfig(**lora)) for _ in range(2))
    model.train()(images := torch.rand(4, 3, 16, 16))
    model.save_pretrained("theirs")
    sk.save("run", {"model": model})
    torch.save(model.state_dict(), "model.pt")
    export(source, "--config", "theirs")
    sk.load("out", {"model": new})
    export("out", "--merge-adapter", out="merged")
    merged = transformers.ResNetForImageClassification.from_pretrained("merged")
    for other in (peft.PeftModel.from_pretrained(base(), "out"), new, merged):
        torch.testing.assert_close(other.eval()(images).logits, model.eval()(images).logits)


@pytest.mark.parametrize(
    ("stored", "trained"),
    [
        ("BertModel", "BertForSequenceClassification"),
        ("ViTModel", "ViTForImageClassification"),
        ("BertForMaskedLM", "BertModel"),
        (LLAMA, "LlamaModel"),
    ],
)
def test_a_merge_adds_or_drops_the_prefix_of_the_bare_model(stored, trained):
    import peft

    small_model(stored).save_pretrained("base")
    cls, has_head = getattr(transformers, trained), "For" in trained
    base = cls.from_pretrained("base", **{"num_labels": 3} if has_head else {})
    linear = [name for name, x in base.named_modules() if isinstance(x, torch.nn.Linear)]
    config = peft.LoraConfig(
        r=2,
        target_modules=linear[:2],
        alpha_pattern={"^" + linear[0]: 3},
        init_lora_weights=False,
        modules_to_save=["classifier"] if has_head else None,
    )
    (model := peft.get_peft_model(base, config).eval()).save_pretrained("theirs")
    export("theirs", "--merge-adapter", asks=True)
    merged = cls.from_pretrained("out")
    assert merged.config.architectures == [trained if has_head else stored]
    given = torch.rand(1, 3, 224, 224) if "ViT" in stored else torch.arange(8)[None]
    torch.testing.assert_close(merged(given)[0], model(given)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("asks", [False, True])
def test_a_merge_does_not_take_the_prefix_of_a_module_around_the_model(asks):
    import peft

    base_for().save_pretrained("base")
    around = torch.nn.ModuleDict({"policy": base_for()})
    peft.get_peft_model(around, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained("lora")
    assert "policy." in export("lora", "--merge-adapter", "--base", "base", asks=asks, status=2)


def test_an_exported_adapter_of_a_resized_bart_is_merged():
    small_model("BartForConditionalGeneration").save_pretrained("base")
    base = transformers.BartForConditionalGeneration.from_pretrained("base")
    base.resize_token_embeddings(140, mean_resizing=False)
    (model := adapted(base)).save_pretrained("theirs")
    torch.save(model.state_dict(), "model.pt")
    export("model.pt", "--config", "theirs", out="adapter")
    export("adapter", "--merge-adapter", asks=True)
    merged = transformers.BartForConditionalGeneration.from_pretrained("out")
    torch.testing.assert_close(logits_of(merged), logits_of(model), atol=1e-4, rtol=1e-4)


def test_a_merge_that_only_transformers_could_get_right_says_so():
    base_for(base={"tie_word_embeddings": True}).save_pretrained("base")
    (model := adapted(resized(128), **LORAS["head"])).save_pretrained("step")
    torch.save(model.state_dict(), "step/model.pt")
    for source in ("step/model.pt", "step"):
        assert "cannot say" in export(source, "--merge-adapter", asks=False, status=2)
    export("step/model.pt", "--merge-adapter", asks=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained("out")
    assert not merged.config.tie_word_embeddings
    torch.testing.assert_close(logits_of(merged), logits_of(model))


def test_a_merge_that_would_leave_a_tensor_at_the_old_vocabulary_is_refused():
    small_model("BartForConditionalGeneration", tie_word_embeddings=False).save_pretrained("base")
    base = transformers.BartForConditionalGeneration.from_pretrained("base")
    base.resize_token_embeddings(140, mean_resizing=False)
    adapted(base, modules_to_save=["shared", "embed_tokens", "lm_head"]).save_pretrained("theirs")
    assert "final_logits_bias" in export("theirs", "--merge-adapter", asks=True, status=2)


@pytest.mark.parametrize("asks", [False, True])
def test_a_whole_state_dict_is_merged_into_its_own_base(asks, tmp_path):
    base_for().save_pretrained("base")
    (model := adapted(resized())).peft_config["default"].save_pretrained("step")
    model.base_model.model.model.norm.weight.data += 1
    torch.save(model.state_dict(), "step/model.pt")
    for folder in ("base", "step"):
        (tmp_path / folder / "tokenizer.json").write_text(json.dumps(folder))
    export("step/model.pt", "--merge-adapter", asks=asks)
    assert (tmp_path / "out/tokenizer.json").read_text() == '"step"'
    merged = transformers.AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(logits_of(merged), logits_of(model))


def test_an_adapter_that_would_not_give_the_model_is_refused():
    (model := adapted()).save_pretrained("theirs")
    model.config.save_pretrained("base")
    with pytest.raises(sk.InvalidError, match="lora_alpha=8, but the model's has 16"):
        sk.load("theirs", {"model": adapted(lora_alpha=16)})
    with pytest.raises(sk.InvalidError, match=r"v_proj\.lora_A.*which no rank asks for"):
        sk.load("theirs", {"model": adapted(target_modules=["q_proj"])})
    adapted(trainable_token_indices=[5, 10]).save_pretrained("tokens")
    with pytest.raises(sk.InvalidError, match=r"trainable_token_indices=\[5, 10\], but"):
        sk.load("tokens", {"model": adapted(trainable_token_indices=[10, 5])})
    sk.save("run", {"model": model})
    assert "--merge-adapter" in export("run", "--config", "base", status=2)
    assert "would lack 4 tensors" in export("run", "--only", "*q_proj*", status=2)
    adapted(r=5).save_pretrained("other")
    assert "config has r=5" in export("run", "--config", "other", status=2)
    adapted(target_modules=["q_proj"]).save_pretrained("fewer")
    assert "target_modules leave out" in export("run", "--config", "fewer", status=2)
    model.base_model.model.model.norm.weight.requires_grad_().data += 1
    sk.save("run", {"model": model}, overwrite=True)
    assert "norm.weight'. For the whole model" in export("run", status=2)
    encoded = adapted(method="PromptEncoderConfig", num_virtual_tokens=2, encoder_hidden_size=4)
    sk.save("encoded", {"model": encoded})
    assert "computed by an encoder" in export("encoded", status=2)
    assert not os.path.exists("out")
    for _ in range(2):  # The second time, the base has the adapter in it already.
        export("run", "--merge-adapter", "--force")
        merged = transformers.AutoModelForCausalLM.from_pretrained("out")
        torch.testing.assert_close(logits_of(merged), logits_of(model))
        model.merge_adapter()
        sk.save("run", {"model": model}, overwrite=True)


OLDER = """
import sys, peft, torch, transformers
assert peft.__version__.startswith("0.17")
tokens = torch.arange(24).reshape(2, 12) * 5
for name in sys.argv[1:]:
    base = transformers.AutoModelForCausalLM.from_pretrained(name + "-base")
    logits = peft.PeftModel.from_pretrained(base, name).eval()(input_ids=tokens).logits
    torch.testing.assert_close(logits, torch.load(name + ".pt"), msg=lambda text: name + text)
targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
base = transformers.AutoModelForCausalLM.from_pretrained("experts-base")
config = peft.LoraConfig(r=3, target_modules=targets, init_lora_weights=False)
model = peft.get_peft_model(base, config)
model.save_pretrained("older")
torch.save(model(input_ids=tokens).logits.detach(), "older.pt")
"""
UNDER_OLDER = """
import peft, torch, transformers, shardkeep as sk
base = transformers.AutoModelForCausalLM.from_pretrained("base")
config = peft.LoraConfig(r=3, init_lora_weights=False, modules_to_save=["lm_head"])
model = peft.get_peft_model(base, config)
base.lm_head.modules_to_save["default"].weight.data *= 2
torch.save(model(input_ids=torch.arange(24).reshape(2, 12) * 5).logits.detach(), "logits.pt")
sk.save("run", {"model": model})
"""


def test_a_run_under_peft_0_17_is_merged_with_its_saved_modules():
    base_for().save_pretrained("base")
    python(UNDER_OLDER, env={"PYTHONPATH": str(ROOT / ".venv/older")})
    export("run", "--merge-adapter", asks=False)
    merged = transformers.AutoModelForCausalLM.from_pretrained("out")
    torch.testing.assert_close(logits_of(merged), torch.load("logits.pt"))


def test_peft_0_17_gives_the_same_logits_and_its_adapters_come_in():
    import peft

    cases = LORAS | {"experts": {"kind": "Qwen3MoeForCausalLM"}}
    for name, options in cases.items():
        sk.save("run", {"model": base_for(**options)}, overwrite=True)
        export("run", out=name + "-base")
        sk.save("run", {"model": (model := adapted(**options))}, overwrite=True)
        export("run", out=name)
        torch.save(logits_of(model), name + ".pt")
    python(OLDER, *cases, env={"PYTHONPATH": str(ROOT / ".venv/older")})
    new = peft.PeftModel(base_for(**cases["experts"]), peft.PeftConfig.from_pretrained("older"))
    sk.load("older", {"model": new})
    export("older", "--merge-adapter", "--base", "experts-base")
    for model in (new, transformers.AutoModelForCausalLM.from_pretrained("out")):
        torch.testing.assert_close(logits_of(model), torch.load("older.pt"), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("source", ["run", "folder"])
@pytest.mark.parametrize("kind", [LLAMA, "T5ForConditionalGeneration"])
def test_a_merge_ends_a_tie_without_changing_the_logits(kind, source):
    import peft

    (base := small_model(kind, tie_word_embeddings=True)).save_pretrained("base")
    targets = ["q" if "T5" in kind else "q_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, modules_to_save=["lm_head"])
    model = peft.get_peft_model(base, config).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * parameter.requires_grad * 0.1
    model.save_pretrained("folder")
    sk.save("run", {"model": model})
    more = ("--base", "base") if source == "folder" else ()
    if "T5" in kind:  # Its config has no way to say that the head is its own.
        assert "cannot say otherwise" in export(
            source, "--merge-adapter", *more, status=2, asks=True
        )
        more += ("--allow", "other-class")
    export(source, "--merge-adapter", *more, asks=source == "folder")
    tokens = torch.arange(8)[None]
    merged = type(base).from_pretrained("out")
    torch.testing.assert_close(
        *(m(input_ids=tokens, decoder_input_ids=tokens).logits for m in (merged, model))
    )


@pytest.mark.parametrize(("labels", "tied"), [(1, False), (2, True)])
def test_a_classifiers_head_is_merged_into_a_language_models_folder(labels, tied, tmp_path):
    import peft

    small_model(LLAMA, pad_token_id=0, tie_word_embeddings=tied).save_pretrained("base")
    base = transformers.LlamaForSequenceClassification.from_pretrained("base", num_labels=labels)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
    (model := peft.get_peft_model(base, config).eval()).save_pretrained("theirs")
    export("theirs", "--merge-adapter", "--base", "base", asks=True)
    merged = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    assert merged.config.architectures == ["LlamaForSequenceClassification"]
    torch.testing.assert_close(logits_of(merged), logits_of(model))
    model.merge_and_unload().save_pretrained("merged")
    assert stored_in(tmp_path / "out").keys() == stored_in(tmp_path / "merged").keys()


@pytest.mark.parametrize("case", ["embedding", "biases"])
def test_an_adapters_file_keeps_what_it_has_of_the_base(case, tmp_path):
    adapted(**LORAS[case]).save_pretrained("theirs")
    cli("convert", "theirs", "copy")
    export("copy", "--config", "theirs")
    assert not differing(stored_in(tmp_path / "out"), stored_in(tmp_path / "theirs"))


def _save_a_stage(rank):
    model = adapted()
    model.base_model.model.model.layers[1 - rank] = torch.nn.Identity()
    sk.save("run", {"model": model})


def test_an_adapter_is_put_together_from_pipeline_stages(tmp_path):
    run_ranks(2, _save_a_stage)
    adapted().save_pretrained("theirs")
    export("run", asks=False)
    assert not differing(stored_in(tmp_path / "out"), stored_in(tmp_path / "theirs"))


def _begin_an_adapter(rank, empties):
    torch.manual_seed(rank)
    targets = {"target_modules": ["embed_tokens", "q_proj"], "modules_to_save": ["model.norm"]}
    with torch.device("meta"):
        model = adapted(on_meta(base_for()), trained=False, **targets)
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    if empties:
        for parameter in model.to_empty(device="cpu").parameters():
            parameter.to_local().detach().numpy()[...] = 7  # As old memory has it.
    sk.load("base", {"model": model}, strict=False)
    tensors = {name: x.full_tensor() for name, x in model.state_dict().items()}
    first = tensors["base_model.model.model.layers.0.self_attn.q_proj.lora_A.default.weight"]
    usual = adapted(trained=False).get_base_model().model.layers[0].self_attn.q_proj.lora_A
    assert first.std().item() == pytest.approx(usual["default"].weight.std().item(), rel=0.25)
    assert torch.equal(logits_of(model), logits_of(base_for()))


@pytest.mark.parametrize("empties", [False, True])
def test_a_new_lora_on_the_meta_device_begins_as_its_base(empties):
    base_for().save_pretrained("base")
    run_ranks(2, _begin_an_adapter, empties)


def test_what_only_peft_can_initialize_is_nan_until_an_adapter_is_loaded(caplog):
    base_for().save_pretrained("base")
    (model := adapted(use_dora=True)).save_pretrained("theirs")
    for order in (("base", "theirs"), ("theirs", "base")):
        with torch.device("meta"):
            new = adapted(on_meta(base_for()), trained=False, use_dora=True)
        for source in order:
            sk.load(source, {"model": new}, strict=False)
            if source == order[0] == "base":
                assert logits_of(new).isnan().all()
                assert "call get_peft_model after the load" in caplog.text
        assert torch.equal(logits_of(new), logits_of(model))


def test_a_merge_keeps_the_names_of_its_base_and_refuses_another_family(tmp_path):
    import peft
    import safetensors.torch

    small_model("LlavaForConditionalGeneration").save_pretrained("base")
    file, older = "base/model.safetensors", ("vision_tower.", "vision_tower.vision_model.")
    tensors = {k.replace(*older): x.clone() for k, x in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    base = transformers.LlavaForConditionalGeneration.from_pretrained("base")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    (model := peft.get_peft_model(base, config)).save_pretrained("theirs")
    export("theirs", "--merge-adapter", "--base", "base", asks=True)
    assert stored_in(tmp_path / "out").keys() == stored_in(tmp_path / "base").keys()
    merged = type(base).from_pretrained("out").state_dict()
    torch.testing.assert_close(merged, model.merge_and_unload().state_dict())
    peft.get_peft_model(base_for(), config).save_pretrained("llama")
    base_for("Qwen3ForCausalLM").save_pretrained("qwen")
    error = export("llama", "--merge-adapter", "--base", "qwen", out="wrong", status=2)
    assert "trained on a LlamaForCausalLM, but the base is a Qwen3ForCausalLM" in error

"""A result that would be wrong or incomplete is an error, and the choice that it names works."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from by_hand import Layout, numbered, weights_in, write_deepspeed, write_megatron
from families import TOKENS, changed, saved_model
from foreign import contents, fresh, trained
from helpers import bits, cli, cli_json

import shardkeep as sk

QKV = "decoder.layers.0.self_attention.linear_qkv.weight"
TABLE = "embedding.word_embeddings.weight"


def refused(source, out, *options):
    said = cli("convert", source, out, *options, status=2)
    assert not out.exists()
    return said


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_a_glob_that_starts_with_a_mark_leaves_out(path, tmp_path):
    sk.save(path, old := trained())
    cli("convert", path, tmp_path / "a", "--only", "!optimizer", "--only", "!*.bias")
    weights = old["model"].state_dict().items()
    assert contents(tmp_path / "a") == {
        f"model/{k}": bits(v) for k, v in weights if "bias" not in k
    }
    assert sk.open(tmp_path / "a").plain_values()["scheduler/last_epoch"] == 3
    assert "matches no name" in refused(path, tmp_path / "b", "--only", "!optimiser")
    new = fresh()
    bias = bits(new["model"].up.bias)
    sk.load(path, new, only=["model", "!*/up.bias"])
    assert (bits(new["model"].up.weight), bits(new["model"].up.bias)) == (
        bits(old["model"].up.weight),
        bias,
    )
    assert not new["optimizer"].state


def test_a_name_that_takes_the_place_of_one_left_out_can_be_missing(path):
    sk.save(path, {"model": {"a": 1, "b": 1}, "ema": {"a": 2}})
    state = {"model": {"a": 0, "b": 0}}
    loaded = sk.load(path, state, strict=False, only="!model", rename={"ema": "model"})
    assert (state["model"], loaded.missing) == ({"a": 2, "b": 0}, ["model/b"])


@pytest.mark.parametrize("to", ["shardkeep", "torch", "safetensors"])
def test_an_optimizer_that_cannot_be_read_is_left_out_only_by_choice(path, tmp_path, to):
    write_megatron(path, Layout(2), lambda at: {QKV: numbered(2, 3, start=6 * at[0])})
    (path / "mp_rank_00/distrib_optim.pt").touch()
    out = tmp_path / "out"
    for options in ((), ("--dry-run",), ("--only", "*")):
        assert "--only '!optimizer'" in refused(path, out, "--to", to, *options)
    cli("convert", path, out, "--to", to, "--only", "!optimizer")
    assert contents(out) == {f"model/{QKV}": bits(numbered(4, 3))}
    assert "some tensors are left out" in cli("diff", path, out, status=2)
    assert "distrib_optim.pt" in cli_json("verify", path)["unchecked"][-1]

    state = {"model": {QKV: np.zeros((4, 3), np.float32)}, "optimizer": None}
    with pytest.raises(sk.Error, match=r"distrib_optim\.pt.*only=\['!optimizer'\]"):
        sk.load(path, state, strict=False)
    sk.load(path, state, only="!optimizer")
    assert bits(state["model"][QKV]) == bits(numbered(4, 3))


@pytest.mark.parametrize(
    ("name", "key"),
    [("optimizer.pt", "optimizer"), ("scaler.pt", "scaler"), ("model_1.safetensors", "model_1")],
)
def test_a_file_beside_the_weights_that_is_not_read(path, tmp_path, name, key):
    saved_model("gpt2", path)
    (path / name).write_text("cut off")
    assert f"--only '!{key}'" in refused(path, tmp_path / "out")
    cli("convert", path, tmp_path / "out", "--only", f"!{key}")
    cli("convert", path, tmp_path / "hf", "--to", "hf")
    assert contents(tmp_path / "out") == contents(tmp_path / "hf") == contents(path)


def test_optimizer_state_that_cannot_follow_its_parameter_stops_a_load(path):
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = torch.optim.Adafactor(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    sk.save(path, {"model": model, "optimizer": optimizer})
    other = torch.nn.Linear(2, 3, bias=False)
    state = {"model": other, "optimizer": torch.optim.Adafactor(other.parameters())}
    guide = sk.Guide().rename("weight", "weight", transpose=True)
    with pytest.raises(sk.Error, match="not shaped like its parameter"):
        sk.load(path, state, strict=False, guide=guide)
    sk.load(path, state, only="!optimizer", guide=guide)
    assert torch.equal(other.weight, model.weight.t())


@pytest.mark.parametrize("scale", ["fc.weight_scale_inv", "fc.weight_scale", "fc.scale_weight"])
@pytest.mark.parametrize(
    "options",
    [{}, {"strict": False}, {"only": "model/*.weight"}, {"only": "!*scale*"}],
    ids=str,
)
def test_quantized_numbers_are_not_loaded_as_weights(path, scale, options):
    codes = torch.tensor([1.0, 448.0]).to(torch.float8_e4m3fn)
    path.mkdir()
    stored = {"fc.weight": codes, scale: torch.tensor([0.25])}
    safetensors.torch.save_file(stored, path / "model.safetensors")
    state = {"model": {"fc.weight": (weight := torch.zeros(2))}}
    with pytest.raises(sk.InvalidError, match=rf"without scales such as 'model/{scale}'"):
        sk.load(path, state, **options)
    assert weight.tolist() == [0, 0]
    sk.load(path, state, **options | {"strict": False}, guide=sk.Guide().allow("unscaled-cast"))
    assert weight.tolist() == [1, 448]


def test_8_bit_floats_load_with_their_scales_or_where_there_are_none(path, tmp_path):
    codes = torch.tensor([1.0, 448.0]).to(torch.float8_e4m3fn)
    sk.save(path, {"w": codes, "w_scale": torch.tensor(0.25)})
    sk.load(path, state := {"w": torch.zeros(2), "w_scale": torch.zeros(())})
    assert (state["w"] * state["w_scale"]).tolist() == [0.25, 112]
    sk.load(path, state := {"w": torch.zeros_like(codes)})
    assert bits(state["w"]) == bits(codes)
    sk.save(tmp_path / "plain", {"w": codes, "loss_scale": 8.0})
    sk.load(tmp_path / "plain", state := {"w": torch.zeros(2)})
    assert state["w"].tolist() == [1, 448]


def test_padding_stays_only_by_choice(path, tmp_path):
    write_megatron(path, Layout(2), lambda at: {TABLE: numbered(4, 2, start=8 * at[0])})
    assert "--allow padding" in refused(path, tmp_path / "a.pt")
    cli("convert", path, tmp_path / "a.pt", "--allow", "padding")
    assert bits(weights_in(tmp_path / "a.pt")[TABLE]) == bits(numbered(8, 2))
    cli("convert", path, tmp_path / "b.pt", "--set", "vocab_size=5")
    assert bits(weights_in(tmp_path / "b.pt")[TABLE]) == bits(numbered(5, 2))
    # The native format stores the rule, so the question comes up when its size is needed.
    cli("convert", path, tmp_path / "native")
    assert "--allow padding" in refused(tmp_path / "native", tmp_path / "c.pt")
    cli("convert", tmp_path / "native", tmp_path / "c.pt", "--set", "vocab_size=5")
    assert contents(tmp_path / "c.pt") == contents(tmp_path / "b.pt")


@pytest.mark.parametrize(
    ("change", "message", "risk"),
    [
        ({"model_type": "gemma"}, "is 'gemma', but the guide is for 'llama'", "other-model"),
        ({"vocab_size": 120}, "is cut from 131 to 120", "extra-rows"),
        ({"num_hidden_layers": 8}, "there should be 8 layers", "partial-model"),
    ],
)
def test_a_config_that_does_not_suit_the_weights(path, tmp_path, change, message, risk):
    saved_model("llama", path)
    edit_config(path, **change)
    options = ("--guide", "llama", *Layout(2).options())
    said = refused(path, tmp_path / "out", *options)
    assert message in said and f"--allow {risk}" in said
    assert message in cli("convert", path, tmp_path / "out", *options, "--allow", risk)


def test_a_guide_for_another_model_stops_every_read(path, tmp_path):
    model = saved_model("llama", tmp_path / "hf")
    cli("convert", tmp_path / "hf", path, *Layout(2).options())
    edit_config(path, model_type="gemma")
    new = transformers.AutoModelForCausalLM.from_config(model.config).eval()
    with pytest.raises(sk.Error, match="'allow other-model'"):
        sk.load(path, {"model": new}, strict=False, guide="llama")
    with pytest.raises(sk.Error, match="'allow other-model'"):
        weights_in(path, "llama")
    sk.load(path, {"model": new}, guide=sk.Guide.open("llama").allow("other-model"))
    assert torch.equal(new(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(sk.Error, match="'all' is nothing that can be allowed"):
        sk.Guide().allow("all")


def test_a_config_with_other_heads_than_the_checkpoint_records(path):
    args = {"num_attention_heads": 2, "num_layers": 1}
    write_megatron(path, Layout(), lambda _: {QKV: numbered(12, 1)}, args=args)
    queries = "model.layers.0.self_attn.q_proj.weight"
    with pytest.raises(sk.Error, match="given as 4, though the checkpoint says 2"):
        weights_in(path, sk.Guide.open("llama", config={"num_attention_heads": 4}))
    assert weights_in(path, "llama")[queries].ravel().tolist() == [0, 1, 6, 7]
    chosen = sk.Guide.open("llama", num_attention_heads=4)
    assert weights_in(path, chosen)[queries].ravel().tolist() == [0, 3, 6, 9]


def test_megatrons_names_do_not_pass_for_those_of_transformers(path, tmp_path):
    write_megatron(path, Layout(), lambda _: {QKV: numbered(6, 2)})
    assert "the names stay Megatron's" in refused(path, tmp_path / "out", "--to", "hf")
    cli("convert", path, tmp_path / "out", "--to", "hf", "--allow", "no-guide")
    assert contents(tmp_path / "out") == {f"model/{QKV}": bits(numbered(6, 2))}


@pytest.mark.parametrize(
    "text",
    [
        "split qvk sections=1,1\nsplit q*",
        "split qvk dim=1\nsplit *",
        "split q*\nsplit qkv dim=1",
        "pad qvk size=3\nsplit qkv",
        "split qkv\nrename qvk -> w transpose",
    ],
)
def test_an_idle_rule_that_would_have_moved_values(path, tmp_path, text):
    write_deepspeed(path, [{"qkv": numbered(2, 2, start=4 * rank)} for rank in range(2)])
    (guide := tmp_path / "my.guide").write_text(text)
    assert "end it with 'optional'" in refused(path, tmp_path / "out", "--guide", guide)
    with pytest.raises(sk.Error, match="'optional'"):
        weights_in(path, guide)
    guide.write_text(text.replace("\n", " optional\n") + " optional")
    assert bits(weights_in(path, guide)["qkv"]) == bits(numbered(4, 2))


def test_extra_state_is_left_out_of_an_export_only_by_choice(path, tmp_path):
    sk.save(path, {"model": {"w": torch.ones(1), "a._extra_state": 5, "b._extra_state": None}})
    said = refused(path, tmp_path / "out", "--to", "hf")
    assert said.endswith("pass --only '!model/a._extra_state'\n")
    cli("convert", path, tmp_path / "out", "--to", "hf", "--only", "!model/a._extra_state")
    assert list(sk.open(tmp_path / "out")) == ["model/w"]


def test_deepspeed_would_not_restore_frozen_weights(path, tmp_path):
    sk.save(path, trained())
    said = refused(path, tmp_path / "out", "--to", "deepspeed-universal")
    assert "'frozen.weight'" in said and "--allow untrained-weights" in said


def test_what_paddles_files_cannot_hold_or_resume_from(path, tmp_path):
    sk.save(path, trained() | {"ema": {"w": torch.ones(1)}})
    out, options = tmp_path / "out", ("--to", "paddle-unified")
    assert "nothing is transposed" in refused(path, out, *options)
    options += ("--allow", "no-guide")
    assert "--only '!ema'" in refused(path, out, *options)
    options += ("--max-shard-size", "1KB", "--only")
    assert "--allow several-shards" in refused(path, out, *options, "!ema")
    cli("convert", path, out, *options, "model")
    assert contents(out).items() < contents(path).items()


def test_a_square_weight_does_not_cross_from_paddle_by_its_shape(path, tmp_path):
    old, new = torch.nn.Linear(3, 3), torch.nn.Linear(3, 3)
    sk.save(path, {"model": old})
    (guide := tmp_path / "my.guide").write_text("rename weight -> weight transpose")
    cli("convert", path, tmp_path / "out", "--to", "paddle-dist", "--guide", guide)
    with pytest.raises(sk.Error, match="'model/weight' is square"):
        sk.load(tmp_path / "out", {"model": new})
    sk.load(tmp_path / "out", {"model": new}, guide=guide)
    assert torch.equal(new.weight, old.weight)
    sk.load(tmp_path / "out", {"model": new}, guide=sk.Guide().allow("no-guide"))
    assert torch.equal(new.weight, old.weight.t())


# Two sets of weights in one folder


def add_weights(model, folder, form):
    """Returns the file that stands for them."""
    if form == "bin":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
        return folder / "pytorch_model.bin"
    model.save_pretrained(folder.parent / "shards", max_shard_size="20KB")
    shutil.copytree(folder.parent / "shards", folder, dirs_exist_ok=True)
    return folder / "model.safetensors.index.json"


@pytest.mark.parametrize("form", ["bin", "shards"])
def test_two_sets_that_differ_are_an_error_and_each_loads_by_its_file(path, tmp_path, form):
    model = saved_model("llama", path)
    first = contents(path)
    model.model.layers[2].mlp.up_proj.weight.data[-1] += 1
    file = add_weights(model, path, form)
    new = transformers.AutoModelForCausalLM.from_config(model.config).eval()
    with pytest.raises(
        sk.Error, match=f"two sets of weights, 'model.safetensors' and '{file.name}'"
    ):
        sk.load(path, {"model": new}, strict=False)
    with pytest.raises(sk.Error, match="two sets"):
        contents(path)
    assert "two sets" in refused(path, tmp_path / "out", "--only", "model/lm_head.*")
    assert "two sets" in cli("inspect", path)
    sk.load(file, {"model": new})
    assert torch.equal(new(TOKENS).logits, model(TOKENS).logits)
    assert contents(path / "model.safetensors") == first


@pytest.mark.parametrize("form", ["bin", "shards"])
def test_one_model_in_two_forms_loads(path, caplog, form):
    model = saved_model("qwen2", path)
    expected = contents(path)
    file = add_weights(model.bfloat16(), path, form)
    assert (contents(path), caplog.text) == (expected, "")
    file.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert contents(path) == expected


def test_an_adapter_beside_a_model_is_not_ignored(path, tmp_path):
    saved_model("llama", tmp_path / "base")
    shutil.copytree(tmp_path / "base", path)
    safetensors.torch.save_file({"lora_A": torch.ones(1)}, path / "adapter_model.safetensors")
    assert "'adapter_model.safetensors'" in refused(path, tmp_path / "out", "--to", "hf")
    cli("convert", path / "model.safetensors", tmp_path / "out", "--to", "hf")
    assert not changed(tmp_path / "base", tmp_path / "out")
    assert "would be loaded with the new weights" in cli(
        "convert", tmp_path / "base", path, "--to", "hf", "--force", status=2
    )


def test_a_folder_and_a_file_that_may_each_be_the_checkpoint(path):
    (path / "old").mkdir(parents=True)
    for name in ("old/a.pt", "final.pt"):
        torch.save({"w": torch.ones(1)}, path / name)
    assert "Give one of them" in cli("inspect", path, status=2)

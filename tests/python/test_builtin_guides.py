"""The built-in guides on models of transformers. test_megatron.py has megatron-core judge them."""

import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from by_hand import Layout, numbered, read_megatron, weights_in, write_megatron
from families import CONFIGS, TOKENS, changed, saved_model
from helpers import bits, cli, differing
from torch.nn import functional

import shardkeep as sk


@pytest.mark.parametrize(
    ("family", "setting"),
    [(family, "local=0") for family in CONFIGS] + [("llama", "local=1"), ("mixtral", "grouped=1")],
)
def test_there_and_back(tmp_path, family, setting):
    saved_model(family, tmp_path / "hf", torch.bfloat16)
    ep = 2 if family == "mixtral" else 1
    cli("convert", tmp_path / "hf", tmp_path / "a", *Layout(2, 4).options(), "--set", setting)
    cli("convert", tmp_path / "a", tmp_path / "b", *Layout(4, 2, ep).options())
    cli("convert", tmp_path / "b", tmp_path / "back", "--to", "hf")
    assert not changed(tmp_path / "hf", tmp_path / "back")
    cli("diff", tmp_path / "b", tmp_path / "hf", "--guide", family, "--set", setting)
    first = read_megatron(tmp_path / "b", Layout(4, 2, ep), (0, 0, 0))
    has_engine_names = family != "bloom" and setting != "local=1"
    assert any("linear_qkv.layer_norm_weight" in name for name in first) == has_engine_names
    assert any(name.endswith("linear_fc1.weight1") for name in first) == (setting == "grouped=1")


def test_mixtral_fills_the_stacked_experts_of_transformers(tmp_path):
    model = saved_model("mixtral", tmp_path / "hf")
    cli("convert", tmp_path / "hf", tmp_path / "shards", *Layout(2, 1, 2).options())
    fresh = transformers.AutoModelForCausalLM.from_config(model.config)
    sk.load(tmp_path / "shards", {"model": fresh}, guide=sk.Guide.open("mixtral", stacked=1))
    assert not differing(*({k: bits(v) for k, v in m.state_dict().items()} for m in (model, fresh)))


def bloom_layer(shards, hidden, slopes):
    """As BigScience's ranks compute it: each has whole heads, with Q, K and V side by side."""
    length = hidden.shape[1]
    future = torch.full((length, length), -torch.inf).triu(1)

    def norm(own, name):
        return functional.layer_norm(hidden, (32,), own[f"{name}.weight"], own[f"{name}.bias"])

    def column(own, name, inputs):
        return functional.linear(inputs, own[f"{name}.weight"], own[f"{name}.bias"])

    def rows(name, inputs):
        parts = (x @ own[f"{name}.weight"].t() for own, x in zip(shards, inputs, strict=True))
        return sum(parts) + shards[-1][f"{name}.bias"]

    contexts = []
    for own, slope in zip(shards, slopes.chunk(len(shards)), strict=True):
        fused = column(own, "self_attention.query_key_value", norm(own, "input_layernorm"))
        query, key, value = fused.unflatten(-1, (len(slope), -1)).transpose(1, 2).chunk(3, -1)
        bias = slope[:, None, None] * torch.arange(length) + future
        context = functional.scaled_dot_product_attention(query, key, value, bias)
        contexts.append(context.transpose(1, 2).flatten(2))
    hidden = hidden + rows("self_attention.dense", contexts)
    ups = (
        column(own, "mlp.dense_h_to_4h", norm(own, "post_attention_layernorm")) for own in shards
    )
    return hidden + rows("mlp.dense_4h_to_h", [functional.gelu(x, approximate="tanh") for x in ups])


def test_blooms_shards_give_its_logits(tmp_path):
    model = saved_model("bloom", tmp_path / "hf")
    layout = Layout(2, 2)
    cli("convert", tmp_path / "hf", tmp_path / "out", *layout.options())
    first, last = (
        [read_megatron(tmp_path / "out", layout, (t, p, 0)) for t in (0, 1)] for p in (0, 1)
    )
    tables = [own["language_model"]["embedding"]["word_embeddings"] for own in first]
    hidden = torch.cat([table["weight"] for table in tables])[TOKENS]
    hidden = functional.layer_norm(hidden, (32,), tables[1]["norm.weight"], tables[1]["norm.bias"])
    for stage in (first, last):
        encoders = [own["language_model"]["encoder"] for own in stage]
        for prefix in ("layers.0.", "layers.1."):
            shards = [{k.removeprefix(prefix): v for k, v in own.items()} for own in encoders]
            hidden = bloom_layer(shards, hidden, 4.0 ** -torch.arange(1, 5))
    final = (encoders[0][f"final_layernorm.{key}"] for key in ("weight", "bias"))
    hidden = functional.layer_norm(hidden, (32,), *final)
    logits = torch.cat([hidden @ own["word_embeddings_for_head"]["weight"].t() for own in last], -1)
    torch.testing.assert_close(logits[..., :131], model(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_a_guide_for_another_model_is_refused(tmp_path):
    saved_model("gpt2", tmp_path / "hf")
    command = ("convert", tmp_path / "hf", tmp_path / "out", *Layout(2).options())
    assert "Is it the guide for this model?" in cli(*command, "--guide", "llama", status=2)


def test_stages_cannot_be_written_for_another_count_of_layers(tmp_path):
    config = saved_model("llama", tmp_path / "hf").config.to_dict()
    (tmp_path / "hf/config.json").write_text(json.dumps(config | {"num_hidden_layers": 8}))
    options = (*Layout(2, 2).options(), "--allow", "partial-model")
    said = cli("convert", tmp_path / "hf", tmp_path / "out", *options, status=2)
    assert "there should be 8 layers" in said


QKV = "decoder.layers.0.self_attention.linear_qkv.weight"


@pytest.mark.parametrize(
    ("args", "name", "message"),
    [
        ({"rotary_interleaved": True}, QKV, "trained with rotary_interleaved"),
        ({"apply_layernorm_1p": True}, "decoder.final_layernorm.weight", "their weights less 1"),
        ({}, QKV, "num_attention_heads"),
        ({"num_attention_heads": 2}, QKV.replace("0", "1"), "have gaps"),
    ],
)
def test_weights_that_mean_something_else_are_not_translated(tmp_path, args, name, message):
    write_megatron(tmp_path, Layout(), lambda _: {name: numbered(6, 2)}, args=args)
    with pytest.raises(sk.Error, match=message):
        weights_in(tmp_path, "llama")


def test_a_gated_mlp_is_not_told_from_a_plain_one_by_guessing(tmp_path):
    name = "decoder.layers.0.mlp.linear_fc1.weight"
    write_megatron(tmp_path, Layout(2), lambda at: {name: numbered(2, start=2 * at[0])})
    assert weights_in(tmp_path) == {}
    for swiglu, order in ((0, [0, 1, 2, 3]), (1, [0, 2, 1, 3])):
        guide = sk.Guide.open("megatron", swiglu=swiglu)
        assert weights_in(tmp_path, guide)[name].tolist() == order


@pytest.mark.parametrize(
    ("others", "queries"),
    [
        ({"checkpoint_version": 3.0}, [0, 3, 6, 9]),
        ({}, [0, 1, 6, 7]),
        ({"checkpoint_version": 3.0, "args": {"ds_sequence_parallel_fpdt": False}}, [0, 1, 6, 7]),
        ({"checkpoint_version": 3.0, "args": {"force_ds_sequence_parallel": True}}, [0, 1, 6, 7]),
    ],
)
def test_the_orders_of_qkv_in_the_older_models(tmp_path, others, queries):
    """Four heads of one row on two ranks."""

    def nested(place):
        encoder = {"layers.0.self_attention.query_key_value.bias": torch.arange(6.0) + 6 * place[0]}
        return {"language_model": {"encoder": encoder}}

    folder = write_megatron(tmp_path / "in", Layout(2), nested, **others)
    cli("convert", folder, tmp_path / "one", *Layout(1).options(), "--set", "num_attention_heads=4")
    for source in (folder, tmp_path / "one"):
        found = weights_in(source, sk.Guide.open("llama", num_attention_heads=4))
        assert found["model.layers.0.self_attn.q_proj.bias"].tolist() == queries
        found = weights_in(source, sk.Guide.open("gpt2", n_head=4))
        assert found["transformer.h.0.attn.c_attn.bias"][:4].tolist() == queries


def test_the_arguments_do_not_speak_for_a_vision_tower(tmp_path):
    def weights(place):
        tp, stage, _ = place
        towers = ["language_model"] + ["vision_model"] * (stage == 0)
        mlp = numbered(2, start=2 * tp)
        return {f"{tower}.decoder.layers.0.mlp.linear_fc1.weight": mlp for tower in towers}

    write_megatron(tmp_path, Layout(2, 2), weights, args={"swiglu": True, "num_layers": 2})
    assert {name: weight.tolist() for name, weight in weights_in(tmp_path).items()} == {
        f"language_model.decoder.layers.{n}.mlp.linear_fc1.weight": [0, 2, 1, 3] for n in range(2)
    }


def test_expert_ranks_are_told_from_stages_with_no_arguments(tmp_path):
    name = "decoder.layers.0.mlp.experts.local_experts.{}.linear_fc2.weight"
    write_megatron(tmp_path, Layout(1, 1, 2), lambda at: {name.format(0): numbered(1, start=at[2])})
    assert weights_in(tmp_path) == {name.format(e): e for e in range(2)}


def write_torch_dist(folder, tensors, **common):
    dcp.save(tensors, checkpoint_id=folder, no_dist=True)
    torch.save({"iteration": 1} | common, folder / "common.pt")
    (folder / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_rarer_layouts_of_torch_dist(tmp_path, caplog):
    """They need a GPU or an older release, so they are laid out by Megatron's source."""
    name = "mtp.layers.0.transformer_layer.mlp.experts.experts.linear_fc2.weight"
    weight = torch.arange(16.0).reshape(2, 2, 4)
    blocks = weight.unflatten(2, (2, 2)).transpose(1, 2).reshape(2, 1, 2, 4)
    tensors = {name: weight.bfloat16(), f"optimizer.state.exp_avg.{name}": -blocks}
    write_torch_dist(tmp_path / "a", tensors | {f"optimizer.state.fp32_param.{name}": blocks})
    write_torch_dist(tmp_path / "b", tensors | {f"optimizer.state.param.{name}": blocks * 7})
    second = name.replace("experts.linear", "local_experts.1.linear")
    assert bits(weights_in(tmp_path / "a")[second]) == bits(weight[1])
    assert bits(sk.open(tmp_path / "a")[f"optimizer/{second}/exp_avg"][...]) == bits(-weight[1])
    assert bits(weights_in(tmp_path / "b")[second]) == bits(weight[1].bfloat16())
    assert "its master weights are not the weights" in caplog.text


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_settings_in_which_the_groups_of_torch_dist_differ_are_kept(path, tmp_path):
    groups = [{"lr": 0.1, "weight_decay": decay} for decay in (0.5, 0.0)]
    tensors = {"w": torch.ones(2), "optimizer.state.exp_avg.w": torch.ones(2)}
    write_torch_dist(path, tensors, optimizer={"optimizer": {"param_groups": groups}})
    cli("convert", path, tmp_path / "out.pt")
    found = torch.load(tmp_path / "out.pt")
    assert found["megatron"]["param_groups"] == groups
    assert found["optimizer"]["param_groups"] == [{"lr": 0.1, "params": ["w"]}]

"""The guides for Qwen3, DeepSeek-V3, GLM-4.5 and GPT-OSS, in what megatron-core cannot judge on a
CPU. test_megatron.py has it judge the names of its own layers, and these tests start from those."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from by_hand import Layout, numbered, read_megatron, weights_in, write_megatron
from families import NEWER, changed, saved_model
from helpers import bits, cli, differing
from safetensors.torch import load_file, save_file
from test_quantized import gpt_oss, quantized_model

import shardkeep as sk


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gives a family's model, and its folder, which the test must not change."""
    made = {}

    def get(family):
        if family not in made:
            folder = tmp_path_factory.mktemp("models") / "hf"
            made[family] = saved_model(family, folder, torch.bfloat16), folder
        return made[family]

    return get


def to_megatron(source, folder, layout, *settings):
    """Returns each rank's weights, by its place."""
    options = (word for setting in settings for word in ("--set", setting))
    cli("convert", source, folder, *layout.options(), *options)
    return {place: read_megatron(folder, layout, place) for place in layout.places()}


def as_bits(weights):
    return {name: bits(weight) for name, weight in weights.items()}


def with_config(source, folder, **changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def engine_name(name, names):
    """What Transformer Engine's layers call a weight, by megatron-core's specs of layers."""
    layer = "".join(re.findall(r"^decoder\.layers\.\d+\.", name))
    for norm, fused in {
        "input_layernorm": "self_attention.linear_qkv",
        "pre_mlp_layernorm": "mlp.linear_fc1",
        "self_attention.q_layernorm": "self_attention.linear_q_up_proj",
        "self_attention.kv_layernorm": "self_attention.linear_kv_up_proj",
    }.items():
        if name == f"{layer}{norm}.weight" and f"{layer}{fused}.weight" in names:
            return f"{layer}{fused}.layer_norm_weight"
    return re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize("family", sorted(NEWER, key=lambda family: "-" in family))
def test_the_names_of_transformer_engine_there_and_back(models, tmp_path, family):
    model, source = models(family)
    layout = Layout(2, 2, 1 if family == "qwen3" else 3)
    local = to_megatron(source, tmp_path / "local", layout, "local=1")
    engine = to_megatron(source, tmp_path / "engine", layout, "grouped=1")
    for (tp, *rest), weights in local.items():
        expected = {engine_name(name, weights): weight for name, weight in weights.items()}
        for name in filter(lambda name: "down_proj" in name, weights):
            expected[name] = torch.cat([local[(rank, *rest)][name] for rank in range(2)])
        assert not differing(as_bits(expected), as_bits(engine[(tp, *rest)]))

    # These files have no guide and no config, as Megatron's own have none.
    args = {"swiglu": True, "tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}
    for kind, ranks in {"local": local, "engine": engine}.items():
        bare = tmp_path / f"bare-{kind}"
        write_megatron(bare, layout, ranks.get, args=args, checkpoint_version=3.0)
        cli("convert", bare, tmp_path / f"hf-{kind}", "--to", "hf", "--config", source)
        assert not changed(source, tmp_path / f"hf-{kind}")

    guide = sk.Guide.open(model.config.model_type, stacked=1)
    found = weights_in(tmp_path / "engine", guide)
    assert not differing(as_bits(model.state_dict()), as_bits(found))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe-mixed", "deepseek_v3"])
def test_a_state_dict_gives_the_same_ranks_as_the_files(models, tmp_path, family):
    model, source = models(family)
    (tmp_path / "state").mkdir()
    save_file(model.state_dict(), tmp_path / "state/model.safetensors")
    shutil.copy(source / "config.json", tmp_path / "state")
    layout = Layout(2, 1, 2)
    files = to_megatron(source, tmp_path / "a", layout, "grouped=1")
    state = to_megatron(tmp_path / "state", tmp_path / "b", layout, "grouped=1", "stacked=1")
    for place in layout.places():
        assert not differing(as_bits(files[place]), as_bits(state[place]))


@pytest.mark.parametrize("setting", ["local=0", "local=1"])
def test_megatrons_own_files_tell_how_to_cut_latent_attention(models, tmp_path, setting):
    _, source = models("deepseek_v3")
    whole = to_megatron(source, tmp_path / "whole", Layout(), setting)
    args = {"swiglu": True, "num_attention_heads": 8}
    write_megatron(tmp_path / "bare", Layout(), whole.get, args=args, checkpoint_version=3.0)
    expected = to_megatron(source, tmp_path / "a", Layout(2), setting)[1, 0, 0]
    found = to_megatron(tmp_path / "bare", tmp_path / "b", Layout(2))[1, 0, 0]
    layers = [{k: v for k, v in own.items() if "layers" in k} for own in (expected, found)]
    assert not differing(*map(as_bits, layers))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss"])
def test_quantized_files_give_the_ranks_of_their_values(tmp_path, family):
    """The two are published in block FP8 and in MXFP4."""
    source = tmp_path / "quantized"
    gpt_oss(source) if family == "gpt_oss" else quantized_model(source, family, block=(4, 4))
    cli("convert", source, tmp_path / "floats", "--to", "hf", "--dtype", "float32")
    layout = Layout(2, 1, 3)
    assert "pass --dtype" in cli("convert", source, tmp_path / "out", *layout.options(), status=2)
    for folder, out in ((source, "out"), (tmp_path / "floats", "plain")):
        cli("convert", folder, tmp_path / out, *layout.options(), "--dtype", "bfloat16")
    for place in layout.places():
        expected, found = (read_megatron(tmp_path / out, layout, place) for out in ("plain", "out"))
        assert not differing(as_bits(expected), as_bits(found))


def test_kimi_has_deepseeks_guide(models, tmp_path):
    _, source = models("deepseek_v3")
    kimi = with_config(source, tmp_path / "kimi", model_type="kimi_k2")
    cli("convert", kimi, tmp_path / "out", *Layout(2, 2, 2).options())
    cli("convert", tmp_path / "out", tmp_path / "back", "--to", "hf")
    assert not changed(source, tmp_path / "back")


def test_the_routers_bias_stays_in_fp32(models, tmp_path):
    model, source = models("glm4_moe")
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias
    cli("convert", source, tmp_path / "out", *Layout().options(), "--dtype", "bfloat16")
    found = read_megatron(tmp_path / "out", Layout(), (0, 0, 0))
    assert bits(found["decoder.layers.1.mlp.router.expert_bias"]) == bits(bias)
    cli("convert", tmp_path / "out", tmp_path / "back", "--to", "hf", "--dtype", "bfloat16")
    assert not changed(source, tmp_path / "back")


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_layers_for_multi_token_prediction_are_left_out(models, tmp_path, family):
    _, source = models(family)
    weights = load_file(source / "model.safetensors")
    weights |= {k.replace("s.3.", "s.4.", 1): v + 1 for k, v in weights.items() if "layers.3." in k}
    for name in ("enorm", "hnorm", "eh_proj", "embed_tokens", "shared_head.norm"):
        weights[f"model.layers.4.{name}.weight"] = torch.ones(2)
    save_file(weights, with_config(source, tmp_path / "hf") / "model.safetensors")
    layout = Layout(2, 2, 2)
    said = cli("convert", tmp_path / "hf", tmp_path / "out", *layout.options())
    assert "multi-token prediction" in said

    expected = to_megatron(source, tmp_path / "plain", Layout())[0, 0, 0]
    state = {name: torch.zeros_like(weight) for name, weight in expected.items()}
    sk.load(tmp_path / "hf", {"model": state}, guide=family, coordinates=sk.Coordinates())
    assert not differing(as_bits(expected), as_bits(state))

    def with_prediction(place):
        own = read_megatron(tmp_path / "out", layout, place)
        names = ["enorm", "transformer_layer.mlp.experts.local_experts.0.linear_fc2"] * place[1]
        return own | {f"mtp.layers.0.{name}.weight": torch.ones(2, 2) for name in names}

    write_megatron(tmp_path / "trained", layout, with_prediction, checkpoint_version=3.0)
    options = ("--to", "hf", "--config", source)
    said = cli("convert", tmp_path / "trained", tmp_path / "back", *options)
    assert "multi-token prediction" in said
    assert not changed(source, tmp_path / "back")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "there should be 3 layers"),
        ({"rope_interleave": False}, "rope_interleave is off"),
    ],
)
def test_a_config_that_megatron_would_not_follow_is_refused(models, tmp_path, changes, message):
    source = with_config(models("deepseek_v3")[1], tmp_path / "hf", **changes)
    assert message in cli("convert", source, tmp_path / "out", *Layout().options(), status=2)


@pytest.mark.parametrize(
    ("guide", "args", "name"),
    [
        ("deepseek_v3", {"rotary_interleaved": True}, "self_attention.linear_kv_down_proj"),
        ("qwen3", {"attention_output_gate": True}, "self_attention.linear_qkv"),
        ("qwen3", {"qk_l2_norm": True}, "self_attention.linear_qkv"),
        ("qwen3", {"apply_residual_connection_post_layernorm": True}, "input_layernorm"),
        ("qwen3_moe", {"moe_router_pre_softmax": True, "norm_topk_prob": True}, "mlp.router"),
        ("qwen3_moe", {"moe_router_pre_softmax": False, "norm_topk_prob": False}, "mlp.router"),
        ("glm4_moe", {"moe_apply_probs_on_input": True}, "mlp.router"),
        ("glm4_moe", {"moe_shared_expert_glu_interleave_size": 2}, "mlp.shared_experts.linear_fc1"),
        ("gpt_oss", {"moe_mlp_glu_interleave_size": 2}, "mlp.experts.local_experts.0.linear_fc1"),
        ("gpt_oss", {"quick_geglu": False}, "mlp.experts.local_experts.0.linear_fc1"),
    ],
)
def test_settings_that_change_what_weights_mean_are_refused(tmp_path, guide, args, name):
    weights = {f"decoder.layers.0.{name}.weight": numbered(12, 2)}
    write_megatron(tmp_path, Layout(), lambda _: weights, args=args | {"num_attention_heads": 2})
    with pytest.raises(sk.Error, match="refuses it"):
        weights_in(tmp_path, guide)


def test_another_familys_weights_are_not_translated(models, tmp_path):
    ranks = to_megatron(models("glm4_moe")[1], tmp_path / "out", Layout())
    write_megatron(tmp_path / "bare", Layout(), ranks.get, checkpoint_version=3.0)
    options = ("--to", "hf", "--config", models("qwen3_moe")[1])
    said = cli("convert", tmp_path / "bare", tmp_path / "back", *options, status=2)
    assert "has no rule for" in said


def test_stages_may_have_uneven_numbers_of_layers(models, tmp_path):
    _, source = models("deepseek_v3")
    command = ("convert", source, tmp_path / "out", *Layout(1, 3).options())
    assert "--stage-layers" in cli(*command, status=2)
    for counts, message in {"2,2": "--pp is 3", "1,1,1": "adds up to 3", "3,2,-1": "negat"}.items():
        assert message in cli(*command, f"--stage-layers={counts}", status=2)
    cli(*command, "--stage-layers", "1,3,0")
    stages = [read_megatron(tmp_path / "out", Layout(1, 3), (0, at, 0)) for at in range(3)]
    assert [sum("linear_proj" in name for name in stage) for stage in stages] == [1, 3, 0]
    cli("convert", tmp_path / "out", tmp_path / "back", "--to", "hf")
    assert not changed(source, tmp_path / "back")


def test_whole_experts_need_a_folder_for_each_rank_of_either_axis(models, tmp_path):
    _, source = models("qwen3_moe")
    layout = Layout(2, 1, 3)
    ranks = to_megatron(source, tmp_path / "out", layout, "whole_experts=1")
    guide = sk.Guide.open("qwen3_moe")
    assert not differing(as_bits(weights_in(source)), as_bits(weights_in(tmp_path / "out", guide)))
    args = {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
    args |= {"pipeline_model_parallel_size": 1, "expert_model_parallel_size": 3}
    folder = write_megatron(tmp_path / "bare", layout, ranks.get, args=args, checkpoint_version=3.0)
    for place in ((1, 0, 0), (0, 0, 1), (1, 0, 2)):
        shutil.rmtree(folder / layout.folder(place))
    cli("convert", folder, tmp_path / "back", "--to", "hf", "--config", source)
    assert not changed(source, tmp_path / "back")
    shutil.rmtree(folder / layout.folder((0, 0, 2)))
    assert "'mp_rank_00_002' is missing" in cli("inspect", folder, status=2)


@pytest.mark.parametrize(("dim", "sections"), [(0, 2), (1, 3)])
def test_sections_that_take_turns(tmp_path, dim, sections):
    """Each way, from shards that end within a turn, and for any window."""
    whole = numbered(12, 12)
    turns = np.arange(12).reshape(sections, -1).T.ravel()
    guide = sk.Guide().split("left", "right", dim=dim)
    guide.rename("left", "right", sections=[1] * sections, dim=dim, interleaved=True)
    ways = [("left", "right", guide, turns), ("right", "left", guide.reversed(), turns.argsort())]
    for old, new, way, order in ways:
        shards = [{old: part} for part in np.split(whole, [1, 5], dim)]
        write_megatron(tmp_path / old, Layout(3), lambda at, shards=shards: shards[at[0]])
        found = sk.open(tmp_path / old, guide=way)[f"model/{new}"]
        for window in (np.s_[:, :], np.s_[3:4, 4:5], np.s_[1:8, 2:11]):
            assert bits(found[window]) == bits(whole.take(order, dim)[window])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rename a -> b interleaved", "equal sections"),
        ("rename a -> b sections=2,1 interleaved", "equal sections"),
        ("rename a -> b, c sections=1,1 interleaved", "one name on each side"),
        ("rename a.{n} -> b beside=c.{n}", "wildcards that both sides have"),
        ("let size = has(a.b", "no expression"),
    ],
)
def test_bad_rules(text, message):
    with pytest.raises(sk.Error, match=message):
        sk.Guide(text)

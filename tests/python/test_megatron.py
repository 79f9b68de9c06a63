"""Against the real megatron-core: its forward pass, its modules, and the files that it writes."""

import multiprocessing

import huggingface_hub
import pytest
import torch
import transformers
from by_hand import Layout
from families import TOKENS, changed, saved_model
from helpers import bits, cli, differing, run_ranks

import shardkeep as sk

pytestmark = pytest.mark.heavy
LOCAL = ("--set", "local=1")


@pytest.fixture(scope="module")
def mc():
    import with_megatron

    return with_megatron


def load_rank(mc, model, folder):
    file = next(folder.glob(f"*/{mc.folder_of_rank()}/model_optim_rng.pt"))
    model.load_state_dict(torch.load(file)["model"], strict=True)


def sharded_logits(mc, config, folder, tp, pp, ep=1, whole_experts=False, **settings):
    def work(_):
        mc.start(tp, pp, ep, whole_experts=whole_experts or config.model_type == "gpt_oss")
        model = mc.model_for(config, **settings)
        load_rank(mc, model, folder)
        return mc.logits_of(model, TOKENS)

    return run_ranks(tp * pp * ep, work, timeout=300)[-1][..., : config.vocab_size]


def check_logits(mc, model, folder, *layout, **settings):
    found = sharded_logits(mc, model.config, folder, *layout, **settings)
    torch.testing.assert_close(found, model(TOKENS).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.smoke("megatron")
@pytest.mark.parametrize(
    ("family", "tp", "pp", "ep"),
    [
        ("gpt2", 2, 2, 1),
        ("llama", 2, 2, 1),
        ("llama", 4, 1, 1),  # With fewer key-value heads than ranks.
        ("mistral", 1, 4, 1),
        ("qwen2", 2, 2, 1),
        ("mixtral", 1, 2, 2),
        ("mixtral", 2, 1, 1),
        ("qwen3", 2, 2, 1),
        ("qwen3_moe", 2, 1, 2),
        ("deepseek_v3", 2, 1, 2),
        ("glm4_moe", 2, 2, 1),
        ("gpt_oss", 2, 1, 2),
    ],
)
def test_megatron_computes_the_models_logits_from_our_shards(mc, tmp_path, family, tp, pp, ep):
    model = saved_model(family, tmp_path / "hf")
    layout = ("--tp", tp, "--pp", pp, "--ep", ep)
    cli("convert", tmp_path / "hf", tmp_path / "out", "--to", "megatron", *layout, *LOCAL)
    check_logits(mc, model, tmp_path / "out", tp, pp, ep)


@pytest.mark.parametrize(
    ("family", "tp", "pp", "ep"),
    [
        ("qwen3", 4, 1, 1),
        ("qwen3_moe-mixed", 1, 2, 2),
        ("deepseek_v3-plain_q", 2, 2, 1),
        ("glm4_moe-air", 1, 1, 3),
        ("gpt_oss", 1, 2, 2),
    ],
)
def test_megatron_computes_the_logits_of_a_state_dict(mc, tmp_path, family, tp, pp, ep):
    """A state_dict has its experts fused and stacked."""
    model = saved_model(family, tmp_path / "hf")
    sk.save(tmp_path / "live", {"model": model.state_dict()})
    options = (*Layout(tp, pp, ep).options(), *LOCAL, "--config", tmp_path / "hf")
    cli("convert", tmp_path / "live", tmp_path / "out", *options)
    check_logits(mc, model, tmp_path / "out", tp, pp, ep)


def test_uneven_stages_with_experts_that_are_not_cut(mc, tmp_path):
    model = saved_model("deepseek_v3", tmp_path / "hf")
    options = (*Layout(2, 2).options(), *LOCAL, "--set", "whole_experts=1", "--stage-layers", "1,3")
    said = cli("convert", tmp_path / "hf", tmp_path / "out", *options)
    assert "--expert-tensor-parallel-size 1" in said
    settings = {"whole_experts": True, "num_layers_in_first_pipeline_stage": 1}
    check_logits(mc, model, tmp_path / "out", 2, 2, **settings)


def test_a_real_model_goes_through_two_layouts_and_back(mc, tmp_path):
    """SmolLM2 has 9 heads and 30 layers; GPT-2, 12 of each."""
    files = ["config.json", "model.safetensors"]
    try:
        source = huggingface_hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files
        )
    except huggingface_hub.errors.HfHubHTTPError:
        source = huggingface_hub.snapshot_download("openai-community/gpt2", allow_patterns=files)
    cli("convert", source, tmp_path / "a", "--to", "megatron", "--tp", 1, "--pp", 3, *LOCAL)
    cli("convert", tmp_path / "a", tmp_path / "b", "--to", "megatron", "--tp", 3, "--pp", 2)
    cli("convert", tmp_path / "b", tmp_path / "back", "--to", "hf")
    load = transformers.AutoModelForCausalLM.from_pretrained
    original, back = (load(folder).state_dict() for folder in (source, tmp_path / "back"))
    assert not differing(*({k: bits(v) for k, v in one.items()} for one in (original, back)))
    model = load(source, dtype=torch.float32)
    found = sharded_logits(mc, model.config, tmp_path / "b", 3, 2)
    torch.testing.assert_close(found, model(TOKENS).logits, atol=2e-3, rtol=1e-3)


def from_hf(mc, tmp_path, config, **options):
    """Fills a rank's live module, and does not go through our writer of Megatron's files."""
    model = mc.model_for(config, torch.bfloat16, **options)
    layers = [layer.layer_number - 1 for layer in model.decoder.layers]
    where = sk.Coordinates(**mc.place(), layers=layers)
    guide = sk.Guide.open(config.model_type, local=1, whole_experts=mc.has_whole_experts())
    sk.load(tmp_path / "hf", {"model": model}, not options, guide=guide, coordinates=where)
    return model


def check_against_hf(config, tmp_path, folder, optimizer):
    guide = sk.Guide.open(config.model_type, config=tmp_path / "hf")
    found = sk.open(folder, guide=guide)
    for name, stored in sk.open(tmp_path / "hf").items():
        weight = stored[...].astype("float32")
        assert bits(found[name][...].astype("float32")) == bits(weight), name
        slot = name.replace("model/", "optimizer/", 1)
        if optimizer and not name.endswith("e_score_correction_bias"):
            assert found[name].dtype.name == "float32"
            assert bits(found[f"{slot}/exp_avg"][...]) == bits(weight / 2), name
            step = f"{slot}/step"
            assert (found[step][...] if step in found else found.plain_values()[step]) == 1
    assert optimizer == any(name.startswith("optimizer/") for name in found)
    assert found.step == 7
    cli("verify", folder)
    cli("convert", folder, tmp_path / "back", "--to", "hf", "--config", tmp_path / "hf")
    assert not changed(tmp_path / "hf", tmp_path / "back")


@pytest.mark.smoke("megatron")
@pytest.mark.parametrize(
    ("family", "tp", "pp", "ep", "optimizer"),
    [
        ("gpt2", 2, 2, 1, "plain"),
        ("llama", 2, 2, 1, "fully_reshardable"),
        ("qwen2", 2, 1, 1, "dp_reshardable"),
        ("mixtral", 1, 2, 2, "plain"),
        ("deepseek_v3", 2, 1, 2, "plain"),
        ("qwen3", 2, 1, 1, "plain"),
        ("qwen3_moe", 1, 2, 2, "plain"),
        ("glm4_moe", 2, 2, 1, "fully_reshardable"),
        ("gpt_oss", 2, 1, 2, "plain"),
    ],
)
def test_torch_dist(mc, tmp_path, family, tp, pp, ep, optimizer):
    config = saved_model(family, tmp_path / "hf", torch.bfloat16).config
    folder = tmp_path / "run/iter_0000007"
    folder.mkdir(parents=True)
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("7\n")

    def work(_):
        mc.start(tp, pp, ep, whole_experts=family == "gpt_oss")
        model = from_hf(mc, tmp_path, config)
        trained = mc.trained_optimizer(model, optimizer != "plain")
        metadata = {"distrib_optim_sharding_type": optimizer, "chained_optim_avoid_prefix": True}
        state = {"model": model.sharded_state_dict(), "args": mc.arguments_for(config)}
        state["optimizer"] = trained.sharded_state_dict(state, metadata=metadata)
        mc.dist_checkpointing.save(state | {"iteration": 7}, str(folder))
        for server in multiprocessing.active_children():  # Megatron's would outlive this rank.
            server.kill()

    run_ranks(tp * pp * ep, work)
    check_against_hf(config, tmp_path, tmp_path / "run", True)
    (folder / "metadata.json").unlink()
    assert "did not finish" in cli("verify", tmp_path / "run", status=1)


@pytest.mark.parametrize(
    ("family", "tp", "pp", "ep", "chunks"),
    [
        ("qwen2", 2, 2, 1, None),
        ("mixtral", 2, 1, 2, None),
        ("llama", 1, 2, 1, 2),
        ("qwen3_moe-mixed", 2, 2, 1, None),
        ("deepseek_v3", 2, 1, 2, None),
        ("glm4_moe", 1, 2, 2, None),
        ("gpt_oss", 2, 1, 3, None),  # Only three of its six pairs of ranks have a folder.
    ],
)
def test_a_file_for_each_rank(mc, tmp_path, family, tp, pp, ep, chunks):
    """The modules and the optimizer are Megatron's. Its script that saves them is not on PyPI."""
    config = saved_model(family, tmp_path / "hf", torch.bfloat16).config

    def work(_):
        mc.start(tp, pp, ep, chunks, whole_experts=family == "gpt_oss")
        state = {"args": mc.arguments_for(config), "checkpoint_version": 3.0, "iteration": 7}
        for chunk in range(chunks or 0):
            model = from_hf(mc, tmp_path, config, chunk=chunk)
            state[f"model{chunk}"] = model.state_dict_for_save_checkpoint()
        if not chunks:
            model = from_hf(mc, tmp_path, config)
            state["model"] = model.state_dict_for_save_checkpoint()
            state["optimizer"] = mc.trained_optimizer(model).state_dict()
        folder = tmp_path / "run/iter_0000007" / mc.folder_of_rank()
        if mc.saves_a_file():
            folder.mkdir(parents=True)
            torch.save(state, folder / "model_optim_rng.pt")

    run_ranks(tp * pp * ep, work)
    check_against_hf(config, tmp_path, tmp_path / "run/iter_0000007", not chunks)


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("qwen2", [(2, 2, 1), (4, 1, 1), (1, 2, 1)]),
        ("deepseek_v3", [(2, 1, 2), (1, 2, 1)]),
        ("gpt_oss", [(2, 1, 2), (1, 2, 1)]),
    ],
)
def test_a_live_model_is_saved_by_its_guide_and_restored_under_another_layout(
    mc, tmp_path, family, layouts
):
    model = saved_model(family, tmp_path / "hf")
    guide = sk.Guide.open(family, config=model.config, local=1)

    def work(_, tp, pp, ep):
        mc.start(tp, pp, ep, whole_experts=family == "gpt_oss")
        state = {"model": mc.model_for(model.config)}
        where = sk.Coordinates(**mc.place())
        with sk.Checkpointer(tmp_path / "run", guide=guide, coordinates=where) as ckpt:
            if ckpt.restore(state) is None:
                sk.load(tmp_path / "hf", state, guide=guide, coordinates=where)
                ckpt.save(1, state)
        return mc.logits_of(state["model"], TOKENS)

    for tp, pp, ep in layouts:
        found = run_ranks(tp * pp * ep, work, tp, pp, ep)[-1][..., :131]
        torch.testing.assert_close(found, model(TOKENS).logits, atol=1e-4, rtol=1e-4)
    cli("convert", tmp_path / "run", tmp_path / "back", "--to", "hf")
    assert not changed(tmp_path / "hf", tmp_path / "back")

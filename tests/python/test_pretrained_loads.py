"""sk.load gives a model of transformers what from_pretrained gives it."""

import copy
import logging

import pytest
import safetensors.torch
import torch
import transformers
from helpers import cli, differing, run_ranks
from small_models import check_load, logits_of, on_meta, small_model, stored_in, tensors_of, ties_of
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import shardkeep as sk

EXPERTS = ["Qwen3MoeForCausalLM", "DeepseekV3ForCausalLM", "MixtralForCausalLM"]


def saved(name, folder, **settings):
    model = small_model(name, **settings)
    model.save_pretrained(folder)
    return model


def edit(folder, change):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    changed = {name: tensor.clone() for name, tensor in change(tensors).items()}
    safetensors.torch.save_file(changed, folder / "model.safetensors", {"format": "pt"})


def wiped(model):
    model.to_empty(device="cpu")
    for buffer in model.buffers():
        buffer.fill_(7)
    return model


@pytest.mark.parametrize("name", [*EXPERTS[:2], "Gemma3ForConditionalGeneration", "ViTModel"])
def test_a_folder_fills_its_model(name, path):
    check_load(saved(name, path), path)


def _start_sharded(rank, folder, name, empties):
    expected = getattr(transformers, name).from_pretrained(folder)
    model, mesh = on_meta(expected), init_device_mesh("cpu", (3,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    if empties:
        wiped(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sk.load(folder, {"model": model})
    assert not differing(tensors_of(model), tensors_of(expected))
    held = sum(p.to_local().numel() for p in model.parameters())
    assert held < 0.6 * expected.num_parameters()
    tokens = torch.arange(24).reshape(2, 12)
    for one, own in ((model, optimizer), (expected, torch.optim.SGD(expected.parameters(), 0.1))):
        one(tokens, labels=tokens).loss.backward()
        own.step()
    torch.testing.assert_close(logits_of(model), logits_of(expected))


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("name", "empties", "tied"),
    [
        (EXPERTS[0], False, True),
        (EXPERTS[1], True, False),
        (EXPERTS[2], False, False),
        (EXPERTS[2], True, True),
    ],
)
def test_a_sharded_model_starts_from_the_meta_device_with_one_call(name, empties, tied, path):
    saved(name, path, tie_word_embeddings=tied)
    run_ranks(3, _start_sharded, path, name, empties)


def _start_under_fsdp1(rank, folder):
    model = small_model(EXPERTS[0], seed=1)
    wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    sk.load(folder, {"model": wrapped})
    assert torch.equal(logits_of(wrapped), logits_of(type(model).from_pretrained(folder)))


def test_fsdp1_starts_from_a_folder(path):
    saved(EXPERTS[0], path)
    run_ranks(2, _start_under_fsdp1, path)


@pytest.mark.parametrize("source", ["folder", "run"])
@pytest.mark.parametrize("build", ["meta", "meta, wiped", "wiped"])
def test_a_model_without_values_gets_its_buffers_and_ties(build, source, path):
    model = small_model("Gemma3ForCausalLM")
    model.save_pretrained(path) if source == "folder" else sk.save(path, {"model": model})
    new = on_meta(model) if "meta" in build else type(model)(model.config).to("meta")
    sk.load(path, {"model": wiped(new) if "wiped" in build else new})
    assert not differing(tensors_of(new), tensors_of(model))
    assert ties_of(new) == ties_of(model) != set()


def test_a_buffer_that_the_program_sets_survives_a_resume(path):
    models = [small_model("LlamaForCausalLM", seed) for seed in (0, 1)]
    for model in models:
        model.model.rotary_emb.inv_freq /= 4
    sk.save(path, {"model": models[0]})
    sk.load(path, {"model": models[1]})
    assert not differing(*map(tensors_of, models))


def test_neither_a_save_nor_a_load_draws_a_random_number(path):
    model = small_model("Gemma3ForCausalLM")
    new, before = on_meta(model), torch.get_rng_state()
    sk.save(path, {"model": model})
    sk.load(path, {"model": new})
    assert torch.equal(torch.get_rng_state(), before)


def test_older_names_a_bare_model_and_other_heads(path, caplog):
    saved("BertForPreTraining", path)
    edit(path, lambda t: {k.replace("Norm.weight", "Norm.gamma"): x for k, x in t.items()})
    edit(path, lambda t: t | {"bert.embeddings.position_ids": torch.arange(64)[None]})
    for cls in (transformers.BertForMaskedLM, transformers.BertModel):
        with caplog.at_level(logging.WARNING, "shardkeep"):
            check_load(cls.from_pretrained(path), path)
    assert "BertForMaskedLM has no such part: 'bert.pooler.dense.bias'" in caplog.text
    bare = saved("GPT2Model", path / "bare")
    check_load(transformers.GPT2LMHeadModel(bare.config), path / "bare")


def test_a_new_head_is_missing_and_then_gets_its_initial_values(path):
    model = saved("LlamaForCausalLM", path)
    with torch.device("meta"):
        new = transformers.LlamaForSequenceClassification(model.config)
    with pytest.raises(sk.InvalidError, match=r"lacks 'model/score\.weight'"):
        sk.load(path, {"model": new})
    assert sk.load(path, {"model": new}, strict=False).missing == ["model/score.weight"]
    assert new.score.weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.3)
    assert not differing(tensors_of(new.model), tensors_of(model.model))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {"model.layers.2.input_layernorm.weight": torch.ones(48)}, "layers.2"),
        (lambda t: t | {"model.layers.0.self_attn.o_proj.bias": torch.ones(48)}, "o_proj.bias"),
        (lambda t: {k: x for k, x in t.items() if ".experts.3." not in k}, r"shape \[3, "),
        (lambda t: {k.replace("experts.3", "experts.5"): x for k, x in t.items()}, "have gaps"),
        (lambda t: {k: x for k, x in t.items() if "experts.3.up" not in k}, "do not fit together"),
    ],
)
def test_the_files_of_another_model_are_refused(change, message, path):
    model = saved(EXPERTS[0], path)
    edit(path, change)
    with pytest.raises(sk.InvalidError, match=message):
        sk.load(path, {"model": model})


def test_a_head_that_differs_in_the_files_is_untied_unless_an_optimizer_has_it(path):
    model = saved("LlamaForCausalLM", path, tie_word_embeddings=True)
    edit(path, lambda tensors: tensors | {"lm_head.weight": torch.randn(128, 48)})
    check_load(model, path)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(sk.InvalidError, match=r"differs from it in the files.*its optimizer"):
        sk.load(path, {"model": model})
    assert optimizer.param_groups


def test_a_model_inside_another_a_single_file_and_a_grown_vocabulary(path):
    model = saved(EXPERTS[2], path)
    outer = torch.nn.ModuleDict({"net": torch.compile(on_meta(model))})
    sk.load(path / "model.safetensors", {"both": outer}, rename={"model/*": "both/net.*"})
    assert not differing(tensors_of(outer.net._orig_mod), tensors_of(model))
    grown = small_model(EXPERTS[2], seed=1, vocab_size=130)
    sk.load(path, {"model": grown}, grow=["*embed_tokens*", "lm_head*"])
    assert torch.equal(logits_of(grown)[..., :128], logits_of(model))


def test_the_rows_that_a_meta_model_grows_by_get_initial_values(path):
    model = saved("LlamaForCausalLM", path)
    config = copy.deepcopy(model.config)
    config.vocab_size = 200
    with torch.device("meta"):
        new = type(model)(config)
    sk.load(path, {"model": new}, grow=["*embed_tokens*", "lm_head*"])
    assert torch.equal(new.lm_head.weight[:128], model.lm_head.weight)
    assert new.lm_head.weight[128:].std().item() == pytest.approx(config.initializer_range, rel=0.1)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("repository", "name"),
    [
        ("openai-community/gpt2", "GPT2LMHeadModel"),
        ("google-bert/bert-base-uncased", "BertForMaskedLM"),
        ("google/vit-base-patch16-224", "ViTForImageClassification"),
        ("google/flan-t5-small", "T5ForConditionalGeneration"),
        ("openai/whisper-tiny", "WhisperForConditionalGeneration"),
    ],
)
def test_the_hubs_models_load_strictly(repository, name):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(repository, allow_patterns=["*config.json", "model.safetensors"])
    cls = getattr(transformers, name)
    with torch.device("meta"):
        model = cls(cls.config_class.from_pretrained(folder))
    check_load(model, folder)


class WithOwnBuffer(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("temperatures", torch.arange(1.0, 4.0), persistent=False)


def test_a_buffer_that_only_a_constructor_sets(path):
    model = WithOwnBuffer(small_model("LlamaForCausalLM").config)
    model.save_pretrained(path)
    for new in (on_meta(model), wiped(on_meta(model)), WithOwnBuffer(model.config)):
        sk.load(path, {"model": new})
        assert not differing(tensors_of(new), tensors_of(model))


def test_a_model_exports_under_the_names_that_it_came_with_also_after_a_resume(path):
    model = saved("Gemma3ForConditionalGeneration", path / "hub")
    older = ("vision_tower.", "vision_tower.vision_model.")
    edit(path / "hub", lambda tensors: {k.replace(*older): x for k, x in tensors.items()})
    for source, run in (("hub", "first"), ("first", "second")):
        sk.load(path / source, {"model": (new := on_meta(model))})
        sk.save(path / run, {"model": new})
    cli("convert", path / "second", path / "out", "--to", "hf")
    assert not differing(stored_in(path / "out"), stored_in(path / "hub"))


def test_after_to_empty_a_new_head_gets_its_initial_values(path):
    model = saved("LlamaForCausalLM", path)
    with torch.device("meta"):
        new = transformers.LlamaForSequenceClassification(model.config)
    new.to_empty(device="cpu").score.weight.detach().numpy()[...] = 7  # As old memory has it.
    sk.load(path, {"model": new}, strict=False)
    assert new.score.weight.std().item() == pytest.approx(model.config.initializer_range, rel=0.3)
    assert not differing(tensors_of(new.model), tensors_of(model.model))


def test_a_load_and_a_save_under_inference_mode(path):
    model = saved(EXPERTS[0], path / "hub")
    with torch.inference_mode():
        for new in (on_meta(model), type(model)(model.config)):
            sk.load(path / "hub", {"model": new})
            assert not differing(tensors_of(new), tensors_of(model))
        sk.save(path / "run", {"model": new})
    assert "not checked" not in cli("convert", path / "run", path / "out", "--to", "hf", asks=False)


def _untie_under_ddp(rank, folder):
    model = small_model("LlamaForCausalLM", tie_word_embeddings=True)
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    with pytest.raises(sk.InvalidError, match="before you shard or wrap"):
        sk.load(folder, {"model": wrapped})


def test_a_head_that_ddp_would_not_keep_equal_is_not_untied(path):
    saved("LlamaForCausalLM", path, tie_word_embeddings=True)
    edit(path, lambda tensors: tensors | {"lm_head.weight": torch.randn(128, 48)})
    run_ranks(2, _untie_under_ddp, path)


def _start_with_a_new_head(rank, folder):
    torch.manual_seed(rank)
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = transformers.LlamaForSequenceClassification(config)
    fully_shard(model, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("copy", "shard")))
    sk.load(folder, {"model": model}, strict=False)
    return model.score.weight.to_local().detach()


def test_the_replicas_of_a_new_head_are_equal_whatever_the_ranks_seeds(path):
    saved("LlamaForCausalLM", path)
    first, second = run_ranks(2, _start_with_a_new_head, path)
    assert first.any()
    assert torch.equal(first, second)

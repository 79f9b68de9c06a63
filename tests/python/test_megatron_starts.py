"""A live Megatron job starts from other frameworks' checkpoints, and its own saves go to them."""

import logging

import pytest
import torch
import transformers
from families import TOKENS, saved_model
from helpers import cli, run_ranks
from torch.distributed.fsdp import fully_shard

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
EMBEDDING = "model/embedding.word_embeddings.weight"


@pytest.fixture(scope="module")
def jobs():
    import megatron_jobs

    return megatron_jobs


def exported(tmp_path, source, *options):
    cli("convert", source, tmp_path / "back", "--to", "hf", *options)
    return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "back")


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {"tp": 2, "pp": 2}),
        ("gpt2", {"tp": 2, "pp": 2}),
        ("qwen2", {"tp": 2}),
        ("qwen3", {"pp": 2}),
        ("mixtral", {"tp": 2, "dp": 2, "ep": 2}),
        ("qwen3_moe", {"dp": 3, "ep": 3}),
        ("deepseek_v3", {"tp": 2, "ep": 2, "whole_experts": True}),
        ("glm4_moe", {"pp": 2, "dp": 2, "ep": 2}),
        ("gpt_oss", {"tp": 2, "ep": 2, "whole_experts": True}),
    ],
    ids=str,
)
def test_a_hugging_face_folder_goes_in_and_comes_back_with_no_config(
    jobs, tmp_path, family, layout
):
    expected = saved_model(family, tmp_path / "hf")(TOKENS).logits

    def work(job):
        with sk.Checkpointer(tmp_path / "run") as ckpt:
            assert ckpt.restore(job.state) is None
            sk.load(tmp_path / "hf", {"model": job.model})
            ckpt.save(0, job.state)
        return jobs.mc.logits_of(job.cores[0].eval(), TOKENS)

    found = jobs.Setup(family, dtype=torch.float32, rows=None, **layout).run(work)[-1]
    torch.testing.assert_close(found[..., :131], expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(exported(tmp_path, tmp_path / "run")(TOKENS).logits, expected)


@pytest.mark.parametrize("options", [{"tp": 2}, {"family": "mixtral", "ep": 2}], ids=str)
def test_a_model_that_megatron_has_trained_exports_with_its_logits(jobs, tmp_path, options):
    setup = jobs.Setup(dp=2, dtype=torch.float32, **options)
    setup.config.save_pretrained(tmp_path / "config")

    def work(job):
        job.train(2)
        sk.save(tmp_path / "run", job.state)
        return jobs.mc.logits_of(job.cores[0].eval(), TOKENS)

    expected = setup.run(work)[0][..., :131]
    back = exported(tmp_path, tmp_path / "run", "--config", tmp_path / "config")
    torch.testing.assert_close(back(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"layernorm_epsilon": 0.1}, "rms_norm_eps is 0.1, but the config has 1e-06"),
        ({"activation_func": torch.nn.functional.gelu}, 'hidden_act is "gelu"'),
        ({"window_size": (2, 0)}, "sliding_window is 3"),
        ({"softmax_scale": 1.0}, "softmax_scale is 1"),
        ({"rotary_base": 500}, "rope_theta is 500"),
        ({"rotary_percent": 0.5}, "partial_rotary_factor is 0.5"),
    ],
)
def test_a_config_of_another_model_stops_a_load_and_an_export(jobs, tmp_path, settings, said):
    saved_model("llama", tmp_path / "hf")

    def work(job):
        logged = []
        logging.getLogger("shardkeep").addFilter(lambda line: logged.append(line.getMessage()))
        vars(job.cores[0]).update((k, x) for k, x in settings.items() if k.startswith("rotary"))
        before = [weight.clone() for weight in job.cores[0].parameters()]
        for strict in (True, False):
            with pytest.raises(sk.InvalidError, match=f"{said}.*'allow other-model'"):
                sk.load(tmp_path / "hf", {"model": job.model}, strict=strict)
        assert all(map(torch.equal, before, job.cores[0].parameters()))
        sk.load(tmp_path / "hf", {"model": job.model}, guide=sk.Guide().allow("other-model"))
        sk.save(tmp_path / "run", {"model": job.model})
        assert said in "".join(logged)

    jobs.Setup(settings=tuple(x for x in settings.items() if "rotary" not in x[0])).run(work)
    export = ("convert", tmp_path / "run", tmp_path / "back", "--to", "hf")
    assert said in cli(*export, status=2)
    assert said in cli(*export, "--config", tmp_path / "hf", status=2)
    cli(*export, "--allow", "other-model")
    back, source = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, dtype=torch.bfloat16)
        for name in ("back", "hf")
    )
    assert torch.equal(back(TOKENS).logits, source(TOKENS).logits)


@pytest.mark.parametrize("is_megatrons", [False, True])
def test_a_job_with_other_heads_is_refused(jobs, tmp_path, is_megatrons):
    def save(job):
        job.train(1)
        if is_megatrons:
            job.save_as_megatron(tmp_path / "run", "dp_reshardable")
        else:
            sk.save(tmp_path / "run", job.state)

    def load(job):
        with pytest.raises(sk.InvalidError, match=r"num_attention_heads=8, but the .* has 4"):
            sk.load(tmp_path / "run", job.state)

    jobs.Setup().run(save)
    heads = {"num_attention_heads": 4, "num_query_groups": 1, "kv_channels": 8}
    jobs.Setup(settings=tuple(heads.items())).run(load)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        (
            {"num_attention_heads": 4, "num_query_groups": 1, "kv_channels": 8},
            "num_attention_heads",
        ),
        ({"ffn_hidden_size": 16}, "linear_fc"),
        ({"num_layers": 2}, "layers.2"),
    ],
    ids=str,
)
def test_a_model_of_other_sizes_is_refused_and_unchanged(jobs, tmp_path, settings, said):
    saved_model("llama", tmp_path / "hf")

    def work(job):
        before = [weight.clone() for weight in job.cores[0].parameters()]
        with pytest.raises(sk.Error, match=said):
            sk.load(tmp_path / "hf", {"model": job.model})
        assert all(map(torch.equal, before, job.cores[0].parameters()))

    jobs.Setup(settings=tuple(settings.items())).run(work)


def test_an_fsdp2_run_goes_on_under_megatron(jobs, tmp_path):
    saved_model("llama", tmp_path / "hf")
    rate = 0.01

    def batch(step):
        generator = torch.Generator().manual_seed(step)
        return torch.randint(40, (jobs.SAMPLES, jobs.LENGTH + 1), generator=generator)

    def under_fsdp(_):
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
        fully_shard(model)
        optimizer, losses = torch.optim.AdamW(model.parameters(), rate, weight_decay=0.0), []
        for step in range(5):
            if step == 2:
                sk.save(tmp_path / "run", {"model": model, "optimizer": optimizer})
            optimizer.zero_grad()
            loss = model(batch(step), labels=batch(step)).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses[2:]

    def work(job):
        sk.load(tmp_path / "run", {"model": job.model, "optimizer": job.optimizer})
        job.scheduler.num_steps = 2
        job.scheduler.step = lambda _: vars(job.scheduler).update(
            num_steps=job.scheduler.num_steps + 1
        )
        return job.train(3)

    expected = run_ranks(2, under_fsdp)[0]
    found = jobs.Setup(tp=2, pp=2, dtype=torch.float32, rate=1.0).run(work)[0]
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("saved", "loaded"), [(1, 4), (4, 1)])
def test_the_vocabularys_padding_follows_the_layout(jobs, tmp_path, saved, loaded):
    """The 131 tokens take 256 rows on one rank, and 512 on four."""

    def save(job):
        job.train(2)
        sk.save(tmp_path / "run", job.state)
        return job.pieces()

    def load(job):
        sk.load(tmp_path / "run", job.state)
        return job.pieces()

    setup = jobs.Setup("gpt2", rows=None)
    before, after = jobs.joined(setup.on(saved).run(save)), jobs.joined(setup.on(loaded).run(load))
    assert (len(before[EMBEDDING]), len(after[EMBEDDING])) == (
        128 * max(saved, 2),
        128 * max(loaded, 2),
    )
    for name, tensor in after.items():
        if "word_embeddings" in name and tensor.ndim:
            assert torch.equal(tensor[:256], before[name][:256]) and not tensor[256:].any()
        else:
            assert torch.equal(tensor, before[name])


@pytest.mark.parametrize("rows", [128, 384, 2048])
def test_another_vocabulary_is_refused(jobs, tmp_path, rows):
    jobs.Setup().run(lambda job: sk.save(tmp_path / "run", job.state) and None)

    def load(job):
        with pytest.raises(sk.Error, match=f"word_embeddings.*256.*{rows}"):
            sk.load(tmp_path / "run", job.state)

    jobs.Setup(rows=rows).run(load)


def test_a_rope_that_was_changed_on_purpose_exports_by_a_config_that_has_it(jobs, tmp_path):
    config = saved_model("llama", tmp_path / "hf").config
    config.save_pretrained(tmp_path / "config")
    config.rope_parameters["rope_theta"] = 500.0
    config.save_pretrained(tmp_path / "hf")

    def work(job):
        sk.load(tmp_path / "hf", {"model": job.model}, guide=sk.Guide().allow("other-model"))
        sk.save(tmp_path / "run", {"model": job.model})
        return jobs.mc.logits_of(job.cores[0].eval(), TOKENS)

    expected = jobs.Setup(dtype=torch.float32).run(work)[0][..., :131]
    back = exported(tmp_path, tmp_path / "run", "--config", tmp_path / "config")
    torch.testing.assert_close(back(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)


LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
YARN |= {"original_max_position_embeddings": 16}
MEGATRONS_YARN = {
    "position_embedding_type": "yarn",
    "yarn_rotary_scaling_factor": 4.0,
    "yarn_original_max_position_embeddings": 16,
    "yarn_beta_fast": 32.0,
    "yarn_beta_slow": 1.0,
    "yarn_mscale": 1.0,
    "yarn_mscale_all_dim": 0.0,
    "yarn_correction_range_round_to_int": True,
}


@pytest.mark.parametrize(
    ("family", "scaling", "right", "wrong", "said"),
    [
        (
            "llama",
            LLAMA3,
            {"rotary_base": 500000, "rope_scaling": True, "rope_scaling_factor": 32.0},
            {"rope_scaling_factor": 8.0},
            "factor is 8.0, but the config has 32",
        ),
        (
            "llama",
            LLAMA3 | {"rope_theta": 5e7, "factor": 8.0},
            {"rotary_base": 50000000, "rope_scaling": True},
            {"rope_scaling_factor": 8.5},
            "factor is 8.5, but the config has 8",
        ),
        (
            "llama",
            {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
            {"seq_len_interpolation_factor": 2},
            {"rope_scaling": True},
            'rope_type is "llama3"',
        ),
        ("qwen2", YARN, MEGATRONS_YARN, {"yarn_rotary_scaling_factor": 2.0}, "factor is 2"),
        ("qwen2", YARN, MEGATRONS_YARN, {"yarn_mscale_all_dim": 1.0}, "mscale_all_dim is 1"),
        (
            "deepseek_v3",
            YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
            {
                "rope_type": "yarn",
                "rotary_scaling_factor": 4.0,
                "original_max_position_embeddings": 16,
                "mscale_all_dim": 1.0,
            },
            {"mscale_all_dim": 0.0},
            "mscale_all_dim is 0",
        ),
    ],
    ids=["llama3", "long_waves", "linear", "yarn", "mscale", "latent"],
)
def test_a_scaled_rope_loads_only_with_the_configs_factors(
    jobs, tmp_path, family, scaling, right, wrong, said
):
    model = saved_model(family, tmp_path / "hf")
    model.config.rope_parameters = scaling
    model.config.save_pretrained(tmp_path / "hf")
    expected = type(model).from_pretrained(tmp_path / "hf")(TOKENS).logits

    def work(job):
        sk.load(tmp_path / "hf", {"model": job.model})
        sk.save(tmp_path / "run", {"model": job.model})
        return jobs.mc.logits_of(job.cores[0].eval(), TOKENS)

    def run(options):
        pairs = tuple(options.items())
        settings = pairs if family == "deepseek_v3" else (("rope", pairs),)
        return jobs.Setup(family, dtype=torch.float32, settings=settings).run(work)[0]

    with pytest.raises(AssertionError, match=said):
        run(right | wrong)
    torch.testing.assert_close(run(right)[..., :131], expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(exported(tmp_path, tmp_path / "run")(TOKENS).logits, expected)

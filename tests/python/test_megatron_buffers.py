"""The distributed optimizer in Megatron's own files, which must open equal to the live state."""

import pytest
import torch
from helpers import cli

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]
FORMATS = ("dp_reshardable", "dp_zero_gather_scatter", "torch")
SLOWLY = 1e-4  # In bfloat16 the norms' weights then stay 1, though their moments differ.


@pytest.fixture(scope="module")
def jobs():
    import megatron_jobs

    return megatron_jobs


def saved_by_megatron(jobs, setup, folder, formats=FORMATS, prepare=lambda job: None):
    """Returns the live state, and the next losses."""

    def work(job):
        prepare(job)
        job.train(2)
        for sharding in formats:
            job.save_as_megatron(folder / sharding, sharding)
        return job.pieces(), job.train(2)

    pieces, losses = zip(*setup.run(work), strict=True)
    return jobs.joined(pieces), losses[0]


def loaded_live(jobs, setup, path):
    def work(job):
        sk.load(path, job.state)
        return job.pieces(), job.train(2)

    pieces, losses = zip(*setup.run(work), strict=True)
    return jobs.joined(pieces), losses[0]


@pytest.mark.smoke("megatron")
@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2, "dp": 2, "rate": SLOWLY},
        {"family": "qwen3", "dp": 2, "rate": SLOWLY, "bucket_size": 5000},
        {"family": "llama", "pp": 2, "chunks": 2, "tp": 2, "rate": SLOWLY},
        {"family": "qwen2", "pp": 2, "dp": 2, "rate": SLOWLY},
        {"family": "gpt2", "tp": 2, "pp": 2},
        {"family": "mixtral", "dp": 4, "ep": 2, "rate": SLOWLY},
        {"family": "glm4_moe", "tp": 2, "dp": 2, "ep": 2, "rate": SLOWLY},
        {"family": "deepseek_v3", "pp": 2, "dp": 2, "ep": 2, "rate": SLOWLY},
        {"family": "gpt_oss", "tp": 2, "ep": 2, "whole_experts": True},
        {"dp": 3, "dtype": torch.float32},
        {"dp": 2, "dtype": torch.float16, "frozen": ("embedding", "linear_fc2")},
    ],
    ids=str,
)
def test_each_format_opens_equal_to_the_live_state(jobs, tmp_path, options):
    live, _ = saved_by_megatron(jobs, jobs.Setup(**options), tmp_path)
    for sharding in FORMATS:
        found = jobs.stored(tmp_path / sharding)
        assert not jobs.differing(live, found), sharding
        cli("verify", tmp_path / sharding)


@pytest.mark.parametrize("sharding", [*FORMATS, "fully_reshardable"])
def test_a_job_under_another_layout_goes_on_from_them(jobs, tmp_path, sharding):
    setup = jobs.Setup("qwen2", tp=2, dp=2)
    live, losses = saved_by_megatron(jobs, setup, tmp_path, [sharding])
    loaded, found = loaded_live(jobs, setup.on(pp=2, dp=3), tmp_path / sharding)
    assert not jobs.differing(live, loaded)
    assert found == pytest.approx(losses, abs=0.004)


@pytest.mark.parametrize(
    "options",
    [
        {"rate": SLOWLY, "frozen": ("input_layernorm",), "dp": 2},
        {"rate": SLOWLY, "frozen": ("layers.0.", "layers.1.pre_mlp"), "tp": 2},
        {"family": "gpt2", "rate": 0.0, "tp": 2, "pp": 2},  # Its biases stay 0.
    ],
    ids=str,
)
def test_a_live_model_tells_equal_weights_apart_that_the_files_cannot(jobs, tmp_path, options):
    setup = jobs.Setup(**options)
    live, _ = saved_by_megatron(jobs, setup, tmp_path, FORMATS[:2])
    for sharding in FORMATS[:2]:
        assert not any(name.startswith("optimizer/") for name in sk.open(tmp_path / sharding))
        said = cli("convert", tmp_path / sharding, tmp_path / "out", status=2)
        assert "have equal values" in said and "live Megatron model can tell" in said
        loaded, _ = loaded_live(jobs, setup.on(dp=2), tmp_path / sharding)
        assert not jobs.differing(live, loaded)


def test_layers_that_are_all_alike_are_read_only_where_one_stage_has_them(jobs, tmp_path):
    def make_alike(job):
        for parameter in job.cores[0].decoder.layers.parameters():
            generator = torch.Generator().manual_seed(parameter.numel())
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 8)
        job.optimizer.reload_model_params()

    setup = jobs.Setup(rate=0.0, dp=2)
    live, _ = saved_by_megatron(jobs, setup, tmp_path, prepare=make_alike)
    assert not jobs.differing(live, jobs.stored(tmp_path / "torch"))
    assert not jobs.differing(live, loaded_live(jobs, setup.on(), tmp_path / FORMATS[0])[0])
    saved_by_megatron(jobs, setup.on(pp=2), tmp_path / "stages", FORMATS[:1], make_alike)

    def refused(job):
        with pytest.raises(sk.InvalidError, match="have equal values"):
            sk.load(tmp_path / "stages" / FORMATS[0], job.state)

    setup.on().run(refused)


def test_masters_that_are_not_the_weights_are_refused(jobs, tmp_path):
    def work(job):
        job.train(1)
        job.cores[0].decoder.layers[2].mlp.linear_fc2.weight.data.mul_(1.1)
        for sharding in FORMATS:
            job.save_as_megatron(tmp_path / sharding, sharding)

    jobs.Setup(dp=2).run(work)
    for sharding in FORMATS:
        said = cli("convert", tmp_path / sharding, tmp_path / "out", status=2)
        assert "round to none of the weights" in said and "layers.3." in said
        cli("convert", tmp_path / sharding, tmp_path / f"weights-{sharding}", "--only", "model")


def test_a_file_of_buffers_that_is_missing_or_cut_leaves_the_weights(jobs, tmp_path):
    saved_by_megatron(jobs, jobs.Setup(tp=2), tmp_path, ["torch"])
    for file in sorted(tmp_path.glob("torch/*/*/distrib_optim.pt")):
        file.rename(tmp_path / "aside")
        assert not any(name.startswith("optimizer/") for name in sk.open(tmp_path / "torch"))
        file.write_bytes((tmp_path / "aside").read_bytes()[:5000])
        assert "distrib_optim.pt" in cli("convert", tmp_path / "torch", tmp_path / "all", status=2)
        cli("convert", tmp_path / "torch", tmp_path / "out", "--only", "model", "--force")
        (tmp_path / "aside").rename(file)


def test_a_fully_reshardable_save_that_megatron_has_shifted_is_refused(jobs, tmp_path):
    """Release 0.16 takes the state after a padded bucket from the wrong place."""
    setup = jobs.Setup(dp=3, bucket_size=3000)
    live, _ = saved_by_megatron(jobs, setup, tmp_path, ["fully_reshardable"])
    found = jobs.stored(tmp_path / "fully_reshardable")
    if jobs.RELEASE < (0, 17):
        assert not any(name.startswith("optimizer/") for name in found)
        assert "shifts" in cli(
            "convert", tmp_path / "fully_reshardable", tmp_path / "out", status=2
        )
    else:
        assert not jobs.differing(live, found)

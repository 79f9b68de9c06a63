"""--to megatron-dist, judged by Megatron's own loader."""

import pytest
import torch
from families import TOKENS, saved_model
from helpers import cli

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def jobs():
    import megatron_jobs

    return megatron_jobs


def trained(jobs, setup, save):
    def work(job):
        job.train(2)
        save(job)
        return job.pieces(), job.train(2)

    pieces, losses = zip(*setup.run(work), strict=True)
    return jobs.joined(pieces), losses[0]


def loaded_by_megatron(jobs, setup, folder, strict):
    def work(job):
        job.load_as_megatron(folder / "iter_0000002", strict)
        return job.pieces(), job.train(2)

    pieces, losses = zip(*setup.run(work), strict=True)
    return jobs.joined(pieces), losses[0]


def to_a_run(path):
    def save(job):
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(2, job.state)

    return save


@pytest.mark.smoke("megatron")
@pytest.mark.parametrize(
    ("options", "layout", "settings"),
    [
        ({"tp": 2, "dp": 2}, {"pp": 2, "dp": 2}, ()),
        ({"family": "qwen2", "pp": 2, "chunks": 2}, {"tp": 2}, ()),
        ({"family": "mixtral", "dp": 2, "ep": 2}, {"dp": 4, "ep": 4}, ()),
        ({"family": "mixtral", "dp": 2, "ep": 2}, {"dp": 2}, ("expert_model_parallel_size=1",)),
        ({"family": "deepseek_v3"}, {"dp": 2, "ep": 2}, ("expert_model_parallel_size=2",)),
        ({"family": "gpt2", "distributed": False, "dtype": torch.float16}, {"tp": 2}, ()),
        ({"distributed": False, "dtype": torch.float32}, {"pp": 2}, ()),
        ({"dp": 2}, {"tp": 2, "distributed": False}, ("use_distributed_optimizer=0",)),
    ],
    ids=str,
)
def test_megatron_resumes_a_run(jobs, tmp_path, options, layout, settings):
    setup = jobs.Setup(**options)
    live, losses = trained(jobs, setup, to_a_run(tmp_path / "run"))
    sets = [word for setting in settings for word in ("--set", setting)]
    said = cli("convert", tmp_path / "run", tmp_path / "out", "--to", "megatron-dist", *sets)
    assert "--no-load-rng" in said and "warning" not in said
    loaded, found = loaded_by_megatron(jobs, setup.on(**layout), tmp_path / "out", "raise_all")
    assert not jobs.differing(live, loaded)
    assert found == pytest.approx(losses, abs=0.004)
    assert not jobs.differing(live, jobs.stored(tmp_path / "out"))
    cli("verify", tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "sharding"), [("mixtral", "dp_reshardable"), ("qwen2", "torch")]
)
def test_a_save_that_megatron_cannot_reshard_becomes_one_that_it_can(
    jobs, tmp_path, family, sharding
):
    setup = jobs.Setup(family, pp=2, dp=2, ep=2 if family == "mixtral" else 1)
    live, losses = trained(
        jobs, setup, lambda job: job.save_as_megatron(tmp_path / "old", sharding)
    )
    cli("convert", tmp_path / "old", tmp_path / "out", "--to", "megatron-dist")
    other = setup.on(tp=2, dp=2, ep=setup.ep)
    loaded, found = loaded_by_megatron(jobs, other, tmp_path / "out", "assume_ok_unexpected")
    assert not jobs.differing(live, loaded)
    assert found == pytest.approx(losses, abs=0.004)


@pytest.mark.parametrize("family", ["qwen3", "gpt2", "mixtral", "glm4_moe", "deepseek_v3"])
def test_megatron_computes_the_logits_of_a_hugging_face_model(jobs, tmp_path, family):
    model = saved_model(family, tmp_path / "hf")
    said = cli(
        "convert", tmp_path / "hf", tmp_path / "out", "--to", "megatron-dist", "--set", "local=1"
    )
    assert "--finetune" in said

    def work(job):
        core = job.cores[0].eval()
        core.load_state_dict(
            jobs.mc.dist_checkpointing.load(
                core.sharded_state_dict(), str(tmp_path / "out/release")
            ),
            strict=False,
        )
        return jobs.mc.logits_of(core, TOKENS)

    found = jobs.Setup(family, tp=2, dtype=torch.float32).run(work)[0][..., :131]
    torch.testing.assert_close(found, model(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_an_optimizer_that_megatron_could_not_take_is_refused(tmp_path):
    model = saved_model("llama", tmp_path / "hf")
    optimizer = torch.optim.AdamW(model.parameters())
    model(TOKENS).logits.sum().backward()
    optimizer.step()
    sk.save(tmp_path / "run", {"model": model, "optimizer": optimizer})
    convert = ("convert", tmp_path / "run", tmp_path / "out", "--to", "megatron-dist")
    said = cli(*convert, status=2)
    assert "not Megatron's" in said and "--only" in said and not (tmp_path / "out").exists()
    cli(*convert, "--only", "model")

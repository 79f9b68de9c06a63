"""Live jobs of the real megatron-core: a resumed run must go on as the unbroken one."""

import pages
import pytest
import torch
from helpers import cli

import shardkeep as sk

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def jobs():
    import megatron_jobs

    return megatron_jobs


def unbroken(jobs, setup, path, extra=dict, **options):
    """Saves after 3 steps. Returns the state then, the next losses, and the state after those."""

    def work(job):
        state = job.state | extra()
        with sk.Checkpointer(path, **options) as ckpt:
            assert ckpt.restore(state) is None
            for step in (1, 2, 3):
                job.step()
                ckpt.save(step, state, persist=step == 3)
            return job.pieces(), job.train(3), job.pieces()

    saved, losses, later = zip(*setup.run(work), strict=True)
    return jobs.joined(saved), losses[0], jobs.joined(later)


def resumed(jobs, setup, path, extra=dict):
    def work(job):
        with sk.Checkpointer(path) as ckpt:
            assert ckpt.restore(job.state | extra()) == 3
        return job.pieces(), job.train(3), job.pieces()

    saved, losses, later = zip(*setup.run(work), strict=True)
    return jobs.joined(saved), losses[0], jobs.joined(later)


def with_generators():
    return {"rng": sk.RNG()}


@pytest.mark.parametrize(
    "options",
    [
        {"tp": 2, "dp": 2, "dropout": 0.2},
        {"family": "mixtral", "dp": 4, "ep": 2},
        {"family": "qwen2", "pp": 2, "dp": 2, "chunks": 2, "overlap": True},
        {"family": "gpt2", "tp": 2, "pp": 2, "distributed": False, "dropout": 0.2},
        {"dp": 3, "dtype": torch.float32, "overlap": True},
        {"dp": 2, "dtype": torch.float32, "distributed": False},
        {"dp": 2, "dtype": torch.float16},
        {"family": "deepseek_v3", "dp": 2, "ep": 2, "frozen": ("embedding", "linear_proj")},
    ],
    ids=str,
)
def test_the_same_layout_resumes_bit_for_bit(jobs, path, options):
    setup = jobs.Setup(**options)
    saved, losses, later = unbroken(jobs, setup, path, with_generators)
    assert not jobs.differing(saved, jobs.stored(path))
    _, resumed_losses, resumed_later = resumed(jobs, setup.but(seed=5), path, with_generators)
    assert resumed_losses == losses
    assert not jobs.differing(later, resumed_later)
    cli("verify", path)


@pytest.mark.smoke("megatron")
@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("llama", [{"tp": 2, "dp": 2}, {"pp": 2, "dp": 3}, {}]),
        ("mixtral", [{"dp": 2, "ep": 2}, {"dp": 2}, {"dp": 4, "ep": 4}]),
        ("qwen3", [{"pp": 2, "dp": 2, "chunks": 2}, {"tp": 2, "distributed": False}, {"pp": 4}]),
        (
            "glm4_moe",
            [
                {"tp": 2, "dp": 2, "ep": 2},
                {"pp": 2, "dp": 3, "ep": 3},
                {"tp": 2, "whole_experts": True},
            ],
        ),
    ],
)
def test_other_layouts_get_the_same_state_and_losses(jobs, tmp_path, family, layouts):
    """Each layout saves what it has loaded, for the next."""
    setup = jobs.Setup(family)
    saved, losses, _ = unbroken(jobs, setup.on(**layouts[0]), tmp_path / "0")
    assert losses[-1] < losses[0]
    for number, layout in enumerate(layouts[1:]):

        def work(job, number=number):
            sk.load(tmp_path / str(number), job.state)
            sk.save(tmp_path / str(number + 1), job.state)
            return job.pieces(), job.train(3)

        pieces, found = zip(*setup.but(seed=7).on(**layout).run(work), strict=True)
        assert not jobs.differing(saved, jobs.joined(pieces))
        assert found[0] == pytest.approx(losses, abs=0.004)


def test_the_loop_of_the_docs_goes_on_under_another_layout(jobs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop = pages.section("docs/megatron.md#a-loop-of-your-own").shown[0]

    def train(setup, steps):
        def work(job):
            losses = []
            loop.run(
                sk=sk, steps=steps, train_one_step=lambda: losses.append(job.step()), **job.state
            )
            return losses

        return setup.run(work)[0]

    setup = jobs.Setup(tp=2)
    found = train(setup, 2) + train(setup.on(dp=2), 4)
    assert found == pytest.approx(setup.run(lambda job: job.train(4))[0], abs=0.004)


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_save_of_the_state_dicts_still_resumes(jobs, path, is_listed):
    """Release 0.1.0 stored them so, which was whole but for the distributed optimizer."""

    def save(job):
        job.train(2)
        weights = job.model[0].state_dict()
        state = {key: job.state[key].state_dict() for key in ("optimizer", "scheduler")}
        sk.save(path, state | {"model": [weights] if is_listed else weights})
        return job.train(2)

    def load(job):
        sk.load(path, job.state | {"model": job.model if is_listed else job.model[0]})
        return job.train(2)

    setup = jobs.Setup(dp=2, distributed=False)
    assert setup.run(save) == setup.but(seed=3).run(load)

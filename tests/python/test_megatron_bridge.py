"""Megatron-Bridge's training loop. Its stubs stay in the process, so this file runs alone."""

import pytest
import torch
from families import TOKENS, saved_model
from helpers import cli

import shardkeep as sk

pytestmark = [pytest.mark.newest_megatron, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def bridge():
    import with_megatron_bridge

    return with_megatron_bridge


def into(folder):
    return {"save": str(folder), "load": str(folder), "save_interval": 3}


def test_a_killed_job_resumes_from_memory_as_if_unbroken(bridge, tmp_path):
    log, job = tmp_path / "log", {"tp": 2, "dropout": 0.2}
    unbroken = bridge.pretrain(4, log, **job)
    job |= into(tmp_path / "out") | {"options": {"snapshot_steps": 1}}
    bridge.pretrain(4, log, dies_after=5, **job)
    after = bridge.pretrain(4, log, **job)
    first = min(after)  # The first rank to die may take the others with it, in the save of step 5.
    assert first in (5, 6) and after == {step: unbroken[step] for step in range(first, 9)}
    assert sk.open(tmp_path / "out/shardkeep").step == 8


def test_bridges_own_checkpoints_are_taken_over_and_then_resharded(bridge, tmp_path):
    log, folders = tmp_path / "log", into(tmp_path / "out")
    unbroken = bridge.pretrain(2, log)
    bridge.pretrain(2, log, exit_interval=3, **folders)
    found = bridge.pretrain(2, log, exit_interval=5, options={}, **folders)
    assert found == {step: unbroken[step] for step in (4, 5)}
    found = bridge.pretrain(6, log, pp=2, options={}, **folders)
    assert sorted(found) == [6, 7, 8]
    for step, losses in found.items():
        assert losses == pytest.approx(unbroken[step], abs=0.02)


def test_a_job_starts_from_a_hugging_face_folder(bridge, tmp_path):
    model = saved_model("llama", tmp_path / "hf", torch.bfloat16)
    folders = into(tmp_path / "out") | {"pretrained_checkpoint": str(tmp_path / "hf")}
    bridge.pretrain(2, tmp_path / "log", tp=2, rate=0.0, exit_interval=3, options={}, **folders)
    cli("convert", tmp_path / "out/shardkeep", tmp_path / "back", "--to", "hf")
    back, own = (type(model).from_pretrained(tmp_path / name) for name in ("back", "hf"))
    assert torch.equal(back(TOKENS).logits, own(TOKENS).logits)

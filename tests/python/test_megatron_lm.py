"""Megatron-LM's training script, which only the wheels of newer releases have."""

import pytest
import torch
from families import TOKENS, saved_model
from helpers import cli, steps_of

import shardkeep as sk

pytestmark = [pytest.mark.newest_megatron, pytest.mark.filterwarnings("ignore")]
TP2 = "--tensor-model-parallel-size 2"
EXPERTS = "--num-experts 4 --expert-model-parallel-size 2 --moe-token-dispatcher-type allgather"
FSDP = """
    --use-megatron-fsdp --ckpt-format fsdp_dtensor --megatron-fsdp-main-grads-dtype fp32
    --data-parallel-sharding-strategy optim_grads_params
"""


@pytest.fixture(scope="module")
def lm():
    import with_megatron_lm

    return with_megatron_lm


def into(folder, load=None):
    return f" --save {folder} --load {load or folder} --save-interval 3"


def assert_follows(found, unbroken, first):
    assert sorted(found) == list(range(first, 9))
    for step, losses in found.items():
        assert losses == pytest.approx(unbroken[step], abs=0.02)


def test_a_killed_script_resumes_from_memory_as_if_unbroken(lm, tmp_path):
    flags = f"{TP2} --hidden-dropout 0.2 --overlap-grad-reduce --overlap-param-gather"
    log = tmp_path / "log"
    unbroken = lm.pretrain(4, log, flags)
    flags += into(tmp_path / "out")
    before = lm.pretrain(4, log, flags, dies_after=5, options={"snapshot_steps": 1})
    after = lm.pretrain(4, log, flags, options={"snapshot_steps": 1})
    first = min(after)  # The first rank to die may take the others with it, in the save of step 5.
    assert first in (5, 6) and after == {step: unbroken[step] for step in range(first, 9)}
    assert all(before[step] == unbroken[step] for step in range(1, first))
    assert sk.open(tmp_path / "out/shardkeep").step == 8
    cli("verify", tmp_path / "out/shardkeep")


def test_a_script_goes_on_under_another_layout_and_back_to_megatrons_loader(lm, tmp_path):
    log, out = tmp_path / "log", tmp_path / "out"
    unbroken = lm.pretrain(4, log, TP2)
    lm.pretrain(4, log, TP2 + into(out) + " --exit-interval 4", options={})
    cli("convert", out / "shardkeep", tmp_path / "own", "--to", "megatron-dist")
    flags = "--pipeline-model-parallel-size 2" + into(out)
    assert_follows(lm.pretrain(6, log, flags, options={}), unbroken, 5)
    flags = into(tmp_path / "branch", out) + " --ckpt-step 3"
    assert_follows(lm.pretrain(1, log, flags, options={}), unbroken, 4)
    assert_follows(lm.pretrain(2, log, f"--load {tmp_path}/own"), unbroken, 5)


def test_a_folder_of_megatrons_own_checkpoints_is_taken_over(lm, tmp_path):
    log, flags = tmp_path / "log", into(tmp_path / "out")
    unbroken = lm.pretrain(2, log, "")
    lm.pretrain(2, log, flags + " --exit-interval 3")
    found = lm.pretrain(2, log, flags + " --exit-interval 5", options={})
    found |= lm.pretrain(2, log, flags, options={})
    assert found == {step: unbroken[step] for step in range(4, 9)}
    (tmp_path / "out/latest_checkpointed_iteration.txt").write_text("12")
    with pytest.raises(AssertionError, match="iteration 12, which is newer than step 8"):
        lm.pretrain(2, log, flags, options={})


def test_a_script_starts_from_a_hugging_face_folder_and_exports_with_no_config(lm, tmp_path):
    model = saved_model("llama", tmp_path / "hf", torch.bfloat16)
    flags = f"{TP2} --pretrained-checkpoint {tmp_path}/hf --lr 0 --min-lr 0" + into(
        tmp_path / "out"
    )
    assert (
        sorted(lm.pretrain(2, tmp_path / "log", flags + " --exit-interval 4", options={}))[0] == 1
    )
    assert sorted(lm.pretrain(2, tmp_path / "log", flags, options={}))[0] == 5
    cli("convert", tmp_path / "out/shardkeep", tmp_path / "back", "--to", "hf")
    back = type(model).from_pretrained(tmp_path / "back")
    assert torch.equal(
        back(TOKENS).logits, type(model).from_pretrained(tmp_path / "hf")(TOKENS).logits
    )


def test_a_script_with_another_rope_begins_only_if_that_is_allowed(lm, tmp_path):
    saved_model("llama", tmp_path / "hf", torch.bfloat16)
    log, allowed = tmp_path / "log", {"guide": sk.Guide().allow("other-model")}
    flags = f"{TP2} --pretrained-checkpoint {tmp_path}/hf --rotary-base 500"
    unbroken = lm.pretrain(2, log, flags + into(tmp_path / "whole"), options=allowed)
    flags += into(tmp_path / "out")
    with pytest.raises(AssertionError, match="rope_theta is 500, but the config has 10000"):
        lm.pretrain(2, log, flags, options={})
    lm.pretrain(2, log, flags + " --exit-interval 4", options=allowed)
    assert lm.pretrain(2, log, flags, options={}) == {x: unbroken[x] for x in range(5, 9)}


def test_a_script_that_loads_nothing_does_not_replace_a_run(lm, tmp_path):
    flags = f"--save {tmp_path}/out --save-interval 3"
    lm.pretrain(1, tmp_path / "log", flags + " --exit-interval 3", options={})
    with pytest.raises(AssertionError, match="has a run at step 3, but the script asks not to"):
        lm.pretrain(1, tmp_path / "log", flags, options={})
    assert sk.open(tmp_path / "out/shardkeep").step == 3


@pytest.mark.parametrize(
    ("size", "tp", "model"), [(3, 1, ""), (4, 2, ""), (2, 1, EXPERTS)], ids=["dp3", "tp2", "ep2"]
)
def test_fsdp_dtensor_opens_equal_to_the_live_state(lm, tmp_path, size, tp, model):
    log, out = tmp_path / "log", tmp_path / "out"
    flags = f"{model} {FSDP} --tensor-model-parallel-size {tp}"
    lm.pretrain(size, log, flags + f" --save {out} --save-interval 8 --exit-interval 4")
    unbroken = lm.pretrain(size, log, flags)
    live, stored = {}, sk.open(out)
    for rank in range(size):
        for key, piece in torch.load(tmp_path / f"live{rank}").items():
            live[key] = torch.cat([live.get(key, piece[:0]), piece])
    names = {name for name in stored if name.startswith(("model/", "optimizer/"))}
    assert len(live) == tp * len([name for name in names if not name.endswith("/step")])
    for (name, kind, part), values in live.items():
        whole = torch.tensor(
            stored[f"model/{name}" if kind == "master" else f"optimizer/{name}/{kind}"][...]
        )
        if "linear_fc1" in name:
            whole = torch.cat([half.chunk(tp)[part] for half in whole.chunk(2)])
        elif whole.ndim == 2:
            whole = whole.chunk(tp, dim=int("linear_proj" in name or "linear_fc2" in name))[part]
        assert torch.equal(whole.flatten(), values), (name, kind)
    cli("convert", out, tmp_path / "own", "--to", "megatron-dist")
    assert_follows(lm.pretrain(2, log, f"{model} --load {tmp_path}/own --no-load-rng"), unbroken, 5)


@pytest.mark.parametrize(
    "flags",
    [
        "--load {0}/typo",
        "--load {0}/out --exit-on-missing-checkpoint",
        "--load {0}/out --finetune",
        "--load {0}/out --ckpt-step 4",
    ],
)
def test_a_script_that_expects_a_checkpoint_does_not_begin_with_random_weights(lm, tmp_path, flags):
    flags = f"--save {tmp_path}/out --save-interval 3 {flags.format(tmp_path)}"
    with pytest.raises(AssertionError, match="has no checkpoint to load"):
        lm.pretrain(1, tmp_path / "log", flags, options={})


def test_megatrons_iterations_beside_a_new_run(lm, tmp_path):
    log, old = tmp_path / "log", tmp_path / "old"
    lm.pretrain(1, log, into(old) + " --exit-interval 3")
    with pytest.raises(AssertionError, match="iteration 3, which is newer than step 0"):
        lm.pretrain(1, log, f"--save {old} --save-interval 3", options={})
    with pytest.raises(AssertionError, match="load its parent folder"):
        lm.pretrain(1, log, into(tmp_path / "new", old / "iter_0000003"), options={})
    expected = lm.pretrain(1, log, f"--load {old} --finetune --exit-interval 1")
    flags = into(tmp_path / "tuned", old / "iter_0000003") + " --finetune --exit-interval 1"
    assert lm.pretrain(1, log, flags, options={}) == expected
    assert (sk.open(old).step, sk.open(tmp_path / "tuned").step) == (3, 1)
    lm.pretrain(1, log, into(old) + " --exit-interval 5", options={})
    assert sk.open(old).step == 5


@pytest.mark.parametrize("ends_saving_early", [False, True])
def test_the_last_step_goes_to_the_run(lm, tmp_path, ends_saving_early):
    options = {"options": {"snapshot_steps": 0}, "ends_saving_early": ends_saving_early}
    lm.pretrain(1, tmp_path / "log", into(tmp_path / "out") + " --exit-interval 4", **options)
    lm.pretrain(1, tmp_path / "log", into(tmp_path / "out"), **options)
    assert steps_of(tmp_path / "out/shardkeep") == [3, 4, 6, 8]
    assert not list(tmp_path.glob("out/iter_*"))

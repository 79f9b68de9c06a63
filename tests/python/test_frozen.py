"""Frozen weights are written twice, and later steps link to those files in turn."""

import copy
import shutil

import pytest
import torch
import torch.distributed as dist
from foreign import contents
from helpers import bits, cli, data_files, flip_bit, run_ranks, steps_of
from torch.distributed.fsdp import fully_shard

import shardkeep as sk


def tuned():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(700, 700) for _ in range(3)))
    model.requires_grad_(False).append(torch.nn.Linear(700, 2))
    return model


def step_of(model, optimizer):
    model(torch.ones(700)).sum().backward()
    optimizer.step()


def weights_of(model, key="model"):
    return {f"{key}/{name}": bits(weight) for name, weight in model.state_dict().items()}


def step_folder(run, step):
    return run / f"step-{step:09}"


def shares_added(run):
    """For each step, the bytes in files that no earlier one has, over those of the first."""
    seen, added = set(), []
    for step in steps_of(run):
        files = {f.stat().st_ino: f.stat().st_size for f in step_folder(run, step).iterdir()}
        added.append(sum(size for inode, size in files.items() if inode not in seen))
        seen |= files.keys()
    return [size / added[0] for size in added]


def base_file(run, step):
    return max(data_files(step_folder(run, step)), key=lambda file: file.stat().st_size)


def save_once(run, step, model):
    with sk.Checkpointer(run, fresh=True) as ckpt:
        ckpt.save(step, {"model": model})


@pytest.mark.parametrize("layout", ["replicated", "sharded"])
def test_later_steps_add_little_and_each_stands_alone(path, tmp_path, layout):
    def work(_, steps):
        model = fully_shard(tuned()) if layout == "sharded" else tuned()
        optimizer = torch.optim.Adam(model[-1].parameters())
        state, seen = {"model": model, "optimizer": optimizer}, {}
        with sk.Checkpointer(path) as ckpt:
            ckpt.restore(state)
            for step in steps:  # The first save has no slots yet.
                ckpt.save(step, state)
                seen[step] = weights_of(model)
                step_of(model, optimizer)
        dist.barrier()
        return seen

    expected = run_ranks(2, work, (0, 1, 2))[0] | run_ranks(2, work, (3, 4))[0]
    assert max(shares_added(path)[2:]) < 0.01
    for step, weights in expected.items():
        moved = step_folder(path, step).rename(tmp_path / "moved")
        assert weights.items() <= contents(moved).items()
        cli("verify", moved)
        shutil.rmtree(moved)


def test_a_frozen_weight_that_changes_is_written_again(path):
    model, expected = tuned(), {}
    with sk.Checkpointer(path) as ckpt:
        for step in range(7):
            model[0].weight.data[-1, -1] += step == 3
            model[0].bias.data += 1
            ckpt.save(step, {"model": model})
            expected[step] = weights_of(model)
    assert [round(share, 1) for share in shares_added(path)] == [1, 1, 0, 1, 1, 0, 0]
    assert {step: contents(step_folder(path, step)) for step in expected} == expected


def test_an_average_that_moves_does_not_cost_the_frozen_model(path):
    model = tuned()
    average = copy.deepcopy(model).requires_grad_(False)
    with sk.Checkpointer(path) as ckpt:
        for step in range(3):
            average[1].weight.data += 1
            ckpt.save(step, {"model": model, "ema": average})
    assert round(shares_added(path)[2], 1) == 0.5
    assert contents(path) == weights_of(model) | weights_of(average, "ema")


def test_retention_takes_the_step_that_wrote_the_file(path):
    model, inodes = tuned(), set()
    with sk.Checkpointer(path, keep=1) as ckpt:
        for step in range(4):
            ckpt.save(step, {"model": model})
            ckpt.wait()
            inodes.add(base_file(path, step).stat().st_ino)
    assert (steps_of(path), len(inodes), contents(path)) == ([3], 1, weights_of(model))


@pytest.mark.parametrize("is_linked", [False, True])
def test_a_damaged_file_is_not_linked_to(path, is_linked):
    model = tuned()
    for step in range(4 if is_linked else 2):
        save_once(path, step, model)
    flip_bit(base_file(path, 0), 3_000_000)
    save_once(path, 5, model)
    assert contents(path) == weights_of(model)
    for step in steps_of(path):
        cli("verify", step_folder(path, step), status=int(step in (0, 2)))


@pytest.mark.parametrize(
    "rules",
    [
        {"keep": 2},
        {"keep": 3},
        {"keep_every": 2},
        {"keep": 1, "keep_best": sk.Best("loss")},
        {"keep": 1, "keep_best": sk.Best("loss", 2)},
    ],
)
def test_the_kept_steps_always_have_two_independent_copies(path, rules):
    model, writes, before = tuned(), 0, set()
    with sk.Checkpointer(path, **rules) as ckpt:
        for step, loss in enumerate((5, 6, 4, 7, 8, 9, 9, 3, 9, 9, 9, 9)):
            ckpt.save(step, {"model": model}, metrics={"loss": loss})
            ckpt.wait()
            copies = {base_file(path, kept).stat().st_ino for kept in steps_of(path)}
            assert len(copies) >= min(2, len(steps_of(path)))
            writes += base_file(path, step).stat().st_ino not in before
            before = copies
    assert writes <= 7


def test_the_two_copies_are_in_finite_steps(path):
    model = tuned()
    with sk.Checkpointer(path, keep=2) as ckpt:
        for step, bias in enumerate((0, torch.nan, 0)):
            model[-1].bias.data.fill_(bias)
            ckpt.save(step, {"model": model})
    assert base_file(path, 0).stat().st_ino != base_file(path, 2).stat().st_ino


def test_damage_to_one_copy_leaves_a_step_to_restore_and_is_made_good(path):
    model = tuned()
    with sk.Checkpointer(path, keep=3) as ckpt:
        for step in range(5):
            ckpt.save(step, {"model": model})
    flip_bit(base_file(path, 4), 3_000_000)
    fresh = tuned()
    fresh[0].weight.data.zero_()
    with sk.Checkpointer(path, keep=3) as ckpt:
        assert ckpt.restore({"model": fresh}) == 3
        for step in (4, 5):
            ckpt.save(step, {"model": fresh})
    assert all(contents(step_folder(path, step)) == weights_of(model) for step in (3, 4, 5))


def test_a_file_that_lies_elsewhere_is_not_linked_to(path, tmp_path):
    model = tuned()
    for step in (0, 1):
        save_once(path, step, model)
    file = base_file(path, 0)
    file.symlink_to(file.rename(tmp_path / "elsewhere"))
    save_once(path, 2, model)
    (tmp_path / "elsewhere").unlink()
    assert contents(path) == weights_of(model)


@pytest.mark.heavy
def test_lora_on_distilgpt2(path):
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, fan_in_fan_out=True))
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    tokens, state = torch.arange(16)[None], {"model": model, "optimizer": optimizer}
    with sk.Checkpointer(path) as ckpt:
        for step in (1, 2, 3):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            ckpt.save(step, state)
            if step == 2:
                expected = weights_of(model)
    print("shares added:", shares := shares_added(path))
    assert shares[2] < 0.05
    for step in (1, 3):
        shutil.rmtree(step_folder(path, step))
    for parameter in model.parameters():
        parameter.data.fill_(torch.nan)
    assert sk.load(path, state).step == 2
    assert weights_of(model) == expected

"""Frozen weights lie once in shared memory, and snapshots share them while they are unchanged."""

import contextlib
import copy
import os
import signal
from pathlib import Path

import pytest
import torch
from foreign import contents
from helpers import cli, cli_json, eventually, flip_bit, node_of, run_ranks, steps_of
from test_frozen import tuned, weights_of

import shardkeep as sk

FROZEN = 3 * 700 * 700 * 4


def frozen_files(run, shared_memory="/dev/shm"):
    folder = Path(node_of(run, shared_memory)["path"])
    return sorted(folder.glob("frozen-*[0-9]"))


def bytes_in_memory(run):
    return sum(file.stat().st_size for file in Path(node_of(run)["path"]).iterdir())


def blank():
    model = tuned()
    for weight in model.parameters():
        weight.data.zero_()
    return model


def train(model):
    model[-1].bias.data += 1


def crash_after(path, steps, before_save=lambda model, step: train(model), **options):
    """Returns the weights of the last step."""
    expected = tuned()
    for step in steps:
        before_save(expected, step)

    def work(_):
        model, ckpt = tuned(), sk.Checkpointer(path, **options)
        for step in steps:
            before_save(model, step)
            ckpt.save(step, {"model": model}, persist=False).wait()
        os.kill(os.getpid(), signal.SIGKILL)

    run_ranks(1, work, may_die=[0])
    return weights_of(expected)


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
def test_they_are_held_once_and_copied_once(path, restores, overlap):
    model = tuned()
    with sk.Checkpointer(path, overlap=overlap) as ckpt:
        if restores:
            ckpt.restore({"model": model})
        ckpt.save(0, {"model": model}, persist=False).wait()
        (file,) = frozen_files(path)
        flip_bit(file, 1 << 20)  # Another copy would put that right.
        held = file.read_bytes()[4096:]
        for step in range(1, 5):
            train(model)
            ckpt.save(step, {"model": model}, persist=False).wait()
        assert (frozen_files(path), file.read_bytes()[4096:]) == ([file], held)
        flip_bit(file, 1 << 20)
        assert FROZEN < bytes_in_memory(path) < 1.25 * FROZEN
        assert sum(slot["bytes"] for slot in node_of(path)["slots"]) > FROZEN
    assert (contents(path), node_of(path)) == (weights_of(model), None)


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"slots": 1}, {"shared_memory": "/no"}])
def test_a_change_through_data_is_saved(path, options):
    model, expected = tuned(), {}
    model[2].weight.data = model[2].weight.data.T
    with sk.Checkpointer(path, **options) as ckpt:
        for step, (layer, at) in enumerate([(0, 0), (0, 0), (1, 350), (2, -1), (2, 1), (3, 0)]):
            model[layer].weight.data[at, at].neg_()
            ckpt.save(step, {"model": model})
            ckpt.wait_for_snapshot()
            expected[step] = weights_of(model)
    assert {step: contents(path / f"step-{step:09}") for step in expected} == expected


def test_only_a_file_that_keeps_changing_keeps_a_second_copy(path):
    model = tuned()
    state = {"model": model, "ema": copy.deepcopy(model).requires_grad_(False)}
    with sk.Checkpointer(path) as ckpt:
        seen = []
        for step in range(8):
            model[0].weight.data += step == 1
            state["ema"][0].weight.data += step % 2
            ckpt.save(step, state, persist=False)
            seen.append(frozen_files(path))
        assert len(seen[-1]) == 3 and seen[-1] == seen[-2] == seen[-3]
    assert contents(path) == weights_of(model) | weights_of(state["ema"], "ema")


@pytest.mark.parametrize("changes_at", [None, 3])
def test_a_crash_leaves_them_to_the_agent_and_to_the_next_job(path, changes_at):
    def before_save(model, step):
        train(model)
        model[1].weight.data += step == changes_at

    expected = crash_after(path, (1, 2, 3), before_save)
    eventually(lambda: steps_of(path) == [3])
    assert contents(path) == expected
    left, model = frozen_files(path), blank()
    with sk.Checkpointer(path) as ckpt:
        assert (ckpt.restore({"model": model}), ckpt.restored_from) == (3, "memory")
        assert weights_of(model) == expected
        for step in (4, 5):
            ckpt.save(step, {"model": model})
        assert len(frozen_files(path)) == 1 and frozen_files(path)[0] in left
    assert (contents(path), node_of(path)) == (expected, None)


@pytest.mark.parametrize("harm", [os.unlink, lambda file: flip_bit(file, 1 << 20)])
def test_a_restore_does_without_a_copy_that_is_gone_or_damaged(path, harm):
    expected = crash_after(path, (1, 2))
    eventually(lambda: steps_of(path) == [2])
    harm(*frozen_files(path))
    model = blank()
    with sk.Checkpointer(path) as ckpt:
        assert (ckpt.restore({"model": model}), ckpt.restored_from) == (2, "storage")
        ckpt.save(3, {"model": model})
    assert (steps_of(path), contents(path)) == ([2, 3], expected)


def test_a_copy_that_is_damaged_in_memory_is_never_committed(path):
    model = tuned()
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"model": model}, persist=False)
        flip_bit(*frozen_files(path), 1 << 20)
        with pytest.raises(sk.Error, match="in memory fails its checksums"):
            ckpt.save(2, {"model": model}).wait()
        ckpt.save(3, {"model": model})
    assert (steps_of(path), contents(path)) == ([3], weights_of(model))


def test_nan_in_a_frozen_weight_is_found_after_it_has_been_finite(path, caplog):
    model = tuned()
    with sk.Checkpointer(path) as ckpt:
        for step in (1, 2, 3):
            model[1].weight.data[5, 5] = torch.nan if step == 3 else 0
            ckpt.save(step, {"model": model}, persist=False)
    assert "step 3 has NaN or Inf in 'model/1.weight'" in caplog.text
    with sk.Checkpointer(path) as ckpt:
        assert ckpt.restore({"model": model}) == 2


@pytest.mark.parametrize("how", ["linger", "clean"])
def test_what_a_crash_has_left_is_freed(path, how):
    crash_after(path, (1, 2), linger=0 if how == "linger" else 600)
    if how == "clean":
        assert cli_json("clean", path)["runs"][0]["bytes"] > FROZEN
    eventually(lambda: node_of(path) is None)
    cli("verify", path)


def test_a_replica_gets_them_once_and_stands_in_for_a_lost_machine(path, machines):
    def save(rank):
        model, seen = tuned(), []
        with contextlib.suppress(InterruptedError), machines.checkpointer(rank, replicas=1) as ckpt:
            for step in range(1, 7):
                train(model)
                model[0].weight.data += step == 2
                model[2].weight.data += step == 2
                ckpt.save(step, {"model": model}, persist=False)
                ckpt.wait()
                seen.append(frozen_files(machines.path(rank), machines.shared_memory(rank)))
            assert len(seen[-1]) == 2 and seen[-1] == seen[-3]
            torch.distributed.barrier()
            raise InterruptedError
        return weights_of(model)

    def resume(rank):
        model = blank()
        with machines.checkpointer(2 * rank, replicas=1) as ckpt:
            assert (ckpt.restore({"model": model}), ckpt.restored_from) == (6, "memory")
            ckpt.save(7, {"model": model})
        return weights_of(model)

    expected = run_ranks(2, save)
    machines.lose_memory(1)
    assert run_ranks(2, resume) == expected

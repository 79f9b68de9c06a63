"""Which step a restore picks, and from where: crashes, damage, rollbacks and other jobs."""

import logging
import os
import re
import resource
import shutil
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import (
    cli,
    cli_json,
    crash,
    data_files,
    eventually,
    flip_bit,
    node_of,
    restored,
    run_ranks,
    save_steps,
    state_at,
    steps_of,
)

import shardkeep as sk

SIZE = 12 << 17


def sharded(step):
    part, rank = SIZE // dist.get_world_size(), dist.get_rank()
    local = np.arange(rank * part, (rank + 1) * part) * step
    return {
        "w": sk.Shard(local, (SIZE,), (rank * part,)),
        "replica": np.arange(SIZE) + step,
        "step": step,
    }


def resume_sharded(_, path):
    state = sharded(0)
    with sk.Checkpointer(path) as ckpt:
        step = ckpt.restore(state)
    expected = sharded(step)
    assert np.array_equal(state["w"].local, expected["w"].local)
    assert np.array_equal(state["replica"], expected["replica"]) and state["step"] == step
    return step, ckpt.restored_from


def states_of(path):
    return [(s["step"], s["state"]) for s in cli_json("inspect", path)["steps"]]


@pytest.mark.parametrize(("before", "after"), [(2, 2), (3, 2), (2, 4), (4, 1)])
def test_a_killed_job_resumes_from_memory_on_any_number_of_ranks(path, before, after):
    def work(_):
        ckpt = sk.Checkpointer(path)
        for step in range(1, 8):
            ckpt.save(step, sharded(step), persist=step == 5)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    run_ranks(before, work, may_die=range(before))
    eventually(lambda: steps_of(path) == [5, 7])
    for file in data_files(path):  # So any use of storage would be an error.
        file.write_bytes(bytes(file.stat().st_size))
    assert run_ranks(after, resume_sharded, path) == [(7, "memory")] * after
    assert node_of(path) is None


@pytest.mark.parametrize("persist", [True, False])
def test_after_a_death_in_mid_copy_all_ranks_restore_the_step_before(path, tmp_path, persist):
    def work(rank):
        with pytest.raises(sk.Error, match="rank 1"), sk.Checkpointer(path, timeout=20) as ckpt:
            ckpt.save(1, sharded(1))
            ckpt.save(2, sharded(2), persist=False)
            state = sharded(3)
            if rank == 1:  # Half of its shard ends in SIGBUS.
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                signal.signal(signal.SIGBUS, signal.SIG_DFL)
                local = np.memmap(tmp_path / "shard", np.int64, "w+", shape=SIZE // 2)
                os.truncate(tmp_path / "shard", local.nbytes // 2)
                state["w"] = sk.Shard(np.asarray(local), (SIZE,), (SIZE // 2,))
            ckpt.save(3, state, persist).wait()
            ckpt.save(4, state)

    run_ranks(2, work, may_die=[1])
    assert "torn" in [slot["state"] for slot in node_of(path)["slots"]]
    eventually(lambda: steps_of(path) == [1, 2])
    assert run_ranks(2, resume_sharded, path) == [(2, "memory")] * 2
    assert states_of(path) == [(1, "committed"), (2, "committed")]


def test_a_snapshot_that_fails_on_one_rank_leaves_the_step_before(path):
    def work(rank):
        with sk.Checkpointer(path, shared_memory=path / "none") as ckpt:
            ckpt.save(1, sharded(1), persist=False)
            large = sharded(2) | {"more": sk.PerRank(np.zeros(1 << 27, np.uint8))}
            if rank == 0:
                ckpt.save(2, large, persist=False)
            else:
                used = int(open("/proc/self/statm").read().split()[0]) * 4096  # noqa: SIM115
                resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 26), resource.RLIM_INFINITY))
                with pytest.raises(sk.Error, match="cannot allocate"):
                    ckpt.save(2, large, persist=False)
                resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
            with pytest.raises(sk.Error, match="step 2 was not saved"):
                ckpt.wait(), ckpt.save(3, sharded(3))

    run_ranks(2, work)
    assert run_ranks(2, resume_sharded, path) == [(1, "storage")] * 2


def test_with_one_slot_a_crash_between_saves_still_loses_nothing(path):
    crash(path, [1, 2, 3], slots=1)
    assert len(node_of(path)["slots"]) == 1
    assert restored(path) == (3, 3, "memory")


def test_an_exception_counts_as_a_crash_and_restore_says_where_it_read(path, caplog):
    caplog.set_level(logging.INFO)
    with pytest.raises(KeyError), sk.Checkpointer(path) as ckpt:
        ckpt.save(8, state_at(8))
        ckpt.save(9, state_at(9), persist=False)
        raise KeyError
    assert (restored(path), restored(path)) == ((9, 9, "memory"), (9, 9, "storage"))
    assert re.search("restored step 9 .* from memory(?s:.*)step 9 .* from storage", caplog.text)
    assert steps_of(path) == [8, 9]


def test_a_restore_that_is_refused_loses_nothing(path):
    crash(path, [1, 2])
    with sk.Checkpointer(path) as ckpt, pytest.raises(sk.Error, match="shape"):
        ckpt.restore({"w": np.zeros(4, int)})
    assert restored(path)[:2] == (2, 2)


def test_a_job_that_saves_without_restoring_does_not_lose_what_is_in_memory(path):
    crash(path, [1, 2])
    with sk.Checkpointer(path, fresh=True) as ckpt:
        with pytest.raises(sk.Error, match="behind step 2"):
            ckpt.save(1, state_at(1))
        ckpt.save(3, state_at(3))
    assert steps_of(path) == [2, 3]


@pytest.mark.parametrize("deleted", ["", "*", "step-*"])
def test_memory_of_a_run_that_was_deleted_is_never_restored(path, deleted):
    crash(path, [1, 2])
    eventually(lambda: "committed" in [slot["state"] for slot in node_of(path)["slots"]])
    agent = node_of(path)["agent_pid"]
    os.kill(agent, signal.SIGKILL)  # Or it might free them first.
    for doomed in path.glob(deleted) if deleted else [path]:
        shutil.rmtree(doomed) if doomed.is_dir() else doomed.unlink()
    assert node_of(path)["memory_step"] == 2
    with pytest.raises(KeyError), sk.Checkpointer(path) as ckpt:
        assert ckpt.restore(state_at(0)) is None
        raise KeyError
    assert (restored(path), steps_of(path)) == ((None, -1, None), [])


def test_a_deleted_run_is_not_brought_back_by_its_rescue(path):
    with pytest.raises(KeyError), sk.Checkpointer(path, linger=0.2) as ckpt:
        ckpt.save(1, state_at(1), persist=False)
        shutil.rmtree(path)
        raise KeyError
    eventually(lambda: node_of(path) is None)
    assert not path.exists()


def test_memory_of_another_run_is_never_restored(path, tmp_path):
    """One has the same steps and generation, and the other takes the first one's place."""
    save_steps(other := tmp_path / "other", [1])
    with pytest.raises(KeyError), sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"w": np.full(3, 11)}).wait()
        ckpt.save(2, {"w": np.full(3, 12)}, persist=False)
        shutil.copytree(path, tmp_path / "copy")
        assert restored(tmp_path / "copy") == (1, 11, "storage")
        path.rename(tmp_path / "moved")
        other.rename(path)
        raise KeyError
    assert restored(path) == (1, 1, "storage")
    assert steps_of(path) == [1]


def test_a_run_is_the_same_under_any_spelling_of_its_path(path, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    crash(f"{tmp_path}/link/./{path.name}/", [1])
    assert restored(path) == (1, 1, "memory")


@pytest.mark.parametrize("same_machine", [True, False])
def test_two_live_jobs_on_one_folder_get_a_clear_error(path, tmp_path, same_machine):
    options = {"timeout": 1} | ({} if same_machine else {"shared_memory": tmp_path})

    def second_job(_):
        with sk.Checkpointer(path, **options) as ckpt:
            for call in (lambda: ckpt.restore(state_at(0)), lambda: ckpt.save(9, state_at(9))):
                with pytest.raises(sk.Error, match=rf"another live job \(process {os.getppid()} "):
                    call()

    with sk.Checkpointer(path) as ckpt:
        assert ckpt.restore(state_at(0)) is None
        run_ranks(2, second_job)
        ckpt.save(1, state_at(1)).wait()
        assert sk.open(path).step == 1
    assert restored(path) == (1, 1, "storage")


DAMAGE = {
    "a flipped bit": lambda step: flip_bit(data_files(step)[0], 4100),
    "a missing file": lambda step: data_files(step)[0].unlink(),
    "a short file": lambda step: os.truncate(data_files(step)[0], 10),
    "the manifest": lambda step: flip_bit(step / "manifest.json", 40),
    "an empty manifest": lambda step: os.truncate(step / "manifest.json", 0),
    "the index": lambda step: flip_bit(next(step.glob("index.*")), 5),
    "the checksums": lambda step: flip_bit(next(step.glob("*.meta")), 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_step_is_named_set_aside_and_can_be_saved_again(path, caplog, damage):
    save_steps(path, [1, 2, 3])
    for _ in range(2):
        DAMAGE[damage](path / "step-000000003")
        files = sorted(os.listdir(path / "step-000000003"))
        state = state_at(0)
        with sk.Checkpointer(path, keep=2) as ckpt:
            assert (ckpt.restore(state), state["w"][0]) == (2, 2)
            ckpt.save(3, state_at(3))
    assert re.search(r"step 3 is damaged: .*step-000000003/(?s:.*)quarantined as", caplog.text)
    assert sorted(os.listdir(path / "damaged-step-000000003.2")) == files
    assert states_of(path) == [(2, "committed"), (3, "damaged"), (3, "damaged"), (3, "committed")]
    assert restored(path) == (3, 3, "storage")


def test_damage_that_one_rank_finds_sends_all_back_past_every_damaged_step(path):
    def work(_):
        with sk.Checkpointer(path) as ckpt:
            for step in (1, 2, 3):
                ckpt.save(step, sharded(step))

    run_ranks(3, work)
    for step, rank in ((2, 0), (3, 2)):
        flip_bit(data_files(path / f"step-{step:09}")[rank], 5000)
    assert run_ranks(3, resume_sharded, path) == [(1, "storage")] * 3


def test_a_fresh_optimizer_gets_only_the_sound_step(path):
    def make():
        model = torch.nn.Linear(4, 4)
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    state = make()
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(0, state)
        state["model"](torch.ones(4)).sum().backward()
        state["optimizer"].step()
        ckpt.save(1, state)
    flip_bit(data_files(path / "step-000000001")[0], 4100)
    state = make()
    with sk.Checkpointer(path) as ckpt:
        assert ckpt.restore(state) == 0
    assert not any(state["optimizer"].state.values())


def test_what_only_a_damaged_step_has_does_not_stay_in_the_state_in_silence(path):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, state_at(1))
        ckpt.save(2, state_at(2) | {"new": np.ones(3)})
    flip_bit(data_files(path / "step-000000002")[0], 4100)
    with sk.Checkpointer(path) as ckpt:
        with pytest.raises(sk.Error, match="'new' may have been read from a damaged step"):
            ckpt.restore(state_at(0) | {"new": np.zeros(3)}, strict=False)
        assert ckpt.restore(state_at(0) | {"new": np.zeros(3)}, strict=False) == 1


def test_a_run_with_only_damaged_steps_is_never_a_new_run(path):
    save_steps(path, [1, 2])
    for step, damage in zip(
        sorted(path.glob("step-*")), ("a flipped bit", "the manifest"), strict=True
    ):
        DAMAGE[damage](step)
    for _ in range(2):
        with pytest.raises(sk.Error, match=r"step 2 is damaged.*\nstep 1 is damaged.*\n.*no valid"):
            restored(path)
    assert steps_of(path) == [1, 2]


def test_a_rollback_is_not_undone_by_a_crash_and_keeps_the_later_steps(path):
    save_steps(path, [10, 20, 30, 40])
    with pytest.raises(KeyError), sk.Checkpointer(path, keep=2) as ckpt:
        state = state_at(0)
        assert (ckpt.restore(state, step=20), state["w"][0]) == (20, 20)
        assert sk.open(path).step == 20
        ckpt.save(25, state_at(125))
        ckpt.save(30, state_at(130))
        ckpt.save(31, state_at(131), persist=False)
        raise KeyError
    assert restored(path) == (31, 131, "memory")
    assert restored(path) == (31, 131, "storage")
    assert states_of(path) == [
        *((25, "committed"), (30, "committed"), (30, "superseded")),
        *((31, "committed"), (40, "superseded")),
    ]
    assert sk.open(path / "superseded-step-000000030")["w"][0] == 30
    cli("verify", path / "step-000000040")
    with sk.Checkpointer(path) as ckpt:  # A rollback can be taken back.
        assert ckpt.restore(state_at(0), step=40) == 40
    assert restored(path) == (40, 40, "storage")


def test_a_rollback_alone_outlasts_a_crash_and_what_was_in_memory(path):
    save_steps(path, [1, 2])
    crash(path, [3, 4])
    with pytest.raises(KeyError), sk.Checkpointer(path) as ckpt:
        assert ckpt.restore(state_at(0), step=1) == 1
        raise KeyError
    assert restored(path) == (1, 1, "storage")
    assert states_of(path) == [(1, "committed"), (2, "superseded"), (4, "superseded")]


@pytest.mark.parametrize("persist", [True, False])
def test_a_live_job_rolls_back_to_a_step_that_is_only_in_memory(path, persist):
    def work(_):
        state = sharded(0)
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, sharded(1), persist=False)
            ckpt.save(2, sharded(2), persist)
            assert (ckpt.restore(state, step=1), ckpt.restored_from) == (1, "memory")
            assert (ckpt.restore(state), state["step"]) == (1, 1)

    run_ranks(2, work)
    assert states_of(path) == [(1, "committed")] + [(2, "superseded")] * persist


def test_a_rollback_that_fails_changes_nothing(path):
    save_steps(path, [1, 2, 3])
    DAMAGE["a flipped bit"](path / "step-000000001")
    with sk.Checkpointer(path) as ckpt:
        for step, state, message in (
            (7, state_at(0), "no step 7; its committed steps are 1, 2, 3"),
            (1, state_at(0), "step 1 is damaged"),
            (2, {"w": np.zeros(9, int)}, "shape"),
            (-1, state_at(0), "whole number"),
        ):
            with pytest.raises(sk.Error, match=message):
                ckpt.restore(state, step=step)
        with pytest.raises(sk.Error, match="already committed"):
            ckpt.save(3, state_at(3))
    assert states_of(path) == [(step, "committed") for step in (1, 2, 3)]


def test_a_run_with_only_superseded_steps_is_no_new_run(path):
    save_steps(path, [1, 2])
    with sk.Checkpointer(path) as ckpt:
        ckpt.restore(state_at(0), step=1)
    shutil.rmtree(path / "step-000000001")
    with pytest.raises(sk.Error, match="step=2"):
        restored(path)

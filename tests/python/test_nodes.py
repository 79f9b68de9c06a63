"""Jobs on several machines. Here a machine is a folder in shared memory, and one on disk."""

import contextlib
import logging
import os
import shutil
import signal
import socket
import time

import numpy as np
import pytest
import soak
import soak_nodes
import torch.distributed as dist
from channels import kill_within_a_message
from helpers import cli, data_files, eventually, flip_bit, run_ranks, steps_of

import shardkeep as sk
from shardkeep._frameworks.torch.group import side_group

SIZE = 12 << 19  # A rank's part takes several rounds to fetch.


def state_at(step):
    part = SIZE // dist.get_world_size()
    start = dist.get_rank() * part
    shard = sk.Shard(np.arange(start, start + part) + step, (SIZE,), (start,))
    return {"w": shard, "b": np.arange(1 << 19) * step, "step": step}


def assert_is_at(state, step):
    expected = state_at(step)
    assert np.array_equal(state["w"].local, expected["w"].local)
    assert np.array_equal(state["b"], expected["b"])
    assert state["step"] == step


def die():
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def resume(machines, placement, path=None, **options):
    def work(rank):
        state = state_at(-1)
        try:
            with machines.checkpointer(placement[rank], path, **options) as ckpt:
                step = ckpt.restore(state)
        except sk.Error as error:
            return str(error)
        assert_is_at(state, step)
        return step, ckpt.restored_from

    results = run_ranks(len(placement), work)
    assert len({r if isinstance(r, tuple) else "error" for r in results}) == 1, results
    return results[0]


def test_a_replaced_machine_reads_no_storage_and_close_commits_the_step(machines, path):
    def work(rank):
        ckpt = machines.checkpointer(rank, path, replicas=1)
        for step in (1, 2, 3):
            ckpt.save(step, state_at(step), persist=step == 1)
        ckpt.wait()
        die()

    run_ranks(3, work, may_die=range(3))
    eventually(lambda: 3 in steps_of(path))
    machines.lose_memory(1)
    slots = cli("status", "--shared-memory", machines.shared_memory(2))
    assert "replica" in slots
    for file in data_files(path / "step-000000003"):
        file.unlink()
    assert resume(machines, (3, 2, 0, 0), path, replicas=1) == (3, "memory")
    cli("verify", path / "step-000000003")
    eventually(lambda: not any(machines.memory.glob("*/*")), "empty memory")


def test_node_local_folders(machines, tmp_path):
    def work(rank):
        with machines.checkpointer(min(rank, 1), keep=2) as ckpt:
            for step in (1, 2, 3):
                ckpt.save(step, state_at(step))

    run_ranks(3, work)
    assert steps_of(machines.path(0)) == steps_of(machines.path(1)) == [2, 3]
    assert resume(machines, (1, 0)) == (3, "storage")
    lack = f"has the files of ranks 1-2, which were saved on '{socket.gethostname()}'"
    assert lack in resume(machines, (0, 2))
    assert "rank-00001" in cli("verify", machines.path(0), status=1)
    with pytest.raises(sk.Error, match=f"rank-00001.*folder of '{socket.gethostname()}'"):
        sk.open(machines.path(0))["w"][...]

    for machine in (0, 1):
        shutil.copytree(machines.path(machine), tmp_path / "all", dirs_exist_ok=True)
    cli("verify", tmp_path / "all")
    assert resume(machines, (0,), tmp_path / "all") == (3, "storage")

    file = data_files(machines.path(1) / "step-000000003")[0]
    flip_bit(file, file.stat().st_size - 1)
    assert resume(machines, (1, 0, 0)) == (2, "storage")
    assert steps_of(machines.path(0)) == steps_of(machines.path(1)) == [2]


def test_one_checkpoint_in_node_local_folders(machines):
    def save(rank):
        with pytest.raises(sk.Error, match="or pass node_local=True"):
            sk.save(machines.path(rank), state_at(4))
        sk.save(machines.path(rank), state_at(4), node_local=True)
        with pytest.raises(sk.Error, match="overwrite=True"):
            sk.save(machines.path(rank), state_at(5), node_local=True)
        sk.save(machines.path(rank), state_at(5), node_local=True, overwrite=True)

    def load(rank):
        state = state_at(-1)
        sk.load(machines.path(2 - rank), state, node_local=True)
        assert_is_at(state, 5)

    run_ranks(2, save)
    assert [len(data_files(machines.path(machine))) for machine in (0, 1)] == [1, 1]
    run_ranks(3, load)


def test_a_rank_that_dies_before_its_replica_is_sent_is_named_and_holds_up_nobody(machines, path):
    def work(rank):
        logging.getLogger("shardkeep").setLevel(logging.ERROR)
        with (
            pytest.raises(sk.Error, match="rank 1 did not arrive") as raised,
            machines.checkpointer(rank, path, replicas=1, timeout=3600) as ckpt,
        ):
            for step in range(1, 100):
                ckpt.save(step, state_at(step), persist=False)
                if (rank, step) == (1, 3):
                    os.kill(os.getpid(), signal.SIGKILL)
        return str(raised.value)

    assert "the save of step 4" in run_ranks(2, work, may_die=[1])[0]
    machines.lose_memory(1)
    assert resume(machines, (0, 1), path)[0] in (2, 3)


@pytest.mark.parametrize("dying", [0, 1], ids=["receiver", "sender"])
def test_a_rank_that_dies_in_the_middle_of_a_message_holds_up_nobody(dying):
    def work(rank):
        channel, processes = side_group(None).open_channel("a test", 60), [0, 0]
        dist.all_gather_object(processes, os.getpid())
        return kill_within_a_message(channel, rank, processes, dying, 256 << 20)

    assert run_ranks(2, work, may_die=[dying])[1 - dying] == "failed"


def test_a_peer_that_is_only_late_is_waited_for():
    def work(rank):
        channel, data = side_group(None).open_channel("a test", 60), np.full(9, rank, np.uint8)
        own = [(1 - rank, memoryview(data))]
        time.sleep(2.5 * rank)
        channel.exchange(*((own, []) if rank else ([], own)), "a test", 60)
        return data.tolist()

    assert run_ranks(2, work) == [[1] * 9] * 2


def test_a_save_that_is_interrupted_on_one_rank_holds_up_no_replica(machines, path, monkeypatch):
    def work(rank):
        logging.getLogger("shardkeep").setLevel(logging.ERROR)
        with machines.checkpointer(rank, path, replicas=1, timeout=3600) as ckpt:
            ckpt.save(1, state_at(1), persist=False)
            ckpt.save(2, state_at(2), persist=False)
            ckpt.wait()
            dist.barrier()
            collective = type(ckpt._ranks).sum

            def interrupted(*arguments):
                collective(*arguments)
                raise KeyboardInterrupt

            with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
                if rank == 1:
                    patch.setattr(type(ckpt._ranks), "sum", interrupted)
                ckpt.save(3, state_at(3), persist=False)
            ckpt.save(4, state_at(4), persist=False)

    run_ranks(2, work)
    assert steps_of(path) == [4]


def test_ranks_must_agree_on_the_options(machines, path):
    def work(rank):
        with pytest.raises(sk.Error, match=r"replicas=1"):
            machines.checkpointer(rank, path, replicas=rank)
        with pytest.raises(sk.Error, match=r"node_local=True"):
            machines.checkpointer(rank, path if rank else None)

    run_ranks(2, work)
    with pytest.raises(sk.Error, match="replicas"):
        sk.Checkpointer(path, replicas=-1)


@pytest.mark.slow
def test_a_short_soak():
    tally = soak.soak(kills=24, seed=0, kind=soak_nodes.RunOnNodes)
    assert tally["of those, from memory alone"] > 0

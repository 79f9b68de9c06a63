"""What ranks do together: replicas, per-rank state, errors on all, and ranks that stay away."""

import contextlib
import logging
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from helpers import cli, data_files, flip_bit, python, run_ranks, steps_of

import shardkeep as sk


def error_of(call, *args, **options):
    with pytest.raises(sk.Error) as caught:
        call(*args, **options)
    return str(caught.value)


def test_replicas_are_written_once_and_spread(path):
    def work(_):
        sk.save(path, {"large": np.ones((3000, 1000), np.float32), "small": np.ones(9)})

    run_ranks(3, work)
    sizes = [file.stat().st_size for file in data_files(path)]
    assert len(sizes) == 3
    assert max(sizes) < 4_100_000
    assert (sk.open(path)["large"][...] == 1).all()


def large_with_one_difference(rank):
    array = np.zeros(3_000_000, np.float32)
    array[-5] = rank == 2
    return array


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: torch.full((3,), float(rank == 2)),
        lambda rank: rank == 2,
        lambda rank: sk.Shard(np.full(2, rank), (4,), (2 * (rank % 2),)),
        large_with_one_difference,
    ],
    ids=["tensor", "value", "shard", "one element"],
)
def test_different_data_is_not_taken_for_replicas(path, make):
    def work(rank):
        return error_of(sk.save, path, {"same": np.ones(2), "expert": make(rank)})

    for message in run_ranks(3, work):
        assert "'expert' differs between rank 0 and rank 2" in message
        assert "sk.PerRank" in message and "sk.Shard" in message
    assert not path.exists()


def test_samples_come_round_to_a_difference_in_saves_to_memory(path):
    def work(rank):
        # Each rank writes one of them, so neither is cut, and they are too large to be compared.
        state = {name: np.zeros(5 << 20) for name in "ab"}
        with sk.Checkpointer(path) as ckpt:
            equal = ckpt.save(0, state, persist=False).nbytes
            state["b"][5 << 16] = rank
            sizes = [ckpt.save(step, state, persist=False).nbytes for step in range(1, 10)]
        return sizes[0] == equal, sizes[-1] > equal

    assert run_ranks(2, work) == [(True, True)] * 2


def test_buffers_are_replicas_until_they_differ(path):
    def model():
        module = torch.nn.Module()
        module.register_buffer("table", torch.zeros(1 << 18))
        return module

    def work(rank):
        saved, loaded = model(), model()
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, {"model": saved})
            saved.table[-1] = rank + 1
            ckpt.save(2, {"model": saved})
            ckpt.restore({"model": loaded})
        return loaded.table[-1].item()

    assert run_ranks(2, work) == [1, 2]
    assert [len(data_files(path / f"step-00000000{step}")) for step in (1, 2)] == [1, 2]
    assert {name: t[-1] for name, t in sk.open(path, copies=0).items()} == {"model/table": 1}


def test_per_rank_state(path, tmp_path):
    def own(rank):
        return {"position": 10 * rank, "seen": [np.arange(rank + i) for i in range(rank + 1)]}

    def save(rank):
        state = {"data": sk.PerRank(own(rank)), "count": sk.PerRank(rank), "w": np.ones(2)}
        sk.save(path, state | {"bits": sk.PerRank(torch.full((2,), rank))})

    def load(rank, source):
        state = {"data": sk.PerRank({"position": 0, "seen": []}), "count": sk.PerRank(None)}
        state["bits"] = sk.PerRank(tensor := torch.zeros(2, dtype=torch.long))
        sk.load(source, state)
        assert repr(state["data"].value) == repr(own(rank))
        assert (state["count"].value, tensor.tolist()) == (rank, [rank, rank])

    def load_on_fewer(_):
        state = {"data": sk.PerRank(None), "count": sk.PerRank(7), "w": np.zeros(2)}
        assert "each of 3 ranks for itself" in error_of(sk.load, path, state)
        sk.load(path, state, strict=False)
        assert (state["data"].value, state["count"].value, state["w"][0]) == (None, 7, 1)

    run_ranks(3, save)
    cli("convert", path, tmp_path / "one.safetensors")
    cli("convert", tmp_path / "one.safetensors", tmp_path / "again")
    for source in (path, tmp_path / "one.safetensors", tmp_path / "again"):
        run_ranks(3, load, source)
    run_ranks(2, load_on_fewer)
    assert sk.open(path)["bits/@2"][0] == 2
    assert sk.open(path).plain_values()["count/@1"] == 1


def test_rng_on_another_size_is_distinct_reproducible_and_noticed(path, tmp_path):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def save(rank, folder, seed):
        random.seed(seed + rank), np.random.seed(seed + rank), torch.manual_seed(seed + rank)
        sk.save(folder, {"rng": sk.RNG()})
        return draw()

    def load(_, folder):
        notices = []
        logging.getLogger("shardkeep").addFilter(lambda record: notices.append(record.getMessage()))
        sk.load(folder, {"rng": sk.RNG()})
        return draw(), notices

    saved = run_ranks(2, save, path, 0)
    assert run_ranks(2, load, path) == [(numbers, []) for numbers in saved]
    derived = run_ranks(3, load, path)
    assert derived == run_ranks(3, load, path)
    assert all("new random state" in notices[0] for _, notices in derived)
    run_ranks(2, save, tmp_path / "other", 50)
    derived += run_ranks(3, load, tmp_path / "other")
    numbers = [number for drawn in saved + [d for d, _ in derived] for number in drawn]
    assert len(set(numbers)) == len(numbers)


def test_a_problem_on_one_rank_is_an_error_on_all(path):
    def shard(rank, total=1 << 18):
        return sk.Shard(np.full(1 << 17, rank), (total,), (rank << 17,))

    def work(rank):
        errors = [error_of(sk.save, path, {"w": object() if rank else 1})]
        sk.save(path, {"w": shard(rank), f"stage{rank}": {"x": 1, "y": 2}})
        errors.append(error_of(sk.load, path, {"w": shard(rank, (1 << 18) + rank)}))
        errors.append(error_of(sk.load, path, {"w": shard(rank)} | ({"z": 0} if rank else {})))
        errors.append(error_of(sk.load, path, {"stage1": {"x": 0}} if rank else {"w": shard(0)}))
        sk.load(path, {"stage1": {"xy"[rank]: 0}})  # Together they ask for all of it.
        if rank == 0:
            flip_bit(data_files(path)[1], 500_000)
        dist.barrier()
        return [*errors, error_of(sk.load, path, {"w": shard(rank)})]

    first, second = run_ranks(2, work)
    assert first == second
    causes = ["rank 1: 'w' holds", "rank 1: 'w' has shape", "lacks 'z'", "'stage1/y'", "checksum"]
    assert [cause in message for cause, message in zip(causes, first, strict=True)] == [True] * 5


def test_ranks_that_disagree_are_told_so(path):
    def work(rank):
        assert "local=True" in error_of(sk.save, path / f"own{rank}", {"a": 1})
        with sk.Checkpointer(path) as ckpt:
            message = error_of(ckpt.save, 5 + rank, {"a": 1})
            assert "rank 0 in the save of step 5; rank 1 in the save of step 6" in message
            assert "persist=False" in error_of(ckpt.save, 5, {"a": 1}, persist=rank == 0)
            assert "[2] on rank 0" in error_of(ckpt.save, 5, {"a": np.ones(2 + rank)})
            assert "whole number" in error_of(ckpt.save, None if rank else 5, {"a": 1})
            ckpt.save(5, {"a": 1})

    run_ranks(2, work)
    assert steps_of(path) == [5]


def test_a_layout_that_changes_on_one_rank_only(path):
    def work(rank):
        with sk.Checkpointer(path) as ckpt:
            for step in range(3):
                ckpt.save(
                    step, {"w": np.ones(2)} | ({"late": np.ones(step)} if rank and step else {})
                )

    run_ranks(2, work)
    assert {name: t.shape for name, t in sk.open(path).items()} == {"w": (2,), "late": (2,)}


def test_groups_and_ranks_that_act_alone(path):
    def work(rank):
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        state = {"w": sk.Shard(np.array([rank]), (2,), (rank // 2,))}
        with sk.Checkpointer(path / f"half{rank % 2}", group=groups[rank % 2]) as ckpt:
            ckpt.save(1, state)
        assert "member" in error_of(sk.save, path, state, group=groups[1 - rank % 2])
        if rank == 3:
            whole = {"w": np.zeros(2, int)}
            sk.load(path / "half1", whole, local=True)
            sk.save(path / "alone", whole, local=True)

    run_ranks(4, work)
    assert sk.open(path / "half0")["w"][:].tolist() == [0, 2]
    assert sk.open(path / "alone")["w"][:].tolist() == [1, 3]


def test_training_collectives_may_run_at_the_same_time(path):
    def work(rank):
        with sk.Checkpointer(path, keep=1) as ckpt:
            for step in range(30):
                before, after = torch.ones(1 << 16), torch.ones(7)
                pending = dist.all_reduce(before, async_op=True)
                ckpt.save(step, {"w": sk.Shard(np.ones(1 << 16), (1 << 17,), (rank << 16,))})
                dist.all_reduce(after)
                pending.wait()
                assert before[-1] == after[-1] == 2

    run_ranks(2, work)
    assert steps_of(path) == [29]


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_stays_away_is_named_and_the_next_save_works(path, absent):
    def work(rank):
        if rank != absent:
            assert f"rank {absent} did not arrive" in error_of(sk.save, path, {"a": 1}, timeout=1)
        dist.barrier()
        with sk.Checkpointer(path, timeout=3) as ckpt:
            ckpt.save(1, {"a": 1})
            if rank != absent:
                message = error_of(ckpt.save, 2, {"a": 2})
                assert f"rank {absent} did not arrive at the save of step 2" in message
            dist.barrier()
            ckpt.save(3, {"a": 3})

    run_ranks(3, work)
    assert steps_of(path) == [1, 3]


def test_an_interrupt_on_one_rank_does_not_spoil_later_saves(path):
    def work(rank):
        from shardkeep._frameworks.torch.group import side_group

        group, state = side_group(None), {"w": np.arange(100_000)}

        def interrupted(*args):
            del group.sum
            group.sum(*args)
            raise KeyboardInterrupt

        with sk.Checkpointer(path, timeout=20) as ckpt:
            ckpt.save(1, state)
            if rank == 0:
                group.sum = interrupted
                with pytest.raises(KeyboardInterrupt):
                    ckpt.save(2, state)
            else:
                assert "interrupted" in error_of(lambda: ckpt.save(2, state).wait())
            ckpt.save(3, state)

    run_ranks(2, work)
    assert steps_of(path) == [1, 3]


@pytest.mark.parametrize("after", [1, 2, 3, 5, 8])
def test_an_interrupt_between_any_two_collectives_is_named_and_passes(path, after):
    def work(rank):
        from shardkeep._frameworks.torch.group import side_group

        group, state, calls = side_group(None), {"w": np.arange(9)}, []

        def interrupted(*args):
            type(group).sum(group, *args)
            calls.append(args)
            if len(calls) == after:
                raise KeyboardInterrupt

        with sk.Checkpointer(path, timeout=20) as ckpt:
            if rank == 0:
                group.sum = interrupted
            expected = sk.Error if rank else KeyboardInterrupt
            with pytest.raises(expected, match="rank 0 was interrupted" if rank else None):
                ckpt.save(1, state)
            ckpt.save(2, state)

    run_ranks(2, work)
    assert steps_of(path) == [2]


def test_two_jobs_that_overwrite_one_checkpoint_leave_a_whole_one(path):
    def work(rank):
        for _ in range(25):
            dist.barrier()
            with contextlib.suppress(sk.Error):
                sk.save(path, {"w": np.full(100_000, rank)}, overwrite=True, local=True)
            dist.barrier()
            assert len(set(sk.open(path)["w"][:].tolist())) == 1

    sk.save(path, {"w": np.zeros(100_000, int)})
    run_ranks(2, work)


def test_diff_sees_a_buffer_that_differs_on_one_rank_only(path):
    def work(rank):
        norm = torch.nn.BatchNorm1d(2)
        sk.save(path / "a", {"model": norm})
        norm.running_mean += rank
        sk.save(path / "b", {"model": norm})

    run_ranks(2, work)
    assert "model/running_mean/@1" in cli("diff", path / "a", path / "b", status=1)


def test_a_rank_that_saved_no_rng_gets_one_of_its_own(path):
    def work(rank):
        sk.save(path, {} if rank else {"rng": sk.RNG()})
        sk.load(path, {"rng": sk.RNG()})
        return torch.rand(1).item()

    assert len(set(run_ranks(2, work))) == 2


def test_what_would_be_restored_unsharded_or_mixed_is_refused(path):
    class Average:
        def __init__(self):
            self.shadow = {}

        def state_dict(self):
            return {"shadow": self.shadow}

        def load_state_dict(self, contents):
            pytest.fail("it was loaded")

    def work(rank):
        saved = Average()
        saved.shadow["w"] = sk.Shard(np.ones(1), (2,), (rank,))
        sk.save(path, {"ema": saved})
        assert "saved in shards" in error_of(sk.load, path, {"ema": Average()})

    run_ranks(2, work)


@pytest.mark.slow
def test_a_program_may_end_right_after_a_collective_call(tmp_path):
    """Gloo's threads free a collective's tensors late, which aborts an ending interpreter."""
    code = """
import atexit, os, sys
from pathlib import Path

def threads():
    names = (Path(f"/proc/self/task/{t}/comm").read_text() for t in os.listdir("/proc/self/task"))
    return sum("gloo_runloop" in name for name in names)

atexit.register(lambda: print("left over:", threads() - own, flush=True))
import torch, torch.distributed as dist, shardkeep as sk

rank = int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
dist.barrier()
sk.save(f"{sys.argv[1]}/saved", {"w": torch.ones(3)})
own = threads() // 2
assert own > 0
assert rank == 1 or os.wait()[1] == 0
"""
    assert python(code, tmp_path).count("left over: 0") == 2

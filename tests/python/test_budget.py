"""max_overhead. Saves and steps are made slow by sleeping, and only lower bounds are asserted."""

import logging
import signal
import time

import numpy as np
import pytest
import torch
from helpers import restored, run_ranks, steps_of

import shardkeep as sk

COST = 0.02


class Slow:
    """Each save of it takes `seconds`, and is counted."""

    def __init__(self, seconds=COST):
        self.seconds, self.saves = seconds, 0

    def state_dict(self):
        self.saves += 1
        time.sleep(self.seconds)
        return {}

    def load_state_dict(self, _):
        pass


def loop(ckpt, steps, slow, pace=0.0, persists=()):
    """Returns the steps that were saved, each with the time at which its save began."""
    saved = {}
    for step in steps:
        time.sleep(pace)
        start = time.monotonic()
        handle = ckpt.save(step, {"w": np.full(3, step), "slow": slow}, step in persists)
        assert handle.step == step
        if handle.skipped:
            assert (handle.nbytes, handle.done(), handle.wait()) == (0, True, None)
        else:
            saved[step] = start
    return saved


def test_saves_are_as_far_apart_as_the_budget_needs(path, caplog):
    caplog.set_level(logging.INFO, "shardkeep")
    slow = Slow()
    with sk.Checkpointer(path, max_overhead=0.1) as ckpt:
        saved, step = {}, 0
        while len(saved) < 4:
            saved |= loop(ckpt, [step := step + 1], slow, 0.002)
    assert list(saved)[:2] == [1, 2] and slow.saves == 4
    assert min(np.diff(list(saved.values())[1:])) >= COST / 0.1
    assert "within 10% of the time, the interval between snapshots is about" in caplog.text
    assert sk.open(path)["w"][0] == step


def test_a_slow_first_save_does_not_set_the_interval(path):
    with sk.Checkpointer(path, max_overhead=0.5) as ckpt:
        ckpt.restore({"w": np.zeros(3, int), "slow": Slow(0)})
        loop(ckpt, [1], Slow(1))
        assert list(loop(ckpt, range(2, 5), Slow(0), 0.3)) == [2, 3, 4]


def test_cheap_saves_are_all_made(path):
    with sk.Checkpointer(path, max_overhead=0.9) as ckpt:
        ckpt.restore({"w": np.zeros(3, int), "slow": Slow(0)})
        assert list(loop(ckpt, range(1, 4), Slow(0), 0.3)) == [1, 2, 3]


@pytest.mark.parametrize("ranks", [2, 3])
def test_all_ranks_skip_alike_and_mostly_without_a_collective(path, ranks):
    def work(rank):
        with sk.Checkpointer(path, max_overhead=0.1) as ckpt:
            group, sums = ckpt._ranks, []
            real = group.sum
            group.sum = lambda *given: (sums.append(1), real(*given))
            saved, step = {}, 0
            while len(saved) < 4:  # The ranks differ in their costs and in their pace.
                slow = Slow(3 * COST * (rank == 1))
                saved |= loop(ckpt, [step := step + 1], slow, 0.0005 * (1 + rank))
            return saved, len(sums)

    results = run_ranks(ranks, work)
    saved, sums = results[1]
    assert all(list(other) == list(saved) for other, _ in results)
    assert min(np.diff(list(saved.values())[1:])) >= 3 * COST / 0.1
    assert sums < max(saved) / 3
    assert steps_of(path) == [max(saved)]


def test_snapshots_go_on_when_steps_become_slower(path):
    def work(_):
        with sk.Checkpointer(path, max_overhead=0.1) as ckpt:
            loop(ckpt, range(1, 2000), Slow(0.01))
            return list(loop(ckpt, range(2000, 2034), Slow(0.01), 0.1))

    first, second = run_ranks(2, work)
    assert first and first == second


def test_waiting_for_a_late_rank_is_no_cost_of_the_save(path):
    def work(rank):
        with sk.Checkpointer(path, max_overhead=0.5) as ckpt:
            ckpt.restore({"w": np.zeros(3, int), "slow": Slow(0)})
            return list(loop(ckpt, range(1, 5), Slow(0), 0.2 + 0.5 * rank))

    assert run_ranks(2, work) == [[1, 2, 3, 4]] * 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_persistent_saves_and_preemption_are_never_skipped(path, ranks):
    def work(rank):
        with sk.Checkpointer(path, max_overhead=1e-6, preempt=True) as ckpt:
            assert list(loop(ckpt, range(1, 50), Slow(), persists=(7, 8, 30))) == [1, 2, 7, 8, 30]
            if rank == ranks - 1:
                signal.raise_signal(signal.SIGTERM)
            with pytest.raises(sk.Preempted, match="step 50 is committed"):
                loop(ckpt, [50], Slow())

    run_ranks(ranks, work)
    assert (steps_of(path), sk.open(path)["w"][0]) == ([7, 8, 30, 50], 50)


def test_a_crash_gives_the_last_save_that_was_made(path):
    def work(_):
        ckpt = sk.Checkpointer(path, max_overhead=1e-6)
        for step in (1, 2, 3):
            ckpt.save(step, {"w": np.full(3, step)}, persist=False)
        signal.raise_signal(signal.SIGKILL)

    run_ranks(1, work, may_die=[0])
    assert restored(path) == (2, 2, "memory")


def test_a_run_that_ends_with_skipped_steps_says_so(path, caplog):
    with sk.Checkpointer(path, max_overhead=1e-6) as ckpt:
        loop(ckpt, range(1, 4), Slow(0), persists=[3])
    assert not caplog.text
    with sk.Checkpointer(path, max_overhead=1e-6, fresh=True) as ckpt:
        loop(ckpt, range(4, 7), Slow(0))
    assert "ends at step 5, since max_overhead has skipped the saves up to step 6" in caplog.text


def test_mistakes_are_not_skipped(path):
    def work(rank):
        with sk.Checkpointer(path, max_overhead=1e-6) as ckpt:
            loop(ckpt, [3, 5], Slow(0), persists=[5])
            with pytest.raises(sk.InvalidError, match="step 5"):
                loop(ckpt, [4], Slow(0))
            with pytest.raises(sk.InvalidError, match="rank 1: step must be a whole number"):
                ckpt.save("six" if rank else 6, {})
            with pytest.raises(sk.InvalidError, match=r"rank 1: .*metric"):
                ckpt.save(6, {}, metrics={"loss": "low" if rank else 1})

    run_ranks(2, work)


def test_a_rank_with_a_wrong_step_is_not_left_waiting(path):
    """The other goes on to a collective of training, or compares, and so hears of it."""

    def work(rank):
        raised = []
        with sk.Checkpointer(path, max_overhead=1e-6, timeout=20) as ckpt:
            for step in range(1, 80):
                try:
                    ckpt.save("six" if rank and step % 3 == 0 else step, {"w": 1}, persist=False)
                except sk.InvalidError as error:
                    assert "step must be a whole number" in str(error)
                    raised.append(step)
                torch.distributed.barrier()
            ckpt.save(80, {"w": 1})
        return raised

    heard, wrong = run_ranks(2, work)
    assert wrong == list(range(3, 80, 3)) and set() < set(heard) < set(wrong)
    assert steps_of(path) == [80]


def test_the_first_two_saves_after_a_restore_are_made(path):
    with sk.Checkpointer(path, max_overhead=1e-6) as ckpt:
        assert list(loop(ckpt, range(1, 9), Slow(0), persists=[2, 8])) == [1, 2, 8]
        assert ckpt.restore({"w": np.zeros(3, int), "slow": Slow(0)}, step=2) == 2
        assert list(loop(ckpt, range(3, 9), Slow(0))) == [3, 4]


def test_the_wait_for_an_overlapped_copy_counts(path):
    model, saved = torch.nn.Linear(200, 200), []
    with sk.Checkpointer(path, max_overhead=0.2, overlap=True) as ckpt:
        for step in range(1, 10**6):
            start = time.monotonic()
            if not ckpt.save(step, {"model": model}, persist=False).skipped:
                time.sleep(COST)  # The copy ends only once this thread has gone on.
                ckpt.wait_for_snapshot()
                saved.append(start)
            if len(saved) == 3:
                break
    assert saved[2] - saved[1] >= COST / 0.2 / 2


@pytest.mark.parametrize("share", [0, 1, 5, -0.01, float("nan"), "1%", True])
def test_a_budget_is_a_share(path, share):
    with pytest.raises(sk.InvalidError, match=r"max_overhead must be .* 0\.01 for 1%"):
        sk.Checkpointer(path, max_overhead=share)

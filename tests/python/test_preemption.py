"""A signal to any rank: all save one step, and stop."""

import os
import signal
import subprocess
import threading

import pytest
import torch
from helpers import names_in, python, restored, run_ranks, state_at, steps_of

import shardkeep as sk


@pytest.mark.parametrize("every", [1, 100])
def test_all_ranks_save_the_same_step_and_stop(path, every):
    def work(rank):
        with (
            pytest.raises(sk.Preempted) as stop,
            sk.Checkpointer(path, preempt=[signal.SIGUSR1, signal.SIGTERM]) as ckpt,
        ):
            for step in range(1, 50):
                if (rank, step) == (2, 7):
                    signal.raise_signal(signal.SIGUSR1)
                if step % every == 0 or ckpt.preempted():
                    ckpt.save(step, state_at(step), persist=False, skip_if_busy=True)
        return stop.value.step, stop.value.code, steps_of(path), signal.getsignal(signal.SIGUSR1)

    assert run_ranks(3, work) == [(7, 128 + signal.SIGUSR1, [7], signal.SIG_DFL)] * 3
    assert restored(path) == (7, 7, "storage")


def test_sigterm_ends_the_program_quietly_after_the_save(path):
    code = """if True:
        import os, signal, sys, shardkeep as sk
        with sk.Checkpointer(sys.argv[1], preempt=True) as ckpt:
            os.kill(os.getpid(), signal.SIGTERM)
            os.kill(os.getpid(), signal.SIGTERM)
            ckpt.save(4, {"a": 1}, persist=False)
        print("training is finished")"""
    assert python(code, path, status=143) == "stopped by SIGTERM; step 4 is committed\n"
    assert names_in(path) == ["step-000000004"]


def test_a_signal_after_the_last_save_takes_effect_at_the_close(path):
    got = []
    previous = signal.signal(signal.SIGUSR2, lambda *_: got.append(steps_of(path)))
    try:
        with sk.Checkpointer(path, preempt=signal.SIGUSR2) as ckpt:
            ckpt.save(1, state_at(1), persist=False)
            signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, previous)
    assert got == [[1]]


def test_a_forked_worker_can_still_be_terminated(path):
    with sk.Checkpointer(path, preempt=True) as ckpt:
        if (worker := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == -signal.SIGTERM
        assert not ckpt.preempted()


def test_no_handler_is_set_unasked_and_mistakes_are_named(path):
    with sk.Checkpointer(path):
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    for preempt in ("SIGTERM", 999, signal.SIGKILL, [None]):
        with pytest.raises(sk.Error, match="preempt"):
            sk.Checkpointer(path, preempt=preempt)
    errors = []

    def create():
        with pytest.raises(sk.Error, match="main thread") as error:
            sk.Checkpointer(path, preempt=True)
        errors.append(error)

    thread = threading.Thread(target=create)
    thread.start()
    thread.join()
    assert errors


def test_a_step_that_was_just_committed_is_not_saved_again(path):
    with pytest.raises(sk.Preempted), sk.Checkpointer(path, preempt=True) as ckpt:
        ckpt.save(1, state_at(1))
        signal.raise_signal(signal.SIGTERM)
        ckpt.save(1, state_at(1))
    assert names_in(path) == ["step-000000001"]


def test_every_checkpointer_hears_it_also_one_made_after_an_exception(path, tmp_path):
    with pytest.raises(KeyError), sk.Checkpointer(path, preempt=True) as one:
        with (
            pytest.raises(sk.Preempted),
            sk.Checkpointer(tmp_path / "other", preempt=True) as other,
        ):
            signal.raise_signal(signal.SIGTERM)
            other.save(1, state_at(1))
        assert one.preempted()
        raise KeyError
    with pytest.raises(sk.Preempted), sk.Checkpointer(path, preempt=True) as ckpt:
        ckpt.save(1, state_at(1))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(("number", "shield"), [(signal.SIGUSR1, False), (signal.SIGTERM, True)])
def test_a_signal_to_the_whole_group_with_data_loader_workers(path, number, shield):
    def work(_):
        os.setsid()
        ignore = (lambda _: signal.signal(signal.SIGTERM, signal.SIG_IGN)) if shield else None
        with pytest.raises(sk.Preempted), sk.Checkpointer(path, preempt=number) as ckpt:
            loader = torch.utils.data.DataLoader(range(20), num_workers=1, worker_init_fn=ignore)
            for step, _ in enumerate(loader):
                if step == 5:
                    subprocess.run(
                        ["sh", "-c", f"kill -{number:d} -{os.getpid()}"],
                        start_new_session=True,
                        check=True,
                    )
                if step == 15:
                    ckpt.save(step, state_at(step), persist=False)

    run_ranks(1, work)
    assert steps_of(path) == [15]

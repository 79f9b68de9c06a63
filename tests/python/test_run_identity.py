"""A job writes only into the run that it opened, and storage that fails is not taken for empty."""

import errno
import os
import shutil

import pytest
import storage_faults
from helpers import (
    PROGRAM,
    cli,
    eventually,
    node_of,
    python,
    restored,
    run_ranks,
    state_at,
    steps_of,
)

import shardkeep as sk


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("left", ["nothing", "an empty folder"])
def test_saves_fail_while_the_folder_is_away_and_the_snapshot_stays(tmp_path, ranks, left):
    parent, away = tmp_path / "runs", tmp_path / "away"
    run = parent / "run"

    def work(rank):
        ckpt = sk.Checkpointer(run)
        ckpt.save(1, state_at(1))
        ckpt.wait()
        ckpt.preempted()
        if rank == 0:
            parent.rename(away)
            if left != "nothing":
                run.mkdir(parents=True)
        ckpt.preempted()
        for step in (2, 3):
            with pytest.raises(sk.Error, match=rf"step {step} was not saved.*deleted or moved"):
                ckpt.save(step, state_at(step)).wait()
        with pytest.raises(sk.Error, match="deleted or moved"):
            ckpt.restore(state_at(0))
        ckpt.close()

    run_ranks(ranks, work)
    eventually(lambda: all(slot["orphaned"] for slot in node_of(run)["slots"]))
    assert "step 3 is only in memory" in cli("clean", run, status=1)
    assert list(parent.rglob("*")) == ([] if left == "nothing" else [run])
    shutil.rmtree(parent, ignore_errors=True)
    away.rename(parent)
    assert restored(run) == (3, 3, "memory")
    assert steps_of(run) == [1, 3]


def test_a_run_that_is_put_in_its_place_is_left_alone(path, tmp_path):
    with sk.Checkpointer(other := tmp_path / "other") as ckpt:
        ckpt.save(1, state_at(7))
    with (
        pytest.raises(sk.Error, match="step 5 was not saved"),
        sk.Checkpointer(path, keep=1) as ckpt,
    ):
        ckpt.save(4, state_at(4)).wait()
        ckpt.wait()
        path.rename(tmp_path / "moved")
        other.rename(path)
        ckpt.save(5, state_at(5), persist=False)
    assert (restored(path), steps_of(path)) == ((1, 7, "storage"), [1])


UNMOUNTING = """
import os, subprocess, sys, time, numpy as np, pytest, shardkeep as sk
os.chdir(sys.argv[1])
run, program, state = sys.argv[2], sys.argv[3], {"w": np.zeros(3)}
def shell(command): return subprocess.run(command, shell=True).returncode
assert shell("mkdir server mnt && mount --bind server mnt") == 0
unused = sk.Checkpointer("mnt/other/run")
with pytest.raises(sk.Error, match="no longer mounted"), sk.Checkpointer(run, linger=0) as ckpt:
    ckpt.save(1, state).wait()
    assert shell("umount -l mnt") == 0
    state["w"] += 2
    ckpt.save(2, state)
for restarted in (sk.Checkpointer(run), unused):
    for call in (restarted.restore, lambda state: restarted.save(9, state)):
        with pytest.raises(sk.Error, match="no longer mounted"):
            call(state)
    restarted.close()
assert shell(f"{program} clean {run}") == 1
assert os.listdir("mnt") == []
assert shell("mount --bind server mnt") == 0
state["w"] *= 0
with sk.Checkpointer(run) as ckpt:
    assert (ckpt.restore(state), state["w"][0]) == (2, 2)
"""


@pytest.mark.heavy
@pytest.mark.parametrize("run", ["mnt", "mnt/runs/gpt2"])
def test_storage_that_is_unmounted_is_never_a_new_run(tmp_path, run):
    python(UNMOUNTING, tmp_path, run, PROGRAM, prefix=["unshare", "--mount"])
    assert steps_of(tmp_path / run.replace("mnt", "server")) == [1, 2]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    library = storage_faults.build(tmp_path_factory.mktemp("faults"))
    start = """if True:
        import os, signal, sys, numpy as np, pytest, shardkeep as sk, storage_faults
        root, code = sys.argv[1], int(sys.argv[2])
        run, state = root + "/run", {"w": np.full(3, 0)}
        storage_faults.expose(root)
    """
    env = {"LD_PRELOAD": library, "PYTHONPATH": os.path.dirname(__file__)}
    return lambda code, *args, **how: python(start.rstrip() + code, *args, env=env, **how)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("code", storage_faults.ERRORS, ids=errno.errorcode.get)
def test_a_job_waits_for_storage_that_comes_back_and_fails_if_it_does_not(faulty, tmp_path, code):
    job = """
        with sk.Checkpointer(run, keep=1) as ckpt:
            ckpt.save(1, {"w": np.full(3, 1)})
        storage_faults.fail(root, code, 0.2)
        assert sk.load(run, state).step == 1
        with sk.Checkpointer(run, keep=1) as ckpt:
            storage_faults.fail(root, code, 0.2)
            assert ckpt.restore(state) == 1
            storage_faults.fail(root, code, 0.2)
            ckpt.save(2, {"w": np.full(3, 2)}).wait()
        with sk.Checkpointer(run, timeout=0.4) as ckpt:
            storage_faults.fail(root, code, 1000)
            with pytest.raises(sk.Error, match=os.strerror(code)):
                ckpt.restore(state)
            storage_faults.fail(root, code, 0)
            assert ckpt.restore(state) == 2"""
    faulty(job, tmp_path, code)
    assert storage_faults.injected(tmp_path) > 20
    assert restored(tmp_path / "run") == (2, 2, "storage")


def test_a_long_wait_for_storage_is_told_of_and_can_be_interrupted(faulty, tmp_path):
    job = """
        import logging
        class Interrupt(logging.StreamHandler):
            def flush(self):
                signal.setitimer(signal.ITIMER_REAL, 0.1)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        logging.getLogger("shardkeep").addHandler(handler := Interrupt())
        with sk.Checkpointer(run) as ckpt:
            storage_faults.fail(root, code, 1000)
            with pytest.raises(KeyboardInterrupt):
                ckpt.restore(state)
            handler.flush = lambda: None
            storage_faults.fail(root, code, 0)"""
    assert "Permission denied; trying again for up to 300 s" in faulty(job, tmp_path, errno.EACCES)


def test_a_crash_during_an_outage_loses_nothing_however_short_the_linger(faulty, tmp_path):
    job = """
        ckpt = sk.Checkpointer(run, linger=0)
        for step in (1, 2):
            ckpt.save(step, {"w": np.full(3, step)}, persist=step == 1).wait()
        storage_faults.fail(root, code, 1000)
        signal.raise_signal(signal.SIGKILL)"""
    faulty(job, tmp_path, errno.ESTALE, status=-9)
    run = tmp_path / "run"
    eventually(lambda: "failed" in [slot["state"] for slot in node_of(run)["slots"]])
    assert "Stale file handle" in cli("clean", run, status=1)
    storage_faults.fail(tmp_path, 0, 0)
    assert restored(run) == (2, 2, "memory")

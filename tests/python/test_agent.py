"""The agent as a real process, and the program's commands for it."""

import contextlib
import logging
import os
import re
import resource
import shutil
import signal
import stat
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import soak
import torch.distributed as dist
from helpers import (
    PROGRAM,
    agent_of,
    cli,
    cli_json,
    crash,
    eventually,
    is_running,
    names_in,
    node_of,
    python,
    restored,
    run_ranks,
    state_at,
    steps_of,
)

import shardkeep as sk


@contextlib.contextmanager
def unable_to_write(agent):
    """Each write that would make a file larger than 1 KiB is cut short, and then fails."""
    resource.prlimit(agent, resource.RLIMIT_FSIZE, (1024, resource.RLIM_INFINITY))
    yield
    with contextlib.suppress(ProcessLookupError):
        resource.prlimit(agent, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


@contextlib.contextmanager
def by_hand(path):
    agent = subprocess.Popen([PROGRAM, "agent", path], stderr=subprocess.PIPE, text=True)
    try:
        assert re.search("serving|standing by", agent.stderr.readline())
        yield agent
    finally:
        agent.terminate()
        agent.wait(60)


def test_it_outlives_the_killing_of_the_trainers_group_and_holds_none_of_its_pipes(path):
    code = """if True:
        import os, signal, sys, numpy as np, shardkeep as sk
        os.setsid()
        os.set_inheritable(os.dup(1), True)
        ckpt = sk.Checkpointer(sys.argv[1])
        for step in (1, 2, 3):
            ckpt.save(step, {"w": np.full(3, step)}, persist=False)
        os.killpg(0, signal.SIGKILL)"""
    python(code, path, status=-signal.SIGKILL)
    eventually(lambda: steps_of(path) == [3])
    assert cli_json("inspect", path)["steps"][0]["rescued"]
    assert restored(path) == (3, 3, "memory")


def test_a_worker_that_outlives_its_trainer_keeps_nothing_of_the_run(path, tmp_path):
    def work(_):
        ckpt = sk.Checkpointer(path)
        ckpt.save(1, state_at(1), persist=False)
        if (worker := os.fork()) == 0:
            time.sleep(100)
            os._exit(0)
        (tmp_path / "worker").write_text(str(worker))
        os.kill(os.getpid(), signal.SIGKILL)

    run_ranks(1, work, may_die=[0])
    try:
        eventually(lambda: steps_of(path) == [1])
        assert restored(path) == (1, 1, "memory")
    finally:
        os.kill(int((tmp_path / "worker").read_text()), signal.SIGKILL)


def test_there_is_one_for_all_ranks_and_a_clean_close_leaves_nothing(path):
    def work(rank):
        with sk.Checkpointer(path) as ckpt:
            ckpt.save(1, {"w": sk.PerRank(np.full(3, rank))}).wait()
            ckpt.save(2, {"w": sk.PerRank(np.full(3, rank))}, persist=False)
            dist.barrier()
            node, text = node_of(path), cli("status", path)
            files = [Path(node["path"]), *Path(node["path"]).iterdir()]
            return node, text, {stat.S_IMODE(file.lstat().st_mode) for file in files}

    results = run_ranks(3, work)
    node, text, modes = results[0]
    assert {result[0]["agent_pid"] for result in results} == {node["agent_pid"]}
    assert modes == {0o700, 0o600}
    assert (node["memory_step"], node["committed_step"], node["lag_steps"]) == (2, 1, 1)
    assert [(s["rank"], s["step"], s["state"], s["orphaned"]) for s in node["slots"]] == [
        (rank, *slot, False) for rank in range(3) for slot in ((1, "committed"), (2, "in memory"))
    ]
    assert re.search(rf"agent +process {node['agent_pid']}\n(?s:.*)lag +1 step\n", text)
    eventually(lambda: not is_running(node["agent_pid"]) and not Path(node["path"]).exists())
    assert names_in(path) == ["step-000000001", "step-000000002"]
    assert "has nothing of" in cli("status", path)


def test_a_killed_one_is_replaced_unasked_and_loses_nothing(path):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        agent = agent_of(path)
        os.kill(agent, signal.SIGSTOP)
        handles = [ckpt.save(step, state_at(step)) for step in (2, 3)]
        assert node_of(path)["lag_seconds"] > 0
        os.kill(agent, signal.SIGKILL)
        eventually(lambda: steps_of(path) == [1, 2, 3])
    assert all(handle.commit_seconds for handle in handles)


@pytest.mark.parametrize("persist", [True, False])
def test_a_frozen_one_is_replaced_and_loses_nothing(path, persist):
    with pytest.raises(KeyError), sk.Checkpointer(path, timeout=4) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        os.kill(agent := agent_of(path), signal.SIGSTOP)
        ckpt.save(2, state_at(2), persist).wait()
        eventually(lambda: agent_of(path) not in (None, agent))
        raise KeyError
    eventually(lambda: steps_of(path) == [1, 2])
    assert not is_running(agent)
    assert f"the agent (process {agent}) has stopped answering" in cli("log", path)


def test_a_frozen_one_does_not_hold_up_the_next_job(path):
    crash(path, [1])
    os.kill(agent_of(path), signal.SIGSTOP)
    with sk.Checkpointer(path, timeout=4) as ckpt:
        assert ckpt.restore(state_at(0)) == 1
        ckpt.save(2, state_at(2))
    assert restored(path) == (2, 2, "storage")


def test_a_failed_save_stays_in_memory_after_close(path):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        resource.prlimit(agent := agent_of(path), resource.RLIMIT_FSIZE, (1024, 1024))
        with pytest.raises(sk.Error, match="step 2 was not saved"):
            ckpt.save(2, state_at(2)).wait()
    os.kill(agent, signal.SIGKILL)
    assert restored(path) == (2, 2, "memory")


def test_a_save_waits_for_a_slot_or_is_skipped_and_says_so(path, caplog):
    caplog.set_level(logging.INFO)
    with sk.Checkpointer(path, slots=2) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        os.kill(agent := agent_of(path), signal.SIGSTOP)
        with subprocess.Popen(
            ["sh", "-c", f"read line; sleep 0.5; kill -CONT {agent}"], stdin=subprocess.PIPE
        ) as thaw:
            ckpt.save(2, state_at(2))
            ckpt.save(3, state_at(3), persist=False)
            skipped = ckpt.save(4, state_at(4), persist=False, skip_if_busy=True)
            thaw.stdin.close()
            waited = ckpt.save(5, state_at(5), persist=False)
    assert (skipped.skipped, skipped.done(), waited.skipped) == (True, True, False)
    assert waited.stall_seconds > waited.wait_seconds > 0
    assert re.search(r"step 4: skipped(?s:.*)step 5: copied .* waiting for a slot", caplog.text)
    assert steps_of(path) == [1, 2, 5]


def test_sigterm_persists_the_newest_step_of_a_live_job_which_goes_on(path):
    with sk.Checkpointer(path) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state_at(step), persist=False)
        os.kill(agent := agent_of(path), signal.SIGTERM)
        eventually(lambda: not is_running(agent))
        assert steps_of(path) == [2]
        ckpt.save(3, state_at(3))
    assert steps_of(path) == [2, 3]


def test_one_started_by_hand_serves_job_after_job(path):
    with by_hand(path) as agent:
        for step in (1, 2):
            with sk.Checkpointer(path, fresh=True) as ckpt:
                ckpt.save(step, state_at(step))
                assert agent_of(path) == agent.pid
        # As a trainer leaves it that dies while it reserves a slot.
        (unfinished := Path(node_of(path)["path"], "slot-0-0.new")).write_bytes(bytes(9))
        eventually(lambda: not unfinished.exists())
        crash(path, [3])
    assert (agent.returncode, steps_of(path), node_of(path)) == (0, [1, 2, 3], None)


def test_one_started_by_hand_stands_by_and_takes_over(path):
    crash(path, [1])
    first = agent_of(path)
    with by_hand(path) as agent:
        assert agent_of(path) == first
        os.kill(first, signal.SIGKILL)
        eventually(lambda: agent_of(path) == agent.pid)
    assert (steps_of(path), node_of(path)) == ([1], None)


def test_slots_linger_for_the_set_time_and_go_only_once_persisted(path):
    crash(path, [1], linger=0.2)
    eventually(lambda: node_of(path) is None)
    assert steps_of(path) == [1]

    with by_hand(path) as agent, unable_to_write(agent.pid):
        crash(path, [2], linger=0)
        assert re.search(
            r"step 2 is only in memory.*File too large",
            "".join(agent.stderr.readline() for _ in range(2)),
        )
        assert re.search(r"kept\n.*File too large", cli("clean", path, status=1))
        agent.terminate()
        assert (agent.wait(60), steps_of(path)) == (1, [1])
    node = node_of(path)
    assert (node["agent_pid"], node["slots"][0]["state"], node["lag_steps"]) == (None, "failed", 1)

    assert re.search(r"kept\n.*only in memory", cli("clean", path, "--dry-run", status=1))
    assert "step 2 would be lost" in cli("clean", path / "step-000000001", "--dry-run", "--force")
    assert node_of(path)["slots"] == node["slots"]
    assert cli_json("clean", path)["runs"][0]["result"] == "freed"
    assert (node_of(path), restored(path)) == (None, (2, 2, "storage"))


def test_clean_spares_a_live_job_and_loses_a_step_only_by_force(path):
    with pytest.raises(KeyError), sk.Checkpointer(path) as ckpt:
        ckpt.save(1, state_at(1), persist=False)
        assert "in use" in cli("clean", path, "--force")
        resource.prlimit(agent_of(path), resource.RLIMIT_FSIZE, (1024, 1024))
        raise KeyError
    assert re.search(r"freed\n.*step 1 is lost", cli("clean", path, "--force"))
    assert steps_of(path) == []
    eventually(lambda: node_of(path) is None)


def test_a_failed_write_is_raised_and_the_last_step_stays(path):
    with sk.Checkpointer(path, keep=1) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        with unable_to_write(agent_of(path)):
            eventually(ckpt.save(2, state_at(2)).done)
            with pytest.raises(sk.Error, match=r"step 2 was not saved.*File too large"):
                ckpt.save(3, state_at(3))
            with pytest.raises(sk.Error, match="step 3 was not saved"):
                ckpt.save(3, state_at(3)).wait()
        assert names_in(path) == ["generation.json", "step-000000001"]
        assert cli_json("verify", path)["whole"]
        ckpt.save(3, state_at(3))
    assert steps_of(path) == [3]


@pytest.mark.parametrize("what", ["the folder", "the slots"])
def test_a_job_goes_on_when_its_shared_memory_is_removed_under_it(path, what):
    """As systemd does when the user logs out."""
    with pytest.raises(KeyError), sk.Checkpointer(path) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        node = Path(node_of(path)["path"])
        for slot in node.glob("slot-*"):
            slot.unlink()
        if what == "the folder":
            shutil.rmtree(node)
        ckpt.save(2, state_at(2))
        ckpt.save(3, state_at(3), persist=False)
        raise KeyError
    eventually(lambda: steps_of(path) == [1, 2, 3])


@pytest.mark.parametrize("obstacle", ["an open folder", "a link", "no program"])
def test_without_a_safe_place_or_an_agent_saves_still_work(
    path, tmp_path, caplog, monkeypatch, obstacle
):
    memory = tmp_path / "memory"
    memory.mkdir()
    with sk.Checkpointer(path, shared_memory=memory) as ckpt:
        ckpt.save(1, state_at(1))
        (node,) = memory.iterdir()
    eventually(lambda: not node.exists())
    (elsewhere := tmp_path / "elsewhere").mkdir(0o700)
    if obstacle == "an open folder":
        node.mkdir()
        node.chmod(0o755)
    elif obstacle == "a link":
        node.symlink_to(elsewhere)
    else:
        monkeypatch.setattr(sk._storage.program, "PROGRAM", tmp_path / "gone")
    with sk.Checkpointer(path, shared_memory=memory) as ckpt:
        assert ckpt.restore(state_at(0)) == 1
        for step in (2, 3):
            ckpt.save(step, state_at(step))
        assert [*memory.glob("*/*"), *elsewhere.iterdir()] == []
    (warning,) = caplog.messages
    assert re.search(
        r"(open to others|cannot open the folder|cannot run).*Saves still work", warning
    )
    assert steps_of(path) == [1, 2, 3]


def test_one_run_of_the_soak():
    assert soak.soak(kills=1, seed=1)["restores"]


@pytest.mark.slow
def test_a_short_soak():
    tally = soak.soak(kills=80, seed=0)
    assert all(tally[what] for what in (*soak.VICTIMS, "restores from memory alone"))

"""A run's life in one process: snapshots, commits and resources."""

import gc
import logging
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    agent_of,
    cli_json,
    data_files,
    node_of,
    python,
    restored,
    run_ranks,
    save_steps,
    steps_of,
)

import shardkeep as sk


def test_a_new_run_restores_nothing_and_creates_nothing(path):
    assert restored(path)[:2] == (None, -1)
    assert not path.exists()


def test_the_newest_step_is_the_highest_number(path):
    save_steps(path, [0, 9, 10, 999_999_999, np.int64(1_000_000_000)])
    assert restored(path)[:2] == (1_000_000_000, 1_000_000_000)
    assert sk.open(path / "step-000000009").step == 9


def test_a_checkpoint_holds_the_moment_of_its_save(path):
    state = {"w": torch.zeros(1 << 18), "view": np.zeros((300, 300)).T, "log": [], "n": {"a": 0}}
    with sk.Checkpointer(path) as ckpt:
        for step in range(1, 101):
            state["w"].fill_(step), state["view"].fill(step), state["log"].append(step)
            state["n"]["a"] = step
            ckpt.save(step, state)
            state["w"].fill_(-1), state["view"].fill(-1), state["n"].update(a=-1)
    for step in range(1, 101):
        opened = sk.open(path / f"step-{step:09}")
        assert all((tensor[...] == step).all() for tensor in opened.values())
        assert opened.plain_values() == {"log": list(range(1, step + 1)), "n/a": step}


def test_the_state_may_change_its_keys_shapes_and_storages(path):
    shared = np.arange(6.0)
    states = [
        {"a": np.ones(3)},
        {"a": np.arange(3.0)},
        {"a": np.arange(6.0)[::2]},
        {"a": np.ones(5_000_000), "b": np.ones(2, np.int8)},
        {"b": np.ones((2, 2), np.float16)},
        {"x": shared, "y": shared},
        {"x": shared, "y": shared + 1},
    ]
    with sk.Checkpointer(path) as ckpt:
        for step, state in enumerate(states):
            ckpt.save(step, state)
    for step, state in enumerate(states):
        assert repr({k: v[...] for k, v in sk.open(path / f"step-{step:09}").items()}) == repr(
            state
        )


def test_the_handle_and_the_log_have_the_figures(path, caplog):
    caplog.set_level(logging.INFO)
    with sk.Checkpointer(path) as ckpt:
        handle = ckpt.save(7, {"w": np.ones(1000)})
        handle.wait()
        assert steps_of(path) == [7]
    assert (handle.step, handle.done(), handle.nbytes) == (7, True, 4096 + 8000)
    assert handle.commit_seconds > handle.persist_seconds > 0 == handle.wait_seconds
    assert handle.stall_seconds > handle.snapshot_seconds > 0
    assert handle.bytes_per_second == handle.nbytes / handle.persist_seconds
    transfer = r"11.8 KiB in [\d.]+ s \([\d.]+ \w+/s\)"
    copied, persisted = caplog.messages
    assert re.match(rf"step 7: copied {transfer}; training was blocked for [\d.]+ s", copied)
    assert re.match(rf"step 7: persisted {transfer}; committed [\d.]+ s after", persisted)


def test_memory_only_saves_reach_storage_only_at_a_clean_close(path):
    with sk.Checkpointer(path) as ckpt:
        for step in range(1, 8):
            ckpt.save(step, {"w": np.full(3, step)}, persist=step % 5 == 0).wait()
        assert steps_of(path) == [5]
    assert restored(path)[:2] == (7, 7)


def test_restore_sees_this_checkpointers_own_saves(path):
    state = {"w": np.full(3, 4)}
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(4, state, persist=False)
        state["w"].fill(0)
        assert (ckpt.restore(state), state["w"][0]) == (4, 4)


def test_a_program_that_never_closes_still_gets_its_save(path):
    code = """if True:
        import sys, numpy as np, shardkeep as sk
        ckpt = sk.Checkpointer(sys.argv[1])
        ckpt.save(1, {"w": np.ones(20_000_000)})"""
    assert python(code, path) == ""
    assert steps_of(path) == [1]


def test_steps_must_rise_unless_one_is_overwritten(path):
    save_steps(path, [10, 20], keep=2)
    with sk.Checkpointer(path, keep=2, fresh=True) as ckpt:
        with pytest.raises(sk.Error, match=r"behind step 20.*restore\(\)"):
            ckpt.save(1, {"w": np.zeros(3, int)})
        with pytest.raises(sk.Error, match="overwrite=True"):
            ckpt.save(20, {"w": np.zeros(3, int)})
        ckpt.save(20, {"w": np.full(3, 21)}, overwrite=True)
    assert (steps_of(path), restored(path)[:2], len(data_files(path))) == ([10, 20], (20, 21), 2)


def test_a_half_written_step_is_passed_over_and_can_be_saved_again(path, caplog):
    save_steps(path, [1, 2])
    (path / "step-000000002/manifest.json").unlink()
    assert restored(path)[:2] == (1, 1)
    assert "step-000000002" in caplog.text
    assert [s["state"] for s in cli_json("inspect", path)["steps"]] == ["committed", "incomplete"]
    save_steps(path, [2])
    assert (restored(path)[:2], len(data_files(path))) == ((2, 2), 2)


def test_mistakes_are_named(path, tmp_path):
    for options in (
        {"keep": 0},
        {"keep": 1.5},
        {"timeout": 0},
        {"threads": 0},
        {"slots": 0},
        {"linger": -1},
        {"keep_every": 0},
    ):
        with pytest.raises(sk.Error, match=next(iter(options))):
            sk.Checkpointer(path, **options)
    save_steps(path, [1])
    with pytest.raises(sk.Error, match="one checkpoint, not a run"):
        sk.Checkpointer(path / "step-000000001")
    with pytest.raises(sk.Error, match="is a file"):
        sk.Checkpointer(path / "step-000000001/manifest.json")
    with pytest.raises(sk.Error, match="folder of a run"):
        sk.save(path, {"w": 1})
    with sk.Checkpointer(path) as ckpt:
        for step in (-1, 2.0, "2", None):
            with pytest.raises(sk.Error, match="step must be a whole number"):
                ckpt.save(step, {})
    with pytest.raises(sk.Error, match="closed"):
        ckpt.save(2, {})
    (path / "step-000000001").rename(path / "step-000000005")
    with pytest.raises(sk.Error, match="holds step 1"):
        restored(path)


def test_one_of_several_processes_must_join_them_or_say_that_it_is_alone(path, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(sk.Error, match="init_process_group"):
        sk.save(path, {"a": 1})
    sk.save(path, {"a": 1}, local=True)


def test_without_shared_memory_there_is_one_warning(path, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        save_steps(path, [1, 2, 3], shared_memory=tmp_path / "none")
    assert len(caplog.records) == 1
    assert "need about" in caplog.text
    assert restored(path)[:2] == (3, 3)


def usage(process):
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    status = dict(line.split(":") for line in lines)
    figures = {key: int(status[key].split()[0]) for key in ("RssAnon", "RssShmem", "Threads")}
    return figures | {"files": len(os.listdir(f"/proc/{process}/fd"))}


def test_nothing_grows_over_200_saves_and_close_frees_the_slots(path):
    def work(_):
        state = {f"w{i}": np.ones(2000) for i in range(300)} | {"rng": sk.RNG()}
        at_first, samples = usage("self"), []
        with sk.Checkpointer(path, keep=2) as ckpt:
            for step in range(220):
                ckpt.save(step, state)
                ckpt.wait()
                if step in (19, 219):
                    slots = [slot["bytes"] for slot in node_of(path)["slots"]]
                    samples.append((usage("self"), usage(agent_of(path)), slots))
        return at_first, *samples, usage("self")

    ((at_first, early, late, closed),) = run_ranks(1, work)
    for before, after in zip(early[:2], late[:2], strict=True):  # The trainer, and its agent.
        assert after["RssAnon"] - before["RssAnon"] < 2048
        assert after["RssShmem"] - before["RssShmem"] < 256
        assert all(after[key] <= before[key] + 2 for key in ("files", "Threads"))
    assert late[2] == early[2]
    assert late[0]["RssShmem"] > 9000 + at_first["RssShmem"] == 9000 + closed["RssShmem"]
    assert closed["files"] == at_first["files"]
    assert steps_of(path) == [218, 219]


def test_another_thread_runs_while_bytes_move(path):
    """It sees a load half done, which it could not if the load held the GIL."""
    sk.save(path, {"w": np.ones(1 << 25, np.float32)})
    array, seen, stop = np.zeros(1 << 25, np.float32), set(), threading.Event()

    def watch():
        while not stop.is_set():
            seen.add(sum(array[:: 1 << 22].tolist()))

    watcher = threading.Thread(target=watch)
    watcher.start()
    for _ in range(20):
        if seen - {0, 8}:
            break
        array[:: 1 << 22] = memoryview(bytes(8))  # In one step, for the watcher.
        sk.load(path, {"w": array})
    stop.set()
    watcher.join()
    assert seen - {0, 8}


def test_a_forked_child_cannot_use_or_harm_the_checkpointer(path):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"w": np.ones(3)})

        def child(_):
            with pytest.raises(sk.Error, match="forked"):
                ckpt.save(2, {})

        run_ranks(1, child)
        ckpt.save(2, {"w": np.ones(3)})
    assert steps_of(path) == [1, 2]


def test_a_run_that_has_lost_its_manifests_is_no_new_run_and_is_not_cleaned_away(path):
    save_steps(path, [10, 20])
    for manifest in path.glob("*/manifest.json"):
        manifest.unlink()
    with pytest.raises(sk.Error, match="have lost their manifest"):
        restored(path)
    save_steps(path, [25])
    assert len(data_files(path)) == 3


def test_overwriting_an_old_step_does_not_drop_a_newer_one_from_memory(path):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"w": np.full(3, 1)})
        ckpt.save(9, {"w": np.full(3, 9)}, persist=False)
        ckpt.save(1, {"w": np.full(3, 2)}, overwrite=True)
    assert restored(path)[:2] == (9, 9)


def test_a_forked_child_may_drop_its_copy_of_a_checkpointer(path):
    """As a data loader's worker does when it collects garbage. It has threads of its own."""
    holder = [sk.Checkpointer(path)]
    holder[0].save(1, {"w": np.ones(3)}).wait()

    def child(_):
        holder.clear()
        return True

    assert run_ranks(1, child, timeout=10) == [True]
    holder[0].close()


@pytest.mark.parametrize("collects", [True, False])
def test_the_garbage_collector_rests_during_a_save_only(path, collects):
    class Probe:
        def state_dict(self):
            assert not gc.isenabled()
            raise ValueError("enough")

        load_state_dict = None

    (gc.enable if collects else gc.disable)()
    try:
        with pytest.raises(sk.Error, match="enough"):
            sk.save(path, {"probe": Probe()})
        assert gc.isenabled() == collects
    finally:
        gc.enable()

"""The run's log, and `shardkeep log`."""

import json
import os
import re
import resource

import pytest
from helpers import (
    agent_of,
    cli,
    cli_json,
    crash,
    data_files,
    events_of,
    eventually,
    flip_bit,
    restored,
    save_steps,
    state_at,
)

import shardkeep as sk


def test_it_tells_what_jobs_agents_and_the_program_have_done(path):
    save_steps(path, [1, 2, 3], keep=2)
    crash(path, [4])
    eventually(lambda: ("rescue", 4) in events_of(path))
    cli("clean", path)
    flip_bit(data_files(path / "step-000000004")[0], 4100)
    assert restored(path)[0] == 3
    cli("prune", path, "--keep", 1)
    assert [event for event in events_of(path) if event[0] != "agent"] == [
        *[("start", None), ("commit", 1), ("commit", 2), ("commit", 3), ("delete", 1)],
        *[("close", None), ("start", None), ("rescue", 4), ("fallback", None), ("fallback", None)],
        *[("start", 3), ("close", None), ("delete", 2)],
    ]
    text = cli("log", path / "step-000000003")
    assert re.search(r"\n\d{4}-\d\d-\d\dT[\d:.]+Z +\S+:\d+ +delete +1 +.*\(keep=2\)\n", text)
    assert "a trainer has ended without closing" in text
    assert "step 4 is damaged" in text


def test_it_has_the_agents_failures(path):
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, state_at(1)).wait()
        resource.prlimit(agent := agent_of(path), resource.RLIMIT_FSIZE, (4000, 4000))
        with pytest.raises(sk.Error):
            ckpt.save(2, state_at(2)).wait()
        last = cli_json("log", path)["events"][-1]
    assert (last["event"], last["step"], last["process"]) == ("failure", 2, agent)
    assert "File too large" in last["message"]


def test_it_is_bounded_and_keeps_the_newest(path):
    save_steps(path, [1])
    log = path / "events.jsonl"
    line = log.read_text().splitlines(keepends=True)[0]
    for step in (2, 3, 4):
        with log.open("a") as file:
            file.write(line * (2**20 // len(line)))
        save_steps(path, [step])
    assert sum(file.stat().st_size for file in path.glob("events*")) < 2**21
    assert [step for kind, step in events_of(path) if kind == "commit"] == [3, 4]


def test_damaged_lines_are_left_out_and_text_stays_text(path):
    save_steps(path, [1])
    log = path / "events.jsonl"
    event = json.loads(log.read_text().splitlines()[0]) | {"message": "a\x1b[2Jb\nc"}
    with log.open("ab") as file:
        file.write(json.dumps(event, separators=(",", ":")).encode())
        file.write(b'\r\n\xff\0\n[]\n{"time":"1"}\n{"time":"20')
    save_steps(path, [2])
    assert [kind for kind, _ in events_of(path)[3:]] == ["start", "start", "commit", "close"]
    assert "\x1b" not in cli("log", path)


def test_a_log_that_cannot_be_written_costs_no_save_and_follows_no_link(path, tmp_path):
    path.mkdir()
    (path / "events.jsonl").symlink_to(tmp_path / "mine")
    save_steps(path, [1])
    assert (restored(path)[0], (tmp_path / "mine").exists()) == (1, False)


def test_a_job_that_saves_nothing_leaves_nothing_and_mistakes_are_named(path, tmp_path):
    assert restored(path)[0] is None
    assert os.listdir(tmp_path) == []
    assert "does not exist" in cli("log", path, status=2)
    assert "not the folder of a run" in cli("log", tmp_path, status=2)
    save_steps(path, [1])
    (path / "events.jsonl").unlink()
    assert "has no log" in cli("log", path)

"""Slots within a real cgroup's limit, and within a real tmpfs that others need too."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from helpers import agent_of, eventually, python, steps_of
from test_heavy import in_namespaces

import shardkeep as sk

pytestmark = pytest.mark.heavy
MIB = 1 << 20


@pytest.fixture
def limited(tmp_path):
    """Gives a command prefix that runs in a new cgroup below this process's own."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    groups = {names: group for _, names, group in lines}
    top, limit = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    folder = Path(f"/sys/fs/cgroup/{top}{groups[top]}", f"shardkeep-test-{os.getpid()}")
    folder.mkdir()

    def prefix(mib):
        (folder / limit).write_text(str(mib * MIB))
        return ["sh", "-ec", f'echo $$ >{folder}/cgroup.procs; exec "$@"', "sh"]

    yield prefix
    eventually(lambda: not (folder / "cgroup.procs").read_text())
    folder.rmdir()


# The state has 200 MiB. Each step needs `activations` more for a moment.
TRAINING = """if True:
    import sys, numpy as np, shardkeep as sk
    run, activations, restores = sys.argv[1], int(sys.argv[2]), sys.argv[3] == "True"
    state = {"w": np.ones(200 << 20, np.uint8)}
    with sk.Checkpointer(run, keep=1) as ckpt:
        if restores:
            ckpt.restore(state)
            ckpt.wait_for_snapshot()
        for step in range(1, 6):
            state["w"] += np.ones(activations << 20, np.uint8).max(initial=1)
            ckpt.save(step, state, persist=step == 2).wait()
    state["w"][:] = 0
    print(sk.load(run, state).step, state["w"].min(), state["w"].max())"""


@pytest.mark.parametrize("restores", [False, True])
@pytest.mark.parametrize(
    ("limit", "activations", "fallback"),
    [
        (800, 0, None),
        (560, 0, "with one slot"),
        (350, 0, "from a file in"),
        (800, 250, "with one slot"),
        (600, 300, "from a file in"),
    ],
)
def test_too_little_memory_gives_one_warning_and_no_kill(
    path, limited, limit, activations, restores, fallback
):
    output = python(TRAINING, path, activations, restores, prefix=limited(limit))
    warning = rf"the job's {limit}.0 MiB of memory .*Saves still work, {fallback}.*more memory.*\n"
    assert re.fullmatch("5 6 6\n" + (warning if fallback else ""), output)
    assert (steps_of(path), list(path.glob(".shardkeep-*"))) == ([5], [])


def test_ranks_that_allocate_at_once_stay_within_the_limit(path, limited):
    code = """if True:
        import sys, numpy as np, shardkeep as sk
        from helpers import run_ranks

        def work(rank):
            shard = sk.Shard(np.ones(100 << 20, np.uint8), (400 << 20,), (rank * 100 << 20,))
            with sk.Checkpointer(sys.argv[1]) as ckpt:
                for step in range(1, 5):
                    shard.local[:] = step
                    ckpt.save(step, {"w": shard}, persist=False)

        run_ranks(4, work)"""
    env = {"PYTHONPATH": str(Path(__file__).parent)}
    assert "Saves still work" in python(code, path, prefix=limited(1300), env=env)
    assert (sk.open(path)["w"][:: 1 << 20] == 4).all()


def test_cached_files_do_not_count_as_taken(path, tmp_path, limited):
    data = tmp_path / "data"
    fill = f"head -c 600M /dev/zero >{data}; sync {data}; cat {data} {data} {data} >/dev/null"
    subprocess.run([*limited(800), "sh", "-ec", fill], check=True)
    assert python(TRAINING, path, 0, False, prefix=limited(800)) == "5 6 6\n"


def test_a_frozen_weight_that_changes_needs_no_room_for_a_second_copy(path, limited):
    code = """if True:
        import sys, torch, shardkeep as sk
        model = torch.nn.Linear(10_000, 10_000).requires_grad_(False)
        with sk.Checkpointer(sys.argv[1], overlap=True) as ckpt:
            for step in range(1, 5):
                model.weight.data[-1, -1] = step
                ckpt.save(step, {"model": model}, persist=False).wait()"""
    assert "with one slot" in python(code, path, prefix=limited(1200))
    assert sk.open(path)["model/weight"][-1, -1] == 4


@pytest.mark.parametrize(("mib", "is_shared"), [(40, True), (60, False)])
def test_a_share_of_dev_shm_is_left_to_others(path, mib, is_shared):
    code = """if True:
        import shutil, sys, numpy as np, shardkeep as sk
        with sk.Checkpointer(sys.argv[1]) as ckpt:
            for step in range(1, 5):
                ckpt.save(step, {"w": np.full(int(sys.argv[2]) << 20, step, np.uint8)})
                assert shutil.disk_usage("/dev/shm").free >= 32 << 20"""
    output = python(code, path, mib, prefix=in_namespaces("mount -t tmpfs -o size=128m x /dev/shm"))
    assert ("left to NCCL and data loaders" not in output) == is_shared
    assert (steps_of(path), agent_of(path)) == ([1, 2, 3, 4], None)

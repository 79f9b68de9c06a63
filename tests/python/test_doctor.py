"""shardkeep doctor, on machines and storage that are fit, and on some that are not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import PROGRAM, cli
from test_heavy import in_namespaces

NO_PYTHON = {"SHARDKEEP_PYTHON": "/none"}


def findings_in(output):
    """By check, the gravest of each."""
    order, found = ["ok", "skipped", "warning", "problem"], json.loads(output)["findings"]
    assert all(one["advice"] for one in found if one["status"] in order[2:])
    found.sort(key=lambda one: order.index(one["status"]))
    return {one["check"]: (one["status"], f"{one['found']}. {one['advice']}") for one in found}


def start(*args, env=NO_PYTHON, prefix=()):
    command = [*prefix, PROGRAM, "doctor", *map(str, args), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | env)


def doctor(*args, status=0, **how):
    with start(*args, **how) as process:
        found = findings_in(process.stdout.read())
    assert process.returncode == status, found
    return found


def test_it_checks_everything_and_leaves_nothing(tmp_path, machines):
    memory = machines.shared_memory(0)
    lines = cli("doctor", tmp_path / "not" / "yet", "--shared-memory", memory, asks=False)
    ok = {line[9:24].strip() for line in lines.splitlines() if line.startswith("ok ")}
    assert ok >= {"shared memory", "memory", "agent", "rename", "locks", "hard links"}
    assert "MB/s" in lines and "skipped  network" in lines and "skipped  GPU" in lines
    assert (list(tmp_path.iterdir()), list(memory.iterdir())) == ([], [])


def test_what_it_cannot_write_to_is_a_problem(tmp_path):
    (tmp_path / "file").touch()
    found = doctor(tmp_path / "file" / "run", "--shared-memory", tmp_path / "none", status=1)
    assert [found[check][0] for check in ("storage", "shared memory")] == ["problem"] * 2
    assert "shared_memory=" in found["shared memory"][1] and not (tmp_path / "none").exists()


def test_a_check_that_dies_is_a_problem(tmp_path):
    found = doctor(tmp_path / "run", env={"SHARDKEEP_PYTHON": "/bin/false"}, status=1)
    assert found["GPU"][0] == "problem"


def test_low_limits_and_slurm_are_named(tmp_path):
    prefix = ["sh", "-c", 'ulimit -n 300; ulimit -f 4096; exec "$@"', "sh"]
    env = NO_PYTHON | {"SLURM_JOB_ID": "7"}
    with start(tmp_path, prefix=prefix, env=env) as process:
        output = process.stdout.read()
    assert process.returncode == 1 and "ulimit -n 2048" in output and "ulimit -f" in output
    found = findings_in(output)
    assert found["speed"][0] == "problem" and "step of its own" in found["agent"][1]
    assert not list(tmp_path.iterdir())


@pytest.mark.heavy
def test_a_small_dev_shm_and_storage_in_memory_without_direct_io(tmp_path):
    setup = f"mount -t tmpfs -o size=64m none /dev/shm; mount -t ramfs none {tmp_path}"
    found = doctor(tmp_path, prefix=in_namespaces(setup), status=1)
    assert found["shared memory"][0] == "problem" and "--shm-size" in found["shared memory"][1]
    assert (found["storage"][0], found["direct I/O"][0]) == ("warning", "warning")


@pytest.mark.heavy
def test_storage_without_locks_or_renames(tmp_path):
    (tmp_path / "lacking.c").write_text("""
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <errno.h>
        #include <stdio.h>
        #include <string.h>
        #include <unistd.h>
        static int is_there(const char* path) {
          errno = ENOSYS;
          return strstr(path, "/lacking/") != 0;
        }
        #define REAL(name) ((int (*)())dlsym(RTLD_NEXT, #name))
        int rename(const char* a, const char* b) { return is_there(a) ? -1 : REAL(rename)(a, b); }
        int link(const char* a, const char* b) { return is_there(a) ? -1 : REAL(link)(a, b); }
        int renameat2(int x, const char* a, int y, const char* b, unsigned flags) {
          return is_there(a) ? -1 : REAL(renameat2)(x, a, y, b, flags);
        }
        int flock(int fd, int how) {
          char name[64], path[4096] = {0};
          sprintf(name, "/proc/self/fd/%d", fd);
          return readlink(name, path, 4095) > 0 && is_there(path) ? -1 : REAL(flock)(fd, how);
        }""")
    subprocess.run(["cc", "-shared", "-fPIC", "lacking.c", "-o", "l.so"], cwd=tmp_path, check=True)
    (tmp_path / "lacking").mkdir()
    env = NO_PYTHON | {"LD_PRELOAD": str(tmp_path / "l.so")}
    found = doctor(tmp_path / "lacking", env=env, status=1)
    statuses = [found[check][0] for check in ("rename", "locks", "hard links")]
    assert statuses == ["problem", "warning", "warning"] and "its URL" in found["rename"][1]


def launched(rank, port, **more):
    place = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": 2, "MASTER_PORT": port}
    return {key: str(x) for key, x in place.items()} | {"MASTER_ADDR": "127.0.0.1"} | more


@pytest.mark.heavy
def test_under_torchrun_one_rank_reports_the_network(tmp_path):
    torchrun = [str(Path(sys.executable).with_name("torchrun")), "--nproc-per-node=2"]
    prefix = [*in_namespaces("ip link set lo up"), *torchrun, "--no-python"]
    found = doctor(tmp_path, prefix=prefix, env={})
    assert found["network"][0] == found["shared folder"][0] == "ok"
    assert "2 ranks on 1 machine agree in" in found["network"][1]
    assert found["GPU"][0] == ("ok" if torch.cuda.is_available() else "skipped")


@pytest.mark.heavy
def test_ranks_that_see_different_folders(tmp_path):
    script = " ".join(
        f"(cd {tmp_path}/{rank}; RANK={rank} {PROGRAM} doctor --json >../{rank}.json) &"
        for rank in (0, 1)
    )
    for rank in "01":
        (tmp_path / rank).mkdir()
    command = [*in_namespaces("ip link set lo up"), "sh", "-c", script + " wait"]
    subprocess.run(command, env=os.environ | launched(0, 29500), check=True)
    status, text = findings_in((tmp_path / "0.json").read_text())["shared folder"]
    assert status == "warning" and "such as rank 1" in text and "node_local=True" in text


@pytest.mark.heavy
def test_a_rank_that_does_not_come_is_a_problem(tmp_path):
    prefix = in_namespaces("ip link set lo up")
    status, text = doctor(tmp_path, prefix=prefix, env=launched(0, 29500), status=1)["network"]
    assert status == "problem" and "GLOO_SOCKET_IFNAME" in text

"""What the tests share: ranks as forked processes, the program, and exact comparison."""

import datetime
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import shardkeep as sk

PROGRAM = str(Path(sys.executable).with_name("shardkeep"))
ROOT = Path(__file__).parents[2]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def _share_a_gpu(rank):
    """NCCL refuses two ranks of one host on one GPU, so each is a host of its own, on loopback."""
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    os.environ.update(NCCL_RAS_ENABLE="0", CUBLAS_WORKSPACE_CONFIG=":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.cuda.set_device(0)


def _rank_main(folder, rank, size, work, args, device):
    try:
        if device == "cuda":
            _share_a_gpu(rank)
        dist.init_process_group(
            "nccl" if device == "cuda" else "gloo",
            store=dist.FileStore(f"{folder}/store", size),
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=90),
        )
        result = work(rank, *args)
        Path(folder, f"result{rank}").write_bytes(pickle.dumps(result))
        # Stay until it is ended, since the others may still be reading from this rank.
        Path(folder, f"done{rank}").touch()
        time.sleep(300)
    except BaseException:
        Path(folder, f"error{rank}").write_text(traceback.format_exc())
    finally:
        os._exit(1)


def run_ranks(size, work, *args, may_die=(), timeout=100, device="cpu"):
    """Runs work(rank, *args) in `size` new processes, and returns their results."""
    with tempfile.TemporaryDirectory() as folder:
        sys.stdout.flush()
        running = {}
        for rank in range(size):
            if (pid := os.fork()) == 0:
                _rank_main(folder, rank, size, work, args, device)
            running[rank] = pid
        try:
            deadline = time.monotonic() + timeout
            while not all(Path(folder, f"done{rank}").exists() for rank in running):
                assert time.monotonic() < deadline, "the ranks hang"
                for rank, pid in list(running.items()):
                    if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                        del running[rank]
                        error = Path(folder, f"error{rank}")
                        assert not error.exists(), f"rank {rank}:\n{error.read_text()}"
                        assert rank in may_die, f"rank {rank} ended with status {ended[1]}"
                time.sleep(0.01)
        finally:
            for pid in running.values():
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        results = [Path(folder, f"result{rank}") for rank in range(size)]
        return [pickle.loads(r.read_bytes()) if r.exists() else None for r in results]


def _run_program(args, status, asks):
    """Asking transformers takes seconds, so quick tests do it only where it is their subject."""
    args = [*map(str, args)]
    if asks is None:
        asks = "SHARDKEEP_FULL_SWEEP" in os.environ or any("://" in arg for arg in args)
    env = os.environ | ({} if asks else {"SHARDKEEP_PYTHON": "/none"})
    done = subprocess.run([PROGRAM, *args], capture_output=True, text=True, check=False, env=env)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def cli(*args, status=0, asks=None):
    done = _run_program(args, status, asks)
    return done.stdout + done.stderr


def cli_json(*args, status=0, asks=None):
    return json.loads(_run_program([*args, "--json"], status, asks).stdout)


def python(code, *args, prefix=(), status=0, env=None):
    """Runs `code` in a new interpreter, and returns all that it printed."""
    command = [*prefix, sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(
        command, capture_output=True, text=True, check=False, env=os.environ | (env or {})
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def eventually(condition, what="it", timeout=60):
    """Waits for a true result, and returns it."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < timeout, f"waited in vain for {what}"
        time.sleep(min(max(waited / 50, 0.003), 0.1))
    return result


def node_of(run, shared_memory="/dev/shm"):
    """What `shardkeep status` says of a run; None if it has nothing in memory."""
    return next(iter(cli_json("status", run, "--shared-memory", shared_memory)["runs"]), None)


def agent_of(run, shared_memory="/dev/shm"):
    return (node_of(run, shared_memory) or {}).get("agent_pid")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def state_at(step):
    return {"w": np.full(3, step)}


def save_steps(path, steps, **options):
    with sk.Checkpointer(path, fresh=True, **options) as ckpt:
        for step in steps:
            ckpt.save(step, state_at(step))


def crash(path, steps, **options):
    """A process saves `steps` to memory only, and is killed."""

    def work(_):
        ckpt = sk.Checkpointer(path, fresh=True, **options)
        for step in steps:
            ckpt.save(step, state_at(step), persist=False)
        os.kill(os.getpid(), signal.SIGKILL)

    run_ranks(1, work, may_die=[0])


def restored(path):
    """The step that a new job restores, its value, and where it came from."""
    state = state_at(-1)
    with sk.Checkpointer(path) as ckpt:
        return ckpt.restore(state), state["w"][0], ckpt.restored_from


def bits(tensor):
    """The dtype, shape and bytes of an array, a tensor or all of a DTensor."""
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    if not isinstance(tensor, torch.Tensor):
        return tensor.dtype.name, tuple(tensor.shape), np.asarray(tensor).tobytes()
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    data = dense.reshape(-1).view(torch.uint8).numpy().tobytes()
    return str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data


def differing(a, b):
    """The keys under which two dicts differ."""
    return sorted(key for key in a.keys() | b.keys() if a.get(key) != b.get(key))


def data_files(folder):
    return sorted(Path(folder).rglob("rank-*.safetensors"))


def steps_of(run):
    return sorted(int(m.parent.name[5:]) for m in Path(run).glob("step-*/manifest.json"))


def names_in(run):
    """What a run's folder has beside its log."""
    return sorted(set(os.listdir(run)) - {"events.jsonl"})


def events_of(run):
    return [(event["event"], event["step"]) for event in cli_json("log", run)["events"]]


def overwrite(file, offset, change):
    """Replaces the byte at `offset` and those after it by change(that byte)."""
    with Path(file).open("r+b") as stream:
        stream.seek(offset)
        new = change(stream.read(1)[0])
        stream.seek(offset)
        stream.write(new)


def flip_bit(file, offset):
    overwrite(file, offset, lambda byte: bytes([byte ^ 4]))


class Machines:
    """Each is a folder in shared memory, and one on disk."""

    def __init__(self, disks, memory):
        self.disks, self.memory = disks, memory

    def path(self, machine):
        return self.disks / f"disk{machine}" / "run"

    def shared_memory(self, machine):
        (self.memory / str(machine)).mkdir(exist_ok=True)
        return self.memory / str(machine)

    def checkpointer(self, machine, path=None, **options):
        options |= {"shared_memory": self.shared_memory(machine), "node_local": path is None}
        return sk.Checkpointer(path or self.path(machine), **options)

    def lose_memory(self, machine):
        memory = ("--shared-memory", self.shared_memory(machine))
        for node in cli_json("status", *memory)["runs"]:
            cli("clean", node["run"], "--force", *memory)

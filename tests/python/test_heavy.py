"""What needs root, gigabytes or a model hub."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
from helpers import PROGRAM, ROOT, cli, data_files, node_of, python, run_ranks, steps_of

import shardkeep as sk

pytestmark = pytest.mark.heavy


def in_namespaces(setup):
    """A command prefix: mounts and a network of its own, prepared by the shell line `setup`."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *user, "--mount", "--net", "sh", "-ec", f'{setup}; exec "$@"', "sh"]


def peak_memory(*args):
    """Of one run of the program, in MiB. It is forked from a small process, whose size counts."""
    code = """if True:
        import resource, subprocess, sys
        subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""
    return int(python(code, PROGRAM, *args)) / 1024


def test_a_tensor_past_4_gib_and_its_export_in_bounded_memory(path, tmp_path):
    rows, width = 4100, (1 << 20) + 3
    array = np.empty((rows, width), np.uint8)
    array[:] = np.arange(width) % 251
    array += np.arange(rows).astype(np.uint8)[:, None]
    assert array.size > 1 << 32
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"large": array, "after": np.arange(5, dtype=np.int8)})
    column = sk.Shard(np.zeros((rows, 9), np.uint8), array.shape, (0, width - 9))
    flat = sk.FlatShard(np.zeros(100, np.uint8), array.shape, (1 << 32) - 50)
    for part, expected in ((column, array[:, -9:]), (flat, array.ravel()[(1 << 32) - 50 :][:100])):
        sk.load(path, {"large": part})
        assert np.array_equal(part.local, expected)

    export = tmp_path / "all.safetensors"
    assert peak_memory("convert", path, export) < 128
    assert peak_memory("diff", path, export, "--max-memory", "16MiB") < 48
    for file in (export, *data_files(path)):
        with safetensors.safe_open(file, "numpy") as opened:
            assert opened.get_tensor("after").tolist() == [0, 1, 2, 3, 4]
    export.unlink()

    last = array[-1].copy()
    array[:] = 0
    sk.load(path, {"large": array})
    assert np.array_equal(array[-1], last)
    sk.save(tmp_path / "streamed", {"large": array, "after": np.arange(5, dtype=np.int8)})
    cli("diff", path, tmp_path / "streamed")
    shutil.rmtree(tmp_path)


def test_a_small_dev_shm_gives_one_warning_and_saves_still_work(path):
    code = """if True:
        import sys, numpy as np, shardkeep as sk
        with sk.Checkpointer(sys.argv[1]) as ckpt:
            for step in (1, 2, 3):
                ckpt.save(step, {"w": np.full(16_000_000, step)})"""
    output = python(code, path, prefix=in_namespaces("mount -t tmpfs -o size=64m none /dev/shm"))
    assert re.fullmatch(
        r"'/dev/shm' has 64.0 MiB free, .* need about 244\.\d MiB .*crash loses.*\n", output
    )
    assert (sk.open(path)["w"][...] == 3).all()


def test_a_tight_dev_shm_serves_other_layouts_and_a_state_that_fits_again(path):
    code = """if True:
        import os, signal, sys, numpy as np, torch.distributed as dist, shardkeep as sk
        from helpers import run_ranks

        def work(rank, sizes):
            def state(mib):
                part = (mib << 20) // dist.get_world_size()
                return {"w": sk.Shard(np.zeros(part, np.uint8), (mib << 20,), (rank * part,))}

            ckpt = sk.Checkpointer(sys.argv[1])
            done = ckpt.restore(state(16)) or 0
            if rank == 0:
                print(done, ckpt.restored_from, flush=True)
            for step, mib in enumerate(sizes, done + 1):
                ckpt.save(step, state(mib), persist=False)
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

        for ranks, sizes in ((2, [16] * 3), (4, [16] * 3), (1, [16, 64, 16]), (2, [])):
            run_ranks(ranks, work, sizes, may_die=range(ranks))"""
    setup = "ip link set lo up; mount -t tmpfs -o size=48m none /dev/shm"
    output = python(
        code, path, prefix=in_namespaces(setup), env={"PYTHONPATH": str(Path(__file__).parent)}
    )
    assert re.fullmatch(r"0 None\n3 memory\n6 memory\n9 memory\n.*need about 128.*\n", output)


@pytest.mark.parametrize("kind", ["tmpfs -o size=48m", "ramfs"])
def test_a_full_disk_keeps_the_last_step_and_direct_io_is_optional(path, kind):
    """ramfs has no limit, and refuses both direct I/O and fallocate."""
    code = """if True:
        import sys, numpy as np, shardkeep as sk
        state = {"w": np.full(4_000_001, 1)}
        try:
            with sk.Checkpointer(sys.argv[1], keep=1) as ckpt:
                ckpt.save(1, state)
                ckpt.save(2, {"w": state["w"] * 2})
        except sk.Error as error:
            print(error)
        print(sk.load(sys.argv[1], state).step, state["w"][-1])
        ckpt = sk.Checkpointer(sys.argv[1])
        print(ckpt.restore(state), state["w"][-1], ckpt.restored_from)"""
    path.mkdir()
    output = python(code, path, prefix=in_namespaces(f"mount -t {kind} none {path}"))
    if kind == "ramfs":
        assert output == "2 2\n2 2 storage\n"
    else:
        assert re.match(r"step 2 was not saved.*No space left.*\n1 1\n", output)
        assert "\n2 2 memory\n" in output


def test_another_user_gets_nothing_from_the_slots_or_the_agent(path):
    def as_nobody(_, node):
        folder = os.open(node, os.O_RDONLY)
        # Even if the modes were to let it through, the agent hangs up.
        os.chmod(node / "socket", 0o666)
        os.seteuid(65534)
        with pytest.raises(PermissionError):
            os.listdir(node)
        os.seteuid(0)
        os.fchmod(folder, 0o711)
        os.seteuid(65534)
        try:
            with socket.socket(socket.AF_UNIX) as peer:
                peer.settimeout(30)
                peer.connect(str(node / "socket"))
                return peer.recv(1)
        finally:
            os.seteuid(0)
            os.fchmod(folder, 0o700)

    with sk.Checkpointer(path) as ckpt:
        ckpt.save(1, {"w": np.ones(3)})
        assert run_ranks(1, as_nobody, Path(node_of(path)["path"])) == [b""]


def torchrun(*arguments):
    """In a network of its own, because torchrun's store listens on every interface."""
    command = [*in_namespaces("ip link set lo up"), sys.executable, "-m", "torch.distributed.run"]
    command += ["--master-addr=127.0.0.1", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_torchrun_restarts_from_memory_and_ends_bit_equal(path, tmp_path):
    script = Path(__file__).with_name("restarting.py")
    output = torchrun("--nproc-per-node=2", "--max-restarts=2", script, path, tmp_path / "unbroken")
    assert re.findall("resumed .*", output) == ["resumed 4 from memory", "resumed 8 from memory"]
    assert (steps_of(path)[-1], sk.open(tmp_path / "unbroken").step) == (12, 12)
    cli("diff", path, tmp_path / "unbroken")
    assert node_of(path) is None


def test_plain_torchrun_resumes_on_another_size(path):
    example = [ROOT / "examples/train.py", path, "--model=small", "--steps=4"]
    torchrun("--nproc-per-node=2", *example, "--stop=2")
    assert "resumed from step 2" in torchrun("--nproc-per-node=3", *example)
    assert (steps_of(path), sk.open(path).world_size) == ([2, 4], 3)


@pytest.mark.parametrize("hub", [True, False], ids=["distilgpt2", "no hub"])
def test_the_demo(tmp_path, hub):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    command = [sys.executable, ROOT / "examples/demo.py", "--steps=4"]
    environment = os.environ | ({} if hub else offline)
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert ("Fine-tuning distilbert" if hub else "No model hub") in done.stdout
    assert "resumed from step 2" in done.stdout
    assert re.search(r"\d+ ms .* GB/s", done.stdout)
    assert re.search(r"resumed from step 3, from memory(?s:.*)bit for bit", done.stdout)

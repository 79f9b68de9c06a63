"""Storage that fails, files that change during a load, and input past the limits."""

import json
import os
import pickle
import signal
import struct
import subprocess

import fsspec
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint
from by_hand import Layout, numbered, write_deepspeed
from families import saved_model
from fsspec.implementations.local import LocalFileSystem
from helpers import PROGRAM, bits, cli, cli_json, data_files, flip_bit, python, save_steps

import shardkeep as sk


class Flaky(LocalFileSystem):
    """Local files. The request numbered `failing` ends in an I/O error."""

    protocol = "flaky"
    requests = 0
    failing = None

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(str(path).removeprefix("flaky://x"))

    def count(self):
        Flaky.requests += 1
        if Flaky.requests == Flaky.failing:
            raise OSError("the server is away")

    def info(self, path, **options):
        if isinstance(path, str):
            self.count()
        return super().info(path, **options)

    def ls(self, path, **options):
        self.count()
        return super().ls(path, **options)

    def cat_file(self, path, **options):
        self.count()
        return super().cat_file(path, **options)


fsspec.register_implementation("flaky", Flaky, clobber=True)


def trainers_run(path):
    for step in (1, 2):
        (folder := path / f"checkpoint-{step}").mkdir(parents=True)
        for name in ("pytorch_model.bin", "scheduler.pt"):
            torch.save({"w": torch.full((1,), step)}, folder / name)
        (folder / "trainer_state.json").write_text(f'{{"global_step": {step}}}')


def converted(to):
    def write(path):
        model = torch.nn.Linear(2, 3, bias=False)
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        state = {"model": model, "optimizer": optimizer, "scheduler": {"last_epoch": 1}}
        sk.save(path.parent / "source", state)
        cli("convert", path.parent / "source", path, "--to", to, "--allow", "no-guide")

    return write


def torch_dist(path):
    torch.distributed.checkpoint.save({"w": torch.ones(1)}, checkpoint_id=path, no_dist=True)
    torch.save({"iteration": 1}, path / "common.pt")
    (path / "metadata.json").write_text('{"sharded_backend": "torch_dist"}')


def unnamed_paddle_file(path):
    table = {"StructuredToParameterName@@": {"w": "w_0"}}
    path.write_bytes(pickle.dumps({"w": numbered(2)} | table, 4))


WRITERS = {
    "trainer": trainers_run,
    "torch_dist": torch_dist,
    "paddle": unnamed_paddle_file,
    "deepspeed": lambda path: write_deepspeed(path, [{"w": numbered(2)}]),
} | {to: converted(to) for to in ("hf", "paddle-unified", "paddle-dist", "deepspeed-universal")}


@pytest.mark.quick_cases(4)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", WRITERS)
def test_an_error_of_storage_never_changes_what_a_checkpoint_opens_as(path, caplog, kind):
    def read(failing):
        Flaky.requests, Flaky.failing = 0, failing
        caplog.clear()
        found = sk.open(f"flaky://x{path}")
        tensors = {name: bits(tensor[...]) for name, tensor in found.items()}
        return found.format, found.step, tensors, found.plain_values(), caplog.text

    WRITERS[kind](path)
    expected, count, errors = read(None), Flaky.requests, []
    for failing in range(1, count + 1):
        try:
            assert read(failing) == expected
        except sk.Error as error:
            errors.append(str(error))
    assert expected[2] and errors
    assert [text for text in errors if "the server is away" not in text or "damaged" in text] == []


# verify --all

FAILING_PROGRAM = """
import sys
from fsspec.implementations.local import LocalFileSystem
from shardkeep._storage.program import main

words, read = sys.argv.pop(1).split(), LocalFileSystem.cat_file

def cat_file(self, path, **options):
    if all(word in path for word in words):
        raise OSError("the server is away")
    return read(self, path, **options)

LocalFileSystem.cat_file = cat_file
main()
"""


def states_in(report):
    return {step["step"]: step["state"] for step in report["steps"]}


def test_every_step_of_a_run_is_checked(path):
    save_steps(path, [1, 2, 3, 4])
    (path / "step-000000005").mkdir()
    assert "4 valid, 1 skipped" in cli("verify", path, "--all")
    flip_bit(data_files(path / "step-000000001")[0], 4100)
    (path / "step-000000003/manifest.json").unlink()
    cli("verify", path)
    report = cli_json("verify", path, "--all", status=1)
    assert states_in(report) == {1: "damaged", 2: "whole", 3: "damaged", 4: "whole", 5: "skipped"}
    assert report["steps"][0]["damage"][0]["tensors"] and not report["whole"]
    assert "leave out --all" in cli("verify", path / "step-000000002", "--all", status=2)


def test_a_step_under_another_steps_name_is_not_whole(path):
    save_steps(path, [1, 2])
    (path / "step-000000002").rename(path / "step-000000007")
    report = cli_json("verify", path, "--all", status=1)
    assert states_in(report) == {1: "whole", 7: "damaged"}
    assert "step-000000002" in report["steps"][1]["damage"][0]["message"]


def test_a_run_with_nothing_to_check_is_not_whole(path):
    (path / "step-000000001").mkdir(parents=True)
    assert "no committed step" in cli("verify", path, "--all", status=2)
    (path / "step-000000002").symlink_to("unmounted")
    assert states_in(cli_json("verify", path, "--all", status=2)) == {1: "skipped", 2: "unreadable"}


def test_the_steps_of_another_systems_run(path):
    trainers_run(path)
    os.truncate(path / "checkpoint-1/scheduler.pt", 99)
    assert states_in(cli_json("verify", path, "--all", status=1)) == {1: "damaged", 2: "whole"}


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("file", ["manifest.json", ".meta", ".safetensors"])
def test_an_error_of_storage_is_no_damage(path, file):
    save_steps(path, [1, 2, 3])
    command = (FAILING_PROGRAM, f"step-000000002 {file}", "verify")
    report = json.loads(python(*command, f"file://{path}", "--all", "--json", status=2))
    assert states_in(report) == {1: "whole", 2: "unreadable", 3: "whole"}
    assert "the server is away" in report["steps"][1]["reason"]
    said = python(*command, f"file://{path}/step-000000002", status=2)
    assert "the server is away" in said and "is damaged" not in said


def test_ranks_share_the_check_of_every_step(path):
    save_steps(path, [1, 2])
    flip_bit(data_files(path / "step-000000001")[0], 4100)
    tasks = [
        subprocess.Popen(
            [PROGRAM, "verify", path, "--all", "--split", "--json"],
            env=os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"},
            stdout=subprocess.PIPE,
        )
        for rank in range(2)
    ]
    first, second = (task.communicate(timeout=100)[0] for task in tasks)
    assert [task.returncode for task in tasks] == [1, 1]
    assert (states_in(json.loads(first)), second) == ({1: "damaged", 2: "whole"}, b"")


# A file that is cut short during a load

# The array to fill lies past the end of its own file, so the program's handler of SIGBUS runs in
# the middle of a copy from the checkpoint. It cuts the checkpoint's file, and then makes room.
INTERRUPTED_LOAD = """
import ctypes, faulthandler, os, resource, signal, sys
import numpy as np, shardkeep as sk

folder, file, size, handling = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
target = np.memmap(folder + ".target", np.int32, "w+", shape=sk.open(folder)["w"].shape)
os.truncate(folder + ".target", 0)

@ctypes.CFUNCTYPE(None, ctypes.c_int)
def handler(_):
    os.truncate(file, int(size))
    os.truncate(folder + ".target", target.nbytes)

libc = ctypes.CDLL(None)
libc.signal.restype = ctypes.c_void_p
if handling == "own":
    libc.signal(signal.SIGBUS, handler)
if handling == "faulthandler":
    faulthandler.enable()
try:
    sk.load(folder, {"w": np.asarray(target)})
    print("equal" if np.array_equal(target, np.arange(len(target)) + 1) else "wrong")
except sk.Error as error:
    print(error)
assert libc.signal(signal.SIGBUS, None) == ctypes.cast(handler, ctypes.c_void_p).value
"""


@pytest.fixture
def mapped_file(path):
    """As long as one mapping, so that a single thread reads all of it that way."""
    sk.save(path, {"w": np.arange((1 << 19) - 1024, dtype=np.int32) + 1})
    assert data_files(path)[0].stat().st_size == 2 << 20
    kind = subprocess.check_output(["stat", "-f", "-c", "%T", path], text=True).strip()
    if kind not in ("ext2/ext3", "xfs", "overlayfs"):
        pytest.skip(f"loads map no files on {kind}")
    return data_files(path)[0]


@pytest.mark.parametrize("left", [0, 1 << 20, (2 << 20) - 100])
def test_a_file_that_is_cut_under_a_load_is_an_error(path, mapped_file, left):
    said = python(INTERRUPTED_LOAD, path, mapped_file, left, "own")
    assert "cut off" in said and mapped_file.name in said


@pytest.mark.slow
def test_the_programs_own_sigbus_is_handled_as_it_would_be(path, mapped_file):
    arguments = (INTERRUPTED_LOAD, path, mapped_file, mapped_file.stat().st_size)
    assert python(*arguments, "own") == "equal\n"
    assert python(*arguments, "none", status=-signal.SIGBUS) == ""
    assert "Fatal Python error" in python(*arguments, "faulthandler", status=-signal.SIGBUS)


# Limits


@pytest.mark.parametrize(
    "name",
    ["model.safetensors.index.json", "config.json", "tokenizer.json", "trainer_state.json"],
)
def test_a_huge_small_file_is_refused_unread(path, tmp_path, name):
    saved_model("llama", tmp_path / "whole").save_pretrained(path, max_shard_size="20KB")
    (path / name).touch()
    os.truncate(path / name, 1 << 40)
    to = ("--to", "shardkeep") if name == "trainer_state.json" else Layout().options()
    said = cli("convert", path, tmp_path / "out", *to, status=2)
    assert f"{name}' has 1.00 TiB, and is larger than the limit" in said


@pytest.mark.parametrize("name", ["model.safetensors", "weights"])
def test_a_huge_header_is_named(path, name):
    path.mkdir()
    (path / name).write_bytes(struct.pack("<Q", 1 << 39) + b"{")
    os.truncate(path / name, 1 << 40)
    for given in (path / name, path) if "." in name else (path / name,):
        assert "the limit of safetensors is 100 MB" in cli("inspect", given, status=2)

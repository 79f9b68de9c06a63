"""Runs, loads and the program on a real S3 server."""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import uuid
from pathlib import Path
from unittest import mock

import fsspec.config
import numpy as np
import pytest
import seaweed
import torch
import torch.distributed.checkpoint as dcp
from helpers import (
    cli,
    cli_json,
    eventually,
    is_running,
    python,
    run_ranks,
    state_at,
)
from pages import block, shell
from relay import Relay
from safetensors.numpy import load_file

import shardkeep as sk
from shardkeep.dcp import StorageReader, StorageWriter

pytestmark = pytest.mark.heavy

MIB = 1 << 20
VARIABLES = {
    "AWS_ACCESS_KEY_ID": "key",
    "AWS_SECRET_ACCESS_KEY": "secret",
    "AWS_ENDPOINT_URL": "endpoint_url",
}
FEW_TRIES = {"config_kwargs": {"retries": {"total_max_attempts": 2}}}


@pytest.fixture(scope="module")
def server():
    """The environment names it, as it would for the program."""
    with (
        mock.patch.dict(os.environ, seaweed.isolating_environment(), clear=True),
        tempfile.TemporaryDirectory() as folder,
    ):
        server = seaweed.Seaweed(Path(folder))
        os.environ.update({name: server.options[key] for name, key in VARIABLES.items()})
        server.start()
        yield server
        server.kill()


@pytest.fixture
def run(server):
    return f"s3://{seaweed.BUCKET}/{uuid.uuid4().hex[:8]}"


@pytest.fixture
def relay(server):
    relay = Relay(server.port)
    relay.options = seaweed.options_for(relay.port)
    yield relay
    relay.close()


@pytest.fixture
def machines():
    """The shared memory of two machines."""
    folders = [tempfile.mkdtemp(dir="/dev/shm") for _ in range(2)]
    yield folders
    for folder in folders:
        shutil.rmtree(folder)  # Their agents then end.


def names_in(server, run):
    """What the run has beside its log."""
    names = (name.split("/", 2)[2] for name in server.fs.find(run))
    return sorted(name for name in names if name != "events.jsonl")


def steps_in(server, run):
    return [int(n[5:14]) for n in names_in(server, run) if re.match(r"step-\d+/manifest.json$", n)]


def uploads_in(server, run):
    listed = server.fs.list_multipart_uploads(seaweed.BUCKET)
    return [upload for upload in listed if run.rpartition("/")[2] in upload["Key"]]


def large(step, size=20 * MIB):
    return np.arange(size // 4, dtype=np.int32) + step


def test_the_server_listens_only_on_loopback(server):
    listed = subprocess.run(["ss", "-Hltunp"], capture_output=True, text=True, check=True).stdout
    own = [line.split()[4] for line in listed.splitlines() if f"pid={server.process.pid}," in line]
    assert {address.rpartition(":")[0] for address in own} == {"127.0.0.1"}


def test_save_kill_resume_on_another_size_and_export(server, run, machines, tmp_path):
    def state_of(rank, size, step):
        whole = large(step, 36 * MIB).reshape(-1, 6)
        part = np.array_split(whole, size, axis=1)[rank].copy()
        shard = sk.Shard(part, global_shape=whole.shape, offset=(0, rank * 6 // size))
        return {"model": {"w": shard}, "step": step}, part

    def train(rank):
        ckpt = sk.Checkpointer(run, keep=1, shared_memory=machines[rank])
        for step in (1, 2):
            ckpt.save(step, state_of(rank, 2, step)[0]).wait()
        ckpt.save(3, state_of(rank, 2, 3)[0], persist=False)
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    def resume(rank):
        state, part = state_of(rank, 3, 0)
        with sk.Checkpointer(run, keep=1, shared_memory=machines[0]) as ckpt:
            assert (ckpt.restore(state), state["step"]) == (3, 3)
            assert np.array_equal(part, state_of(rank, 3, 3)[1])
            ckpt.save(4, state_of(rank, 3, 4)[0])
        return ckpt.restored_from

    run_ranks(2, train, may_die=[0, 1])
    eventually(lambda: 3 in steps_in(server, run), "the agents' rescue")
    for machine in machines:
        eventually(lambda m=machine: "freed" in cli("clean", run, "--shared-memory", m))
    assert run_ranks(3, resume) == ["storage"] * 3
    assert {name.partition("/")[0] for name in names_in(server, run)} == {"step-000000004"}
    assert len(names_in(server, run)) == 8
    assert not uploads_in(server, run)

    cli("convert", run, tmp_path / "model.safetensors")
    assert np.array_equal(
        load_file(tmp_path / "model.safetensors")["model/w"].ravel(), large(4, 36 * MIB)
    )
    cli("convert", tmp_path / "model.safetensors", f"{run}-export", "--to", "dcp")
    cli("diff", f"{run}-export", run)
    assert not [name for name in server.fs.find(seaweed.BUCKET) if ".shardkeep-" in name]


def test_a_commit_under_way_cannot_land_after_another_job_has_restored(
    server, run, relay, machines
):
    arrived, released = threading.Event(), threading.Event()

    def hold(line):
        if re.match(r"POST .*2/manifest.json\?uploadId", line):
            arrived.set()
            released.wait(60)

    relay.on_request = hold
    old = sk.Checkpointer(run, shared_memory=machines[0], storage_options=relay.options)
    old.save(1, state_at(1)).wait()
    late = old.save(2, state_at(2))
    assert arrived.wait(60)
    with sk.Checkpointer(run, shared_memory=machines[1]) as new:
        assert new.restore(state_at(0)) == 1
        released.set()
        with pytest.raises(sk.Error, match="another job has taken over"):
            late.wait()
        assert steps_in(server, run) == [1]
        new.save(2, state_at(20))
    old.close()
    assert sk.open(run)["w"][0] == 20
    assert not uploads_in(server, run)


def test_damage_and_a_rollback_set_steps_aside(server, run, machines):
    with sk.Checkpointer(run, shared_memory=machines[0]) as ckpt:
        for step in (1, 2, 3):
            ckpt.save(step, {"w": large(step, 68 * MIB if step > 1 else MIB)})
    (file,) = server.fs.glob(f"{run}/step-000000003/*.safetensors")
    server.fs.pipe_file(file, server.fs.cat_file(file)[:-1] + b"\x7f")
    with sk.Checkpointer(run, shared_memory=machines[0]) as ckpt:
        assert ckpt.restore({"w": large(0, 68 * MIB)}) == 2
        assert ckpt.restore({"w": large(0, MIB)}, step=1) == 1
        ckpt.save(2, {"w": large(20, MIB)})
    assert steps_in(server, run) == [1, 2]
    assert "wrong checksum in 1 block" in cli("verify", f"{run}/damaged-step-000000003", status=1)
    assert np.array_equal(sk.open(f"{run}/superseded-step-000000002")["w"], large(2, 68 * MIB))


def test_broken_connections_are_tried_again(server, run, relay):
    due = relay.once(
        {
            "PUT .*safetensors.*partNumber=2": Relay.CUT_REQUEST,
            r"POST .*safetensors\?uploadId": Relay.LOSE_ANSWER,
            "PUT .*manifest.json": Relay.LOSE_ANSWER,
        }
    )
    sk.save(run, {"w": large(1)}, storage_options=relay.options)
    assert not due
    due = relay.once({"GET .*safetensors$": Relay.CUT_ANSWER})
    state = {"w": large(0)}
    sk.load(run, state, storage_options=relay.options)
    assert not due
    assert np.array_equal(state["w"], large(1))


def test_over_tls_where_parts_are_framed_otherwise(server, run):
    sk.save(run, {"w": large(1)}, storage_options=server.tls_options)
    assert np.array_equal(sk.open(run, storage_options=server.tls_options)["w"], large(1))


def test_reads_are_merged_and_a_slice_reads_little(server, run, relay):
    tensors = {f"t{i:03}": large(i, MIB // 4) for i in range(128)}
    sk.save(run, tensors, storage_options=relay.options)
    assert relay.count(r"PUT .*\.safetensors.*partNumber") == 5
    wanted = {name: large(0, MIB // 4) for name in list(tensors)[::2]}
    sk.load(run, wanted, storage_options=relay.options)
    assert all(np.array_equal(wanted[name], tensors[name]) for name in wanted)
    assert relay.count("GET .*safetensors$") <= 6
    relay.requests.clear()
    assert sk.open(run, storage_options=relay.options)["t100"][7] == 107
    assert relay.count("GET .*safetensors$") == 2


def test_replicas_are_fetched_once_for_all_ranks(run, relay):
    tensors = {f"t{i}": large(i, 4 * MIB) for i in range(9)}
    sk.save(run, tensors, storage_options=relay.options)

    def load(_):
        state = {name: large(0, 4 * MIB) for name in tensors}
        sk.load(run, state, storage_options=relay.options)
        assert all(np.array_equal(state[name], tensors[name]) for name in tensors)

    run_ranks(3, load)
    assert 36 * MIB < sum(relay.answered) < 40 * MIB


def test_a_listing_has_all_of_its_pages(server, run, relay):
    server.fs.pipe({f"{run}/a{i}": b"" for i in range(7)})
    sk.save(f"{run}/step-000000007", state_at(7))
    short_pages = relay.options | {"s3_additional_kwargs": {"MaxKeys": 3}}
    assert sk.open(run, storage_options=short_pages)["w"][0] == 7
    assert relay.count("continuation-token") >= 2


def test_a_silent_server_is_an_error_in_time(run, relay):
    released = threading.Event()
    relay.on_request = lambda line: "partNumber" in line and released.wait(60) and None
    with pytest.raises(sk.Error, match=r"cannot write .*safetensors': no answer within 2 s"):
        sk.save(run, {"w": large(1)}, storage_options=relay.options, timeout=2)
    released.set()


def test_refusals_are_named_and_are_no_new_run(server, run):
    with pytest.raises(sk.Error, match="NoSuchBucket"):
        sk.Checkpointer("s3://no-such-bucket/run")
    with pytest.raises(sk.Error, match=r"403.*check the credentials") as caught:
        sk.Checkpointer(run, storage_options=server.options | {"secret": "a-wrong-secret"})
    assert "a-wrong-secret" not in str(caught.value)
    with pytest.raises(sk.Error, match="does not exist"):
        sk.open(run)


def test_credentials_reach_only_the_agent_and_a_new_job_brings_its_own(
    server, run, relay, machines, monkeypatch
):
    shared = machines[0]
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    old = sk.Checkpointer(run, shared_memory=shared, storage_options=relay.options)
    old.save(1, state_at(1)).wait()
    (node,) = cli_json("status", "--shared-memory", shared)["runs"]
    assert "URL of its run" in node["storage_problem"]
    seen = [Path(f"/proc/{node['agent_pid']}/{name}") for name in ("cmdline", "environ")]
    seen += [file for file in Path(shared).rglob("*") if file.is_file()]
    texts = [file.read_bytes() for file in seen]
    texts += server.fs.cat(server.fs.find(run)).values()
    assert not [text for text in texts if seaweed.SECRET.encode() in text]
    with pytest.raises(ZeroDivisionError), old:
        raise ZeroDivisionError

    monkeypatch.setitem(fsspec.config.conf, "s3", server.options)
    with sk.Checkpointer(run, shared_memory=shared) as new:
        eventually(lambda: not is_running(node["agent_pid"]), "the old agent's end")
        relay.requests.clear()
        assert (new.restore(state_at(0)), new.restored_from) == (1, "memory")
        new.save(2, state_at(2)).wait()
        assert cli_json("status", "--shared-memory", shared)["runs"][0]["agent_pid"]
    assert (steps_in(server, run), relay.requests) == ([1, 2], [])


EXITING = """
import os, sys, numpy as np, shardkeep as sk
run = sys.argv[1]
assert "fsspec" not in sys.modules
ckpt = sk.Checkpointer(run, shared_memory="/no/such/folder")
ckpt.save(1, {"w": np.arange(9)}).wait()
opened = sk.open(run)
if (child := os.fork()) == 0:
    sys.exit(int(opened["w"][7]))
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
ckpt.save(2, {"w": np.arange(5 << 20)})
"""


def test_with_no_agent_a_fork_reads_and_an_exit_waits_for_the_save(server, run):
    (warning,) = python(EXITING, run).splitlines()
    assert "/no/such/folder" in warning
    assert sk.open(run)["w"][-1] == (5 << 20) - 1


def test_memory_does_not_grow_with_the_checkpoint(run):
    code = """
import sys, numpy as np, shardkeep as sk
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) >> 10
sk.save(sys.argv[1] + "/warm", {"w": np.ones(1)})
state = {"w": np.ones(160 << 20, np.uint8)}
before = peak()
sk.save(sys.argv[1] + "/large", state, max_memory="32MiB")
sk.load(sys.argv[1] + "/large", state, max_memory="32MiB")
print(peak() - before)
"""
    assert int(python(code, run)) <= 40


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_storage_classes_of_dcp(run, relay):
    options = {"storage_options": relay.options}
    dcp.save({"w": torch.arange(5.0)}, storage_writer=StorageWriter(run, **options), no_dist=True)
    state = {"w": torch.zeros(5)}
    dcp.load(state, storage_reader=StorageReader(run, **options), no_dist=True)
    assert state["w"].tolist() == [0, 1, 2, 3, 4]


def test_with_the_server_stopped_in_mid_upload_the_last_commit_survives(
    server, run, relay, machines
):
    def stop(line):
        if re.search("step-000000002.*partNumber=3", line):
            server.kill()

    relay.on_request = stop
    options = relay.options | FEW_TRIES
    with (
        pytest.raises(sk.Error, match=r"step 2.*cannot write 's3://.*safetensors'"),
        sk.Checkpointer(run, keep=1, shared_memory=machines[0], storage_options=options) as ckpt,
    ):
        ckpt.save(1, {"w": large(1)}).wait()
        ckpt.save(2, {"w": large(2)})
    # The machine is lost too. Its agent removes the folder itself once the slots have gone.
    shutil.rmtree(next(Path(machines[0]).iterdir()), ignore_errors=True)
    relay.on_request = lambda line: None
    server.start()
    assert len(uploads_in(server, run)) == 1

    state = {"w": large(0)}
    with sk.Checkpointer(run, shared_memory=machines[1]) as ckpt:
        assert ckpt.restore(state) == 1
    assert np.array_equal(state["w"], large(1))
    assert not uploads_in(server, run)
    assert {name.partition("/")[0] for name in names_in(server, run)} == {"step-000000001"}


def test_the_manuals_examples(server, tmp_path, monkeypatch):
    """The credentials are only in the profile that they name."""
    endpoint, model = server.options["endpoint_url"], torch.nn.Linear(2, 3)
    monkeypatch.chdir(tmp_path)
    Path("config").write_text(
        f"[profile training]\naws_access_key_id = {seaweed.KEY}\n"
        f"aws_secret_access_key = {seaweed.SECRET}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")

    names = {"sk": sk, "state": {"model": model}, "model": torch.nn.Linear(2, 3)}
    block("docs/object-stores.md", "sk.Checkpointer").run(**names)
    assert server.fs.exists("bucket/runs/gpt2/step-000000001/manifest.json")
    assert names["model"].weight.equal(model.weight)

    export = block("docs/object-stores.md", "export FSSPEC_S3").text
    export, replaced = re.subn(r'https://[^"]+', endpoint, export)
    assert replaced == 1
    shell(block("docs/object-stores.md", "shardkeep convert").text, before=export)
    assert load_file("gpt2.safetensors")["model/weight"].tolist() == model.weight.tolist()

"""URLs of any fsspec file system: file:// has folders as HDFS has, and memory:// has none."""

import http.server
import os
import subprocess
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from helpers import (
    PROGRAM,
    cli,
    data_files,
    flip_bit,
    names_in,
    restored,
    save_steps,
    state_at,
    steps_of,
)

import shardkeep as sk
from shardkeep._storage import generic
from shardkeep._storage.client import Client
from shardkeep._trainers import folders


class Faulty(MemoryFileSystem):
    protocol = "faulty"
    released = threading.Event()

    def __init__(self, token, hangs=False, **options):
        super().__init__(**options)
        self._token, self._hangs = token, hangs

    def info(self, path, **options):
        self.released.wait(60 if self._hangs else 0)
        raise PermissionError(f"{self._token} may not GET https://me:pw@host/x?signature=abc")


fsspec.register_implementation("faulty", Faulty, clobber=True)


def test_a_run_by_url_is_the_same_as_by_path(path, tmp_path):
    url = f"file://{path}"
    save_steps(url + "//./", [1, 2, 3], keep=2, shared_memory=tmp_path)
    assert (steps_of(path), len(names_in(path))) == ([2, 3], 2)
    flip_bit(data_files(path)[-1], 4100)
    with sk.Checkpointer(url, shared_memory=tmp_path) as ckpt:
        assert ckpt.restore(state_at(0)) == 2
    assert names_in(path) == ["damaged-step-000000003", "step-000000002"]
    assert restored(path)[:2] == (2, 2)
    cli("convert", url, f"file://{tmp_path}/out/model.safetensors")
    cli("diff", path, tmp_path / "out/model.safetensors")


def test_a_store_without_folders_or_parts(tmp_path):
    url, weights = f"memory://{tmp_path.name}", np.arange(5 << 20, dtype=np.int32).reshape(-1, 8)
    sk.save(url, {"w": weights * 0})
    with pytest.raises(sk.Error, match="already holds a checkpoint"):
        sk.save(url, {"w": weights})
    sk.save(url, {"w": weights}, overwrite=True, max_memory="2MiB")
    opened = sk.open(url)
    assert np.array_equal(opened["w"][:, 3], weights[:, 3])
    assert len(fsspec.filesystem("memory").find(url)) == 4
    fsspec.filesystem("memory").rm(url, recursive=True)
    with pytest.raises(sk.Error, match="is missing"):
        opened["w"][0]


def test_errors_hide_secrets_and_a_hang_times_out():
    with pytest.raises(sk.Error, match=r"'faulty://b/x': \*{3} may not GET https://\*{3}@host/x$"):
        sk.open("faulty://b/x", storage_options={"token": "hunter2"})
    with pytest.raises(sk.Error, match=r"no answer within 0\.05 s"):
        sk.load("faulty://b/x", {}, timeout=0.05, storage_options={"token": "", "hangs": True})
    Faulty.released.set()


@pytest.mark.parametrize("url", ["faulty://me:hunter2@b/x", "faulty://b/x?signature=hunter2"])
def test_a_url_with_a_secret_is_refused_and_not_repeated(url):
    with pytest.raises(sk.Error, match="password or a query") as caught:
        sk.Checkpointer(url)
    said = cli("inspect", url, status=2)
    assert "password or a query" in said
    assert "hunter2" not in said + str(caught.value)


def test_what_cannot_work_is_refused(path):
    url = f"file://{path}"
    for message, call in {
        "Protocol not known": lambda: sk.open("nonesuch://b/x"),
        "chain of URLs": lambda: sk.open("simplecache::memory://x"),
        "give the URL as a str": lambda: sk.open(Path("s3://b/x")),
        "are for a URL": lambda: sk.open(path, storage_options={"anon": True}),
        "must be a dict": lambda: sk.open(url, storage_options="anon"),
        "node_local is for": lambda: sk.save(url, {}, node_local=True),
        "one process's own": lambda: sk.Checkpointer("memory://run"),
        "go to the agent": lambda: sk.Checkpointer(url, storage_options={"x": threading.Lock()}),
        "shared_memory must be on a file system": lambda: sk.Checkpointer(path, shared_memory=url),
        "output folder must be on a file system": lambda: folders.run_folder(url),
    }.items():
        with pytest.raises(sk.Error, match=message):
            call()


def test_the_program_needs_python_only_for_a_url(path):
    sk.save(path, state_at(1))
    env = os.environ | {"SHARDKEEP_PYTHON": "/no/python"}
    local, remote = (
        subprocess.run([PROGRAM, "verify", given], env=env, capture_output=True, check=False)
        for given in (path, f"file://{path}")
    )
    assert (local.returncode, remote.returncode) == (0, 2)
    assert b"A URL needs Python" in remote.stderr


@pytest.fixture
def answering():
    """A server on loopback whose `answers` are a status and a body, by method."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            status, body = self.server.answers.get(self.command, self.server.answers["GET"])
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_DELETE = answer

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server
        server.shutdown()


@pytest.mark.heavy
@pytest.mark.parametrize(
    "answer",
    [
        (403, b""),
        (503, b""),
        (404, b"<html>a proxy's page</html>"),
        (404, b"<Error><Code>NoSuchBucket</Code></Error>"),
        (200, b"<html>a proxy's page</html>"),
    ],
)
def test_no_failure_of_s3_is_taken_for_absence(answering, answer):
    answering.answers = {"GET": answer} | ({"HEAD": (404, b"")} if answer[0] == 200 else {})
    options = {"endpoint_url": answering.url, "key": "dummy", "secret": "dummy"}
    once = {"retries": {"total_max_attempts": 1}, "region_name": "us-east-1"}
    client = Client(options | {"config_kwargs": once}, 60)
    for request in ("size_of", "is_folder", "names_in"):
        with pytest.raises(sk.StorageError):
            client(request, b"s3://bucket/run")


@pytest.mark.heavy
@pytest.mark.parametrize("status", [403, 500, 404])
def test_a_client_that_calls_every_failure_absence_is_not_believed(answering, status):
    answering.answers = {"GET": (status, b"")}
    with pytest.raises(sk.NotFoundError if status == 404 else sk.StorageError):
        sk.open(f"{answering.url}/run")


def test_a_missing_bucket_is_not_a_missing_run(monkeypatch):
    monkeypatch.setattr(generic, "_WITH_BUCKETS", ("memory",))
    fsspec.filesystem("memory").mkdir("there")
    with pytest.raises(sk.NotFoundError):
        sk.open("memory://there/other")
    with pytest.raises(sk.StorageError, match="its bucket does not exist"):
        sk.open("memory://misspelled/run")

"""Runs the tests that need Paddle in one process without PyTorch, from which ranks are forked.

Paddle's key-value store listens on every interface, so that process has a network of its own.
"""

import atexit
import contextlib
import faulthandler
import functools
import importlib
import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

HERE = Path(__file__).parent
_ports = itertools.count(7000, 10)


def in_own_network():
    """A command prefix. The host's name is changed too, as Paddle's launcher looks it up."""
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    setup = 'ip link set lo up; hostname localhost; exec "$@"'
    return ["unshare", *user, "--net", "--uts", "sh", "-ec", setup, "sh"]


def _send_at_once():
    """The store's clients send in bits, and each request would wait 40 ms for an acknowledgment."""
    for file in filter(Path.is_socket, list(Path("/proc/self/fd").iterdir())):
        with contextlib.suppress(OSError), socket.fromfd(int(file.name), 0, 0) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def keep_gloo_groups_apart():
    """Paddle's all meet under the same keys, where a rank may find an earlier group's address."""
    core = paddle.base.core
    create = core.ProcessGroupGloo.create

    def create_apart(store, rank, size, number):
        _send_at_once()
        if number == 0:
            return create(store, rank, size, number)
        if rank == 0:
            port = next(port for port in range(20_000 + number, 32_000, 200) if not _listens(port))
            host = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]
            own = core.TCPStore(host, port, True, 0)
            store.set(f"address{number}", f"{host} {port}")
        else:
            host, port = store.get(f"address{number}").decode().split()
            own = core.TCPStore(host, int(port), False, 0)
        _send_at_once()
        return create(own, rank, size, number)

    core.ProcessGroupGloo.create = create_apart


def _rank_main(folder, rank, size, port, work):
    try:
        output = os.open(Path(folder, f"output{rank}"), os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        faulthandler.register(signal.SIGUSR1, 2)
        if size > 1:
            endpoints = [f"127.0.0.1:{port + 1 + r}" for r in range(size)]
            os.environ.update(
                PADDLE_MASTER=f"127.0.0.1:{port}",
                PADDLE_TRAINER_ID=str(rank),
                PADDLE_TRAINERS_NUM=str(size),
                PADDLE_CURRENT_ENDPOINT=endpoints[rank],
                PADDLE_TRAINER_ENDPOINTS=",".join(endpoints),
                PADDLE_DISTRI_BACKEND="gloo",
                PADDLE_RANK_IN_NODE=str(rank),
                PADDLE_LOCAL_SIZE=str(size),
            )
            keep_gloo_groups_apart()
        Path(folder, f"result{rank}").write_bytes(pickle.dumps(work(rank)))
        # Stay until it is ended, since the others may still be reading from this rank.
        Path(folder, f"done{rank}").touch()
        time.sleep(300)
    except BaseException:
        Path(folder, f"error{rank}").write_text(traceback.format_exc())
    finally:
        os._exit(1)


def _ends_of(folder, kind):
    files = sorted(Path(folder).glob(f"{kind}*"))
    limit = 20_000 // max(len(files), 1) ** 2
    return "".join(f"\n{f.name}: {f.read_text(errors='replace')[-limit:]}" for f in files)


def _listens(port):
    sockets = (line.split() for line in Path("/proc/net/tcp").read_text().splitlines())
    sockets = (*sockets, *map(str.split, Path("/proc/net/tcp6").read_text().splitlines()))
    return any(words[1].endswith(f":{port:04X}") for words in sockets)


def run_ranks(size, work, *args, may_die=(), timeout=60):
    """Runs work(rank, *args) in `size` new processes, and returns their results."""
    with tempfile.TemporaryDirectory() as folder:
        running, port = {}, next(_ports)
        deadline = time.monotonic() + timeout
        for rank in range(size):
            if (pid := os.fork()) == 0:
                _rank_main(folder, rank, size, port, lambda rank: work(rank, *args))
            running[rank] = pid
            # A rank that finds no store sleeps for 3 s before it tries again.
            soon = time.monotonic() + 1
            while size > 1 and rank == 0 and not _listens(port) and time.monotonic() < soon:
                time.sleep(0.005)
        try:
            while not all(Path(folder, f"done{rank}").exists() for rank in running):
                if time.monotonic() > deadline:
                    for pid in running.values():
                        os.kill(pid, signal.SIGUSR1)
                    time.sleep(0.5)
                    raise AssertionError(f"the ranks hang:{_ends_of(folder, 'output')}")
                for rank, pid in list(running.items()):
                    if os.waitpid(pid, os.WNOHANG)[0]:
                        del running[rank]
                        assert not (errors := _ends_of(folder, "error")), errors
                        assert rank in may_die, f"rank {rank} died:{_ends_of(folder, 'output')}"
                time.sleep(0.01)
        finally:
            for pid in running.values():
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        results = [Path(folder, f"result{rank}") for rank in range(size)]
        return [pickle.loads(r.read_bytes()) if r.exists() else None for r in results]


def run_joined(size, work, *args, **options):
    """The same, in ranks that have called init_parallel_env."""

    def joined(rank):
        paddle.distributed.init_parallel_env()
        return work(rank, *args)

    return run_ranks(size, joined, **options)


def die_together():
    """Kills this rank, once all ranks have come this far."""
    if paddle.distributed.get_world_size() > 1:
        paddle.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def notices():
    """A list that gets what Shardkeep logs in this process from now on."""
    seen = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: seen.append(record.getMessage())
    logging.getLogger("shardkeep").addHandler(handler)
    return seen


@functools.cache
def _server(python, *modules, **variables):
    threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    server = subprocess.Popen(
        [*in_own_network(), python, __file__, *modules],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | threads | {"GLOO_SOCKET_IFNAME": "lo"} | variables,
    )
    atexit.register(server.stdin.close)
    return server


def _served(test, *command, **variables):
    if "PADDLE_RANKS_SERVER" in os.environ:
        return test

    @functools.wraps(test)
    def ask(**arguments):
        server = _server(*command, **variables)
        pickle.dump((test.__module__, test.__name__, arguments), server.stdin)
        server.stdin.flush()
        failure = pickle.load(server.stdout)
        assert failure is None, failure

    return ask


def with_paddle(test):
    """Has the test run in a fork of that process."""
    return _served(test, sys.executable)


def with_paddlenlp(test, **variables):
    """The same, in a process that has PaddleNLP too."""
    python = Path(sys.prefix, "paddlenlp/bin/python")
    return _served(test, python, "paddlenlp.trainer", "paddlenlp.transformers", **variables)


def with_auto_trainer(test):
    """The same under Paddle 3.1, the last release under which AutoTrainer can be imported."""
    return with_paddlenlp(test, PYTHONPATH=str(Path(sys.prefix, "paddle-3.1")))


class _Later:
    """A module that is imported on first use, so that pytest's own process never does."""

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") or "PADDLE_RANKS_SERVER" not in os.environ:
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


paddle, paddlenlp = _Later("paddle"), _Later("paddlenlp")


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    os.environ["PADDLE_RANKS_SERVER"] = "1"
    for module in ("paddle.distributed.fleet", "pytest", *sys.argv[1:]):
        importlib.import_module(module)
    # An import may have noted that this process is alone.
    sys.modules["paddle.distributed.parallel"]._global_parallel_env = None
    importlib.import_module("shardkeep._frameworks.paddle")
    ranks = importlib.import_module("paddle_ranks")
    while sys.stdin.buffer.peek(1):
        module, name, arguments = pickle.load(sys.stdin.buffer)
        failure = None
        try:
            test = functools.partial(getattr(importlib.import_module(module), name), **arguments)
            ranks.run_ranks(1, lambda _, test=test: test(), timeout=200)
        except Exception:
            failure = traceback.format_exc()
        ranks._ports = itertools.count(next(ranks._ports) + 200, 10)
        pickle.dump(failure, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()

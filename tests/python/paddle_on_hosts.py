"""One of the ranks that `Cluster.launch_paddle` starts."""

import faulthandler
import importlib
import os
import pickle
import signal
import time
import traceback
from pathlib import Path

from paddle_ranks import _listens, _send_at_once, paddle


def notes():
    """The job's folder, which all hosts and the test see."""
    return Path(os.environ["NOTES"])


def wait_for(name, count=1):
    while len(list(notes().glob(name))) < count:
        time.sleep(0.02)


def _keep_gloo_groups_apart():
    """As in paddle_ranks.py, with each group's own store on the host of its first rank."""
    core = paddle.base.core
    create = core.ProcessGroupGloo.create

    def create_apart(store, rank, size, number):
        _send_at_once()
        if number == 0:
            return create(store, rank, size, number)
        if rank == 0:
            host = os.environ["PADDLE_CURRENT_ENDPOINT"].rpartition(":")[0]
            port = next(port for port in range(20_000 + number, 32_000, 200) if not _listens(port))
            own = core.TCPStore(host, port, True, 0)
            store.set(f"address{number}", f"{host} {port}")
        else:
            host, port = store.get(f"address{number}").decode().split()
            own = core.TCPStore(host, int(port), False, 0)
        _send_at_once()
        return create(own, rank, size, number)

    core.ProcessGroupGloo.create = create_apart


def main():
    rank, size = int(os.environ["PADDLE_TRAINER_ID"]), int(os.environ["PADDLE_TRAINERS_NUM"])
    faulthandler.register(signal.SIGUSR1)
    try:
        module, name, args = pickle.loads((notes() / "work").read_bytes())
        work = getattr(importlib.import_module(module), name)
        if size > 1:
            _keep_gloo_groups_apart()
            paddle.distributed.init_parallel_env()
        result = pickle.dumps(work(rank, *args))
    except BaseException:
        traceback.print_exc()
        (notes() / f"failed-{rank}").touch()
        os._exit(1)
    (notes() / f"result-{rank}").write_bytes(result)
    wait_for("result-*", size)  # The job's store ends with rank 0.


if __name__ == "__main__":
    main()

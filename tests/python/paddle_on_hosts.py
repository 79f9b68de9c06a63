"""One of the ranks that `Cluster.launch_paddle` starts."""

import faulthandler
import importlib
import os
import pickle
import signal
import time
import traceback
from pathlib import Path

from paddle_ranks import keep_gloo_groups_apart, paddle


def notes():
    """The job's folder, which all hosts and the test see."""
    return Path(os.environ["NOTES"])


def wait_for(name, count=1):
    while len(list(notes().glob(name))) < count:
        time.sleep(0.02)


def main():
    rank, size = int(os.environ["PADDLE_TRAINER_ID"]), int(os.environ["PADDLE_TRAINERS_NUM"])
    faulthandler.register(signal.SIGUSR1)
    try:
        module, name, args = pickle.loads((notes() / "work").read_bytes())
        work = getattr(importlib.import_module(module), name)
        if size > 1:
            keep_gloo_groups_apart()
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

"""What the channels of all frameworks are tested with."""

import os
import signal
import threading

import numpy as np
import pytest

import shardkeep as sk


def kill_within_a_message(channel, rank, processes, dying, size):
    """Rank 1 sends `size` bytes to rank 0, and one of the two `processes` is killed meanwhile."""
    data = np.full(size, rank, np.uint8)
    own = [(1 - rank, memoryview(data))]

    def kill():
        while not data[0]:
            pass
        os.kill(processes[dying], signal.SIGKILL)

    if rank == 0:
        threading.Thread(target=kill).start()
    with pytest.raises(sk.TimedOutError, match=f"a test failed at rank {dying}"):
        channel.exchange(*((own, []) if rank else ([], own)), "a test", 3600)
    return "failed"

"""Runs a test on a GPU, and on the stand-in for one."""

import logging.handlers

import pytest
from helpers import needs_gpu, run_ranks
from stand_in_gpu import NAME, Gpu

anywhere = pytest.mark.parametrize("device", [NAME, pytest.param("cuda", marks=needs_gpu)])


def on(device, work, ranks=1, *, falls_back=False):
    """Runs work(rank, gpu) in new processes; `gpu` is the stand-in, or None.

    The fallback on PyTorch's copies would hide a fault of Shardkeep's own, so it fails the test.
    """

    def main(rank):
        log = logging.handlers.BufferingHandler(10**6)
        logging.getLogger("shardkeep").addHandler(log)
        result = work(rank, Gpu() if device == NAME else None)
        told = [text for one in log.buffer if "ordinary copies" in (text := one.getMessage())]
        assert len(told) == falls_back, told
        return result

    return run_ranks(ranks, main)

"""Bytes from one rank to another, over a gloo group."""

import collections
import contextlib
import datetime
from typing import Any

import torch

from shardkeep.adapters import Channel, PeerBuffers, TimedOutError

_UNUSED_TAG = 2**31 - 1


def _close(gloo: Any) -> None:
    """Gloo cannot be told to stop, but a wait that times out closes all of its connections."""
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            try:
                work = gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)
            except RuntimeError:  # That one is closed already.
                continue
            with contextlib.suppress(RuntimeError):
                work.wait(datetime.timedelta(milliseconds=1))


def transfer(
    gloo: Any, sent: PeerBuffers, received: PeerBuffers, timeout: float
) -> tuple[int, str] | None:
    """Sends and receives. If that fails, it returns the peer and the cause, and closes `gloo`."""
    works = []
    peer = -1
    try:
        for post, buffers in ((gloo.recv, received), (gloo.send, sent)):
            tags: collections.Counter[int] = collections.Counter()
            for peer, view in buffers:
                tags[peer] += 1
                tensor = torch.frombuffer(view, dtype=torch.uint8)
                works.append((peer, post([tensor], peer, tags[peer])))
        for waited_for, work in works:
            peer = waited_for
            work.wait(datetime.timedelta(seconds=timeout))
    except BaseException as error:
        _close(gloo)  # The caller is about to free the memory.
        if isinstance(error, RuntimeError):
            return peer, str(error)
        raise
    return None


class GlooChannel(Channel):
    """Unlike a side group, it is not built anew when it breaks."""

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo

    def exchange(
        self, sent: PeerBuffers, received: PeerBuffers, phase: str, timeout: float
    ) -> None:
        if failure := transfer(self._gloo, sent, received, timeout):
            peer, cause = failure
            raise TimedOutError(
                f"{phase} failed at rank {peer} (the timeout is {timeout:g} s): {cause}"
            )

    def close(self) -> None:
        _close(self._gloo)

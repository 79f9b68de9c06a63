"""Bytes from one rank to another, over a gloo group."""

import collections
import contextlib
import datetime
import queue
import threading
from typing import Any

import torch

from shardkeep.adapters import Channel, PeerBuffers, TimedOutError

_UNUSED_TAG = 2**31 - 1
_PATIENCE = 1.0  # The seconds after which a wait looks at its connection.


def _await_nothing(gloo: Any, peer: int) -> Any:
    """Posts a receive that no rank answers. It raises if the connection is closed."""
    return gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG)


def _close(gloo: Any) -> None:
    """Gloo cannot be told to stop, but a wait that times out closes all of its connections."""
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with contextlib.suppress(RuntimeError):
                _await_nothing(gloo, peer).wait(datetime.timedelta(milliseconds=1))


class _Waits:
    """Waits for gloo's works in turn, on a thread that can be left behind.

    If a connection closes in the middle of a message, gloo lets that wait run until its timeout.
    """

    def __init__(self, works: list[Any], timeout: float) -> None:
        self._works, self._timeout = works, datetime.timedelta(seconds=timeout)
        self._outcomes: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._wait, name="shardkeep-links", daemon=True)

    def _wait(self) -> None:
        try:
            for work in self._works:
                work.wait(self._timeout)
                self._outcomes.put(None)
        except Exception as error:
            self._outcomes.put(error)

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError:  # No thread is to be had.
            self._wait()

    def await_next(self, gloo: Any, peer: int) -> None:
        closed: RuntimeError | None = None
        while True:
            try:
                error = self._outcomes.get(timeout=_PATIENCE)
                break
            except queue.Empty:
                if error := closed:  # Only now, as the work may have ended just before the close.
                    break
            try:
                _await_nothing(gloo, peer)
            except RuntimeError as cause:
                closed = cause
        if error:
            raise error

    def end(self) -> None:
        if self._thread.is_alive():
            self._thread.join(_PATIENCE)


def transfer(
    gloo: Any, sent: PeerBuffers, received: PeerBuffers, timeout: float
) -> tuple[int, str] | None:
    """Sends and receives. If that fails, it returns the peer and the cause, and closes `gloo`."""
    works: list[Any] = []
    waits, peer = _Waits(works, timeout), -1
    try:
        for post, buffers in ((gloo.recv, received), (gloo.send, sent)):
            tags: collections.Counter[int] = collections.Counter()
            for peer, view in buffers:
                tags[peer] += 1
                works.append(post([torch.frombuffer(view, dtype=torch.uint8)], peer, tags[peer]))
        if works:
            waits.start()
        for peer, _ in (*received, *sent):
            waits.await_next(gloo, peer)
    except BaseException as error:
        _close(gloo)  # The caller is about to free the memory.
        if isinstance(error, RuntimeError):
            return peer, str(error)
        raise
    finally:
        waits.end()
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

"""Bytes from one rank to another, over ZeroMQ. This module needs the extra `paddle`.

Paddle's gloo cannot carry them. Its send and recv release the GIL, but block even with
sync_op=False. They number their messages for the whole group, so a message between two ranks makes
the next one to a third hang. They give up after a fixed 30 s, and nothing closes a group. NCCL
would put the bytes among training's kernels, and paddle.distributed.rpc is not in every wheel.

multiprocessing.connection takes the GIL for every read, which slows it most beside a busy main
thread. It also has no timeouts and no IPv6, and a stranger who says nothing blocks its listener.
"""

import functools
import os
import secrets
import socket
import threading
import time
import weakref
from collections import ChainMap, deque
from collections.abc import Callable, Iterable

import zmq

from shardkeep._frameworks.roll_call import link_failure
from shardkeep.adapters import Channel, PeerBuffers, TimedOutError

if zmq.pyzmq_version_info() < (26, 4):
    raise ImportError(f"pyzmq {zmq.__version__} is older than 26.4")

_PIECE = 16 << 20  # Large, since each call of ZeroMQ may have to wait for the GIL.
_WINDOW = 32 << 20  # The bytes that a rank has on their way, as copies. More cost page faults.
_TICK = 0.1  # How often a rank that waits looks up.
_PATIENCE = 1.0  # The seconds that a peer's last message may take after its connection has closed.
_SILENCE = 10.0  # The seconds without a heartbeat after which a channel's peer counts as gone.

_Pieces = dict[int, deque[memoryview]]  # By peer. None is empty.


class _PeerError(ConnectionError):
    def __init__(self, peer: int, cause: str) -> None:
        super().__init__(f"at rank {peer}, {cause}")
        self.peer, self.cause = peer, cause


def _check_passwords(requests: zmq.Socket) -> None:
    """ZeroMQ asks here before it lets anything in. A listener's password is its ZAP domain."""
    while True:
        version, number, domain, *_, password = requests.recv_multipart()
        status = b"200" if secrets.compare_digest(password, domain) else b"400"
        requests.send_multipart([version, number, status, b"", b"", b""])


@functools.cache
def _context_of(process: int) -> zmq.Context:
    """It is never ended, so that nothing waits for it at exit or in a fork."""
    context = zmq.Context()
    context.linger = int(_PATIENCE * 1000)
    context.sndhwm = context.rcvhwm = 0  # Or messages would be dropped. The window is the limit.
    requests = context.socket(zmq.REP)
    requests.bind("inproc://zeromq.zap.01")
    threading.Thread(None, _check_passwords, "shardkeep-links", [requests], daemon=True).start()
    return context


def _pieces(buffers: PeerBuffers) -> _Pieces:
    pieces: _Pieces = {}
    for peer, buffer in buffers:
        for at in range(0, buffer.nbytes, _PIECE):
            pieces.setdefault(peer, deque()).append(buffer.cast("B")[at : at + _PIECE])
    return pieces


def _take(pieces: _Pieces, peer: int) -> memoryview:
    return (pieces[peer] if len(pieces[peer]) > 1 else pieces.pop(peer)).popleft()


def _close(process: int, inbox: zmq.Socket, outbox: zmq.Socket, losses: zmq.Socket) -> None:
    if process == os.getpid():
        outbox.disable_monitor()
        for one in (inbox, outbox, losses):
            one.close()


class Links(Channel):
    """Listens at `host`, and connects to a peer when it first exchanges with it.

    A receiver sends an empty message when it is ready, and another for each piece that it gets.

    Attributes:
        address: What its peers need to reach it, with the password.
        addresses: Those of all ranks, which its owner must set.
    """

    def __init__(self, rank: int, host: str, has_heartbeats: bool) -> None:
        """Heartbeats show a close that forked workers hide, as they have the connections too."""
        self.addresses: list[str] = []
        self._process = os.getpid()
        self._peers: dict[int, bytes] = {}  # The endpoints that it has connected to.
        self._lost: dict[bytes, float] = {}  # When it found each closed.
        self._ready: set[int] = set()  # A peer may be ready for this rank's next exchange.
        self._is_closed = False
        self._in_use = threading.Lock()
        ip, password = str(socket.getaddrinfo(host, 0)[0][4][0]), secrets.token_hex(16)
        try:
            context = _context_of(self._process)
            inbox = self._inbox = context.socket(zmq.ROUTER)
            outbox = self._outbox = context.socket(zmq.ROUTER)
            self._losses = outbox.get_monitor_socket(
                zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED, f"inproc://{secrets.token_hex()}"
            )
            self._end = weakref.finalize(self, _close, self._process, inbox, outbox, self._losses)
            self._end.atexit = False  # A Checkpointer that is closed at exit still needs it.
            outbox.routing_id, outbox.plain_username = b"%d" % rank, b"shardkeep"
            outbox.reconnect_ivl = -1  # A new connection would hide the loss of messages.
            if has_heartbeats:
                outbox.heartbeat_ivl, outbox.heartbeat_timeout = 1000, int(_SILENCE * 1000)
            inbox.plain_server, inbox.zap_domain = True, password.encode()
            inbox.maxmsgsize, inbox.rcvtimeo, inbox.ipv6 = _PIECE, int(_TICK * 1000), ":" in ip
            inbox.bind(f"tcp://[{ip}]:*" if ":" in ip else f"tcp://{ip}:*")
        except zmq.ZMQError as error:
            raise OSError(f"it cannot listen at {host!r}: {error}") from error
        self.address = f"{inbox.getsockopt_string(zmq.LAST_ENDPOINT)} {password}"

    def exchange(
        self, sent: PeerBuffers, received: PeerBuffers, phase: str, timeout: float
    ) -> None:
        try:
            self.transfer(sent, received, timeout, idle=lambda: None)
        except _PeerError as error:
            raise TimedOutError(link_failure(phase, timeout, error.peer, error.cause)) from None

    def transfer(
        self, sent: PeerBuffers, received: PeerBuffers, timeout: float, idle: Callable[[], None]
    ) -> None:
        """Sends and receives. It may raise an OSError, or what `idle` raises, and then closes."""
        try:
            with self._in_use:
                self._move(sent, received, timeout, idle)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._is_closed = True
        if self._process == os.getpid():
            with self._in_use:  # A socket is for one thread at a time.
                self._end()

    def _move(
        self, sent: PeerBuffers, received: PeerBuffers, timeout: float, idle: Callable[[], None]
    ) -> None:
        unasked, unfilled, on_the_way = _pieces(sent), _pieces(received), 0
        asked: deque[tuple[int, deque[memoryview]]] = deque()
        unconfirmed: _Pieces = {}
        awaited = ChainMap(unasked, unfilled, unconfirmed)
        for peer in awaited:
            self._connect(peer)
        for peer in unfilled:
            self._send(peer, b"")
        while awaited or asked:
            for peer in unasked.keys() & self._ready:
                self._ready.remove(peer)
                asked.append((peer, unasked.pop(peer)))
            while asked and on_the_way < _WINDOW:
                peer, pieces = asked.popleft()
                self._send(peer, pieces[0])
                on_the_way += len(pieces[0])
                unconfirmed.setdefault(peer, deque()).append(pieces.popleft())
                if pieces:
                    asked.append((peer, pieces))  # In turns, so that none of them times out.
            peer = self._next_sender(awaited, timeout, idle)
            room = unfilled[peer][0] if peer in unfilled else bytearray()
            if size := self._inbox.recv_into(room):
                if size != len(room):
                    raise _PeerError(peer, f"it has sent {size} bytes, and not {len(room)}")
                self._send(peer, b"")
                _take(unfilled, peer)
            elif peer in unconfirmed:
                on_the_way -= len(_take(unconfirmed, peer))
            else:
                self._ready.add(peer)

    def _connect(self, peer: int) -> None:
        if self._is_closed:
            raise _PeerError(peer, "this rank has closed its connections")
        if peer not in self._peers:
            endpoint, password = self.addresses[peer].split()
            self._outbox.connect_routing_id = b"%d" % peer
            self._outbox.plain_password, self._outbox.ipv6 = password.encode(), "[" in endpoint
            self._outbox.connect(endpoint)
            self._peers[peer] = endpoint.encode()

    def _send(self, peer: int, message: bytes | memoryview) -> None:
        self._outbox.send_multipart([b"%d" % peer, message])

    def _next_sender(self, awaited: Iterable[int], timeout: float, idle: Callable[[], None]) -> int:
        deadline = time.monotonic() + timeout
        while not self._is_closed:
            try:
                return int(self._inbox.recv())
            except zmq.Again:
                now = time.monotonic()
            while self._losses.poll(0):
                self._lost.setdefault(self._losses.recv_multipart()[1], now)
            for peer in awaited:
                if now > self._lost.get(self._peers[peer], now) + _PATIENCE:
                    raise _PeerError(peer, "the connection is lost")
            if now > deadline:
                raise _PeerError(next(iter(awaited)), "there was no answer")
            idle()
        raise _PeerError(next(iter(awaited)), "this rank has closed its connections")

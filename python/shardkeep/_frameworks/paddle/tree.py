"""Sums words over ranks, up and down a tree of connections."""

import contextlib
import secrets
import select
import socket
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")

_FAN_OUT = 8
_TICK = 0.1  # How often a rank that waits calls `idle`.
_TOKEN_BYTES = 16


class Tree:
    """Any call may raise an OSError, or what `idle` raises. After that it can only be closed."""

    def __init__(self, rank: int, size: int, host: str) -> None:
        self.parent = (rank - 1) // _FAN_OUT if rank else None
        self.address = ""  # What its children need to reach it.
        self.idle: Callable[[], None] = lambda: None
        self._expected = len(range(rank * _FAN_OUT + 1, size)[:_FAN_OUT])
        self._token = secrets.token_bytes(_TOKEN_BYTES)
        self._sockets: list[socket.socket] = []
        self._children: list[socket.socket] = []
        self._up: socket.socket | None = None
        if self._expected:
            family = socket.getaddrinfo(host, 0)[0][0]
            self._listener = self._own(socket.create_server((host, 0), family=family))
            self.address = f"{host} {self._listener.getsockname()[1]} {self._token.hex()}"

    def _own(self, connection: socket.socket) -> socket.socket:
        self._sockets.append(connection)
        connection.settimeout(_TICK)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def join(self, address: str, timeout: float) -> None:
        """`address` is the parent's."""
        host, port, token = address.split()
        self._up = self._own(socket.create_connection((host, int(port)), timeout))
        self._send(self._up, bytes.fromhex(token))

    def admit(self) -> None:
        """Waits for its children. Anything else that connects is turned away."""
        greetings: dict[socket.socket, bytes] = {}
        while len(self._children) < self._expected:
            if not (ready := _readable([self._listener, *greetings], _TICK)):
                self.idle()
            for connection in ready:
                if connection is self._listener:
                    greetings[self._own(connection.accept()[0])] = b""
                    continue
                so_far, more = greetings.pop(connection), b""
                with contextlib.suppress(OSError):
                    more = connection.recv(_TOKEN_BYTES - len(so_far))
                if more and len(so_far + more) < _TOKEN_BYTES:
                    greetings[connection] = so_far + more
                elif secrets.compare_digest(so_far + more, self._token):
                    self._children.append(connection)
                else:
                    connection.close()
        for connection in (self._listener, *greetings) if self._expected else ():
            connection.close()

    def sum(self, words: bytearray) -> None:
        total, part = np.frombuffer(words, np.uint64), bytearray(len(words))
        for child in self._children:
            self._receive(child, part)
            total += np.frombuffer(part, np.uint64)
        if _readable(self._children, 0):  # The words of one that has given up do not count.
            raise ConnectionError("a rank has closed its connection")
        if self._up is not None:
            self._send(self._up, words)
            self._receive(self._up, words)
        for child in self._children:
            self._send(child, words)

    def close(self) -> None:
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # Forked processes have it open too.
            connection.close()

    def _patiently(self, call: Callable[[Any], T], view: memoryview) -> T:
        while True:
            try:
                return call(view)
            except TimeoutError as error:
                if error.errno is not None:  # The network's, and no tick.
                    raise
            self.idle()

    def _send(self, connection: socket.socket, data: bytes | bytearray) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._patiently(connection.send, rest) :]

    def _receive(self, connection: socket.socket, data: bytearray) -> None:
        rest = memoryview(data)
        while rest:
            if not (count := self._patiently(connection.recv_into, rest)):
                raise ConnectionError("a rank has closed its connection")
            rest = rest[count:]


def _readable(connections: list[socket.socket], seconds: float) -> list[socket.socket]:
    poll, by_number = select.poll(), {connection.fileno(): connection for connection in connections}
    for number in by_number:
        poll.register(number, select.POLLIN)
    return [by_number[number] for number, _ in poll.poll(seconds * 1000)]

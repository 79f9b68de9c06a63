"""The plain way to a GPU's memory, which checks the side stream's, and replaces it if need be."""

import abc
import bisect
import ctypes
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardkeep.adapters import Device, DeviceCopy, DeviceView

from .runtime import POINTER_BITS

Bytes = NDArray[np.uint8]
HostMemory: Any = ctypes.c_char * (1 << POINTER_BITS)
_PIECE = 8 << 20
_WEIGHTS = np.frombuffer(Device.DIGEST_WEIGHTS, np.int64)


def host_bytes(address: int, size: int) -> Bytes:
    return np.frombuffer(HostMemory.from_address(address), np.uint8, size)


def _host_sums(copy: DeviceCopy) -> NDArray[np.int64]:
    return host_bytes(copy[0], copy[1] // Device.DIGEST_ROW * 8).view(np.int64)


def _pieces(views: Iterable[DeviceView]) -> Iterator[DeviceView]:
    """Cuts long runs of bytes. All other views are short already."""
    for view in views:
        address, item, shape, strides = view
        if (item, strides) != (1, (1,)):
            yield view
            continue
        for at in range(0, shape[0], _PIECE):
            yield address + at, 1, (min(_PIECE, shape[0] - at),), (1,)


def _places(host: Bytes, views: Iterable[DeviceView]) -> Iterator[tuple[DeviceView, Bytes]]:
    """Each view, and its part of `host`."""
    at = 0
    for view in views:
        yield view, host[at : (at := at + view[1] * math.prod(view[2]))]


def _are_equal(first: Bytes, second: Bytes) -> bool:
    kind = np.uint8 if len(first) % 8 else np.uint64
    return np.array_equal(first.view(kind), second.view(kind))


class Ordinary(abc.ABC):
    """The framework's own blocking copies, one for each view. It is for one thread at a time."""

    def __init__(self, owners: Iterable[tuple[int, int, Any]]) -> None:
        """`owners` are the framework's objects for the state's memory: address, size and object."""
        self._owners: dict[int, Any] = {}
        end = 0
        for address, size, owner in sorted(owners, key=lambda one: (one[0], -one[1])):
            if address + size > end:  # Otherwise it lies within another.
                end = address + size
                self._owners[address] = owner
        self._addresses = list(self._owners)
        self._buffer: Bytes = np.empty(0, np.uint8)

    @abc.abstractmethod
    def _read(self, view: DeviceView, place: Bytes) -> None:
        """Copies the view's elements to `place`, densely."""

    @abc.abstractmethod
    def _write(self, view: DeviceView, place: Bytes) -> None:
        """The reverse of `_read`."""

    def _owner_of(self, address: int) -> tuple[Any, int]:
        """The object that has it, and the bytes that come before it there."""
        start = self._addresses[bisect.bisect_right(self._addresses, address) - 1]
        return self._owners[start], address - start

    def _fetch(self, size: int, views: Iterable[DeviceView]) -> Bytes:
        """Their bytes, until the next call."""
        if len(self._buffer) < size:
            self._buffer = np.empty(size, np.uint8)
        for view, place in _places(self._buffer, views):
            self._read(view, place)
        return self._buffer[:size]

    def download(self, copy: DeviceCopy) -> None:
        for view, place in _places(host_bytes(*copy[:2]), copy[2]):
            self._read(view, place)

    def upload(self, copy: DeviceCopy) -> None:
        for view, place in _places(host_bytes(*copy[:2]), copy[2]):
            self._write(view, place)

    def _sums(self, copy: DeviceCopy) -> Iterator[NDArray[np.int64]]:
        """Those of its rows, some at a time."""
        _, size, views = copy
        parts = [(size, views)]
        if size > Device.STAGING_BYTES:
            parts = [(piece[2][0], [piece]) for piece in _pieces(views)]
        for part in parts:
            rows = self._fetch(*part).view(np.int32).reshape(-1, len(_WEIGHTS))
            yield np.einsum("ij,j->i", rows, _WEIGHTS)

    def digest(self, copy: DeviceCopy) -> None:
        np.concatenate(list(self._sums(copy)), out=_host_sums(copy))

    def agrees(self, way: str, copy: DeviceCopy) -> bool:
        """Whether the host and the device have what that copy should have left.

        Of a digest it checks only the first sums, or the bytes would cross the bus after all.
        """
        if way == "digest":
            first = next(self._sums(copy))
            return np.array_equal(_host_sums(copy)[: len(first)], first)
        return all(
            _are_equal(place, self._fetch(len(place), [piece]))
            for piece, place in _places(host_bytes(*copy[:2]), _pieces(copy[2]))
        )

"""The plain way to a GPU's memory, which checks the side stream's, and replaces it if need be."""

import bisect
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from shardkeep.adapters import Device, DeviceCopy, DeviceView

from .side_stream import OF_SIZE, digest_weights, host_bytes, host_sums

_PIECE = 8 << 20


def _pieces(views: Iterable[DeviceView]) -> Iterator[DeviceView]:
    """Cuts long runs of bytes. All other views are short already."""
    for view in views:
        address, item, shape, strides = view
        if (item, strides) != (1, (1,)):
            yield view
            continue
        for at in range(0, shape[0], _PIECE):
            yield address + at, 1, (min(_PIECE, shape[0] - at),), (1,)


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    kind = np.uint8 if len(first) % 8 else np.uint64
    return np.array_equal(first.numpy().view(kind), second.numpy().view(kind))


class Ordinary:
    """Blocking copies, one for each view, through the storages of the state's own tensors.

    It is for one thread at a time.
    """

    def __init__(self, tensors: Iterable[torch.Tensor], first_address: int) -> None:
        self._storages: dict[int, torch.UntypedStorage] = {}  # Each has its address for a key.
        end = 0
        storages = (tensor.untyped_storage() for tensor in tensors)
        for storage in sorted(storages, key=lambda one: (one.data_ptr(), -one.nbytes())):
            if storage.data_ptr() + storage.nbytes() > end:  # Otherwise it lies within another.
                end = storage.data_ptr() + storage.nbytes()
                self._storages[first_address + storage.data_ptr()] = storage
        self._addresses = list(self._storages)
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def _view(self, view: DeviceView) -> torch.Tensor:
        address, item, shape, strides = view
        start = self._addresses[bisect.bisect_right(self._addresses, address) - 1]
        storage = self._storages[start]
        empty = torch.empty(0, dtype=OF_SIZE[item], device=storage.device)
        return empty.set_(storage).as_strided(shape, strides, (address - start) // item)

    def _pairs(
        self, host: torch.Tensor, views: Iterable[DeviceView]
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each view's place in `host`, and the view."""
        at = 0
        for view in views:
            _, item, shape, _ = view
            place = host[at : (at := at + item * math.prod(shape))]
            yield torch.frombuffer(place.numpy(), dtype=OF_SIZE[item]).view(shape), self._view(view)

    def _fetch(self, size: int, views: Iterable[DeviceView]) -> torch.Tensor:
        """Their bytes, until the next call."""
        if len(self._buffer) < size:
            self._buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
        for place, view in self._pairs(self._buffer, views):
            place.copy_(view)
        return self._buffer[:size]

    def download(self, copy: DeviceCopy) -> None:
        for place, view in self._pairs(host_bytes(*copy[:2]), copy[2]):
            place.copy_(view)

    def upload(self, copy: DeviceCopy) -> None:
        for place, view in self._pairs(host_bytes(*copy[:2]), copy[2]):
            view.copy_(place)

    def _sums(self, copy: DeviceCopy) -> Iterator[torch.Tensor]:
        """Those of its rows, some at a time."""
        _, size, views = copy
        parts = [(size, views)]
        if size > Device.STAGING_BYTES:
            parts = [(piece[2][0], [piece]) for piece in _pieces(views)]
        weights = digest_weights().numpy()
        for part in parts:
            rows = self._fetch(*part).numpy().view(np.int32).reshape(-1, len(weights))
            yield torch.from_numpy(np.einsum("ij,j->i", rows, weights))

    def digest(self, copy: DeviceCopy) -> None:
        torch.cat(list(self._sums(copy)), out=host_sums(copy))

    def agrees(self, way: str, copy: DeviceCopy) -> bool:
        """Whether the host and the device have what that copy should have left.

        Of a digest it checks only the first sums, or the bytes would cross the bus after all.
        """
        if way == "digest":
            first = next(self._sums(copy))
            return torch.equal(host_sums(copy)[: len(first)], first)
        address = copy[0]
        for piece in _pieces(copy[2]):
            size = piece[1] * math.prod(piece[2])
            if not _are_equal(host_bytes(address, size), self._fetch(size, [piece])):
                return False
            address += size
        return True

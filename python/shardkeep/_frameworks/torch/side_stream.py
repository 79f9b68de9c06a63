"""The fast way to a GPU's memory: batched copies and digests on a stream of Shardkeep's own."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from shardkeep._frameworks.devices.ordinary import HostMemory
from shardkeep._frameworks.devices.runtime import POINTER_BITS, is_direct
from shardkeep.adapters import Device, DeviceCopy, DeviceView

OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_ORIGIN = 1 << 12  # The lowest pointer. PyTorch takes a storage at 0 for a missing one.
_LARGEST_ITEM = max(OF_SIZE)
_MANY_VIEWS = 16


def _host_bytes(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer(HostMemory.from_address(address), dtype=torch.uint8, count=size)


def _host_sums(copy: DeviceCopy) -> torch.Tensor:
    """Where the sums of a digest's rows go."""
    return _host_bytes(copy[0], copy[1] // Device.DIGEST_ROW * 8).view(torch.int64)


class _Join(NamedTuple):
    """Views that one kernel can join along their first dimension, and their place when joined."""

    parts: list[torch.Tensor]
    joined: torch.Tensor

    def pack(self) -> None:
        if len(self.parts) == 1:
            self.joined.copy_(self.parts[0])
        else:
            torch.cat(self.parts, out=self.joined)

    def unpack(self) -> None:
        torch._foreach_copy_(self.parts, self.joined.split([len(part) for part in self.parts]))


def _kind_of(view: torch.Tensor) -> tuple[torch.dtype, torch.Size, int]:
    return view.dtype, view.shape[1:], id(view) if view.ndim > 2 else 0


class SideStream:
    """A device's side stream, and the one buffer in which small and strided tensors are joined.

    Its views are of a storage that spans all of the device's addresses and owns none. So they keep
    no tensor alive, and serve again at the next save. Its methods only queue work, and are to be
    called with `stream` as the current one.
    """

    def __init__(self, device: torch.device, runtime: Any, first_address: int) -> None:
        self._device, self._first_address = device, first_address
        self.stream = runtime.new_stream(device)
        everything = torch._C._construct_storage_from_data_pointer(
            _ORIGIN, device, 1 << POINTER_BITS
        )
        with torch.inference_mode(False):
            self._flats = {
                item: torch.empty(0, dtype=dtype, device=device).set_(everything)
                for item, dtype in OF_SIZE.items()
            }
            with runtime.on(self.stream):
                size = Device.STAGING_BYTES + _LARGEST_ITEM
                self._staging = torch.empty(size, dtype=torch.uint8, device=device)
        self._known_joins = functools.lru_cache(maxsize=64)(self._joins)

    def _view(self, view: DeviceView) -> torch.Tensor:
        address, item, shape, strides = view
        offset = address - self._first_address - _ORIGIN
        return self._flats[item].as_strided(shape, strides, offset // item)

    def _joins(self, at: int, views: tuple[DeviceView, ...]) -> list[_Join]:
        joins = []
        for (dtype, rest, _), alike in itertools.groupby(map(self._view, views), _kind_of):
            parts = list(alike)
            size = sum(part.nbytes for part in parts)
            joins.append(_Join(parts, self._staging[at : at + size].view(dtype).view(-1, *rest)))
            at += size
        return joins

    def _packed(self, first: int, size: int, views: Sequence[DeviceView]) -> torch.Tensor:
        is_worth_keeping = len(views) >= _MANY_VIEWS
        for join in (self._known_joins if is_worth_keeping else self._joins)(first, tuple(views)):
            join.pack()
        return self._staging[first : first + size]

    def download(self, copy: DeviceCopy) -> None:
        address, size, views = copy
        if is_direct(copy):
            source = self._view(views[0])
        else:  # Each view is aligned as it is on the host.
            source = self._packed(address % _LARGEST_ITEM, size, views)
        _host_bytes(address, size).copy_(source, True)

    def upload(self, copy: DeviceCopy) -> None:
        address, size, views = copy
        if is_direct(copy):
            self._view(views[0]).copy_(_host_bytes(address, size), True)
            return
        first = address % _LARGEST_ITEM
        self._staging[first : first + size].copy_(_host_bytes(address, size), True)
        for join in self._joins(first, tuple(views)):
            join.unpack()

    @functools.cached_property
    def _digest_buffers(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights, and room for the products of as many words as the other buffer has."""
        weights = torch.frombuffer(bytearray(Device.DIGEST_WEIGHTS), dtype=torch.int64)
        rows = Device.STAGING_BYTES // Device.DIGEST_ROW
        with torch.inference_mode(False):
            products = torch.empty(rows, len(weights), dtype=torch.int64, device=self._device)
            return weights.to(self._device), products

    def digest(self, copy: DeviceCopy) -> None:
        _, size, views = copy
        weights, products = self._digest_buffers
        if is_direct(copy) and views[0][0] % 4 == 0:
            words = self._view((views[0][0], 4, (size // 4,), (1,)))
        else:
            words = self._packed(0, size, views).view(torch.int32)
        rows = words.view(-1, len(weights))
        sums = torch.empty(len(rows), dtype=torch.int64, device=self._device)
        for some, own in zip(rows.split(len(products)), sums.split(len(products)), strict=True):
            torch.sum(torch.mul(some, weights, out=products[: len(some)]), 1, out=own)
        _host_sums(copy).copy_(sums, True)

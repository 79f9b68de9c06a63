"""The fast way to a GPU's memory: batched copies and digests on a stream of Shardkeep's own."""

import ctypes
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shardkeep._frameworks.devices.runtime import is_direct
from shardkeep.adapters import Device, DeviceCopy, DeviceView

from . import kernels
from .driver import Gpu

_MANY_VIEWS = 16
_MOST_SUMS = 1 << 13  # Of rows that are digested in one launch.
_BYTES_PER_BLOCK, _MOST_BLOCKS = 16 << 10, 256  # For one box.

_Launch = tuple[tuple[int, int], bytes]  # Of copy_boxes: its grid and its argument.


def _axes(view: DeviceView) -> tuple[list[tuple[int, int]], int]:
    """The size and the stride in bytes of two or more axes, and the bytes of each run in them."""
    _, item, shape, strides = view
    axes, run = [(size, stride * item) for size, stride in zip(shape, strides, strict=True)], item
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    return [(1, 0)] * (2 - len(axes)) + axes, run


class SideStream:
    """A GPU's side stream, and the one buffer in which small and strided tensors are joined.

    It knows only addresses, and so keeps no tensor alive.
    """

    def __init__(self, _device: Any, gpu: Gpu, first_address: int) -> None:
        self._gpu, self._first_address = gpu, first_address
        self.stream = gpu.new_stream()
        module = gpu.create("cuModuleLoadData", kernels.PTX.encode())
        self._copy_boxes = gpu.create("cuModuleGetFunction", module, b"copy_boxes")
        self._digest_rows = gpu.create("cuModuleGetFunction", module, b"digest_rows")
        weights = Device.DIGEST_WEIGHTS
        self._staging = gpu.create(
            "cuMemAlloc_v2", Device.STAGING_BYTES + len(weights) + 8 * _MOST_SUMS
        )
        self._weights = self._staging + Device.STAGING_BYTES
        self._sums = self._weights + len(weights)
        gpu.call("cuMemcpyHtoDAsync_v2", self._weights, weights, len(weights), self.stream)
        self._known_launches = functools.lru_cache(maxsize=64)(self._launches)

    def _launch(self, kernel: int, grid: tuple[int, int], threads: int, *given: bytes) -> None:
        """The driver copies the arguments before it returns."""
        arguments = (ctypes.c_char_p * len(given))(*given)
        self._gpu.call(
            "cuLaunchKernel", kernel, *grid, 1, threads, 1, 1, 0, self.stream, arguments, None
        )

    def _boxes(self, views: Sequence[DeviceView], up: bool) -> Iterator[tuple[int, ...]]:
        staged = self._staging
        for view in views:
            (*outer, (planes, plane_stride), (rows, row_stride)), run = _axes(view)
            pointer, size = view[0] - self._first_address, planes * rows * run
            for offsets in itertools.product(
                *([n * s for n in range(count)] for count, s in outer)
            ):
                at = pointer + sum(offsets)
                yield at, staged, plane_stride, row_stride, size, rows * run, run, up
                staged += size

    def _launches(self, views: tuple[DeviceView, ...], up: bool) -> list[_Launch]:
        boxes, launches = np.fromiter(self._boxes(views, up), kernels.BOX), []
        for at in range(0, len(boxes), kernels.BOXES):
            some = boxes[at : at + kernels.BOXES]
            blocks = min(int(some["size"].max()) // _BYTES_PER_BLOCK + 1, _MOST_BLOCKS)
            argument = some.tobytes().ljust(kernels.BOXES * boxes.itemsize, b"\0")
            launches.append(((len(some), blocks), argument))
        return launches

    def _move(self, views: Sequence[DeviceView], *, up: bool) -> None:
        """Joins the views in the staging buffer, or with `up` fills them from it."""
        launches = self._known_launches if len(views) >= _MANY_VIEWS else self._launches
        for grid, boxes in launches(tuple(views), up):
            self._launch(self._copy_boxes, grid, kernels.COPY_THREADS, boxes)

    def _dense(self, copy: DeviceCopy, alignment: int = 1) -> int:
        """A pointer to its bytes, end to end."""
        views = copy[2]
        if is_direct(copy) and views[0][0] % alignment == 0:
            return views[0][0] - self._first_address
        self._move(views, up=False)
        return self._staging

    def download(self, copy: DeviceCopy) -> None:
        self._gpu.call("cuMemcpyDtoHAsync_v2", copy[0], self._dense(copy), copy[1], self.stream)

    def upload(self, copy: DeviceCopy) -> None:
        address, size, views = copy
        target = views[0][0] - self._first_address if is_direct(copy) else self._staging
        self._gpu.call("cuMemcpyHtoDAsync_v2", target, address, size, self.stream)
        if not is_direct(copy):
            self._move(views, up=True)

    def digest(self, copy: DeviceCopy) -> None:
        words, rows = self._dense(copy, alignment=4), copy[1] // Device.DIGEST_ROW
        for first in range(0, rows, _MOST_SUMS):
            count = min(rows - first, _MOST_SUMS)
            pointers = words + first * Device.DIGEST_ROW, self._weights, self._sums
            arguments = (pointer.to_bytes(8, "little") for pointer in pointers)
            self._gpu.call("cuMemsetD8Async", self._sums, 0, 8 * count, self.stream)
            self._launch(self._digest_rows, (count, 1), kernels.DIGEST_THREADS, *arguments)
            self._gpu.call(
                "cuMemcpyDtoHAsync_v2", copy[0] + 8 * first, self._sums, 8 * count, self.stream
            )

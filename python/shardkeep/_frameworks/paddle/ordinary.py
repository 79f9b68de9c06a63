"""Paddle's ordinary copies, between the host and ranges of the state's own tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from shardkeep._frameworks.devices.ordinary import Bytes, Ordinary, host_bytes
from shardkeep.adapters import DeviceView

from .meshes import local_of


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from the first to the last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _flat(tensor: Any) -> Any:
    """A DenseTensor of one dimension, over all the memory that `tensor` spans."""
    span = _span(tensor.shape, tensor.strides)
    if not tensor.is_contiguous():
        tensor = paddle.as_strided(tensor.detach(), [span], [1], tensor._offset())
    flat = core.DenseTensor()
    flat._share_data_with(tensor.get_tensor())
    flat._set_dims([span])
    return flat


class PaddleCopies(Ordinary):
    """It needs no kernel: the host picks the elements of a strided view from all that it spans."""

    def __init__(self, tensors: Iterable[Any], first_address: int) -> None:
        super().__init__(
            (first_address + t.data_ptr(), _span(t.shape, t.strides) * t.element_size(), t)
            for t in map(local_of, tensors)
        )

    def _around(self, view: DeviceView) -> tuple[Any, Any, Bytes]:
        """The range that it spans, a copy of that on the host, and its bytes within the copy."""
        address, item, shape, strides = view
        tensor, offset = self._owner_of(address)
        width, size = tensor.element_size(), _span(shape, strides) * item
        dense = _flat(tensor)._slice(offset // width, -(-(offset + size) // width))
        part = paddle.Tensor(dense, place=dense._place())
        copy = part._copy_to(core.CPUPlace(), True)
        spanned = host_bytes(copy.data_ptr() + offset % width, size)
        in_bytes = [stride * item for stride in strides]
        return part, copy, np.lib.stride_tricks.as_strided(spanned, (*shape, item), (*in_bytes, 1))

    def _read(self, view: DeviceView, place: Bytes) -> None:
        _, _copy, own = self._around(view)
        place.reshape(own.shape)[...] = own

    def _write(self, view: DeviceView, place: Bytes) -> None:
        part, copy, own = self._around(view)
        own[...] = place.reshape(own.shape)
        part.copy_(copy, True)

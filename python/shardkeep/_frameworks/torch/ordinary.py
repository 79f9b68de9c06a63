"""PyTorch's ordinary copies, through the storages of the state's own tensors."""

from collections.abc import Iterable

import torch

from shardkeep._frameworks.devices.ordinary import Bytes, Ordinary
from shardkeep.adapters import DeviceView

from .side_stream import OF_SIZE


def _shaped_like(view: DeviceView, place: Bytes) -> torch.Tensor:
    return torch.frombuffer(place, dtype=OF_SIZE[view[1]]).view(view[2])


class TorchCopies(Ordinary):
    def __init__(self, tensors: Iterable[torch.Tensor], first_address: int) -> None:
        storages = (tensor.untyped_storage() for tensor in tensors)
        super().__init__((first_address + one.data_ptr(), one.nbytes(), one) for one in storages)

    def _view(self, view: DeviceView) -> torch.Tensor:
        address, item, shape, strides = view
        storage, offset = self._owner_of(address)
        empty = torch.empty(0, dtype=OF_SIZE[item], device=storage.device)
        return empty.set_(storage).as_strided(shape, strides, offset // item)

    def _read(self, view: DeviceView, place: Bytes) -> None:
        _shaped_like(view, place).copy_(self._view(view))

    def _write(self, view: DeviceView, place: Bytes) -> None:
        self._view(view).copy_(_shaped_like(view, place))

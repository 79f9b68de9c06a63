"""The kinds of device whose tensors the core reaches in place."""

from collections.abc import Sequence
from typing import Any

import torch

from shardkeep._frameworks.devices.copying import Copiers, Devices
from shardkeep.adapters import Context

from .cuda import Cuda
from .ordinary import TorchCopies
from .side_stream import SideStream

# The runtime for each type of device. Tensors on other types are copied to the host as a whole.
RUNTIMES: dict[str, Any] = {"cuda": Cuda()}
_COPIERS = Copiers("PyTorch", SideStream, TorchCopies)


def reach(context: Context, device: torch.device, tensors: Sequence[torch.Tensor]) -> int:
    """Returns what to add to the pointers of `tensors`, to get their addresses for the core."""
    return context.shared(Devices).add(_COPIERS, device, RUNTIMES[device.type], tensors)

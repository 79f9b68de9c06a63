"""The kinds of device whose tensors the core reaches in place."""

from typing import Any

from shardkeep._frameworks.devices.copying import Copiers, Devices
from shardkeep.adapters import Context

from .cuda import Cuda
from .ordinary import TorchCopies
from .side_stream import SideStream

# The runtime for each type of device. Tensors on other types are copied to the host as a whole.
RUNTIMES: dict[str, Any] = {"cuda": Cuda()}
_COPIERS = Copiers("PyTorch", SideStream, TorchCopies)


def devices_of(context: Context) -> Devices:
    """For `context.shared`."""
    devices = Devices(context.options, _COPIERS, lambda device: RUNTIMES[device.type])
    context.use_device(devices)
    return devices

"""What Shardkeep uses of CUDA and ROCm, through PyTorch or the runtime that it has loaded."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch

from shardkeep._frameworks.devices.runtime import numa_node_of

_NON_BLOCKING = 1  # A stream that does not wait for the default one.
_HIGHEST_PRIORITY = -100  # The driver takes the nearest that it has.
_RELAXED = 2  # A thread whose calls leave another thread's capture of a graph alone.
_FOR_EVERY_DEVICE = 1


@functools.cache
def _function(name: str) -> Any:
    """A function of the runtime that PyTorch has loaded."""
    return getattr(ctypes.CDLL(torch._C.__file__), ("hip" if torch.version.hip else "cuda") + name)


class Cuda:
    """The tests have a stand-in with the same methods."""

    def new_stream(self, device: torch.device) -> Any:
        """PyTorch's own come from a pool of 32, so one of them may also be a collective's."""
        handle = ctypes.c_void_p()
        with torch.cuda.device(device):
            create = _function("StreamCreateWithPriority")
            torch.cuda.check_error(create(ctypes.byref(handle), _NON_BLOCKING, _HIGHEST_PRIORITY))
        return torch.cuda.ExternalStream(handle.value, device)

    def current_stream(self, device: torch.device) -> Any:
        return torch.cuda.current_stream(device)

    @contextlib.contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        """Without the device, leaving the stream would make a context on the thread's first GPU."""
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            yield

    def mark(self, stream: Any) -> Any:
        event = torch.cuda.Event(blocking=True)  # A waiting thread sleeps and does not spin.
        event.record(stream)
        return event

    def enter_thread(self, device: torch.device) -> None:
        torch.cuda.set_device(device)
        with contextlib.suppress(AttributeError):  # The side stream then reports the same lack.
            _function("ThreadExchangeStreamCaptureMode")(ctypes.byref(ctypes.c_int(_RELAXED)))

    def numa_node(self, device: torch.device) -> int:
        """The node of the GPU's bus, or -1. Older releases of PyTorch do not tell the bus."""
        gpu: Any = torch.cuda.get_device_properties(device)
        try:
            bus_id = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        except AttributeError:
            return -1
        return numa_node_of(bus_id)

    def allocate_pinned(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def pin(self, address: int, size: int) -> int:
        """Returns the driver's error, for which the thread's next kernel would be blamed too."""
        return int(torch.cuda.cudart().cudaHostRegister(address, size, _FOR_EVERY_DEVICE))

    def unpin(self, address: int) -> None:
        torch.cuda.cudart().cudaHostUnregister(address)

"""What an adapter supplies for one kind of device."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from shardkeep.adapters import DeviceCopy

POINTER_BITS = 52  # An address is FIRST_ADDRESS, plus a device's number and a pointer of its own.
_PCI_DEVICES = Path("/sys/bus/pci/devices")


class Event(Protocol):
    """A point in a stream's work."""

    def query(self) -> bool:
        """Whether the work before it is done."""

    def synchronize(self) -> None:
        """Waits for that."""


class Runtime(Protocol):
    """Streams, events and pinned memory. A failure of the device is a RuntimeError."""

    def current_stream(self, device: Any) -> Any:
        """The stream on which the program queues its work."""

    def on(self, stream: Any) -> AbstractContextManager[None]:
        """Prepares the calling thread to queue copies on `stream`."""

    def mark(self, stream: Any) -> Event:
        """An event that follows what is queued there."""

    def enter_thread(self, device: Any) -> None:
        """Prepares one of Shardkeep's own threads."""

    def numa_node(self, device: Any) -> int:
        """The node of the device's bus, or -1."""

    def allocate_pinned(self, size: int) -> Any:
        """An object with a `data_ptr()`, which keeps that memory alive."""

    def pin(self, address: int, size: int) -> int:
        """Returns the driver's error, or 0."""

    def unpin(self, address: int) -> None:
        """Undoes `pin`."""


class SideStream(Protocol):
    """The fast way to a device's memory. Its methods only queue work, on a stream of its own."""

    stream: Any

    def download(self, copy: DeviceCopy) -> None: ...

    def upload(self, copy: DeviceCopy) -> None: ...

    def digest(self, copy: DeviceCopy) -> None: ...


def is_direct(copy: DeviceCopy) -> bool:
    """Whether it is one run of bytes, which needs no buffer on the device."""
    _, size, views = copy
    return len(views) == 1 and views[0][1:] == (1, (size,), (1,))


def numa_node_of(bus_id: str) -> int:
    """`bus_id` is as in "0000:9b:00.0". The node is -1 if the kernel does not tell it."""
    try:
        return int((_PCI_DEVICES / bus_id.lower() / "numa_node").read_text())
    except OSError:
        return -1

"""Tensors on a GPU: the copies that the core asks for, made on a stream of Shardkeep's own."""

import contextlib
import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardkeep._frameworks.common import logger
from shardkeep.adapters import Device, DeviceCopy, DeviceView, InvalidError, StorageError, polls

# The module with streams and events for each type of device. Tensors on other types of device
# are copied to the host as a whole.
RUNTIMES: dict[str, Any] = {"cuda": torch.cuda}

_OFFSET_BITS = 40  # An address is FIRST_ADDRESS, plus a storage's number and an offset.
_MOST_STORAGES = 1 << 20
_CAPTURE_ERRORS = range(900, 909)  # The program is capturing a graph.
_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_LARGEST_ITEM = max(_OF_SIZE)


def _on_host(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


@contextlib.contextmanager
def _as_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise StorageError(f"a copy between the device and the host failed: {error}") from error


class _SideStream:
    """A device's side stream, and the one buffer in which small and strided tensors are joined."""

    def __init__(self, device: torch.device, runtime: Any) -> None:
        self.device, self.runtime = device, runtime
        self.stream = runtime.Stream(device)
        self.lock = threading.Lock()
        with torch.inference_mode(False), runtime.stream(self.stream):
            size = Device.STAGING_BYTES + _LARGEST_ITEM
            self._staging = torch.empty(size, dtype=torch.uint8, device=device)

    def mark(self, stream: Any) -> Any:
        event = self.runtime.Event(blocking=True)  # A waiting thread sleeps and does not spin.
        event.record(stream)
        return event

    def copy(self, up: bool, address: int, views: list[torch.Tensor]) -> None:
        """Copies between `views` and the host's memory at `address`, where they lie end to end."""
        host = _on_host(address, sum(view.nbytes for view in views))
        if len(views) == 1 and views[0].dtype == torch.uint8 and views[0].stride() == (1,):
            (views[0].copy_(host, True) if up else host.copy_(views[0], True))
            return
        first = at = address % _LARGEST_ITEM  # Each view is aligned as it is on the host.
        staged = self._staging[first : first + len(host)]
        if up:
            staged.copy_(host, True)
        # Neighbours that can be joined along their first dimension take one kernel together.
        for (dtype, rest, _), alike in itertools.groupby(views, _kind_of):
            parts = list(alike)
            size = sum(part.nbytes for part in parts)
            joined = self._staging[at : at + size].view(dtype).view(-1, *rest)
            if up:
                torch._foreach_copy_(parts, joined.split([len(part) for part in parts]))
            elif len(parts) == 1:
                joined.copy_(parts[0])
            else:
                torch.cat(parts, out=joined)
            at += size
        if not up:
            host.copy_(staged, True)


def _kind_of(view: torch.Tensor) -> tuple[torch.dtype, torch.Size, int]:
    return view.dtype, view.shape[1:], id(view) if view.ndim > 2 else 0


_side_stream_of = functools.cache(_SideStream)


class _Pinned:
    """A slot's registration with the driver, which lasts as long as this object."""

    def __init__(self, driver: Any, address: int) -> None:
        self._driver, self._address, self._process = driver, address, os.getpid()

    def __del__(self) -> None:
        if self._process == os.getpid():
            self._driver.cudaHostUnregister(self._address)


def _pin(side: _SideStream, address: int, size: int) -> object:
    """Returns the registration, False if pinning has failed, or None to be tried again."""
    driver, codes = side.runtime.cudart(), []

    def register() -> None:
        side.runtime.set_device(side.device)
        codes.append(int(driver.cudaHostRegister(address, size, 1)))  # For every device.

    # A failure stays with its thread, whose next kernel would be blamed for it.
    thread = threading.Thread(target=register)
    try:
        thread.start()
    except RuntimeError:  # The interpreter is ending.
        return None
    try:
        thread.join()
    finally:  # Even after an interrupt, the memory must not be freed while it is registered.
        thread.join()
        pinned = _Pinned(driver, address) if codes == [0] else None
    if pinned is not None or not codes or codes[0] in _CAPTURE_ERRORS:
        return pinned
    logger.warning(
        "a slot of %d MiB cannot be pinned (the driver's error is %d), so copies from the device "
        "are slower. Is the limit of locked memory (ulimit -l) too low?",
        size >> 20,
        codes[0],
    )
    return False


class Devices(Device):
    """The storages of one state that are on devices. It keeps them alive."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._thread = threading.get_ident()
        self._numbers: dict[tuple[torch.device, int, int], int] = {}
        self._storages: list[tuple[_SideStream, torch.UntypedStorage]] = []
        self._flats: dict[tuple[int, int], torch.Tensor] = {}
        self._queued: dict[_SideStream, Any] = {}  # Events that end training's queued work.

    def address_of(self, name: str, tensor: torch.Tensor) -> int:
        storage, device = tensor.untyped_storage(), tensor.device
        key = (device, storage.data_ptr(), storage.nbytes())
        number = self._numbers.setdefault(key, len(self._storages))
        if number == len(self._storages):
            if number >= _MOST_STORAGES or key[2] >> _OFFSET_BITS:
                raise InvalidError(
                    f"at {name!r}, the state has over 2^20 tensors on devices, or 1 TiB in one"
                )
            self._storages.append((_side_stream_of(device, RUNTIMES[device.type]), storage))
        offset = int(tensor.storage_offset()) * tensor.element_size()
        return Device.FIRST_ADDRESS + (number << _OFFSET_BITS) + offset

    def mark_queued(self) -> None:
        for side in {side for side, _ in self._storages}:
            self._queued[side] = side.mark(side.runtime.current_stream(side.device))

    def _await_training(self, side: _SideStream) -> None:
        """Waits on the host, so that a stream which a dead rank blocks has no copy queued."""
        event = self._queued.get(side)
        if event is not None and not any(event.query() for _ in polls(self._timeout, 1e-4)):
            raise StorageError(
                f"{side.device} has not finished the work that came before this call within "
                f"{self._timeout:g} s; is it stuck in a collective?"
            )
        self._queued.pop(side, None)

    def _view(self, view: DeviceView) -> tuple[_SideStream, torch.Tensor]:
        address, item, shape, strides = view
        number, offset = divmod(address - Device.FIRST_ADDRESS, 1 << _OFFSET_BITS)
        side, storage = self._storages[number]
        flat = self._flats.get((number, item))
        if flat is None:
            with torch.inference_mode(False):
                flat = torch.empty(0, dtype=_OF_SIZE[item], device=side.device).set_(storage)
            self._flats[number, item] = flat
        return side, flat.as_strided(shape, strides, offset // item)

    def start(self, up: bool, copies: Sequence[DeviceCopy]) -> Callable[[], None]:
        work: dict[_SideStream, list[tuple[int, list[torch.Tensor]]]] = {}
        events: list[Any] = []

        def wait() -> None:
            with _as_errors():
                for event in events:
                    event.synchronize()

        with _as_errors():
            if threading.get_ident() != self._thread:  # A new thread would use device 0.
                first = self._storages[0][0]
                first.runtime.set_device(first.device)
            for address, _, parts in copies:
                at = address
                for side, found in itertools.groupby(map(self._view, parts), lambda one: one[0]):
                    views = [view for _, view in found]
                    work.setdefault(side, []).append((at, views))
                    at += sum(view.nbytes for view in views)
            try:
                for side, own in work.items():
                    self._await_training(side)
                    with side.lock, side.runtime.stream(side.stream):
                        try:
                            for address, views in own:
                                side.copy(up, address, views)
                        finally:
                            events.append(side.mark(side.stream))
            except BaseException:
                wait()
                raise
        return wait

    def allocate(self, size: int) -> tuple[torch.Tensor, int]:
        side = self._storages[0][0]
        with _as_errors():
            if threading.get_ident() != self._thread:
                side.runtime.set_device(side.device)
            pins = side.device.type != "cpu"
            memory = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pins)
        return memory, memory.data_ptr()

    def pinner(self) -> Callable[[int, int], object]:
        return functools.partial(_pin, self._storages[0][0])

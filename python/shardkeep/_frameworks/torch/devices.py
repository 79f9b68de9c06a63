"""Tensors on a GPU: the copies that the core asks for, made on a stream of Shardkeep's own."""

import contextlib
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardkeep.adapters import Device, DeviceCopy, DeviceView, StorageError, polls

from .cuda import Cuda
from .pinning import Pinning

# The runtime for each type of device. Tensors on other types are copied to the host as a whole.
RUNTIMES: dict[str, Any] = {"cuda": Cuda()}

_POINTER_BITS = 52  # An address is FIRST_ADDRESS, plus a device's number and a pointer of its own.
_ORIGIN = 1 << 12  # The lowest pointer. PyTorch takes a storage at 0 for a missing one.
_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_LARGEST_ITEM = max(_OF_SIZE)
_HostMemory = ctypes.c_char * (1 << _POINTER_BITS)
_MANY_VIEWS = 16


@contextlib.contextmanager
def _as_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise StorageError(f"a copy between the device and the host failed: {error}") from error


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


class _SideStream:
    """A device's side stream, and the one buffer in which small and strided tensors are joined.

    Its views are of a storage that spans all of the device's addresses and owns none. So they keep
    no tensor alive, and serve again at the next save.
    """

    def __init__(self, device: torch.device, runtime: Any, first_address: int) -> None:
        self.device, self.runtime, self.first_address = device, runtime, first_address
        self.stream = runtime.new_stream(device)
        self.lock = threading.Lock()
        everything = torch._C._construct_storage_from_data_pointer(
            _ORIGIN, device, 1 << _POINTER_BITS
        )
        with torch.inference_mode(False):
            self._flats = {
                item: torch.empty(0, dtype=dtype, device=device).set_(everything)
                for item, dtype in _OF_SIZE.items()
            }
            with runtime.on(self.stream):
                size = Device.STAGING_BYTES + _LARGEST_ITEM
                self._staging = torch.empty(size, dtype=torch.uint8, device=device)
        self._known_joins = functools.lru_cache(maxsize=64)(self._joins)

    def _view(self, view: DeviceView) -> torch.Tensor:
        address, item, shape, strides = view
        offset = address - self.first_address - _ORIGIN
        return self._flats[item].as_strided(shape, strides, offset // item)

    def _joins(self, at: int, views: tuple[DeviceView, ...]) -> list[_Join]:
        joins = []
        for (dtype, rest, _), alike in itertools.groupby(map(self._view, views), _kind_of):
            parts = list(alike)
            size = sum(part.nbytes for part in parts)
            joins.append(_Join(parts, self._staging[at : at + size].view(dtype).view(-1, *rest)))
            at += size
        return joins

    def copy(self, up: bool, address: int, size: int, views: Sequence[DeviceView]) -> None:
        """Copies between `views` and the host's memory at `address`, where they lie end to end."""
        host = torch.frombuffer(_HostMemory.from_address(address), dtype=torch.uint8, count=size)
        if len(views) == 1 and views[0][1:] == (1, (size,), (1,)):
            view = self._view(views[0])
            (view.copy_(host, True) if up else host.copy_(view, True))
            return
        first = address % _LARGEST_ITEM  # Each view is aligned as it is on the host.
        staged = self._staging[first : first + size]
        is_worth_keeping = not up and len(views) >= _MANY_VIEWS
        joins = (self._known_joins if is_worth_keeping else self._joins)(first, tuple(views))
        if up:
            staged.copy_(host, True)
        for join in joins:
            join.unpack() if up else join.pack()
        if not up:
            host.copy_(staged, True)


def _kind_of(view: torch.Tensor) -> tuple[torch.dtype, torch.Size, int]:
    return view.dtype, view.shape[1:], id(view) if view.ndim > 2 else 0


_side_streams: dict[int, _SideStream] = {}  # By the number of their device.
_numbers = itertools.count()


@functools.cache
def _side_stream_of(device: torch.device, runtime: Any) -> _SideStream:
    number = next(_numbers)
    first_address = Device.FIRST_ADDRESS + (number << _POINTER_BITS)
    return _side_streams.setdefault(number, _SideStream(device, runtime, first_address))


def _side_stream_at(view: DeviceView) -> _SideStream:
    return _side_streams[(view[0] - Device.FIRST_ADDRESS) >> _POINTER_BITS]


class Devices(Device):
    """The devices that hold one state's tensors."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._thread = threading.get_ident()
        self._sides: dict[torch.device, _SideStream] = {}
        self._queued: dict[_SideStream, Any] = {}  # Events that end training's queued work.

    def first_address(self, device: torch.device) -> int:
        """What to add to a pointer on `device`, to get its address for the core."""
        if device not in self._sides:
            self._sides[device] = _side_stream_of(device, RUNTIMES[device.type])
        return self._sides[device].first_address

    @property
    def _first(self) -> _SideStream:
        return next(iter(self._sides.values()))

    def mark_queued(self) -> None:
        for side in self._sides.values():
            self._queued[side] = side.runtime.mark(side.runtime.current_stream(side.device))

    def _await_training(self, side: _SideStream) -> None:
        """Waits on the host, so that a stream which a dead rank blocks has no copy queued."""
        event = self._queued.get(side)
        if event is not None and not any(event.query() for _ in polls(self._timeout, 1e-4)):
            raise StorageError(
                f"{side.device} has not finished the work that came before this call within "
                f"{self._timeout:g} s; is it stuck in a collective?"
            )
        self._queued.pop(side, None)

    def _enter(self) -> None:
        if threading.get_ident() != self._thread:
            self._first.runtime.enter_thread(self._first.device)

    def _by_device(self, copies: Sequence[DeviceCopy]) -> dict[_SideStream, Sequence[DeviceCopy]]:
        if len(self._sides) == 1:
            return {self._first: copies}
        work: dict[_SideStream, list[DeviceCopy]] = {}
        for address, _, views in copies:
            at = address
            for side, found in itertools.groupby(views, _side_stream_at):
                own = list(found)
                size = sum(item * torch.Size(shape).numel() for _, item, shape, _ in own)
                work.setdefault(side, []).append((at, size, own))
                at += size
        return dict(work)

    def start(self, up: bool, copies: Sequence[DeviceCopy]) -> Callable[[], None]:
        events: list[Any] = []

        def wait() -> None:
            with _as_errors():
                for event in events:
                    event.synchronize()

        with _as_errors():
            self._enter()
            try:
                for side, own in self._by_device(copies).items():
                    self._await_training(side)
                    with side.lock, side.runtime.on(side.stream):
                        try:
                            for copy in own:
                                side.copy(up, *copy)
                        finally:
                            events.append(side.runtime.mark(side.stream))
            except BaseException:
                wait()
                raise
        return wait

    def allocate(self, size: int) -> tuple[torch.Tensor, int]:
        with _as_errors():
            self._enter()
            memory = self._first.runtime.allocate_pinned(size)
        return memory, memory.data_ptr()

    def pinner(self) -> Callable[[int, int, object], Callable[[], None]]:
        return functools.partial(Pinning, self._first.runtime, self._first.device, self._timeout)

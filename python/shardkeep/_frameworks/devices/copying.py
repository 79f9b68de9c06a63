"""The copies that the core asks for, and the check that they are right."""

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from shardkeep._frameworks.common import logger
from shardkeep.adapters import (
    CallOptions,
    Context,
    Device,
    DeviceCopy,
    DeviceView,
    StorageError,
    polls,
)

from .ordinary import Ordinary
from .pinning import Pinning
from .runtime import POINTER_BITS, Event, Runtime, SideStream


class Copiers(NamedTuple):
    """A framework's two ways to copy. Each is also given the device's first address."""

    framework: str  # Its name in messages.
    side_stream: Callable[[Any, Any, int], SideStream]  # Takes a device and its runtime.
    ordinary: Callable[[Sequence[Any], int], Ordinary]  # Takes the state's tensors there.


@contextlib.contextmanager
def _as_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise StorageError(f"a copy between the device and the host failed: {error}") from error


class _Link:
    """What the process has for one device, and knows of it."""

    def __init__(self, copiers: Copiers, device: Any, runtime: Runtime, first_address: int) -> None:
        self.copiers = copiers
        self.device, self.runtime, self.first_address = device, runtime, first_address
        self.lock = threading.Lock()
        self.checked: set[str] = set()  # The ways in which the side stream has been found right.
        self.side: SideStream | None = None  # None once it has been found wrong.
        self.numa_node: int = runtime.numa_node(device)
        try:
            self.side = copiers.side_stream(device, runtime, first_address)
        except Exception as error:
            self.distrust(f"cannot be set up ({error})")

    def distrust(self, why: str) -> None:
        self.side = None
        logger.warning(
            "Shardkeep's own way of copying from and to %s %s. This process uses %s's "
            "ordinary copies instead, which are slower, and do not overlap with training",
            self.device,
            why,
            self.copiers.framework,
        )

    def queue(self, side: SideStream, way: str, copies: Sequence[DeviceCopy]) -> Event:
        """Returns an event that follows the copies. If it fails, none of them is under way."""
        with self.runtime.on(side.stream):
            try:
                for copy in copies:
                    getattr(side, way)(copy)
            except BaseException:
                self.runtime.mark(side.stream).synchronize()
                raise
            return self.runtime.mark(side.stream)


_links: dict[int, _Link] = {}  # By the number of their device.
_numbers = itertools.count()


@functools.cache
def _link_to(copiers: Copiers, device: Hashable, runtime: Runtime) -> _Link:
    number = next(_numbers)
    first_address = Device.FIRST_ADDRESS + (number << POINTER_BITS)
    return _links.setdefault(number, _Link(copiers, device, runtime, first_address))


def _link_at(view: DeviceView) -> _Link:
    return _links[(view[0] - Device.FIRST_ADDRESS) >> POINTER_BITS]


class _Use:
    """One call's use of one device."""

    def __init__(self, link: _Link, options: CallOptions) -> None:
        self.link, self._timeout = link, options.timeout
        self.tensors: list[Any] = []
        self.must_repeat_uploads = False
        self._trusted = set() if options.is_first_save else set(link.checked)
        self._stream: Any = None  # The program's.
        self._queued: Event | None = None  # It ends the work that the program has queued there.

    def can_overlap(self) -> bool:
        return self.link.side is not None and "download" in self._trusted

    def mark_queued(self) -> None:
        self._stream = self.link.runtime.current_stream(self.link.device)
        self._queued = self.link.runtime.mark(self._stream)

    def _await_training(self) -> None:
        """Waits on the host, so that a stream which a dead rank blocks has no copy queued."""
        event = self._queued
        if event is not None and not any(event.query() for _ in polls(self._timeout, 1e-4)):
            raise StorageError(
                f"{self.link.device} has not finished the work that came before this call within "
                f"{self._timeout:g} s; is it stuck in a collective?"
            )
        self._queued = None

    @functools.cached_property
    def _ordinary(self) -> Ordinary:
        return self.link.copiers.ordinary(self.tensors, self.link.first_address)

    def _copy_plainly(self, way: str, copies: Sequence[DeviceCopy]) -> None:
        with self.link.runtime.on(self._stream):
            for copy in copies:
                getattr(self._ordinary, way)(copy)

    def _agrees(self, way: str, copies: Sequence[DeviceCopy]) -> bool:
        stream = self._stream
        if way == "digest" and self.link.side:  # It may overlap with training.
            stream, copies = self.link.side.stream, [copies[0], copies[-1]][: len(copies)]
        with self.link.runtime.on(stream):
            return all(self._ordinary.agrees(way, copy) for copy in copies)

    def _copy_and_check(self, side: SideStream, way: str, copies: Sequence[DeviceCopy]) -> None:
        try:
            self.link.queue(side, way, copies).synchronize()
        except Exception as error:
            why = f"has failed ({error})"
        else:
            if self._agrees(way, copies):
                self.link.checked.add(way)
                return
            why = f"gives other bytes than {self.link.copiers.framework}'s"
        self._copy_plainly(way, copies)
        # Otherwise tensors share memory, or something is writing to them.
        if self._agrees(way, copies):
            self.link.distrust(why)
            self.must_repeat_uploads = way == "upload"  # It may have hit what had been checked.

    def start(self, way: str, copies: Sequence[DeviceCopy]) -> Event | None:
        """Returns an event that follows the copies, or None if they are done."""
        self._await_training()
        with self.link.lock:
            if (side := self.link.side) is None:
                self._copy_plainly(way, copies)
            elif way in self._trusted:
                return self.link.queue(side, way, copies)
            else:
                self._copy_and_check(side, way, copies)
        return None


class Devices(Device):
    """The devices that hold one state's tensors.

    A Checkpointer's first save is checked against the framework's ordinary copies, and so are the
    first save and the first load of a process.
    """

    def __init__(self, context: Context) -> None:
        """For `context.shared`."""
        context.use_device(self)
        self._options = context.options
        self._thread = threading.get_ident()
        self._uses: dict[Hashable, _Use] = {}

    def add(self, copiers: Copiers, device: Hashable, runtime: Any, tensors: Sequence[Any]) -> int:
        """Returns what to add to the pointers of `tensors`, to get their addresses for the core."""
        if device not in self._uses:
            link = _link_to(copiers, device, runtime)
            self._uses[device] = _Use(link, self._options)
        self._uses[device].tensors += tensors
        return self._uses[device].link.first_address

    @property
    def _first(self) -> _Link:
        return next(iter(self._uses.values())).link

    def mark_queued(self) -> None:
        for use in self._uses.values():
            use.mark_queued()

    def can_overlap(self) -> bool:
        return all(use.can_overlap() for use in self._uses.values())

    def must_repeat_uploads(self) -> bool:
        must = any(use.must_repeat_uploads for use in self._uses.values())
        for use in self._uses.values():
            use.must_repeat_uploads = False
        return must

    def numa_node(self) -> int:
        return self._first.numa_node

    def _enter(self) -> None:
        if threading.get_ident() != self._thread:
            self._first.runtime.enter_thread(self._first.device)

    def _by_device(
        self, way: str, copies: Sequence[DeviceCopy]
    ) -> dict[Hashable, Sequence[DeviceCopy]]:
        if len(self._uses) == 1:
            return {self._first.device: copies}
        work: dict[Hashable, list[DeviceCopy]] = {}
        for address, _, views in copies:
            at = address
            for link, found in itertools.groupby(views, _link_at):
                own = list(found)
                size = sum(item * math.prod(shape) for _, item, shape, _ in own)
                work.setdefault(link.device, []).append((at, size, own))
                at += size // Device.DIGEST_ROW * 8 if way == "digest" else size
        return dict(work)

    def _start(self, way: str, copies: Sequence[DeviceCopy]) -> Callable[[], None]:
        events: list[Event | None] = []

        def wait() -> None:
            with _as_errors():
                for event in filter(None, events):
                    event.synchronize()

        with _as_errors():
            self._enter()
            try:
                for device, own in self._by_device(way, copies).items():
                    events.append(self._uses[device].start(way, own))
            except BaseException:
                wait()
                raise
        return wait

    def start(self, up: bool, copies: Sequence[DeviceCopy]) -> Callable[[], None]:
        return self._start("upload" if up else "download", copies)

    def digest(self, copies: Sequence[DeviceCopy]) -> Callable[[], None]:
        return self._start("digest", copies)

    def allocate(self, size: int) -> tuple[object, int]:
        with _as_errors():
            self._enter()
            memory = self._first.runtime.allocate_pinned(size)
        return memory, memory.data_ptr()

    def pinner(self) -> Callable[[int, int, object], Callable[[], None]]:
        link = self._first
        return functools.partial(Pinning, link.runtime, link.device, self._options.timeout)

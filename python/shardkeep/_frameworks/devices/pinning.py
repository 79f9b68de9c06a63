"""Keeps a slot pinned, from a thread of its own, so that training never waits for the driver."""

import contextlib
import os
import threading
from typing import Any

from shardkeep._frameworks.common import logger
from shardkeep.adapters import Device

from .runtime import Runtime

# Unpinning waits for the device, which may be stuck. After so many seconds it is left to itself.
_PATIENCE = 5.0


class _Keeper(threading.Thread):
    """Pins, waits to be released, and unpins. Until then it keeps the memory mapped."""

    def __init__(self, runtime: Runtime, device: Any, memory: range, owner: object) -> None:
        super().__init__(name="shardkeep-pinning", daemon=True)
        self._runtime, self._device, self._memory, self._owner = runtime, device, memory, owner
        self.has_pinned, self.is_released = threading.Event(), threading.Event()
        self._chunks: list[int] = []

    def run(self) -> None:
        try:
            self._pin()
        finally:
            self.has_pinned.set()
            self.is_released.wait()
            for address in self._chunks:
                self._runtime.unpin(address)
            self._owner = None

    def _pin(self) -> None:
        self._runtime.enter_thread(self._device)
        at, end = self._memory.start, self._memory.stop
        while at < end and not self.is_released.is_set():
            size = min(Device.PINNED_CHUNK - at % Device.PINNED_CHUNK, end - at)
            if error := self._runtime.pin(at, size):
                logger.warning(
                    "%d MiB of a slot cannot be pinned (the driver's error is %d), so copies from "
                    "the device are slower. Is the limit of locked memory (ulimit -l) too low?",
                    (end - at) >> 20,
                    error,
                )
                return
            self._chunks.append(at)
            at += size


class Pinning:
    """The memory stays pinned while this lives. Calling it waits until the pinning has ended."""

    def __init__(
        self,
        runtime: Runtime,
        device: Any,
        timeout: float,
        address: int,
        size: int,
        owner: Any,
    ) -> None:
        self._timeout, self._process = timeout, os.getpid()
        self._keeper = _Keeper(runtime, device, range(address, address + size), owner)
        with contextlib.suppress(RuntimeError):  # With no thread to be had, it stays pageable.
            self._keeper.start()

    def __call__(self) -> None:
        if self._keeper.is_alive():
            self._keeper.has_pinned.wait(self._timeout)

    def __del__(self) -> None:
        if self._process == os.getpid():
            self._keeper.is_released.set()
            if self._keeper.is_alive() and self._keeper is not threading.current_thread():
                self._keeper.join(_PATIENCE)

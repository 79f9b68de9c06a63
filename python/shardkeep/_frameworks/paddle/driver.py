"""What Shardkeep uses of CUDA's driver: streams, events, pinned memory and kernels.

Paddle's own operations cannot serve. Its current stream is the same for all threads, so a thread
that chose another would take training's kernels along.
"""

import collections
import contextlib
import ctypes
import weakref
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import paddle

from shardkeep._frameworks.devices.runtime import numa_node_of

_NON_BLOCKING = 1  # A stream that does not wait for the default one.
_HIGHEST_PRIORITY = -100  # The driver takes the nearest that it has.
_SLEEPS, _UNTIMED = 1, 2  # An event for which a thread does not spin, and that takes no time.
_RELAXED = 2  # A thread whose calls leave another thread's capture of a graph alone.
_FOR_EVERY_DEVICE = 1
_NOT_READY = 600

# The types of each function's arguments. All return an error's number.
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, c_void_p),
    "cuDeviceGet": (c_void_p, c_int),
    "cuDeviceGetPCIBusId": (c_void_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (c_void_p,),
    "cuThreadExchangeStreamCaptureMode": (c_void_p,),
    "cuStreamCreateWithPriority": (c_void_p, c_uint, c_int),
    "cuEventCreate": (c_void_p, c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventQuery": (c_void_p,),
    "cuEventSynchronize": (c_void_p,),
    "cuEventDestroy_v2": (c_void_p,),
    "cuMemAlloc_v2": (c_void_p, c_size_t),
    "cuMemHostAlloc": (c_void_p, c_size_t, c_uint),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuMemsetD8Async": (c_uint64, ctypes.c_ubyte, c_size_t, c_void_p),
    "cuModuleLoadData": (c_void_p, c_char_p),
    "cuModuleGetFunction": (c_void_p, c_void_p, c_char_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
}


class Gpu:
    """One GPU, in the context that Paddle uses too. Any thread may call it."""

    def __init__(self, library: str, place: Any) -> None:
        self._place = place
        self._library = ctypes.CDLL(library)
        for name, arguments in SIGNATURES.items():
            getattr(self._library, name).argtypes = arguments
        self._device, self._context = c_int(), c_void_p()
        self._check(self._library.cuInit(0))
        self._check(self._library.cuDeviceGet(byref(self._device), place.get_device_id()))
        self._check(self._library.cuDevicePrimaryCtxRetain(byref(self._context), self._device))
        # Unused pinned buffers, by size. Freeing one would wait for all work on the GPU.
        self._spares: dict[int, list[int]] = collections.defaultdict(list)

    def _check(self, error: int) -> None:
        if error:
            name = c_char_p()
            self._library.cuGetErrorName(error, byref(name))
            raise RuntimeError(
                f"the driver reports {(name.value or b'an error').decode()} ({error})"
            )

    def _attempt(self, name: str, *arguments: Any) -> int:
        """Returns the driver's error. The thread keeps the context that it had."""
        if error := self._library.cuCtxPushCurrent_v2(self._context):
            return int(error)
        try:
            return int(getattr(self._library, name)(*arguments))
        finally:
            self._library.cuCtxPopCurrent_v2(byref(c_void_p()))

    def call(self, name: str, *arguments: Any) -> None:
        self._check(self._attempt(name, *arguments))

    def create(self, name: str, *arguments: Any) -> int:
        """Calls a function that gives a handle or an address through its first argument."""
        made = c_uint64()
        self.call(name, byref(made), *arguments)
        return made.value

    def new_stream(self) -> int:
        return self.create("cuStreamCreateWithPriority", _NON_BLOCKING, _HIGHEST_PRIORITY)

    def current_stream(self, _device: Any) -> Any:
        return paddle.device.current_stream(self._place)._as_parameter_

    def on(self, _stream: Any) -> contextlib.nullcontext[None]:
        """Each call names its stream."""
        return contextlib.nullcontext()

    def mark(self, stream: Any) -> "_Event":
        return _Event(self, stream)

    def enter_thread(self, _device: Any) -> None:
        self._attempt("cuThreadExchangeStreamCaptureMode", byref(c_int(_RELAXED)))

    def numa_node(self, _device: Any) -> int:
        bus_id = ctypes.create_string_buffer(32)
        failed = self._attempt("cuDeviceGetPCIBusId", bus_id, len(bus_id), self._device)
        return -1 if failed else numa_node_of(bus_id.value.decode())

    def allocate_pinned(self, size: int) -> "_Pinned":
        size = 1 << max(size - 1, 0).bit_length()
        try:
            address = self._spares[size].pop()
        except IndexError:
            address = self.create("cuMemHostAlloc", size, _FOR_EVERY_DEVICE)
        memory = _Pinned(address)
        weakref.finalize(memory, self._spares[size].append, address)
        return memory

    def pin(self, address: int, size: int) -> int:
        return self._attempt("cuMemHostRegister_v2", address, size, _FOR_EVERY_DEVICE)

    def unpin(self, address: int) -> None:
        self._attempt("cuMemHostUnregister", address)


class _Pinned:
    def __init__(self, address: int) -> None:
        self._address = address

    def data_ptr(self) -> int:
        return self._address


class _Event:
    def __init__(self, gpu: Gpu, stream: Any) -> None:
        self._gpu = gpu
        self._handle = gpu.create("cuEventCreate", _SLEEPS | _UNTIMED)
        weakref.finalize(self, gpu._attempt, "cuEventDestroy_v2", self._handle).atexit = False
        gpu.call("cuEventRecord", self._handle, stream)

    def query(self) -> bool:
        if (error := self._gpu._attempt("cuEventQuery", self._handle)) != _NOT_READY:
            self._gpu._check(error)
        return not error

    def synchronize(self) -> None:
        self._gpu.call("cuEventSynchronize", self._handle)

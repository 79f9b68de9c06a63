"""What Shardkeep uses of torch.cuda, for CPU tensors. Work that is queued on a stream is done only
when something waits for it, so whatever does not wait gets stale bytes."""

import collections
import contextlib
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardkeep._frameworks.torch import devices


class Stream:
    def __init__(self, _device=None):
        self.queue = collections.deque()
        self.lock = threading.Lock()


class _Queueing(TorchDispatchMode):
    def __init__(self, gpu, stream):
        super().__init__()
        self.gpu, self.stream = gpu, stream

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not op._schema.is_mutable:
            result = op(*args, **kwargs)
            if not op.is_view and isinstance(result, torch.Tensor):
                self.gpu.allocated.append(result.nbytes)
            return result
        if self.gpu.fails_after is not None and len(self.gpu.kernels) >= self.gpu.fails_after:
            raise RuntimeError("the device is on fire")
        self.gpu.kernels.append(op)
        self.stream.queue.append(lambda: op(*args, **kwargs))
        return kwargs.get("out", args[0]) if op._schema.returns else None


class Gpu:
    """Installs itself for good, and so is for a forked process."""

    Stream = Stream

    def __init__(self):
        self.training = Stream()
        self.kernels = []  # All that have been queued.
        self.allocated = []  # The sizes of the tensors that were made on a stream.
        self.pinned = {}  # Sizes by address.
        self.pin_error = 0
        self.fails_after = None  # So many kernels.
        self.is_stuck = False  # The stream of training.
        self.bus = threading.Event()  # Copies that other threads wait for need it.
        self.bus.set()
        devices.RUNTIMES["cpu"] = self

    def Event(self, blocking):
        return _Event(self)

    @contextlib.contextmanager
    def stream(self, stream):
        with _Queueing(self, stream):
            yield

    def current_stream(self, _device):
        return self.training

    def set_device(self, _device):
        pass

    def cudart(self):
        return self

    def cudaHostRegister(self, address, size, _flags):
        assert address not in self.pinned
        if not self.pin_error:
            self.pinned[address] = size
        return self.pin_error

    def cudaHostUnregister(self, address):
        del self.pinned[address]


class _Event:
    def __init__(self, gpu):
        self.gpu, self.is_done, self.polls = gpu, False, 0

    def record(self, stream):
        self.stream = stream
        stream.queue.append(lambda: setattr(self, "is_done", True))

    def query(self):
        self.polls += 1
        if self.polls > 1 and not self.gpu.is_stuck:
            self._run()
        return self.is_done

    def synchronize(self):
        if threading.current_thread() is not threading.main_thread():
            assert self.gpu.bus.wait(60)
        self._run()

    def _run(self):
        with self.stream.lock, _disable_current_modes(), torch.no_grad():
            while not self.is_done:
                self.stream.queue.popleft()()

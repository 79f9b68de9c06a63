"""The runtime of a GPU, for CPU tensors. Work that is queued on a stream is done only
when something waits for it, so whatever does not wait gets stale bytes."""

import collections
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from shardkeep._frameworks.torch import devices


class Stream:
    def __init__(self):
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

    def __init__(self):
        self.training = Stream()
        self.kernels = []  # All that have been queued.
        self.allocated = []  # The sizes of the tensors that were made on a stream.
        self.pinned = {}  # Sizes by address.
        self.pinned_buffers = []  # Their sizes.
        self.pin_error = 0
        self.driver = threading.Event()  # Pinning and unpinning wait for it.
        self.driver.set()
        self.fails_after = None  # So many kernels.
        self.is_stuck = False  # The stream of training.
        self.bus = threading.Event()  # Copies that other threads wait for need it.
        self.bus.set()
        devices.RUNTIMES["cpu"] = self

    def new_stream(self, _device):
        return Stream()

    def current_stream(self, _device):
        return self.training

    def on(self, stream):
        return _Queueing(self, stream)

    def mark(self, stream):
        return _Event(self, stream)

    def enter_thread(self, _device):
        pass

    def allocate_pinned(self, size):
        self.pinned_buffers.append(size)
        return torch.empty(size, dtype=torch.uint8)

    def pin(self, address, size):
        assert self.driver.wait(60)
        assert address not in self.pinned
        if not self.pin_error:
            self.pinned[address] = size
        return self.pin_error

    def unpin(self, address):
        assert self.driver.wait(60)
        del self.pinned[address]


class _Event:
    def __init__(self, gpu, stream):
        self.gpu, self.stream, self.is_done, self.polls = gpu, stream, False, 0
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

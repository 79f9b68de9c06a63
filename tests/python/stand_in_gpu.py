"""A GPU for machines that have none: a PyTorch device of its own, whose kernels are the CPU's.

Its pointers are invalid on the host, and an operation fails if its tensors are on two devices. Work
that is queued on a stream is done only when something waits for it, so whatever does not wait gets
stale bytes.
"""

import collections
import contextlib
import threading

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from shardkeep._frameworks.torch import devices

NAME = "standin"
_OFFSET = 1 << 49  # From a pointer of the host to the device's.
_ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_storage_at = torch._C._construct_storage_from_data_pointer
aten = torch.ops.aten
_COPIES = (aten.copy_.default, aten._foreach_copy_.default)


def _is_here(tensor):
    return tensor.device.type == NAME


def _on_host(tensor):
    """The same memory, as a tensor of the CPU."""
    if not _is_here(tensor):
        return tensor
    shape, strides = tensor.shape, tensor.stride()
    if not tensor.numel():
        return torch.empty(shape, dtype=tensor.dtype, device="cpu")
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = _storage_at(tensor.data_ptr() - _OFFSET, torch.device("cpu"), span * tensor.itemsize)
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(storage, 0, shape, strides)
    return alias.conj() if tensor.is_conj() else alias


def _moved_here(host, into=None):
    """A tensor of the device that takes over the memory of `host`."""
    owner = host.untyped_storage()
    pointer = owner.data_ptr() + _OFFSET if owner.nbytes() else 0
    storage = _storage_at(pointer, torch.device(NAME, 0), owner.nbytes())
    storage.owner = owner
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    place = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_ON_HOST, tensor, storage, *place)
    return tensor


class Stream:
    def __init__(self):
        self.queue = collections.deque()
        self.lock = threading.RLock()

    def run_until(self, is_done):
        with self.lock, torch.no_grad():
            while self.queue and not is_done():
                self.queue.popleft()()


class Gpu:
    """Installs itself for good, and so is for a process of its own."""

    def __init__(self):
        self.training = Stream()
        self.kernels = []  # All that have been queued.
        self.allocated = []  # The sizes of the tensors that were made on a side stream.
        self.bytes_down = 0  # That have crossed the bus to the host.
        self.pinned = {}  # Sizes by address.
        self.pinned_buffers = []  # Their sizes.
        self.pin_error = 0
        self.node = -1
        self.driver = threading.Event()  # Pinning and unpinning wait for it.
        self.driver.set()
        self.fails_after = None  # So many kernels.
        self.spoil = None  # It gets each kernel of a side stream that has run, with its target.
        self.is_stuck = False  # The stream of training.
        self.bus = threading.Event()  # Copies that other threads wait for need it.
        self.bus.set()
        self._current = threading.local()
        self._install()

    def _install(self):
        _setup_privateuseone_for_python_backend(NAME)
        torch.autograd.set_multithreading_enabled(False)  # A fork has no thread for the device.
        self._libraries = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
        self._libraries[0].fallback(self._dispatch, "PrivateUse1")
        for op in _COPIES:
            self._libraries[1].impl(
                op, lambda *args, op=op, **named: self._dispatch(op, *args, **named), "PrivateUse1"
            )
        devices.RUNTIMES[NAME] = self

    def _dispatch(self, op, *args, **kwargs):
        if op.is_view or op.overloadpacket is aten.set_:
            return op.redispatch(_ON_HOST, *args, **kwargs)
        if op is aten.resize_.default:
            return _moved_here(_on_host(args[0]).clone().resize_(args[1]), args[0])
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        of_host = [x for x in tensors if x.ndim and not _is_here(x)]
        if of_host and op not in _COPIES:
            raise RuntimeError(f"{op} expects all tensors on one device, not on {NAME} and cpu")
        stream = getattr(self._current, "stream", None)
        is_on_side = stream not in (None, self.training)
        if op is aten.copy_.default and not _is_here(args[0]):
            self.bytes_down += args[0].nbytes
        if "device" in kwargs:
            kwargs |= {"device": torch.device("cpu")}
        if not op._schema.is_mutable:
            if tensors:
                (stream or self.training).run_until(lambda: False)
            made = tree_map_only(torch.Tensor, _moved_here, self._run(op, args, kwargs))
            self.allocated += [made.nbytes] * is_on_side if isinstance(made, torch.Tensor) else []
            return made
        written = self._written(op, args, kwargs)
        if is_on_side:
            if self.fails_after is not None and len(self.kernels) >= self.fails_after:
                raise RuntimeError("the device is on fire")
            self.kernels.append(op)

        def kernel():
            self._run(op, args, kwargs)
            if is_on_side and self.spoil:
                self.spoil(op, tree_map_only(torch.Tensor, _on_host, written[0]))

        (stream or self.training).queue.append(kernel)
        blocks = op is aten.copy_.default and args[0].device != args[1].device and not any(args[2:])
        if stream is None or blocks:
            (stream or self.training).run_until(lambda: False)
        returned = written[: len(op._schema.returns)]
        return tuple(returned) if len(returned) > 1 else next(iter(returned), None)

    @staticmethod
    def _written(op, args, kwargs):
        given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
        return [
            given.get(a.name)
            for a in op._schema.arguments
            if a.alias_info and a.alias_info.is_write
        ]

    @staticmethod
    def _run(op, args, kwargs):
        aliases = {}

        def alias_of(tensor):
            return aliases.setdefault(id(tensor), (tensor, _on_host(tensor)))[1]

        args, kwargs = tree_map_only(torch.Tensor, alias_of, (args, kwargs))
        result = op(*args, **kwargs)
        for tensor, alias in aliases.values():
            if alias.shape != tensor.shape:  # An empty one was given for `out`.
                _moved_here(alias, tensor)
        return result

    def new_stream(self, _device):
        return Stream()

    def current_stream(self, _device):
        return self.training

    @contextlib.contextmanager
    def on(self, stream):
        before, self._current.stream = getattr(self._current, "stream", None), stream
        try:
            yield
        finally:
            self._current.stream = before

    def mark(self, stream):
        return _Event(self, stream)

    def enter_thread(self, _device):
        pass

    def numa_node(self, _device):
        return self.node

    def allocate_pinned(self, size):
        self.pinned_buffers.append(size)
        return torch.empty(size, dtype=torch.uint8, device="cpu")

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
            self.stream.run_until(lambda: self.is_done)
        return self.is_done

    def synchronize(self):
        if threading.current_thread() is not threading.main_thread():
            assert self.gpu.bus.wait(60)
        self.stream.run_until(lambda: self.is_done)

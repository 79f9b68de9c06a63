"""Paddle's tensors, dense or on a mesh, as addresses, shapes and strides."""

import collections
import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import paddle

from shardkeep.adapters import Context, InvalidError, Memory, Mesh, Part, Scope

from .devices import device_of, reach
from .meshes import Meshes, local_of, sharding_of

ORIGIN = "paddle"

# A tensor's name, the tensor, where it lies in the whole, and the dtype that it is a master copy
# for. That is None for a tensor of shape [1] that stands for a number.
Entry = tuple[str, Any, Part | None, str | None]

# With its place and its mesh, these settle all of a tensor's Memory but the address.
layout_of = operator.attrgetter("dtype", "_placements_str", "shape", "strides", "_local_shape")
mesh_of = operator.attrgetter("process_mesh")


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


def dtype_of(tensor: Any) -> str:
    return _name_of(tensor.dtype)


class _Layout(NamedTuple):
    memory: Memory
    key: object  # For the core.
    device: str | None


class Memories:
    """Describes the tensors of one call, and keeps them alive. It is for `context.shared`.

    Of tensors that are alike, only the first is looked at closely.
    """

    def __init__(self, context: Context) -> None:
        self.kept: list[Any] = []
        self.are_in_place = True  # Whether none so far is empty, or has a stand-in.
        self._context = context
        self._copies: dict[Any, Any] = {}  # Stand-ins on the host, by their tensor's place.
        self._keys: dict[Hashable, object] = collections.defaultdict(object)
        self._alike: dict[Hashable, _Layout] = {}  # Of tensors that are reached in place.

    def add(self, entries: Sequence[Entry], scope: Scope) -> None:
        self.kept.append(entries)
        number_of, alike = self._context.shared(Meshes).number_of, self._alike
        addresses, layouts = [], []
        for name, tensor, part, trained_in in entries:
            facts = layout = None
            if tensor._is_initialized() and (address := tensor.data_ptr()):
                dtype, placements, shape, strides, local_shape = layout_of(tensor)
                place, mesh = tensor._place_str, mesh_of(tensor)
                spread = mesh and (number_of(mesh), placements, *local_shape)
                facts = (dtype, place, spread, part and part.key(), trained_in, *shape, *strides)
                layout = alike.get(facts)
            if layout is None:
                layout, is_in_place = self._describe(name, tensor, part, trained_in)
                address = layout.memory.address
                self.are_in_place &= is_in_place
                if facts and is_in_place:
                    alike[facts] = layout
            if layout.device is not None:
                address += reach(self._context, layout.device, [tensor])
            addresses.append(address)
            layouts.append(layout)
        names, keys = [entry[0] for entry in entries], [layout.key for layout in layouts]
        self._context.add_memory_batch(names, scope, addresses, keys, lambda at: layouts[at].memory)

    def _describe(
        self, name: str, tensor: Any, part: Part | None, trained_in: str | None
    ) -> tuple[_Layout, bool]:
        """Its layout, and whether that is of the tensor's own memory."""
        own = local = local_of(tensor)
        sharding: Part | Mesh | None = part
        if tensor.is_dist() and trained_in is not None:
            if part is not None:
                raise InvalidError(
                    f"{name!r} is on a mesh, and knows its sharding; give it without a Shard"
                )
            sharding = sharding_of(self._context, name, tensor)
            if self._context.group.rank not in sharding.ranks:
                local = paddle.empty([0], tensor.dtype)
        local = self._reachable(name, local)
        is_empty = 0 in local.shape
        shape = () if trained_in is None else tuple(local.shape)
        strides = tuple(stride * local.element_size() for stride in local.strides[: len(shape)])
        address = id(tensor) if is_empty else local.data_ptr()
        memory = Memory(
            ORIGIN, address, dtype_of(local), shape, strides, sharding, trained_in or ""
        )
        key = self._keys[(*memory[2:5], part.key() if part else sharding, memory.trained_in)]
        device = None if is_empty else device_of(local)
        return _Layout(memory, key, device), local is own and not is_empty

    def _reachable(self, name: str, local: Any) -> Any:
        """`local` if the core can reach its memory, and else a copy on the host."""
        context = self._context
        if not local.is_dense():
            raise InvalidError(f"{name!r} is a sparse tensor; give a dense one")
        if not local._is_initialized() or not local.data_ptr():
            if 0 in local.shape:
                return local
            raise InvalidError(
                f"{name!r} has no memory behind it. If it was made under LazyGuard, call its "
                "initialize() first"
            )
        if local.place.is_cpu_place() or device_of(local) or 0 in local.shape:
            return local
        if context.loading and not local.is_contiguous():
            raise InvalidError(f"{name!r} is a strided view on a device, which cannot be filled")
        key = (
            str(local.place),
            local.data_ptr(),
            tuple(local.shape),
            tuple(local.strides),
            local.dtype,
        )
        copies = self._copies
        if key not in copies:  # Tied tensors share one copy, and so stay tied.
            copy = copies[key] = local.detach().cpu()
            context.on_filled(lambda: local.detach().copy_(copy, True))
        return copies[key]

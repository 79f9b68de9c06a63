"""Tensors and DTensors as addresses, shapes and strides."""

import itertools
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from shardkeep.adapters import (
    Context,
    InvalidError,
    Memory,
    Mesh,
    Part,
    Scope,
    Stored,
    StoredEntry,
    TensorHandler,
)

from .devices import RUNTIMES, reach
from .reuse import PLAIN, add_reusing


def _dtensor_module() -> Any:
    """Does not import it, which is slow. A program that has DTensors has done so."""
    module = sys.modules.get("torch.distributed.tensor")
    # PyTorch 2.4 has it under a private name.
    return module if hasattr(module, "DTensor") else sys.modules.get("torch.distributed._tensor")


def is_dtensor_class(kind: type) -> bool:
    return issubclass(kind, getattr(_dtensor_module(), "DTensor", ()))


def local_of(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise InvalidError(f"PyTorch {torch.__version__} has no dtype {name!r}")
    return dtype


def has_shards(stored: Stored, name: str) -> bool:
    """Whether any tensor at or below `name` was saved in shards."""
    found = stored.find(name)
    if found is not None and found.type.endswith((" shard", " by rank")):
        return True
    return any(has_shards(stored, f"{name}/{part}") for part in stored.children(name))


def allocate(found: StoredEntry) -> torch.Tensor:
    return torch.empty(found.shape, dtype=dtype_named(found.dtype), device="cpu")


def _refuse_unless_dense(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise InvalidError(f"{name!r} belongs to a lazy module; run one forward pass first")
    if tensor.is_meta:
        raise InvalidError(
            f"{name!r} is on the meta device, and has no memory. Call to_empty() first, and set up "
            "the buffers that are not persistent, which no checkpoint has"
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InvalidError(f"{name!r} is a sparse, nested or quantized tensor; give a dense one")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidError(
            f"{name!r} is a {type(tensor).__name__}, whose memory Shardkeep cannot interpret; "
            "give its class __tensor_flatten__ and __tensor_unflatten__, or give it to sk.register"
        )


def _bytes_of(dense: torch.Tensor) -> torch.Tensor:
    return dense.reshape(-1).view(torch.uint8)


class _Cache:
    """What one call has worked out about its tensors."""

    def __init__(self, _context: Context) -> None:
        self.copies: dict[Any, torch.Tensor] = {}  # Stand-ins on the host, by their tensor's place.
        self.grids: dict[int, tuple[tuple[int, ...], tuple[int, ...]]] = {}  # By a mesh's id.
        self.kept: list[Any] = []


def _stand_in(context: Context, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` if its memory holds just its values and the core can reach it, and else a copy."""
    if hasattr(tensor, "trigger_wait"):  # The result of a collective that may still be running.
        tensor = tensor.trigger_wait()
    _refuse_unless_dense(name, tensor)
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise InvalidError(f"{name!r} has no memory behind it; was its storage freed?")
    is_reached = tensor.is_cpu or tensor.device.type in RUNTIMES
    if is_reached and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    place = (tensor.device, tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride())
    key = (*place, tensor.dtype, tensor.is_conj(), tensor.is_neg())
    copies = context.shared(_Cache).copies
    if key not in copies:  # Tied tensors share one copy, and so stay tied.
        # For a load too: what is not loaded, such as padding, is copied back as it was.
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        copies[key] = copy
        # A view that was not loaded must not undo the load of the tensor that it is a view of.
        before = _bytes_of(copy).clone() if context.loading and is_reached else None

        def copy_back() -> None:
            if before is None or not torch.equal(before, _bytes_of(copy)):
                tensor.detach().copy_(copy)

        context.on_filled(copy_back)
    return copies[key]


# A state may have tens of thousands of tensors, so each question is put to many of them in one go.
_LOW = 1 << 40  # A view of a storage that was freed has its offset for an address.
_AT_ONCE = 256  # This many stay in the CPU's cache from one question to the next.
_is_cpu, _device = map(operator.attrgetter, ("is_cpu", "device"))
_dtype, _shape = map(operator.attrgetter, ("dtype", "shape"))


def _plain_addresses(tensors: Sequence[torch.Tensor], has_complex: bool) -> list[int] | None:
    """Their addresses, or None unless the memory of each holds just its values."""
    tensor = torch.Tensor
    if not PLAIN.issuperset(map(type, tensors)):
        return None
    try:
        if (has_complex and any(map(tensor.is_conj, tensors))) or any(map(tensor.is_neg, tensors)):
            return None
        return list(map(tensor.data_ptr, tensors))
    except RuntimeError:  # One has no storage.
        return None


def _locate(
    context: Context, names: Sequence[str], tensors: list[torch.Tensor], has_complex: bool
) -> list[int]:
    """Their addresses for the core. Those that it cannot reach are replaced by copies."""
    addresses = _plain_addresses(tensors, has_complex) or [0] * len(tensors)
    if min(addresses) >= _LOW and all(map(_is_cpu, tensors)):
        return addresses
    device, *others = set(map(_device, tensors))
    if min(addresses) >= _LOW and not others and device.type in RUNTIMES:
        first = reach(context, device, tensors)
        return [first + address for address in addresses]
    for at, (name, given) in enumerate(zip(names, tensors, strict=True)):
        tensor, place = given, "cuda" if given.is_cuda else given.device.type
        if addresses[at] < _LOW or not (place == "cpu" or place in RUNTIMES):
            tensor = tensors[at] = _stand_in(context, name, given)
            addresses[at], place = tensor.data_ptr(), tensor.device.type
        if not tensor.numel():
            addresses[at] = id(given)
        elif place in RUNTIMES:
            addresses[at] += reach(context, tensor.device, [tensor])
    return addresses


def _stride_keys(tensors: Sequence[torch.Tensor]) -> Iterable[Any]:
    """Each tensor's strides, or None where they follow from its shape."""
    if all(map(torch.Tensor.is_contiguous, tensors)):
        return itertools.repeat(None)
    return [None if tensor.is_contiguous() else tensor.stride() for tensor in tensors]


def _add_locals(
    context: Context,
    names: Sequence[str],
    scope: Scope,
    tensors: list[torch.Tensor],
    spreads: Sequence[Any],
    spread_keys: Iterable[Iterable[Any]],
) -> None:
    """`spreads` has each tensor's Part or DTensor, or None. `spread_keys` tell those apart.

    Tensors are tied only if they have one key, so a key must not depend on the neighbours.
    """
    try:
        dtypes = list(map(_dtype, tensors))
        addresses = _locate(context, names, tensors, any(one.is_complex for one in set(dtypes)))
        layouts = dtypes, map(_shape, tensors), _stride_keys(tensors)
        keys = list(zip(*layouts, *spread_keys, strict=False))
    except RuntimeError:  # One has no storage, or no strides.
        for name, tensor in zip(names, tensors, strict=True):
            _refuse_unless_dense(name, tensor)
        raise

    def describe(at: int) -> Memory:
        return _memory_of(context, names[at], tensors[at], addresses[at], spreads[at])

    context.add_memory_batch(names, scope, addresses, keys, describe)


def _memory_of(
    context: Context, name: str, local: torch.Tensor, address: int, spread: Any
) -> Memory:
    _refuse_unless_dense(name, local)
    sharding = mesh_of(context, name, spread) if is_dtensor_class(type(spread)) else spread
    strides = tuple(stride * local.element_size() for stride in local.stride())
    dtype = str(local.dtype).removeprefix("torch.")
    return Memory("torch", address, dtype, tuple(local.shape), strides, sharding)


def mesh_of(context: Context, name: str, dtensor: Any) -> Mesh:
    placements = []
    for placement in dtensor.placements:
        if placement.is_replicate():
            placements.append((-1, 1))
        elif type(placement).__name__ in ("Shard", "_StridedShard", "StridedShard"):
            dim = placement.dim + dtensor.ndim if placement.dim < 0 else placement.dim
            placements.append((dim, int(getattr(placement, "split_factor", 1))))
        else:
            raise InvalidError(
                f"{name!r} has the placement {placement!r}, so no rank holds its values; "
                "redistribute it to Shard or Replicate first"
            )
    # An order of the cuts that the placements do not show.
    is_shown = any(factor > 1 for _, factor in placements)
    for entry in () if is_shown else getattr(dtensor._spec, "shard_order", None) or ():
        if list(entry.mesh_dims) != sorted(entry.mesh_dims):
            raise InvalidError(f"{name!r} has a shard order of its own; redistribute it first")
    mesh, grids = dtensor.device_mesh, context.shared(_Cache).grids
    if id(mesh) not in grids:
        grid = mesh.mesh
        ranks = tuple(map(context.group.position_of, grid.flatten().tolist()))
        grids[id(mesh)] = (tuple(grid.shape), ranks)
    return Mesh(tuple(dtensor.shape), *grids[id(mesh)], tuple(placements))


class DenseHandler(TensorHandler):
    def __init__(self, cls: type) -> None:
        self.is_weight = issubclass(cls, torch.nn.Parameter)

    def add(
        self,
        context: Context,
        names: Sequence[str],
        tensors: Sequence[Any],
        scope: Scope,
        part: Part | None,
    ) -> None:
        def add() -> None:
            key = itertools.repeat(part and part.key())
            for at in range(0, len(names), _AT_ONCE):
                run = slice(at, at + _AT_ONCE)
                some = list(tensors[run])
                _add_locals(context, names[run], scope, some, [part] * len(some), [key])

        add_reusing(context, names, scope, tensors, None, add) if part is None else add()

    def copy(self, tensor: Any) -> Any:
        return tensor.detach().clone()

    def is_trainable(self, tensor: Any) -> bool:
        return bool(tensor.requires_grad)

    def assign(self, tensor: Any, new: Any) -> Any:
        """It stays the object that its module and its optimizer refer to."""
        if new is not tensor:
            with torch._C.DisableTorchFunctionSubclass():
                tensor.data = new
            vars(tensor).update(vars(new))
        return tensor


def add_local(
    context: Context, name: str, local: torch.Tensor, scope: Scope, sharding: Part | Mesh | None
) -> None:
    """Adds a plain tensor that is a part of an object of the state."""
    context.shared(_Cache).kept.append(local)
    key = sharding.key() if isinstance(sharding, Part) else sharding
    _add_locals(context, [name], scope, [local], [sharding], [[key]])


def add_shards(context: Context, name: str, shards: Sequence[Part], scope: Scope) -> None:
    """Adds boxes of one tensor, each of which has memory of its own."""
    tensors = [shard.local for shard in shards]
    addresses = _locate(context, [name] * len(shards), tensors, has_complex=True)
    if len({(one.dtype, one.device.type) for one in tensors}) > 1:
        raise InvalidError(f"this rank's shards of {name!r} differ in dtype or kind of device")
    context.shared(_Cache).kept.append(shards)
    pieces = zip(tensors, addresses, shards, strict=True)
    context.add_memory(name, scope, *(_memory_of(context, name, *piece) for piece in pieces))


# Private attributes, because the public accessors cost ten times as much.
_local, _spec, _mesh, _placements, _whole_shape, _dim = map(
    operator.attrgetter,
    ("_local_tensor", "_spec", "mesh", "placements", "tensor_meta.shape", "dim"),
)


def _mesh_keys(dtensors: Sequence[Any]) -> list[Iterable[Any]]:
    shard = _dtensor_module().Shard
    specs = list(map(_spec, dtensors))

    def cuts_of(spec: Any) -> Any:  # A placement is slow to hash and to compare.
        cuts = [one.dim if type(one) is shard else one for one in spec.placements]
        return cuts[0] if len(cuts) == 1 else (*cuts, getattr(spec, "shard_order", None))

    axes = list(itertools.zip_longest(*map(_placements, specs)))
    are_plain = len(axes) == 1 and set(map(type, axes[0])) == {shard}
    cuts = map(_dim, axes[0]) if are_plain else map(cuts_of, specs)
    return [map(id, map(_mesh, specs)), map(_whole_shape, specs), cuts]


class DTensorHandler(DenseHandler):
    @staticmethod
    def locals_of(tensors: Sequence[Any]) -> list[Any]:
        return list(map(_local, tensors))

    def add(
        self,
        context: Context,
        names: Sequence[str],
        tensors: Sequence[Any],
        scope: Scope,
        part: Part | None,
    ) -> None:
        if part is not None:
            raise InvalidError(
                f"{names[0]!r} is a DTensor, which knows its sharding; give it without a Shard"
            )
        self.add_with_locals(context, names, tensors, self.locals_of(tensors), scope)

    @staticmethod
    def add_with_locals(
        context: Context,
        names: Sequence[str],
        tensors: Sequence[Any],
        locals_: list[Any],
        scope: Scope,
    ) -> None:
        def add() -> None:
            for at in range(0, len(names), _AT_ONCE):
                run = slice(at, at + _AT_ONCE)
                some = tensors[run]
                _add_locals(context, names[run], scope, locals_[run], some, _mesh_keys(some))

        specs = list(map(_spec, tensors))
        add_reusing(context, names, scope, locals_, (specs, list(map(_placements, specs))), add)

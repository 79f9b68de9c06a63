"""Tensors and DTensors as addresses, shapes and strides."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from shardkeep import _core
from shardkeep._base.errors import InvalidError

from .devices import RUNTIMES, Devices

if TYPE_CHECKING:
    from shardkeep._protocols.shards import Part
    from shardkeep._state.builder import Builder


def _dtensor_module() -> Any:
    """It is slow to import, and a program that has DTensors has imported it."""
    return sys.modules.get("torch.distributed.tensor")


def is_dtensor_class(kind: type) -> bool:
    return issubclass(kind, getattr(_dtensor_module(), "DTensor", ()))


def local_of(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise InvalidError(f"PyTorch {torch.__version__} has no dtype {name!r}")
    return dtype


def allocate(found: _core.Found) -> torch.Tensor:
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
            "give the plain tensors that it is made of"
        )


def _bytes_of(dense: torch.Tensor) -> torch.Tensor:
    return dense.reshape(-1).view(torch.uint8)


def _stand_in(builder: Builder, name: str, tensor: torch.Tensor) -> torch.Tensor:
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
    if key not in builder.cache:  # Tied tensors share one copy, and so stay tied.
        # For a load too: what is not loaded, such as padding, is copied back as it was.
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        builder.cache[key] = copy
        # A view that was not loaded must not undo the load of the tensor that it is a view of.
        before = _bytes_of(copy).clone() if builder.filling and is_reached else None

        def copy_back() -> None:
            if before is None or not torch.equal(before, _bytes_of(copy)):
                tensor.detach().copy_(copy)

        builder.stage(copy, copy_back)
    return builder.cache[key]  # type: ignore[no-any-return]


def _devices_of(builder: Builder) -> Devices:
    if Devices not in builder.cache:
        devices = builder.cache[Devices] = Devices(builder.occasion.timeout)
        builder.state.set_devices(devices)
        builder.at_last.append(devices.seal)
    return builder.cache[Devices]  # type: ignore[no-any-return]


# A state may have tens of thousands of tensors, so each question is put to many of them in one go.
_PLAIN = {torch.Tensor, torch.nn.Parameter}
_LOW = 1 << 40  # A view of a storage that was freed has its offset for an address.
_AT_ONCE = 256  # So few stay in the cache from one question to the next.
_is_cpu, _dtype, _shape = map(operator.attrgetter, ("is_cpu", "dtype", "shape"))


def _plain_addresses(tensors: Sequence[torch.Tensor], has_complex: bool) -> list[int] | None:
    """None unless the memory of each holds just its values."""
    tensor = torch.Tensor
    if not _PLAIN.issuperset(map(type, tensors)):
        return None
    try:
        if (has_complex and any(map(tensor.is_conj, tensors))) or any(map(tensor.is_neg, tensors)):
            return None
        return list(map(tensor.data_ptr, tensors))
    except RuntimeError:  # One has no storage.
        return None


def _locate(
    builder: Builder, names: Sequence[str], tensors: list[torch.Tensor], has_complex: bool
) -> list[int]:
    """Their addresses for the core. Those that it cannot reach are replaced by copies."""
    addresses = _plain_addresses(tensors, has_complex) or [0] * len(tensors)
    if min(addresses) >= _LOW and all(map(_is_cpu, tensors)) and "cpu" not in RUNTIMES:
        return addresses
    for at, (name, given) in enumerate(zip(names, tensors, strict=True)):
        tensor, place = given, "cuda" if given.is_cuda else given.device.type
        if addresses[at] < _LOW or not (place == "cpu" or place in RUNTIMES):
            tensor = tensors[at] = _stand_in(builder, name, given)
            addresses[at], place = tensor.data_ptr(), tensor.device.type
        if not tensor.numel():
            addresses[at] = id(given)
        elif place in RUNTIMES:
            addresses[at] = _devices_of(builder).address_of(name, tensor)
    return addresses


def _stride_keys(tensors: Sequence[torch.Tensor]) -> Iterable[Any]:
    """None where the strides follow from the shape."""
    if all(map(torch.Tensor.is_contiguous, tensors)):
        return itertools.repeat(None)
    return [None if tensor.is_contiguous() else tensor.stride() for tensor in tensors]


def _add_locals(
    builder: Builder,
    names: Sequence[str],
    scope: _core.Scope,
    tensors: list[torch.Tensor],
    spreads: Sequence[Any],
    spread_keys: Iterable[Iterable[Any]],
) -> None:
    """`spreads` has each one's Part or DTensor, if any; `spread_keys` are columns for those.

    Tensors are tied only if they have one form, so no one's key may depend on its neighbours.
    """
    try:
        dtypes = list(map(_dtype, tensors))
        addresses = _locate(builder, names, tensors, any(one.is_complex for one in set(dtypes)))
        layouts = dtypes, map(_shape, tensors), _stride_keys(tensors)
        keys = list(zip(*layouts, itertools.repeat(scope), *spread_keys, strict=False))
    except RuntimeError:  # One has no storage, or no strides.
        for name, tensor in zip(names, tensors, strict=True):
            _refuse_unless_dense(name, tensor)
        raise
    forms: list[Any] = list(map(builder.forms.get, keys))
    for at in range(len(forms)) if None in forms else ():
        if forms[at] is None and (form := builder.forms.get(keys[at])) is not None:
            forms[at] = form
        elif forms[at] is None:
            forms[at] = _add_form(builder, keys[at], names[at], scope, tensors[at], spreads[at])
    builder.state.add_tensors(names, forms, addresses)


def _add_form(
    builder: Builder, key: Any, name: str, scope: _core.Scope, local: torch.Tensor, spread: Any
) -> int:
    _refuse_unless_dense(name, local)
    if is_dtensor_class(type(spread)):
        spread = (spread.shape, _on_mesh(builder, name, spread))
    strides = [stride * local.element_size() for stride in local.stride()]
    types = ("torch", str(local.dtype).removeprefix("torch."))
    return builder.add_form(key, name, scope, types, local.shape, strides, spread)


def _on_mesh(builder: Builder, name: str, dtensor: Any) -> _core.OnMesh:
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
    for entry in getattr(dtensor._spec, "shard_order", None) or ():
        if list(entry.mesh_dims) != sorted(entry.mesh_dims):
            raise InvalidError(f"{name!r} has a shard order of its own; redistribute it first")
    mesh = dtensor.device_mesh
    if id(mesh) not in builder.cache:
        grid = mesh.mesh
        ranks = [builder.ranks.position_of(rank) for rank in grid.flatten().tolist()]
        builder.cache[id(mesh)] = (grid.shape, ranks)
    shape, ranks = builder.cache[id(mesh)]
    return _core.OnMesh(shape, ranks, placements)


def add_tensors(
    builder: Builder,
    names: Sequence[str],
    tensors: Sequence[Any],
    scope: _core.Scope,
    part: Part | None,
) -> None:
    key = itertools.repeat(part and builder.key_of(part))
    for at in range(0, len(names), _AT_ONCE):
        some = list(tensors[at : at + _AT_ONCE])
        _add_locals(builder, names[at : at + _AT_ONCE], scope, some, [part] * len(some), [key])


def add_shards(builder: Builder, name: str, shards: Sequence[Part], scope: _core.Scope) -> None:
    """Boxes of one tensor, each in memory of its own."""
    tensors = [shard.local for shard in shards]
    addresses = _locate(builder, [name] * len(shards), tensors, has_complex=True)
    if len({(one.dtype, one.device.type) for one in tensors}) > 1:
        raise InvalidError(f"this rank's shards of {name!r} differ in dtype or kind of device")
    forms = [
        _add_form(builder, object(), name, scope, tensor, shard)
        for tensor, shard in zip(tensors, shards, strict=True)
    ]
    builder.cache[id(shards)] = shards
    form = builder.state.join_forms(forms, [address - addresses[0] for address in addresses])
    builder.state.add_tensor(name, form, addresses[0])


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


def add_dtensors(
    builder: Builder,
    names: Sequence[str],
    dtensors: Sequence[Any],
    scope: _core.Scope,
    part: Part | None,
) -> None:
    if part is not None:
        raise InvalidError(
            f"{names[0]!r} is a DTensor, which knows its sharding; give it without a Shard"
        )
    for at in range(0, len(names), _AT_ONCE):
        some = dtensors[at : at + _AT_ONCE]
        locals_ = list(map(_local, some))
        _add_locals(builder, names[at : at + _AT_ONCE], scope, locals_, some, _mesh_keys(some))

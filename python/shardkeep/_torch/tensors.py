"""Tensors and DTensors as addresses, shapes and strides."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import _core
from .._errors import Error
from .devices import RUNTIMES, Devices

if TYPE_CHECKING:
    from .._builder import Builder
    from .._wrappers import Part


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
        raise Error(f"PyTorch {torch.__version__} has no dtype {name!r}")
    return dtype


def allocate(found: _core.Found) -> torch.Tensor:
    return torch.empty(found.shape, dtype=dtype_named(found.dtype), device="cpu")


def _refuse_unless_dense(name: str, tensor: torch.Tensor) -> None:
    if torch.nn.parameter.is_lazy(tensor):
        raise Error(f"{name!r} belongs to a lazy module; run one forward pass first")
    if tensor.is_meta:
        raise Error(
            f"{name!r} is on the meta device, and has no memory. Call to_empty() first, and set up "
            "the buffers that are not persistent, which no checkpoint has"
        )
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Error(f"{name!r} is a sparse, nested or quantized tensor; give a dense one")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Error(
            f"{name!r} is a {type(tensor).__name__}, whose memory Shardkeep cannot interpret; "
            "give the plain tensors that it is made of"
        )


def _stand_in(builder: Builder, name: str, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` if its memory holds just its values and the core can reach it, and else a copy."""
    if hasattr(tensor, "trigger_wait"):  # The result of a collective that may still be running.
        tensor = tensor.trigger_wait()
    _refuse_unless_dense(name, tensor)
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise Error(f"{name!r} has no memory behind it; was its storage freed?")
    is_reached = tensor.is_cpu or tensor.device.type in RUNTIMES
    if is_reached and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    place = (tensor.device, tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride())
    key = (*place, tensor.dtype, tensor.is_conj(), tensor.is_neg())
    if key not in builder.cache:  # Tied tensors share one copy, and so stay tied.
        # For a load too: what is not loaded, such as padding, is copied back as it was.
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach())
        builder.cache[key] = copy
        builder.stage(copy, lambda: tensor.detach().copy_(copy))
    return builder.cache[key]  # type: ignore[no-any-return]


def _address_of(builder: Builder, name: str, tensor: torch.Tensor) -> int:
    if tensor.device.type not in RUNTIMES:
        return tensor.data_ptr()
    if Devices not in builder.cache:
        devices = builder.cache[Devices] = Devices(builder.occasion.timeout)
        builder.state.set_devices(devices)
        builder.at_last.append(devices.seal)
    return builder.cache[Devices].address_of(name, tensor)  # type: ignore[no-any-return]


_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LOW = 1 << 40  # A view of a storage that was freed has its offset for an address.


def _add_locals(
    builder: Builder,
    names: Sequence[str],
    scope: _core.Scope,
    holdings: Iterable[tuple[torch.Tensor, Any, Any]],
) -> None:
    """A holding is a local tensor, its Part or DTensor if any, and a key that stands for that."""
    forms, add = builder.forms, builder.state.add_tensor
    for name, (tensor, spread, spread_key) in zip(names, holdings, strict=True):
        local = tensor
        try:
            plain = (
                type(local) in _PLAIN and local.is_cpu and not (local.is_conj() or local.is_neg())
            )
            address = local.data_ptr() if plain and "cpu" not in RUNTIMES else 0
            if address < _LOW:
                local = _stand_in(builder, name, tensor)
                address = _address_of(builder, name, local) if local.numel() else id(tensor)
            key = (local.dtype, local.shape, local.stride(), scope, spread_key)
        except RuntimeError:  # It has no storage, or no strides.
            _refuse_unless_dense(name, tensor)
            raise
        form = forms.get(key)
        if form is None:
            _refuse_unless_dense(name, local)
            on_mesh = is_dtensor_class(type(spread))
            sharding = (spread.shape, _on_mesh(builder, name, spread)) if on_mesh else spread
            strides = [stride * local.element_size() for stride in local.stride()]
            types = ("torch", str(local.dtype).removeprefix("torch."))
            form = builder.add_form(key, name, scope, types, local.shape, strides, sharding)
        add(name, form, address)


def _on_mesh(builder: Builder, name: str, dtensor: Any) -> _core.OnMesh:
    placements = []
    for placement in dtensor.placements:
        if placement.is_replicate():
            placements.append((-1, 1))
        elif type(placement).__name__ in ("Shard", "_StridedShard", "StridedShard"):
            dim = placement.dim + dtensor.ndim if placement.dim < 0 else placement.dim
            placements.append((dim, int(getattr(placement, "split_factor", 1))))
        else:
            raise Error(
                f"{name!r} has the placement {placement!r}, so no rank holds its values; "
                "redistribute it to Shard or Replicate first"
            )
    # An order of the cuts that the placements do not show.
    for entry in getattr(dtensor._spec, "shard_order", None) or ():
        if list(entry.mesh_dims) != sorted(entry.mesh_dims):
            raise Error(f"{name!r} has a shard order of its own; redistribute it first")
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
    key = part and builder.key_of(part)
    _add_locals(builder, names, scope, ((tensor, part, key) for tensor in tensors))


def _mesh_holdings(dtensors: Sequence[Any]) -> Iterator[tuple[torch.Tensor, Any, Any]]:
    """Through private attributes, because the public accessors cost ten times as much."""
    shard = _dtensor_module().Shard
    for dtensor in dtensors:
        spec = dtensor._spec
        key: tuple[Any, ...] = (id(spec.mesh), spec.tensor_meta.shape)
        for placement in spec.placements:  # A placement is slow to hash and to compare.
            key += (placement.dim if type(placement) is shard else placement,)
        yield dtensor._local_tensor, dtensor, key


def add_dtensors(
    builder: Builder,
    names: Sequence[str],
    dtensors: Sequence[Any],
    scope: _core.Scope,
    part: Part | None,
) -> None:
    if part is not None:
        raise Error(f"{names[0]!r} is a DTensor, which knows its sharding; give it without a Shard")
    _add_locals(builder, names, scope, _mesh_holdings(dtensors))

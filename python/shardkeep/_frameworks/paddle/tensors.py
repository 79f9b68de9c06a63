"""Paddle's tensors, dense or on a mesh, as addresses, shapes and strides."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import paddle

from shardkeep import _core
from shardkeep._base.errors import InvalidError
from shardkeep._protocols.shards import FlatShard

if TYPE_CHECKING:
    from shardkeep._protocols.shards import Part
    from shardkeep._state.builder import Builder

ORIGIN = "paddle"


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


def dtype_of(tensor: Any) -> str:
    return _name_of(tensor.dtype)


def allocate(found: _core.Found) -> Any:
    try:
        return paddle.empty(found.shape, found.dtype).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidError(
            f"{found.name!r} is {found.dtype}, of which Paddle makes no tensors"
        ) from error


def local_of(tensor: Any) -> Any:
    return tensor._local_value() if tensor.is_dist() else tensor


def _on_host(builder: Builder, name: str, local: Any) -> Any:
    """`local` if the host can reach its memory, and else a copy. It lives as long as `builder`."""
    if not local.is_dense():
        raise InvalidError(f"{name!r} is a sparse tensor; give a dense one")
    builder.cache[id(local)] = local
    if not local._is_initialized() or not local.data_ptr():
        if 0 in local.shape:
            return local
        raise InvalidError(
            f"{name!r} has no memory behind it. If it was made under LazyGuard, call its "
            "initialize() first"
        )
    if local.place.is_cpu_place() or 0 in local.shape:
        return local
    if builder.filling and not local.is_contiguous():
        raise InvalidError(f"{name!r} is a strided view on a device, which cannot be filled")
    key = (
        str(local.place),
        local.data_ptr(),
        tuple(local.shape),
        tuple(local.strides),
        local.dtype,
    )
    if key not in builder.cache:  # Tied tensors share one copy, and so stay tied.
        copy = builder.cache[key] = local.detach().cpu()
        builder.stage(copy, lambda: local.detach().copy_(copy, True))
    return builder.cache[key]


def _mesh_of(builder: Builder, tensor: Any) -> tuple[int, list[int]]:
    """A number that stands for its mesh, and the mesh's ranks as this operation numbers them."""
    mesh = tensor.process_mesh
    known = builder.cache.setdefault("meshes", [])
    for number, (other, ranks) in enumerate(known):
        if other == mesh:
            return number, ranks
    known.append((mesh, [builder.ranks.position_of(rank) for rank in mesh.process_ids]))
    return len(known) - 1, known[-1][1]


def is_elsewhere(builder: Builder, name: str, tensor: Any) -> bool:
    """Whether its mesh excludes this rank, which then has only a placeholder."""
    if not tensor.is_dist():
        return False
    _, ranks = _mesh_of(builder, tensor)
    if builder.ranks.rank in ranks:
        return False
    if not builder.filling and max(ranks) < 0:
        raise InvalidError(
            f"{name!r} is on the ranks {tensor.process_mesh.process_ids}, none of which takes part "
            "in this save"
        )
    return True


def _cuts(name: str, tensor: Any) -> tuple[int, ...]:
    """For each axis of its mesh, the dimension that it cuts, or -1."""
    dims = []
    for placement in tensor.placements:
        if placement.is_replicated():
            dims.append(-1)
            continue
        if not placement.is_shard():
            raise InvalidError(
                f"{name!r} has the placement {placement}, so no rank holds its values; reshard it "
                "to Shard or Replicate first"
            )
        if (dim := placement.get_dim() % tensor.ndim) in dims or placement.get_split_factor() != 1:
            raise InvalidError(
                f"{name!r} has the placements {tensor.placements}, which cut a dimension twice or "
                "with a split factor. That is not supported; reshard it first"
            )
        dims.append(dim)
    # shard_layer gives a Replicate for each dimension of the tensor, and not of the mesh.
    axes = tensor.process_mesh.ndim
    while len(dims) > axes and dims[-1] < 0:
        dims.pop()
    return (*dims, *[-1] * (axes - len(dims)))


def add(
    builder: Builder,
    name: str,
    tensor: Any,
    scope: _core.Scope,
    part: Part | None = None,
    trained_in: str = "",
) -> None:
    """`part` says where it lies, and `trained_in` is the dtype that it is a master copy for."""
    spread: Any = part
    spread_key: Any = part and builder.key_of(part)
    local, ranks = tensor, None
    if tensor.is_dist():
        if part is not None:
            raise InvalidError(
                f"{name!r} is on a mesh, and knows its sharding; give it without a Shard"
            )
        mesh, ranks = _mesh_of(builder, tensor)
        spread_key = (mesh, _cuts(name, tensor), tuple(tensor.shape))
        local = tensor._local_value()
        if builder.ranks.rank not in ranks:
            local = paddle.empty([0], tensor.dtype)
    local = _on_host(builder, name, local)
    shape, strides = tuple(local.shape), tuple(local.strides)
    key = (ORIGIN, local.dtype, shape, strides, scope, spread_key, trained_in)
    form = builder.forms.get(key)
    if form is None:
        if ranks is not None:
            placements = [(dim, 1) for dim in spread_key[1]]
            spread = (spread_key[2], _core.OnMesh(tensor.process_mesh.shape, ranks, placements))
        in_bytes = [stride * local.element_size() for stride in strides]
        types = (ORIGIN, dtype_of(local))
        form = builder.add_form(key, name, scope, types, shape, in_bytes, spread, trained_in)
    if 0 in shape:
        builder.cache[id(tensor)] = tensor
    builder.state.add_tensor(name, form, id(tensor) if 0 in shape else local.data_ptr())


def add_tensors(
    builder: Builder,
    names: Sequence[str],
    tensors: Sequence[Any],
    scope: _core.Scope,
    part: Part | None,
) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        add(builder, name, tensor, scope, part)


def add_number(builder: Builder, name: str, dtype: str, address: int, scope: _core.Scope) -> None:
    """A 0-d tensor, whose memory the caller keeps alive."""
    key = (ORIGIN, dtype, scope)
    form = builder.forms.get(key)
    if form is None:
        form = builder.add_form(key, name, scope, (ORIGIN, dtype), (), (), None)
    builder.state.add_tensor(name, form, address)


def add_as_number(builder: Builder, name: str, tensor: Any, scope: _core.Scope) -> None:
    """Paddle gives one number the shape [1], and a catalog none."""
    local = _on_host(builder, name, local_of(tensor))
    add_number(builder, name, dtype_of(local), local.data_ptr(), scope)


def add_nothing(
    builder: Builder, name: str, like: Any, dtype: str, trained_in: str = "", *, tied: bool = True
) -> None:
    """Names a tensor that is shaped `like` another, and of which this rank has no element."""
    key = (ORIGIN, dtype, tuple(like.shape), trained_in)
    form = builder.forms.get(key)
    if form is None:
        part, types = FlatShard(None, like.shape, 0), (ORIGIN, dtype)
        form = builder.add_form(key, name, _core.Scope.SHARED, types, (0,), (1,), part, trained_in)
    builder.state.add_tensor(name, form, id(like) if tied else 0)

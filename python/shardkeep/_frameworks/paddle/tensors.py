"""Paddle's tensors, dense or on a mesh, as addresses, shapes and strides."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle

from shardkeep.adapters import (
    Context,
    FlatShard,
    InvalidError,
    Memory,
    Mesh,
    Part,
    Scope,
    StoredEntry,
    TensorHandler,
)

ORIGIN = "paddle"


class Weight(NamedTuple):
    """An entry of a layer's state_dict."""

    name: str
    tensor: Any
    scope: Scope


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("paddle.")


def dtype_of(tensor: Any) -> str:
    return _name_of(tensor.dtype)


def allocate(found: StoredEntry) -> Any:
    try:
        return paddle.empty(found.shape, found.dtype).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidError(
            f"{found.name!r} is {found.dtype}, of which Paddle makes no tensors"
        ) from error


def local_of(tensor: Any) -> Any:
    return tensor._local_value() if tensor.is_dist() else tensor


class _Cache:
    """What one call has worked out about its tensors."""

    def __init__(self, _context: Context) -> None:
        self.copies: dict[Any, Any] = {}  # Stand-ins on the host, by their tensor's place.
        self.meshes: list[tuple[Any, tuple[int, ...]]] = []  # Each with its ranks.
        self.kept: list[Any] = []


def keep_alive(context: Context, owner: Any) -> None:
    context.shared(_Cache).kept.append(owner)


def _on_host(context: Context, name: str, local: Any) -> Any:
    """`local` if the host can reach its memory, and else a copy. It lives until the call ends."""
    if not local.is_dense():
        raise InvalidError(f"{name!r} is a sparse tensor; give a dense one")
    keep_alive(context, local)
    if not local._is_initialized() or not local.data_ptr():
        if 0 in local.shape:
            return local
        raise InvalidError(
            f"{name!r} has no memory behind it. If it was made under LazyGuard, call its "
            "initialize() first"
        )
    if local.place.is_cpu_place() or 0 in local.shape:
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
    copies = context.shared(_Cache).copies
    if key not in copies:  # Tied tensors share one copy, and so stay tied.
        copy = copies[key] = local.detach().cpu()
        context.on_filled(lambda: local.detach().copy_(copy, True))
    return copies[key]


def _mesh_of(context: Context, tensor: Any) -> tuple[int, tuple[int, ...]]:
    """A number that stands for its mesh, and the mesh's ranks as this operation numbers them."""
    mesh = tensor.process_mesh
    known = context.shared(_Cache).meshes
    for number, (other, ranks) in enumerate(known):
        if other == mesh:
            return number, ranks
    known.append((mesh, tuple(map(context.group.position_of, mesh.process_ids))))
    return len(known) - 1, known[-1][1]


def is_elsewhere(context: Context, name: str, tensor: Any) -> bool:
    """Whether its mesh excludes this rank, which then has only a placeholder."""
    if not tensor.is_dist():
        return False
    _, ranks = _mesh_of(context, tensor)
    if context.group.rank in ranks:
        return False
    if not context.loading and max(ranks) < 0:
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
    context: Context,
    name: str,
    tensor: Any,
    scope: Scope,
    part: Part | None = None,
    trained_in: str = "",
) -> None:
    """`part` says where it lies, and `trained_in` is the dtype that it is a master copy for."""
    spread_key: Any = part and part.key()
    local, ranks = tensor, None
    if tensor.is_dist():
        if part is not None:
            raise InvalidError(
                f"{name!r} is on a mesh, and knows its sharding; give it without a Shard"
            )
        mesh, ranks = _mesh_of(context, tensor)
        spread_key = (mesh, _cuts(name, tensor), tuple(tensor.shape))
        local = tensor._local_value()
        if context.group.rank not in ranks:
            local = paddle.empty([0], tensor.dtype)
    local = _on_host(context, name, local)
    shape, strides = tuple(local.shape), tuple(local.strides)
    if 0 in shape:
        keep_alive(context, tensor)
    address = id(tensor) if 0 in shape else local.data_ptr()

    def describe(_: int) -> Memory:
        sharding: Part | Mesh | None = part
        if ranks is not None:
            cuts = tuple((dim, 1) for dim in spread_key[1])
            sharding = Mesh(spread_key[2], tuple(tensor.process_mesh.shape), ranks, cuts)
        in_bytes = tuple(stride * local.element_size() for stride in strides)
        return Memory(ORIGIN, address, dtype_of(local), shape, in_bytes, sharding, trained_in)

    key = (ORIGIN, local.dtype, shape, strides, spread_key, trained_in)
    context.add_memory_batch([name], scope, [address], [key], describe)


class PaddleTensorHandler(TensorHandler):
    def __init__(self, cls: type) -> None:
        self.is_weight = cls.__name__ == "EagerParamBase"

    def add(
        self,
        context: Context,
        names: Sequence[str],
        tensors: Sequence[Any],
        scope: Scope,
        part: Part | None,
    ) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            add(context, name, tensor, scope, part)

    def copy(self, tensor: Any) -> Any:
        return tensor.detach().clone()

    def is_trainable(self, tensor: Any) -> bool:
        return bool(getattr(tensor, "requires_grad", False))


def add_number(context: Context, name: str, dtype: str, address: int, scope: Scope) -> None:
    """Adds a 0-d tensor, whose memory the caller keeps alive."""
    context.add_memory(name, scope, Memory(ORIGIN, address, dtype, (), ()))


def add_as_number(context: Context, name: str, tensor: Any, scope: Scope) -> None:
    """Adds a tensor of shape [1], which is how Paddle keeps a number, as a 0-d tensor."""
    local = _on_host(context, name, local_of(tensor))
    add_number(context, name, dtype_of(local), local.data_ptr(), scope)


def add_nothing(
    context: Context, name: str, like: Any, dtype: str, trained_in: str = "", *, tied: bool = True
) -> None:
    """Names a tensor that is shaped `like` another, and of which this rank has no element."""
    address, part = id(like) if tied else 0, FlatShard(None, like.shape, 0)
    context.add_memory(
        name, Scope.SHARED, Memory(ORIGIN, address, dtype, (0,), (1,), part, trained_in)
    )

"""Where a tensor on a mesh lies among the ranks."""

from typing import Any

from shardkeep.adapters import Context, InvalidError, Mesh


class Meshes:
    """The meshes of one call, for `context.shared`."""

    def __init__(self, context: Context) -> None:
        self.grids: list[tuple[tuple[int, ...], tuple[int, ...]]] = []  # Shapes and ranks.
        self._group = context.group
        self._known: list[Any] = []

    def grid_of(self, mesh: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Its shape, and its ranks as this call numbers them."""
        return self.grids[self.number_of(mesh)]

    def number_of(self, mesh: Any) -> int:
        """A number that stands for it, or -1 for None. A mesh has no hash."""
        if mesh is None:
            return -1
        try:
            return self._known.index(mesh)
        except ValueError:
            self._known.append(mesh)
            ranks = tuple(map(self._group.position_of, mesh.process_ids))
            self.grids.append((tuple(mesh.shape), ranks))
            return len(self._known) - 1


def local_of(tensor: Any) -> Any:
    return tensor._local_value() if tensor.is_dist() else tensor


def is_elsewhere(context: Context, name: str, tensor: Any) -> bool:
    """Whether its mesh excludes this rank, which then has only a placeholder."""
    if not tensor.is_dist():
        return False
    _, ranks = context.shared(Meshes).grid_of(tensor.process_mesh)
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
        factor = getattr(placement, "get_split_factor", lambda: 1)()  # Paddle 3.0 has none.
        if (dim := placement.get_dim() % tensor.ndim) in dims or factor != 1:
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


def sharding_of(context: Context, name: str, tensor: Any) -> Mesh:
    grid, ranks = context.shared(Meshes).grid_of(tensor.process_mesh)
    return Mesh(tuple(tensor.shape), grid, ranks, tuple((dim, 1) for dim in _cuts(name, tensor)))

"""How the cuts of a DTensor carry over to the inner tensors of its local subclass.

An inner tensor grows with the shard along each dimension that is cut, as codes and the scales of
blocks do, or else each rank has all of it, as of a lookup table. Only shapes and names tell which.
Whatever is assumed, a rank gets back what it saved, and a load under other cuts checks the rest.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from shardkeep.adapters import Context, Mesh, Part, Shard

from .tensors import mesh_of

Dims = tuple[int, ...]
# The reader of torch.save's files has the same words.
_TABLES = ("qmap", "nf4", "codebook", "lut", "table", "levels")


def _chunks(size: int, count: int) -> list[int]:
    most = -(-size // count)
    return [max(0, min(most, size - at * most)) for at in range(count)]


def shard_sizes(size: int, counts: Sequence[int]) -> list[int]:
    """The lengths of the shards of a dimension that is cut into each of `counts` in turn."""
    sizes = [size]
    for count in counts:
        sizes = [chunk for size in sizes for chunk in _chunks(size, count)]
    return sizes


class Cut(NamedTuple):
    """The shards along one dimension."""

    sizes: list[int]
    own: int  # This rank's position among them.
    split_factor: int


class Cuts(NamedTuple):
    shape: Dims  # Of the whole tensor.
    by_dim: dict[int, Cut]
    axes: list[list[int]]  # The size, the dimension and the split factor of each axis of the mesh.
    mesh: Mesh | None  # None if torch.chunk does not give these shards.

    @classmethod
    def none(cls, tensor: Any) -> Cuts:
        return cls(tuple(tensor.shape), {}, [], None)

    @classmethod
    def of(cls, context: Context, name: str, dtensor: Any) -> Cuts:
        mesh = mesh_of(context, name, dtensor)
        axes = [[size, *cut] for size, cut in zip(mesh.grid, mesh.cuts, strict=True)]
        place = dtensor.device_mesh.get_coordinate() or [0] * len(axes)
        by_dim = {}
        for dim in sorted({dim for size, dim, _ in axes if dim >= 0 and size > 1}):
            cutting = [at for at, axis in enumerate(axes) if axis[1] == dim]
            own = 0
            for at in cutting:
                own = own * axes[at][0] + place[at]
            sizes = shard_sizes(mesh.global_shape[dim], [axes[at][0] for at in cutting])
            by_dim[dim] = Cut(sizes, own, math.prod(axes[at][2] for at in cutting))
        return cls(mesh.global_shape, by_dim, axes if by_dim else [], mesh if by_dim else None)

    def sharding(self, local: Any) -> Mesh | Part | None:
        if self.mesh is not None or not self.by_dim:
            return self.mesh
        offset = [0] * len(self.shape)
        for dim, cut in self.by_dim.items():
            offset[dim] = sum(cut.sizes[: cut.own])
        return Shard(local, self.shape, offset)

    def local_shapes(self) -> set[Dims]:
        """The shapes of all ranks' shards, but for empty ones."""
        sizes = (
            set(self.by_dim[dim].sizes) - {0} if dim in self.by_dim else [size]
            for dim, size in enumerate(self.shape)
        )
        return set(itertools.product(*sizes))

    def of_inner(self, key: str, inner: Any, local: Any, blocks: Collection[int]) -> Cuts | None:
        """The cuts of an inner tensor, or None if the ranks' do not add up to one tensor.

        `blocks` has the sizes of blocks that the subclass's attributes name.
        """
        if not self.by_dim or _is_uncut(key, inner.shape, local.shape, self.by_dim, blocks):
            return Cuts.none(inner)
        if inner.shape == local.shape:
            return self
        shape, by_dim = list(inner.shape), {}
        for dim, cut in self.by_dim.items():
            if dim and inner.ndim != local.ndim:
                return None
            own, whole = inner.shape[dim], local.shape[dim]
            is_even = len(set(cut.sizes)) == 1
            if any(size * own % whole for size in cut.sizes) or (
                cut.split_factor > 1 and (own % cut.split_factor or not is_even)
            ):
                return None
            by_dim[dim] = cut._replace(sizes=[size * own // whole for size in cut.sizes])
            shape[dim] = sum(by_dim[dim].sizes)
        mesh = None
        if self.mesh is not None and len(self.local_shapes()) == 1 and self._has_no_empty_shard():
            mesh = self.mesh._replace(global_shape=tuple(shape))
        elif any(cut.split_factor > 1 for cut in by_dim.values()):
            return None
        return Cuts(tuple(shape), by_dim, self.axes, mesh)

    def _has_no_empty_shard(self) -> bool:
        return all(all(cut.sizes) for cut in self.by_dim.values())


def _is_uncut(
    key: str, inner: Dims, local: Dims, dims: Collection[int], blocks: Collection[int]
) -> bool:
    if not inner or not math.prod(inner) or any(word in key.lower().split("_") for word in _TABLES):
        return True
    if math.prod(inner) == 1 and math.prod(local) in blocks:  # The scale of a shard's one block.
        return False
    is_broadcast = len(inner) == len(local) or math.prod(inner) == 1
    return is_broadcast and all(
        local[dim] > 1 and (dim >= len(inner) or inner[dim] == 1) for dim in dims
    )


def block_of(
    inner: Dims, outer: Dims, dims: Collection[int], blocks: Collection[int]
) -> int | None:
    """How many values share an element of an inner tensor, if `dims` can be cut between them.

    A last block that is padded makes the shapes suggest an odd size, so that gives None.
    """
    count, values = math.prod(inner), math.prod(outer)
    if not count or (values % count and count % values):
        return None
    if len(inner) == len(outer):
        sizes, row = [outer[dim] / inner[dim] for dim in dims], 1
    else:
        sizes, row = [values / count], math.prod(outer[1:])
    is_sure = all(
        size <= 1 or size in blocks or row % size == 0 or math.log2(size).is_integer()
        for size in sizes
    )
    return max(values // count, 1) if is_sure else None

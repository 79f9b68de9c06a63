"""Wrappers that say how a tensor or value is spread over the ranks."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from shardkeep._base.arguments import whole_number
from shardkeep._base.errors import InvalidError

T = TypeVar("T")
Dims: TypeAlias = tuple[int, ...]
BoxLike: TypeAlias = tuple[Sequence[int], Sequence[int]]


def _dims(what: str, numbers: Any) -> Dims:
    if not hasattr(numbers, "__iter__"):
        return (whole_number(what, numbers),)
    return tuple(whole_number(f"each of {what}", number) for number in numbers)


def _boxes(what: str, boxes: Any) -> tuple[tuple[Dims, Dims], ...]:
    try:
        return tuple((_dims("offset", offset), _dims("shape", shape)) for offset, shape in boxes)
    except (TypeError, ValueError):
        raise InvalidError(f"{what} must be (offset, shape) pairs, not {boxes!r}") from None


class Part:
    """What `Shard` and `FlatShard` have in common: a local tensor, and where it lies in the whole.

    Attributes:
        local: This rank's tensor.
        global_shape: The shape of the whole tensor.
        trained_in: For a master weight, the dtype in which the model computes; otherwise empty.

    Examples:
        >>> weight = sk.Shard(np.ones(2), global_shape=(4,), offset=(2,))
        >>> weight.with_local(np.zeros(2)).key() == weight.key()
        True
    """

    local: Any
    global_shape: Dims
    trained_in: str = ""
    _boxes: tuple[tuple[Dims, Dims], ...] | None  # None: one box, of the local tensor's shape.
    _offset: Dims = ()
    _dim: int = 0
    _start: int | None = None

    def _layout(self) -> tuple[tuple[tuple[Dims, Dims], ...], int, int | None]:
        if self._boxes is None:
            return ((self._offset, tuple(self.local.shape)),), 0, None
        return self._boxes, self._dim, self._start

    def key(self) -> Hashable:
        """Returns a key that is equal for parts which lie in the same place."""
        return self.global_shape, self._layout(), self.trained_in

    def with_local(self, local: Any) -> Part:
        """Returns the same part of another tensor, as for a parameter's optimizer state."""
        other = copy.copy(self)
        other.local = local
        return other


class Shard(Part):
    """This rank's part of a tensor that is sharded by hand.

    At a save the ranks' shards must tile the tensor. Ranks that give the very same box hold copies
    of it, and a shard may be empty. A load may cut the tensor in any other way.

    Args:
        local: This rank's tensor, which a load fills in place.
        global_shape: The shape of the whole tensor.
        offset: Where `local` starts in the whole tensor. Give either this or `boxes`.
        boxes: The (offset, shape) pairs of several boxes, which `local` has joined along `dim`, as
            a rank's part of a fused QKV weight is.
        dim: The dimension along which `boxes` are joined. By default it is the first.

    Raises:
        InvalidError: If both or neither of `offset` and `boxes` are given, or they are malformed.

    Examples:
        >>> sk.save("matrix", {"w": np.arange(8).reshape(4, 2)})
        >>> rows = np.zeros((2, 2), int)
        >>> _ = sk.load("matrix", {"w": sk.Shard(rows, global_shape=(4, 2), offset=(2, 0))})
        >>> rows.tolist()
        [[4, 5], [6, 7]]
    """

    def __init__(
        self,
        local: Any,
        global_shape: Sequence[int],
        offset: Sequence[int] | None = None,
        *,
        boxes: Sequence[BoxLike] | None = None,
        dim: int = 0,
    ) -> None:
        if (offset is None) == (boxes is None):
            raise InvalidError("a Shard takes either offset= or boxes=")
        self.local = local
        self.global_shape = _dims("global_shape", global_shape)
        self._offset = () if offset is None else _dims("offset", offset)
        self._boxes = None if boxes is None else _boxes("boxes", boxes)
        dim = whole_number("dim", dim)
        self._dim = dim + len(self.global_shape) if dim < 0 else dim


class FlatShard(Part):
    """This rank's range of a tensor's elements in row-major order, as ZeRO partitions them.

    Args:
        local: This rank's 1-d tensor. What runs past the end of the whole tensor is padding, which
            is neither saved nor loaded.
        global_shape: The shape of the whole tensor.
        start: The number of the first element.
        within: A `Shard` or an (offset, shape) pair, if the range is of that shard, as with ZeRO
            over tensor parallelism. By default the range is of the whole tensor.

    Raises:
        InvalidError: If `start` is negative, or `within` does not fit `global_shape`.

    Examples:
        >>> sk.save("flat", {"w": np.arange(6).reshape(2, 3)})
        >>> tail = np.zeros(4, int)
        >>> _ = sk.load("flat", {"w": sk.FlatShard(tail, global_shape=(2, 3), start=4)})
        >>> tail.tolist()
        [4, 5, 0, 0]
    """

    def __init__(
        self,
        local: Any,
        global_shape: Sequence[int],
        start: int,
        *,
        within: Shard | BoxLike | None = None,
    ) -> None:
        self.local = local
        self.global_shape = _dims("global_shape", global_shape)
        self._start = whole_number("start", start, 0)
        if within is None:
            self._boxes = (((0,) * len(self.global_shape), self.global_shape),)
        elif not isinstance(within, Shard):
            self._boxes = _boxes("within, unless it is a Shard,", [within])
        elif within.global_shape != self.global_shape:
            raise InvalidError(
                f"a FlatShard of global shape {self.global_shape} cannot lie within a Shard of "
                f"global shape {within.global_shape}"
            )
        elif within._boxes is None and not hasattr(within.local, "shape"):
            raise InvalidError("a Shard with no local tensor needs boxes= to say its shape")
        else:
            self._boxes, self._dim, _ = within._layout()


class PerRank(Generic[T]):
    """State that each rank has for itself. Only a job of the same size can load it.

    Args:
        value: Anything that a state may hold.

    Attributes:
        value: A load fills it or replaces it.

    Examples:
        >>> sk.save("own", {"position": sk.PerRank(17)})
        >>> _ = sk.load("own", {"position": (position := sk.PerRank(0))})
        >>> position.value
        17
    """

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"

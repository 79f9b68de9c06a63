"""Wrappers that say how a tensor or value is spread over the ranks."""

from __future__ import annotations

import copy
from collections.abc import Sequence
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
    """What Shard and FlatShard have in common: a local tensor, and where it lies in the whole."""

    local: Any
    global_shape: Dims
    _boxes: tuple[tuple[Dims, Dims], ...] | None  # None: one box, of the local tensor's shape.
    _offset: Dims = ()
    _dim: int = 0
    _start: int | None = None
    _trained_in: str = ""  # Of a master copy: the dtype in which the model computes.

    def _layout(self) -> tuple[tuple[tuple[Dims, Dims], ...], int, int | None]:
        if self._boxes is None:
            return ((self._offset, tuple(self.local.shape)),), 0, None
        return self._boxes, self._dim, self._start

    def _around(self, local: Any) -> Part:
        """The same part of another tensor, as an optimizer's slot is of its parameter's."""
        other = copy.copy(self)
        other.local = local
        return other


class Shard(Part):
    """This rank's part of a tensor of `global_shape`.

    With `offset`, `local` is the box that starts there. With `boxes`, a list of (offset, shape)
    pairs, `local` is those boxes joined along `dim`, as a rank's part of a fused QKV weight is.
    Ranks that give the very same box hold replicas of it.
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
    """A 1-d range, from element `start` on, of a tensor of `global_shape` in row-major order.

    What runs past the end is padding, which is neither saved nor loaded. With `within`, a Shard
    or an (offset, shape) pair, the range is of that shard and not of the whole (ZeRO over TP).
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
    """State that each rank has for itself. A load fills or replaces `value`.

    It can be loaded only by as many ranks as saved it.
    """

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"

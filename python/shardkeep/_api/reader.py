"""A checkpoint as a mapping of names to tensors that are read on demand."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shardkeep import _core
from shardkeep._base import arguments
from shardkeep._base.errors import Error, InvalidError, NotFoundError
from shardkeep._state import values
from shardkeep._storage.client import StorageOptions, client_for

from .guide import GuideLike, guide_options_of

_NEAR = 64 << 10  # Rows that lie closer than one checksum block are read as one range.


class MissingNameError(NotFoundError, KeyError):
    __str__ = Error.__str__


class BadIndexError(InvalidError, IndexError):
    pass


class LazyTensor:
    """A stored tensor. Indexing reads and verifies only that part, and gives a numpy array.

    An index is made of ints, slices, None and one Ellipsis, as in numpy. `np.asarray` reads all.

    Examples:
        >>> sk.save("checkpoint", {"w": np.arange(12).reshape(4, 3)})
        >>> tensor = sk.open("checkpoint")["w"]
        >>> tensor.shape, tensor[1:3, 0].tolist()
        ((4, 3), [3, 6])
    """

    def __init__(self, checkpoint: _core.Checkpoint, found: _core.Found) -> None:
        self._checkpoint = checkpoint
        self._found = found

    @property
    def name(self) -> str:
        """Its name in the checkpoint."""
        return self._found.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole tensor."""
        return tuple(self._found.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Its dtype. bfloat16 and the 8-bit floats are those of ml_dtypes.

        Packed 4-bit and 6-bit floats are given as their bytes, in uint8.
        """
        name = self._found.dtype
        return np.dtype(np.uint8 if name.startswith(("float4_", "float6_")) else name)

    @property
    def ndim(self) -> int:
        """The number of its dimensions."""
        return len(self._found.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"LazyTensor({self.name!r}, shape={self.shape}, dtype={self.dtype.name})"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray[Any, Any]:
        return np.asarray(self[...], dtype)

    def __getitem__(self, index: Any) -> np.ndarray[Any, Any]:
        ranges, shape = self._resolve(index if isinstance(index, tuple) else (index,))
        rising = [span if span.step > 0 else span[::-1] for span in ranges]
        result = np.empty([len(span) for span in ranges], self.dtype)
        if result.size:
            self._read(rising, result)
        if falling := tuple(d for d, span in enumerate(ranges) if span.step < 0):
            result = np.flip(result, falling).copy()
        return result.reshape(shape)

    def _resolve(self, index: tuple[Any, ...]) -> tuple[list[range], list[int]]:
        """The indices wanted in each dimension, and the shape of the result."""
        given = sum(item is not None and item is not ... for item in index)
        ellipses = [at for at, item in enumerate(index) if item is ...]
        if given > self.ndim or len(ellipses) > 1:
            raise BadIndexError(f"too many indices for {self.name!r}, of shape {self.shape}")
        at = ellipses[0] if ellipses else len(index)
        ranges: list[range] = []
        shape = []
        for item in (*index[:at], *[slice(None)] * (self.ndim - given), *index[at + 1 :]):
            if item is None:
                shape.append(1)
                continue
            every = range(self.shape[len(ranges)])
            try:
                if isinstance(item, slice):
                    ranges.append(every[item])
                    shape.append(len(ranges[-1]))
                elif isinstance(item, bool):
                    raise TypeError
                else:
                    position = every[operator.index(item)]
                    ranges.append(range(position, position + 1))
            except (IndexError, TypeError, ValueError):
                raise BadIndexError(
                    f"{item!r} is not an int or a slice within dimension {len(ranges)} of "
                    f"{self.name!r}, of shape {self.shape}"
                ) from None
        return ranges, shape

    def _read(self, ranges: list[range], out: np.ndarray[Any, Any]) -> None:
        offset = [span[0] for span in ranges]
        extent = [span[-1] + 1 - span[0] for span in ranges]
        if extent == list(out.shape):
            self._checkpoint.read(self._found, offset=offset, shape=extent, address=out.ctypes.data)
            return
        # With steps, read the box around them, halved until that is not much more than wanted.
        dim = next(d for d, span in enumerate(ranges) if len(span) > 1)
        size = int(np.prod(extent)) * out.itemsize
        gap = (ranges[dim].step - 1) * int(np.prod(self.shape[dim + 1 :])) * out.itemsize
        if size > 16 << 20 or gap > _NEAR:
            half = len(ranges[dim]) // 2
            for part in (slice(half), slice(half, None)):
                halved = [span[part] if d == dim else span for d, span in enumerate(ranges)]
                self._read(halved, out[(*[slice(None)] * dim, part)])
            return
        around = np.empty(extent, out.dtype)
        self._checkpoint.read(self._found, offset=offset, shape=extent, address=around.ctypes.data)
        out[...] = around[tuple(slice(None, None, span.step) for span in ranges)]


class Checkpoint(Mapping[str, LazyTensor]):
    """An open checkpoint, as `open` returns it: a mapping of names to lazy tensors.

    What rank r saved for itself is named `<name>/@r`.

    Examples:
        >>> sk.save("checkpoint", {"model": {"weight": np.ones((2, 3)), "bias": np.ones(2)}})
        >>> {name: tensor.shape for name, tensor in sk.open("checkpoint").items()}
        {'model/weight': (2, 3), 'model/bias': (2,)}
    """

    def __init__(self, checkpoint: _core.Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tensors: dict[str, _core.Found] = {}
        self._plain: dict[str, _core.Found] = {}
        self._left_out = checkpoint.left_out()
        for found in checkpoint.items():
            (self._tensors if found.kind is _core.Kind.TENSOR else self._plain)[found.name] = found

    @property
    def path(self) -> str:
        """The step's folder, or the file."""
        return os.fsdecode(self._checkpoint.path)

    @property
    def format(self) -> str:
        """The name of its format, such as "shardkeep" or "dcp"."""
        return self._checkpoint.format

    @property
    def step(self) -> int | None:
        """Its step, or None if it has none."""
        return self._checkpoint.step

    @property
    def world_size(self) -> int:
        """How many ranks saved it."""
        return self._checkpoint.world_size

    def plain_values(self) -> dict[str, Any]:
        """Reads all that is not a tensor.

        Returns:
            The values by name. An object whose class the program lacks is given as its content.

        Examples:
            >>> sk.save("checkpoint", {"scheduler": {"last_epoch": 4}})
            >>> sk.open("checkpoint").plain_values()
            {'scheduler/last_epoch': 4}
        """
        return {name: values.decode(name, found.json()) for name, found in self._plain.items()}

    def __getitem__(self, name: str) -> LazyTensor:
        if name not in self._tensors:
            hint = "; it is among its plain_values()" if name in self._plain else ""
            if f"{name}/__subclass__" in self._plain:
                hint = "; it is a tensor subclass, of which only the inner tensors are stored"
            if why := self._left_out.get(name):
                hint = f", as {why}"
            raise MissingNameError(f"{self.path!r} has no tensor {name!r}{hint}")
        return LazyTensor(self._checkpoint, self._tensors[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        """No file is kept open between reads, so there is nothing to close."""

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r}, step={self.step}, tensors={len(self)})"


def open(  # noqa: A001
    path: arguments.PathLike,
    *,
    guide: GuideLike | None = None,
    copies: int | Mapping[str, int] | None = None,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """Opens a checkpoint of any format in this process alone. It reads no tensor data yet.

    Args:
        path: A run's folder (for its newest step), a step's folder, a file, or a URL.
        guide: Joins the checkpoint's shards and translates its names. By default the checkpoint's
            own guide is used, if it has one.
        copies: Which copy to read where those of a replicated tensor differed, as for `load`. By
            default, reading such a tensor is an error.
        storage_options: Options for the fsspec client of a URL. By default the client goes by its
            environment.

    Returns:
        A mapping of names to tensors that are read on demand.

    Raises:
        NotFoundError: If `path` does not exist.
        DamagedError: If the checkpoint is incomplete.

    Examples:
        >>> sk.save("checkpoint", {"model": {"weight": np.arange(4.0)}})
        >>> sk.open("checkpoint")["model/weight"][2:]
        array([2., 3.])
    """
    source = arguments.place_of(path)
    client = client_for(source, storage_options, arguments.DEFAULT_TIMEOUT)
    return Checkpoint(
        _core.open(source, client=client, guide_options=guide_options_of(guide, copies))
    )

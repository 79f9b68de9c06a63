"""The handler for numpy arrays."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes  # noqa: F401  (Teaches numpy the names of bfloat16 and the float8 types.)
import numpy as np

from shardkeep._base.errors import InvalidError
from shardkeep._core import Scope
from shardkeep._protocols.contexts import Context
from shardkeep._protocols.handlers import TensorHandler
from shardkeep._protocols.memory import Memory
from shardkeep._protocols.shards import Part

NUMPY = "numpy"


def _usable(context: Context, name: str, array: Any) -> Any:
    """Returns `array`, or a copy in the machine's byte order."""
    if isinstance(array, np.ma.MaskedArray):
        raise InvalidError(f"{name!r} is a masked array; give its data and its mask separately")
    if context.loading and not array.flags.writeable:
        raise InvalidError(f"{name!r} is a read-only array, which cannot be filled")
    if array.dtype.isnative:
        return array
    native = array.astype(array.dtype.newbyteorder("="))
    context.on_filled(lambda: np.copyto(array, native))
    return native


class ArrayHandler(TensorHandler):
    def add(
        self,
        context: Context,
        names: Sequence[str],
        tensors: Sequence[Any],
        scope: Scope,
        part: Part | None,
    ) -> None:
        arrays = [_usable(context, *pair) for pair in zip(names, tensors, strict=True)]
        addresses = [a.__array_interface__["data"][0] if a.size else id(a) for a in arrays]
        keys = [(a.dtype, a.shape, a.strides, part and part.key()) for a in arrays]

        def describe(at: int) -> Memory:
            array = arrays[at]
            return Memory(NUMPY, addresses[at], array.dtype.name, array.shape, array.strides, part)

        context.add_memory_batch(names, scope, addresses, keys, describe)

    def is_writable(self, tensor: Any) -> bool:
        return bool(tensor.flags.writeable)

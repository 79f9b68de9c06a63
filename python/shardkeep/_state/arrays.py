"""The adapter for numpy arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import ml_dtypes  # noqa: F401  (Teaches numpy the names of bfloat16 and the float8 types.)
import numpy as np

from shardkeep._base.errors import InvalidError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from shardkeep._core import Scope
    from shardkeep._protocols.shards import Part

    from .builder import Builder


def numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(name)


def add_arrays(
    builder: Builder, names: Sequence[str], arrays: Sequence[Any], scope: Scope, part: Part | None
) -> None:
    for name, array in zip(names, arrays, strict=True):
        _add_array(builder, name, array, scope, part)


def _add_array(
    builder: Builder, name: str, array: np.ndarray[Any, Any], scope: Scope, part: Part | None
) -> None:
    if isinstance(array, np.ma.MaskedArray):
        raise InvalidError(f"{name!r} is a masked array; give its data and its mask separately")
    if builder.filling and not array.flags.writeable:
        raise InvalidError(f"{name!r} is a read-only array, which cannot be filled")
    if not array.dtype.isnative:
        original, array = array, array.astype(array.dtype.newbyteorder("="))
        builder.stage(array, lambda: np.copyto(original, array))
    key = (array.dtype, array.shape, array.strides, scope, part and builder.key_of(part))
    form = builder.forms.get(key)
    if form is None:
        form = builder.add_form(
            key, name, scope, ("numpy", array.dtype.name), array.shape, array.strides, part
        )
    address = array.__array_interface__["data"][0] if array.size else id(array)
    builder.state.add_tensor(name, form, address)

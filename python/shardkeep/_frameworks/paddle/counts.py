"""How many updates a parameter has had, which Paddle's Adam keeps only as powers of its betas."""

import ctypes
import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle

from shardkeep.adapters import beta_power, steps_of_powers

from .memory import dtype_of
from .meshes import local_of

STEP = "step"

# By optimizer and static name: the count that was last loaded, and the step of its checkpoint.
_loaded: weakref.WeakKeyDictionary[Any, dict[str, tuple[int, int | None]]] = (
    weakref.WeakKeyDictionary()
)


def note_loaded(optimizer: Any, parameter: Any, count: int, step: int | None) -> None:
    _loaded.setdefault(optimizer, {})[parameter.name] = (count, step)


def _recorded(loaded: tuple[int, int | None] | None, step: int | None) -> int | None:
    if loaded is None:
        return step
    count, then = loaded
    if step is None or then is None or step < then:
        return max(count, step or 0)
    return count + step - then


@functools.lru_cache(maxsize=64)
def _count(powers: tuple[tuple[float, float], ...], recorded: int | None) -> int:
    if steps_of_powers(powers, None) is not None:
        return steps_of_powers(powers, recorded) or 0
    # They have underflowed, and any count below this would start the bias correction again.
    slowest = max(beta for _, beta in powers)
    least = math.log(np.finfo(np.float32).tiny) / math.log(slowest) if 0 < slowest < 1 else 0
    return max(recorded or 0, int(least) - 1)


def number_in(power: Any) -> ctypes.c_float | None:
    """Its memory, if that is a float32 on the host. That is much faster to read than `item()`."""
    local = local_of(power)
    is_plain = (
        local._is_initialized() and local.place.is_cpu_place() and local.dtype == paddle.float32
    )
    return ctypes.c_float.from_address(local.data_ptr()) if is_plain else None


def counts_of(
    optimizer: Any, powers: Iterable[tuple[str, tuple[tuple[float, float], ...]]], step: int | None
) -> list[int]:
    """`powers` has each parameter's static name, and its powers with their betas.

    `step` is that of the save.
    """
    loaded = _loaded.get(optimizer, {})
    return [_count(own, _recorded(loaded.get(name), step)) for name, own in powers]


_power = functools.lru_cache(maxsize=64)(beta_power)


def set_power(power: Any, beta: float, count: int) -> None:
    local = local_of(power)
    value = _power(beta, count, dtype_of(local) == "float64")
    local.copy_(paddle.to_tensor([value], local.dtype, local.place), True)

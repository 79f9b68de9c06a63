"""The kinds of device whose tensors the core reaches in place."""

import functools
from collections.abc import Sequence
from typing import Any

import paddle

from shardkeep._frameworks.common import logger
from shardkeep._frameworks.devices.copying import Copiers, Devices
from shardkeep.adapters import Context

from .driver import Gpu
from .ordinary import PaddleCopies
from .side_stream import SideStream

# The driver for each type of device. Tensors on other types are copied to the host as a whole.
# Under ROCm the type is "gpu" too.
DRIVERS = {} if paddle.is_compiled_with_rocm() else {"gpu": "libcuda.so.1"}
_COPIERS = Copiers("Paddle", SideStream, PaddleCopies)


@functools.cache
def _gpu_named(device: str) -> Gpu | None:
    if (driver := DRIVERS.get(device.partition(":")[0])) is None:
        return None
    try:
        return Gpu(driver, paddle.device._convert_to_place(device))
    except (OSError, AttributeError, RuntimeError) as error:
        logger.warning(
            "%s cannot be used for %s (%s). This process uses Paddle's ordinary copies instead, "
            "which are slower, and need room for the whole state in the host's memory",
            driver,
            device,
            error,
        )
        return None


def device_of(tensor: Any) -> str | None:
    """Its device, as in "gpu:0", if that has a driver."""
    place = tensor.place
    if place.is_gpu_place():
        device = f"gpu:{place.gpu_device_id()}"
    elif place.is_custom_place():
        device = f"{place.custom_device_type()}:{place.custom_device_id()}"
    else:
        return None
    return device if _gpu_named(device) else None


def reach(context: Context, device: str, tensors: Sequence[Any]) -> int:
    """Returns what to add to the pointers of `tensors`, to get their addresses for the core."""
    return context.shared(Devices).add(_COPIERS, device, _gpu_named(device), tensors)

"""What is special about torchao's tensors and optimizers."""

from typing import Any

import torch

from .cuts import Cuts
from .flattening import Flattened, is_flattened

_CACHE = "_precomputed_scale"  # A float8 weight works it out from its values while it is None.


def values_in(flat: Flattened) -> torch.Tensor | None:
    """The plain weight in a wrapper that only changes how it is multiplied or gathered."""
    tensor, inner = flat.tensor, [x for key, x in flat.inner.items() if key != _CACHE]
    if not type(tensor).__module__.startswith("torchao.") or len(inner) != 1:
        return None
    is_alike = (inner[0].shape, inner[0].dtype) == (tensor.shape, tensor.dtype)
    is_wide = tensor.is_floating_point() and tensor.element_size() > 1
    return inner[0] if is_alike and is_wide and not is_flattened(type(inner[0])) else None


def drop_cache(wrapper: Any) -> None:
    if hasattr(wrapper, _CACHE):
        setattr(wrapper, _CACHE, None)


def is_low_bit(optimizer: Any) -> bool:
    """Its AdamW with plain state has an infinite block size."""
    has_blocks = isinstance(getattr(optimizer, "block_size", None), int)
    return hasattr(type(optimizer), "_subclass_zeros") and has_blocks


def quantized_zeros(optimizer: Any, local: torch.Tensor, key: str) -> Any:
    """A low-bit optimizer's state `key`, also for a shard that it would find too small for that."""
    return optimizer._subclass_zeros(local, key == "exp_avg", optimizer.block_size)


def mixed_class(optimizer: Any, cuts: Cuts) -> type | None:
    """The class of a parameter's state, if only some ranks' shards are of a size to get it."""
    if len(shapes := cuts.local_shapes()) < 2:
        return None
    made = {type(optimizer._new_buffer(torch.empty(s, device="meta"), True)) for s in shapes}
    return next(filter(is_flattened, made)) if len(made) > 1 else None

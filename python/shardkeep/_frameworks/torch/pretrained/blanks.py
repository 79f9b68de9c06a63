"""Gives a transformers model what `from_pretrained` sets up beside the stored weights.

That is memory for tensors on the meta device, the ties of its config, and the values of tensors
that no checkpoint has.
"""

import functools
import gc
import logging
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import torch

from shardkeep._frameworks.torch.tensors import local_of
from shardkeep._frameworks.torch.wrappers import prefixed_modules
from shardkeep.adapters import InvalidError

from .building import IS_CURRENT
from .skeleton import Skeleton

_UNFILLED = "_shardkeep_unfilled"  # Marks a tensor whose memory no load has filled yet.


class Place(NamedTuple):
    module: torch.nn.Module
    key: str

    @property
    def tensor(self) -> Any:
        return getattr(self.module, self.key)

    def is_derived(self) -> bool:
        """Whether it is a buffer that no state_dict has."""
        return self.key in self.module._non_persistent_buffers_set

    def is_untouched(self) -> bool:
        """transformers marks each module that it initializes, and on the meta device does none."""
        return IS_CURRENT and not vars(self.module).get("_is_hf_initialized", False)


def places_in(model: torch.nn.Module) -> dict[str, Place]:
    return {
        prefix + key: Place(module, key)
        for prefix, module in prefixed_modules(model)
        for key, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None
    }


def is_unwritten(tensor: torch.Tensor) -> bool:
    """Whether nothing has written to it in place, as is so after `to_empty`."""
    return not tensor.is_inference() and not tensor._version


def is_empty(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or _UNFILLED in vars(tensor)


def mark_filled(tensors: Collection[torch.Tensor]) -> None:
    for tensor in tensors:
        vars(tensor).pop(_UNFILLED, None)
        torch.autograd.graph.increment_version(tensor)


def _device_for(model: torch.nn.Module) -> torch.device:
    tensors = list(model.parameters())
    if mesh := next((x.device_mesh for x in tensors if hasattr(x, "device_mesh")), None):
        return torch.device(mesh.device_type)
    devices = (*(x.device for x in tensors), torch.get_default_device(), torch.device("cpu"))
    return next(device for device in devices if device.type != "meta")


def _offloaded_in(model: torch.nn.Module) -> Iterator[int]:
    """The ids of the parameters that FSDP2 wants on the host."""
    for module in model.modules():
        state = getattr(module, "_get_fsdp_state", lambda: None)()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:
            own = getattr(group, "fsdp_params", ())
            yield from (id(p.sharded_param) for p in own if p.offload_to_cpu)


def allocate(model: torch.nn.Module, places: Collection[Place]) -> None:
    """Gives memory to those on the meta device. They stay the objects that an optimizer has."""
    tensors = {id(place.tensor): place.tensor for place in places if place.tensor.is_meta}
    if not tensors:
        return
    device, on_host = _device_for(model), set(_offloaded_in(model))
    for tensor in tensors.values():
        new = torch.empty_like(tensor, device="cpu" if id(tensor) in on_host else device)
        if isinstance(tensor, torch.nn.Parameter):
            new = torch.nn.Parameter(new, tensor.requires_grad)
        if hasattr(tensor, "device_mesh"):
            vars(new).update(vars(tensor))
            torch.utils.swap_tensors(tensor, new)
        else:  # swap_tensors refuses a weight that has weak references, as an LSTM's does.
            torch._C._swap_tensor_impl(tensor, new)
        vars(tensor)[_UNFILLED] = True
    if any(hasattr(tensor, "device_mesh") for tensor in tensors.values()):
        model._apply(lambda tensor: tensor)  # FSDP2 then pads its shards, and takes note of them.


def put(tensor: Any, value: torch.Tensor, *, is_collective: bool) -> None:
    """If collective, all ranks of a sharded tensor take the first one's value."""
    if hasattr(tensor, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        source = 0 if is_collective else None
        value = distribute_tensor(
            value, tensor.device_mesh, tensor.placements, src_data_rank=source
        )
    with torch.no_grad():
        local_of(tensor).copy_(local_of(value))
    mark_filled([tensor])


def initial_values(skeleton: Skeleton | None, places: dict[str, Place]) -> dict[str, torch.Tensor]:
    """The values for those of `places` that the skeleton has too, by their names in it."""
    if skeleton is None or not places:
        return {}
    known = places_in(skeleton.model)
    wanted = {
        name: place.tensor.dtype
        for name, place in places.items()
        if name in known and known[name].tensor.shape == place.tensor.shape
    }
    with torch.random.fork_rng([], enabled=all(place.is_derived() for place in places.values())):
        return skeleton.initial_values(wanted)


def differing(places: dict[str, Place], values: dict[str, torch.Tensor]) -> list[str]:
    """The names whose tensors do not have `values`, bit for bit."""
    return [
        name
        for name, value in values.items()
        if is_empty(own := places[name].tensor) or not torch.equal(local_of(own).cpu(), value)
    ]


def digest_of(tensor: torch.Tensor) -> int:
    return zlib.crc32(local_of(tensor).detach().cpu().reshape(-1).view(torch.uint8).numpy().data)


def warn_of_replacing(places: dict[str, Place], values: dict[str, torch.Tensor]) -> None:
    """The program may have set these buffers itself, or `to_empty` may have wiped them."""
    close = functools.partial(torch.allclose, rtol=0.01, atol=0)
    names = [
        name
        for name, value in values.items()
        if not (is_empty((place := places[name]).tensor) or place.is_untouched())
        and not close(local_of(place.tensor).cpu().double(), value.double())
    ]
    if names:
        message = "no checkpoint has %s, so they are set from the config, as from_pretrained does"
        logging.getLogger("shardkeep").warning(message, ", ".join(map(repr, names[:8])))


def _parameters_held_by(holder: Any) -> Iterator[torch.Tensor]:
    """Those that it would go on training, or keeping equal among ranks, if they were replaced."""
    kind = type(holder)
    if issubclass(kind, torch.optim.Optimizer):
        yield from (p for group in vars(holder).get("param_groups", ()) for p in group["params"])
    elif (
        issubclass(kind, torch.nn.parallel.DistributedDataParallel)
        or kind.__name__ == "DeepSpeedEngine"
    ):
        yield from holder.parameters()


def replace(place: Place, name: str, make: Callable[[], Any], why: str, advice: str) -> None:
    """Puts another parameter in a place, unless an optimizer or a wrapper has the present one."""
    old = place.tensor
    is_sharded = any(hasattr(old, key) for key in ("device_mesh", "ds_shape", "_fsdp_flattened"))
    holders = (
        x for x in gc.get_objects() if issubclass(type(x), torch.optim.Optimizer | torch.nn.Module)
    )
    if is_sharded or any(p is old for holder in holders for p in _parameters_held_by(holder)):
        raise InvalidError(
            f"{name!r} {why}. {advice} before you shard or wrap the model, or create its optimizer"
        )
    setattr(place.module, place.key, make())

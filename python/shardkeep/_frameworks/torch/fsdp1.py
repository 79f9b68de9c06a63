"""FSDP1: each weight as its range of this rank's flat shard, with nothing gathered."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardkeep.adapters import Context, FlatShard, InvalidError


class Range(NamedTuple):
    """What this rank has of one weight, which may be nothing."""

    part: FlatShard
    span: slice  # In the flat shard.


def handles_of(modules: list[torch.nn.Module]) -> list[Any]:
    """FSDP1's handles, one for each flat parameter."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    found: Iterator[Any] = (m._handle for m in modules if isinstance(m, kind))
    return [handle for handle in found if handle is not None]


def _known_ranges(_context: Context) -> dict[int, list[Range]]:
    """The ranges so far, by the id of a flat parameter or of a weight in one."""
    return {}


def ranges_of(context: Context, parameter: torch.Tensor) -> list[Range] | None:
    """The ranges of a flat parameter, or of a weight in one. Its model must have been seen."""
    return context.shared(_known_ranges).get(id(parameter))


def is_flattened(parameter: torch.Tensor) -> bool:
    return bool(getattr(parameter, "_fsdp_flattened", False))


def _cut(name: str, flat: Any) -> list[Range]:
    if any(x is not None for x in flat._param_extensions):
        raise InvalidError(
            f"{name!r} has FSDP1 over tensor parallelism; use FSDP2 (fully_shard) for that"
        )
    if not all(getattr(flat, "_contiguities", ())):
        raise InvalidError(
            f"{name!r} has FSDP1 over weights that are not contiguous; make them so first"
        )
    shard = getattr(flat, "_local_shard", flat).detach()  # `flat` may be cast or gathered.
    ranges = []
    for shape, info in zip(flat._shapes, flat._shard_param_infos, strict=True):
        first = info.offset_in_shard or 0
        span = slice(first, first + (info.numel_in_shard or 0))
        ranges.append(Range(FlatShard(shard[span], shape, info.intra_param_start_idx or 0), span))
    return ranges


def _weights(context: Context, name: str, handles: list[Any]) -> dict[int, dict[str, Any]]:
    """Each weight's part and the tensor that is trained, by its module's id and its name."""
    weights: dict[int, dict[str, Any]] = {}
    known = context.shared(_known_ranges)
    for handle in handles:
        flat = handle.flat_param
        ranges = known.setdefault(id(flat), _cut(name, flat))
        for number, (info, own) in enumerate(zip(flat._param_infos, ranges, strict=True)):
            trained = flat if flat._params is None else flat._params[number]
            if trained is not flat:
                known[id(trained)] = [own]
            weights.setdefault(id(info.module), {})[info.param_name] = own.part, trained
        for tie in flat._shared_param_infos:
            first = weights[id(tie.prim_module)][tie.prim_param_name]
            weights.setdefault(id(tie.module), {})[tie.param_name] = first
    return weights


def entries_of(
    context: Context, name: str, root: torch.nn.Module, handles: list[Any]
) -> Iterator[tuple[str, Any, Any]]:
    """Yields keys, nodes, and the tensors that they stand for. A state_dict would gather."""
    weights = _weights(context, name, handles)
    for path, module in root.named_modules(remove_duplicate=False):
        prefix = path and path + "."
        if type(module).get_extra_state is not torch.nn.Module.get_extra_state:
            raise InvalidError(
                f"{name!r} has extra state at {path!r}, which is not saved under FSDP1"
            )
        for key, (part, trained) in weights.get(id(module), {}).items():
            yield prefix + key, part, trained
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            is_kept = tensor is not None and key not in module._non_persistent_buffers_set
            if is_kept and key not in weights.get(id(module), ()) and key != "_flat_param":
                yield prefix + key, tensor, tensor


def drop_gathered(handles: list[Any]) -> None:
    """After a forward pass with no backward one, FSDP1 would go on with the weights it gathered."""
    for handle in handles:
        if handle.uses_sharded_strategy and hasattr(handle.flat_param, "_full_param_padded"):
            handle.reshard(free_unsharded_flat_param=not handle.needs_unshard())

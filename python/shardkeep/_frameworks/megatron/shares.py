"""What a rank's optimizers have of each parameter."""

import gc
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardkeep.adapters import Part

from .classes import UnsupportedError, is_a
from .layout import Piece


class Share(NamedTuple):
    optimizer: Any  # Megatron's, and not a chain.
    group: dict[str, Any]
    stepped: torch.Tensor  # The master weight, or else the parameter, or a range of either.
    start: int | None  # The range's first element. None unless the optimizer is distributed.

    @property
    def state(self) -> dict[str, Any]:
        found: dict[str, Any] = self.optimizer.optimizer.state.get(self.stepped, {})
        return found

    def holds(self, piece: Piece) -> bool:
        return self.start is None or bool(piece.overlap(self.start, self.stepped.numel()))

    def part(self, piece: Piece, like_stepped: torch.Tensor) -> torch.Tensor | Part:
        if self.start is None:
            return piece.of(like_stepped)
        return piece.of_range(like_stepped, self.start)


# By the id of each trained parameter. It has None if only other ranks step the parameter.
Shares = dict[int, Share | None]


def members_of(optimizer: Any) -> Iterator[Any]:
    """The optimizer, and all in its chain."""
    yield optimizer
    for member in vars(optimizer).get("chained_optimizers", ()):
        yield from members_of(member)


def leaves_of(optimizer: Any) -> list[Any]:
    return [one for one in members_of(optimizer) if "chained_optimizers" not in vars(one)]


def is_distributed(optimizer: Any) -> bool:
    return is_a(type(optimizer), "DistributedOptimizer")


def _check_supported(optimizer: Any) -> None:
    if getattr(optimizer.config, "use_precision_aware_optimizer", False):
        raise UnsupportedError("it keeps scaled state for use_precision_aware_optimizer")
    if is_a(type(optimizer.optimizer), "HybridDeviceOptimizer"):
        raise UnsupportedError("it keeps further copies for optimizer_cpu_offload")
    if is_distributed(optimizer) and optimizer.ddp_config.use_megatron_fsdp:
        raise UnsupportedError("Megatron-FSDP shards it")
    known = ("DistributedOptimizer", "Float16OptimizerWithFloat16Params", "FP32Optimizer")
    if not is_a(type(optimizer), *known):
        raise UnsupportedError(f"it is a {type(optimizer).__name__}")


def _add_ranges(optimizer: Any, shares: Shares) -> None:
    shares.update((id(p), None) for buffer in optimizer.buffers for p in buffer.params
                  if id(p) not in shares)  # fmt: skip
    # Megatron's own map from parameters to positions is wrong for groups with two dtypes.
    for number, group in enumerate(optimizer.optimizer.param_groups):
        parameters = *optimizer.model_fp32_groups[number], *optimizer.model_float16_groups[number]
        for parameter, stepped in zip(parameters, group["params"], strict=True):
            own = optimizer._get_model_param_range_map(parameter)["param"]
            if own.size != stepped.numel():
                raise UnsupportedError("its master weights are not in the order of its parameters")
            shares[id(parameter)] = Share(optimizer, group, stepped, own.start)


def _add_whole(optimizer: Any, shares: Shares) -> None:
    halves = getattr(optimizer, "float16_groups", ())
    parameters = {id(p.main_param): p for group in halves for p in group}
    for group in optimizer.optimizer.param_groups:
        for stepped in group["params"]:
            parameter = parameters.get(id(stepped), stepped)
            shares[id(parameter)] = Share(optimizer, group, stepped, None)


def shares_of(optimizer: Any) -> Shares:
    shares: Shares = {}
    for one in members_of(optimizer):  # The layer-wise optimizer gives each parameter to one rank.
        for key in ("dp_cp_params_list", "expt_dp_params_list"):
            shares.update((id(p), None) for own in vars(one).get(key) or () for p in own)
    for one in leaves_of(optimizer):
        if not one.is_stub_optimizer:
            _check_supported(one)
            (_add_ranges if is_distributed(one) else _add_whole)(one, shares)
    return shares


def optimizers_over(tensors: list[torch.Tensor]) -> list[Any] | None:
    """The program's optimizers that have these parameters in 16 bits or in a buffer.

    A parameter does not know its optimizer, so this looks through all objects. It returns None if
    `gc.freeze` may have hidden one that has master weights.
    """
    wanted = {id(x) for x in tensors if "main_param" in vars(x) or "main_grad" in vars(x)}
    objects = gc.get_objects() if wanted else []
    kinds = {kind for kind in set(map(type, objects)) if is_a(kind, "MixedPrecisionOptimizer")}
    found = []
    for optimizer in (one for one in objects if type(one) in kinds):
        own = vars(optimizer)
        groups = *own.get("float16_groups", ()), *(b.params for b in own.get("buffers", ()))
        if any(id(p) in wanted for group in groups for p in group):
            found.append(optimizer)
    has_masters = any("main_param" in vars(tensor) for tensor in tensors)
    return None if has_masters and not found and wanted.isdisjoint(map(id, objects)) else found

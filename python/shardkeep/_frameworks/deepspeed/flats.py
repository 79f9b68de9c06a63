"""Where each of DeepSpeed's optimizers keeps this rank's part of the master weights."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from shardkeep.adapters import FlatShard, InvalidError


@dataclass
class Slice:
    """`count` elements of a parameter, from `start` on, which lie at `begin` in a flat tensor."""

    parameter: torch.Tensor
    begin: int = 0
    count: int | None = None  # None if the tensor is not flat, and is all of this parameter.
    start: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.parameter, "ds_shape", self.parameter.shape))

    def of(self, flat: torch.Tensor) -> FlatShard | torch.Tensor:
        if self.count is None:
            return flat
        return FlatShard(flat.detach().narrow(0, self.begin, self.count), self.shape, self.start)


@dataclass
class Flat:
    """A tensor that the inner optimizer steps, and that stands for some parameters of a group."""

    master: torch.Tensor
    group: int
    slices: list[Slice]
    # Whether Muon's momentum has all of each parameter that the partition touches, end to end.
    has_unsplit_momentum: bool = False


def inner_optimizer(engine: Any) -> torch.optim.Optimizer | None:
    """The optimizer beneath DeepSpeed's wrapper, or None if the engine does not train."""
    inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
    is_real = isinstance(inner, torch.optim.Optimizer) and type(inner).__name__ != "DummyOptim"
    return inner if is_real else None


def _partition(
    wrapper: Any, master: Any, group: int, parameters: Any, offsets: Any, rank: int
) -> Flat:
    """Rank `rank`'s part of parameters that lie end to end, or at `offsets`, and are cut evenly."""
    offsets = offsets or itertools.accumulate((p.numel() for p in parameters), initial=0)
    first, slices = rank * master.numel(), []
    for parameter, offset in zip(parameters, offsets, strict=False):
        begin, end = max(offset, first), min(offset + parameter.numel(), first + master.numel())
        place = (begin - first, end - begin, begin - offset) if end > begin else (0, 0, 0)
        slices.append(Slice(parameter, *place))
    is_muon = hasattr(wrapper, "params_in_partition") and wrapper.optimizer.param_groups[group].get(
        "use_muon"
    )
    return Flat(master, group, slices, bool(is_muon) and not wrapper.cpu_offload)


def slice_of(parameter: Any, begin: int = 0) -> Slice:
    """In stage 3, each rank has an equal slice of each parameter."""
    count = parameter.ds_tensor.ds_numel
    return Slice(parameter, begin, count, count * dist.get_rank(parameter.ds_process_group))


def _stage3(wrapper: Any) -> list[Flat]:
    if wrapper.swap_optimizer or wrapper.params_in_nvme_and_cpu:
        raise InvalidError("the engine keeps its state on NVMe, which is not supported")
    if wrapper.offload_optimizer and getattr(wrapper, "partial_offload", 1) != 1:
        raise InvalidError(
            "the engine offloads only a part of its optimizer, which is not supported"
        )
    flats = []
    for number, parameters in enumerate(wrapper.fp16_groups):
        begins = itertools.accumulate((p.ds_tensor.ds_numel for p in parameters), initial=0)
        master = wrapper.fp32_partitioned_groups_flat[number]
        slices = list(map(slice_of, parameters, begins))
        flats.append(Flat(master, wrapper.sub_group_to_group_id[number], slices))
    return flats


def flats_of(engine: Any) -> list[Flat]:
    wrapper, inner = engine.optimizer, inner_optimizer(engine)
    if inner is None:
        return []
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        return _stage3(wrapper)
    for masters, groups in (
        ("single_partition_of_fp32_groups", "round_robin_bit16_groups"),  # Stages 1 and 2.
        ("fp32_groups_flat_partition", "bf16_groups"),  # BF16_Optimizer.
        ("fp32_groups_flat", "fp16_groups"),  # Stage 0, fused.
    ):
        if not hasattr(wrapper, masters):
            continue
        offsets = getattr(wrapper, "round_robin_bit16_offsets", None)
        peers = getattr(wrapper, "real_dp_process_group", None)
        return [
            _partition(
                wrapper,
                master,
                number,
                getattr(wrapper, groups)[number],
                offsets and offsets[number],
                dist.get_rank(peers[number]) if peers else 0,
            )
            for number, master in enumerate(getattr(wrapper, masters))
        ]
    if wrapper is not inner and not hasattr(wrapper, "fp32_groups"):
        raise InvalidError(
            f"the engine's optimizer is a {type(wrapper).__name__}, which is not supported"
        )
    stepped = [group["params"] for group in inner.param_groups]
    return [
        Flat(master, number, [Slice(parameter)])
        for number, parameters in enumerate(stepped if wrapper is inner else wrapper.fp16_groups)
        for master, parameter in zip(stepped[number], parameters, strict=True)
        if not hasattr(parameter, "ds_tensor")
    ]


@torch.no_grad()
def update_weights(engine: Any, flats: list[Flat]) -> None:
    """Makes the module's weights from the masters, as a step does. It is a collective."""
    wrapper = engine.optimizer
    for parameter in engine.module.parameters():
        if getattr(parameter, "ds_secondary_tensor", None) is not None:
            parameter.ds_secondary_tensor = None  # hpZ's copy. A step drops it only if it trains.
    if hasattr(wrapper, "fp32_partitioned_groups_flat") and flats:
        wrapper.checkpoint_event_prologue()
        for number in range(len(flats)):
            wrapper._reassign_or_swap_out_partitioned_parameters(number)
        wrapper.checkpoint_event_epilogue()
    elif hasattr(wrapper, "partition_all_parameters"):  # Stage 3 with no optimizer.
        wrapper.partition_all_parameters()
    elif hasattr(wrapper, "real_dp_process_group") and flats:
        wrapper.update_lp_params()
        # DeepSpeed's own getters go through views of the state, which it makes after a step.
        wrapper._hp_optimizer_states_linked = False
    else:
        for flat in flats:
            for own in flat.slices:
                part = own.of(flat.master)
                values = part.local if isinstance(part, FlatShard) else part
                own.parameter.data.copy_(values.view(own.shape))

"""An optimizer beneath its wrappers, and this rank's share of each of its parameters."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

import paddle

from shardkeep.adapters import Context, FlatShard, InvalidError, Part

from .classes import class_names
from .meshes import is_elsewhere
from .slices import PREFIX, Slice, is_sliced, is_stage_3

_BY_PARAMETER = "DygraphShardingOptimizer"  # Sharding stage 1.
BY_RANGE = "DygraphShardingOptimizerV2"  # The same with split_param.
STAGE_2 = "GroupShardedOptimizerStage2"
_ON_MESH = "_ShardOptimizer"
WRAPPERS = frozenset(
    {"HybridParallelOptimizer", "MixPrecisionOptimizer", _BY_PARAMETER, BY_RANGE, STAGE_2, _ON_MESH}
)
# These keep state where Paddle's other optimizers do not.
_REFUSED = frozenset({"DistributedFusedLamb", "LookAhead", "ModelAverage", "RecomputeOptimizer"})
HALVES = (paddle.float16, paddle.bfloat16)

# By optimizer, the static names of parameters whose owner has a master. Once such a parameter is
# frozen, nothing else shows that to the other ranks.
_with_masters: weakref.WeakKeyDictionary[Any, set[str]] = weakref.WeakKeyDictionary()


def unwrap(optimizer: Any) -> tuple[Any, dict[str, Any]]:
    """The innermost optimizer, and its wrappers by the names of their classes."""
    wrappers: dict[str, Any] = {}
    while kinds := class_names(type(optimizer)) & WRAPPERS:
        wrappers |= dict.fromkeys(kinds, optimizer)
        optimizer = optimizer._optim if STAGE_2 in kinds else optimizer._inner_opt
    return optimizer, wrappers


def await_device() -> None:
    """Waits for broadcasts that overlap the next forward pass, and run on streams of their own."""
    if not isinstance(paddle.framework._current_expected_place(), paddle.CPUPlace):
        paddle.device.synchronize()


def _members(listed: list[Any]) -> list[tuple[Any, dict[str, Any] | None]]:
    """Each parameter of an optimizer's list, once, with its group."""
    if not listed or not isinstance(listed[0], dict):
        members = [(parameter, None) for parameter in listed]
    else:
        members = [(parameter, group) for group in listed for parameter in group["params"]]
    return list({id(pair[0]): pair for pair in members}.values())


@dataclass
class Share:
    """What this rank's optimizer has of one parameter."""

    parameter: Any
    group: dict[str, Any] | None
    stepped: Any  # The parameter or its slice. None if only other ranks step it.
    may_have_master: bool
    is_trained: bool
    part: Part | None = None  # Where `stepped` lies, unless it is whole or knows.
    view: Any = None  # Under split_param, Paddle's record of this rank's range.

    @functools.cached_property
    def own_values(self) -> Any:
        """This rank's range of the weight. The rest may be stale while gathers overlap."""
        if self.view is None:
            return self.stepped
        return self.view._param_buffer._slice(self.view._param_begin, self.view._param_end)


class Stack:
    """An optimizer as the state has it, with any wrappers."""

    def __init__(self, context: Context, name: str, optimizer: Any) -> None:
        self.name = name
        self._context = context
        self.inner, wrappers = unwrap(optimizer)
        self.maker = wrappers.get(_ON_MESH, self.inner)  # It creates the state, and shards it.
        self._buffers: list[Any] = []
        self.with_masters: set[str] = set()  # It outlives the call where parameters have owners.
        # Stage 3 wraps only the layer, and gives the optimizer a method of that wrapper.
        update = getattr(optimizer, "update_slice", None)
        self.is_sharded = bool(update or wrappers.keys() & {BY_RANGE, _BY_PARAMETER, STAGE_2})
        self._check()
        if BY_RANGE in wrappers:
            self.shares = self._by_range(wrappers[BY_RANGE])
        elif _BY_PARAMETER in wrappers:
            self.shares = self._by_parameter(wrappers[_BY_PARAMETER])
        elif STAGE_2 in wrappers:
            self.shares = self._by_owner(wrappers[STAGE_2])
        elif update is not None:
            self.shares = self._by_slice(update.__self__)
        else:
            self.shares = self._whole()

    def _refuse(self, what: str) -> NoReturn:
        raise InvalidError(f"{self.name!r} {what}, which is not supported")

    def _check(self) -> None:
        kind, base = type(self.inner), paddle.optimizer.Optimizer
        if not paddle.in_dynamic_mode() or getattr(self.inner, "_parameter_list", ()) is None:
            self._refuse("belongs to Paddle's static graph")
        if (
            not issubclass(kind, base)
            or kind.state_dict is not base.state_dict
            or class_names(kind) & _REFUSED
        ):
            self._refuse(f"is a {kind.__name__}")
        if getattr(self.inner, "enable_tensor_fusion", False):
            self._refuse("steps fused tensors (tensor fusion)")

    def _share(self, parameter: Any, group: dict[str, Any] | None, stepped: Any) -> Share:
        if hasattr(parameter, "_need_shard_auto"):
            self._refuse("is under auto-parallel fully_shard")
        if stepped is parameter and is_sliced(parameter):
            raise InvalidError(
                f"{self.name!r} has parameters under sharding stage 3, but is not the optimizer "
                "that group_sharded_parallel has returned. Give that one"
            )
        mixed = getattr(self.inner, "_multi_precision", False) and parameter.dtype in HALVES
        return Share(parameter, group, stepped, bool(mixed), not parameter.stop_gradient)

    def _whole(self) -> list[Share]:
        return [
            self._share(parameter, group, parameter)
            for parameter, group in _members(self.inner._param_groups)
            if not is_elsewhere(self._context, parameter.name, parameter)
        ]

    def _join(self, wrapper: Any, group: Any) -> None:
        """For a wrapper that gives each parameter to one of the ranks of `group`."""
        peers = group.ranks
        if not self._context.loading and min(map(self._context.group.position_of, peers)) < 0:
            raise InvalidError(
                f"{self.name!r} is sharded over the ranks {peers}, which must all save it"
            )
        self.with_masters = _with_masters.setdefault(self.inner, set())
        if getattr(wrapper, "_broadcast_overlap", False):
            await_device()

    def _by_parameter(self, wrapper: Any) -> list[Share]:
        if wrapper.tensor_fusion or wrapper.comm_overlap:
            self._refuse("steps fused tensors (tensor_fusion or comm_overlap without split_param)")
        self._join(wrapper, wrapper._hcg.get_sharding_parallel_group())
        own = set(map(id, wrapper._rank2params[wrapper._sharding_rank]))
        return [self._share(p, None, p if id(p) in own else None) for p in wrapper._parameter_list]

    def _by_owner(self, wrapper: Any) -> list[Share]:
        if wrapper.offload:
            self._refuse("is under sharding stage 2 with offload")
        self._join(wrapper, wrapper._group)
        self.with_masters.update(wrapper._param2align)  # It made masters when it was made.
        owners, rank = wrapper.param2rank, wrapper._rank
        return [
            self._share(p, group, p if owners.get(p.name, rank) == rank else None)
            for p, group in _members(self.inner._param_groups)
        ]

    def _by_slice(self, wrapper: Any) -> list[Share]:
        if not is_stage_3(wrapper):
            self._refuse("is under FullyShard")
        if wrapper._offload:
            self._refuse("is under sharding stage 3 with offload")
        parameters, listed = wrapper._layer.parameters(), wrapper._ori_param_groups
        if not isinstance(listed[0], dict):  # It then steps all of the layer, listed or not.
            listed = [*listed, *(p for p in parameters if p.trainable)]
        # A step puts the slices in their parameters' places in the groups.
        sliced = {p.name: p for p in parameters if is_sliced(p)}
        shares = []
        for member, group in _members(listed):
            if (parameter := sliced.get(member.name.removeprefix(PREFIX))) is None:
                shares.append(self._share(member, group, member))
                continue
            own = Slice(wrapper, parameter)
            shares.append(self._share(parameter, group, own.as_stepped()))
            shares[-1].part = own.part
        return shares

    def _by_range(self, wrapper: Any) -> list[Share]:
        parameters = wrapper._parameter_list
        # A pipeline that overlaps the communication makes the buffers, and hands them over later.
        self._buffers = wrapper._comm_buffer_list or [
            p.comm_buffer_ref() for p in parameters if hasattr(p, "comm_buffer_ref")
        ]
        views = {k: v for b in self._buffers for k, v in b._sharding_param_grad_view.items()}
        shares = []
        for parameter in parameters:
            if (view := views.get(parameter.name)) is None:
                raise InvalidError(
                    f"{self.name!r} has no buffers yet; call fleet.distributed_model first"
                )
            is_held = view._param_begin < view._param_end
            stepped = wrapper._slice_params[parameter.name] if is_held else None
            share = self._share(parameter, None, stepped)
            # Even if it is frozen by now: all ranks must agree on whether it has a master.
            share.is_trained, share.view = True, view
            if is_held:
                share.part = FlatShard(None, parameter.shape, view._param_begin - view._index)
            shares.append(share)
        return shares

    def expects_master(self, share: Share) -> bool:
        """Whether some rank has a master for it, or will after a step. All ranks agree on that."""
        is_known = share.is_trained or share.parameter.name in self.with_masters
        return share.may_have_master and is_known

    def await_gathers(self) -> None:
        """Waits for gathers that would write old weights over loaded ones."""
        for buffer in self._buffers:
            if (task := getattr(buffer, "sync_param_task", None)) is not None:
                task.wait()

"""An optimizer beneath its wrappers, and this rank's share of each of its parameters."""

import functools
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import paddle

from shardkeep.adapters import Context, FlatShard, InvalidError, Part

from .tensors import Weight, is_elsewhere

_BY_PARAMETER = "DygraphShardingOptimizer"  # Sharding stage 1.
_BY_RANGE = "DygraphShardingOptimizerV2"  # The same with split_param.
_ON_MESH = "_ShardOptimizer"
WRAPPERS = frozenset(
    {"HybridParallelOptimizer", "MixPrecisionOptimizer", _BY_PARAMETER, _BY_RANGE, _ON_MESH}
)
# These keep state where Paddle's other optimizers do not.
_REFUSED = frozenset({"DistributedFusedLamb", "LookAhead", "ModelAverage", "RecomputeOptimizer"})
_HALVES = (paddle.float16, paddle.bfloat16)


def _class_names(kind: type) -> frozenset[str]:
    """The names of its bases that are Paddle's own. Their modules move between releases."""
    return frozenset(k.__name__ for k in kind.__mro__ if k.__module__.startswith("paddle."))


class_names: Callable[[type], frozenset[str]] = functools.cache(_class_names)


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

    def own_values(self) -> Any:
        """This rank's range of the weight. The rest may be stale while gathers overlap."""
        return self.view._param_buffer._slice(self.view._param_begin, self.view._param_end)


def masters_of(weights: list[Weight]) -> dict[int, Any]:
    """The masters in any of the program's optimizers, by the id of their weight's tensor.

    A weight does not know its optimizer, so this looks through all objects.
    """
    names = {id(w.tensor): w.name for w in weights if w.tensor.dtype in _HALVES}
    objects = gc.get_objects() if names else []
    kinds = {
        kind
        for kind in set(map(type, objects))
        if issubclass(kind, paddle.optimizer.Optimizer) or kind.__name__ == _BY_RANGE
    }
    masters: dict[int, Any] = {}
    for optimizer in (one for one in objects if type(one) in kinds):
        inner = vars(optimizer).get("_inner_opt", optimizer)
        listed = vars(optimizer).get("_parameter_list") or ()
        for parameter in (p for x in listed for p in (x["params"] if type(x) is dict else [x])):
            master = vars(inner).get("_master_weights", {}).get(parameter.name)
            if id(parameter) not in names or master is None:
                continue
            is_range = type(optimizer).__name__ == _BY_RANGE
            if is_range or masters.setdefault(id(parameter), master) is not master:
                raise InvalidError(
                    f"{names[id(parameter)]!r} has a master weight in an optimizer that is not in "
                    "the state, whose next step would bring the old values back. Put that into the "
                    'state too; for the weights alone, give sk.load only="model"'
                )
    return masters


class Stack:
    """An optimizer as the state has it, with any wrappers."""

    def __init__(self, context: Context, name: str, optimizer: Any) -> None:
        self.name = name
        self._context = context
        wrappers: dict[str, Any] = {}
        while kinds := class_names(type(optimizer)) & WRAPPERS:
            wrappers |= dict.fromkeys(kinds, optimizer)
            optimizer = optimizer._inner_opt
        self.inner = optimizer
        self.maker = wrappers.get(_ON_MESH, optimizer)  # It creates the state, and shards it.
        self._buffers: list[Any] = []
        self._check()
        if _BY_RANGE in wrappers:
            self.shares = self._by_range(wrappers[_BY_RANGE])
        elif _BY_PARAMETER in wrappers:
            self.shares = self._by_parameter(wrappers[_BY_PARAMETER])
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
        if hasattr(self.inner, "_optim"):
            self._refuse("is under sharding stage 3")
        if getattr(self.inner, "enable_tensor_fusion", False):
            self._refuse("steps fused tensors (tensor fusion)")

    def _share(self, parameter: Any, group: dict[str, Any] | None, stepped: Any) -> Share:
        if hasattr(parameter, "_need_shard_auto"):
            self._refuse("is under auto-parallel fully_shard")
        mixed = getattr(self.inner, "_multi_precision", False) and parameter.dtype in _HALVES
        return Share(parameter, group, stepped, bool(mixed), not parameter.stop_gradient)

    def _whole(self) -> list[Share]:
        groups = self.inner._param_groups
        if not groups or not isinstance(groups[0], dict):
            members = [(parameter, None) for parameter in groups]
        else:
            members = [(parameter, group) for group in groups for parameter in group["params"]]
        return [
            self._share(parameter, group, parameter)
            for parameter, group in {id(pair[0]): pair for pair in members}.values()
            if not is_elsewhere(self._context, parameter.name, parameter)
        ]

    def _by_parameter(self, wrapper: Any) -> list[Share]:
        if wrapper.tensor_fusion or wrapper.comm_overlap:
            self._refuse("steps fused tensors (tensor_fusion or comm_overlap without split_param)")
        peers = wrapper._hcg.get_sharding_parallel_group().ranks
        if not self._context.loading and min(map(self._context.group.position_of, peers)) < 0:
            raise InvalidError(
                f"{self.name!r} is sharded over the ranks {peers}, which must all save it"
            )
        if getattr(wrapper, "_broadcast_overlap", False) and paddle.get_device() != "cpu":
            paddle.device.synchronize()  # The weights of other ranks may be on their way.
        own = set(map(id, wrapper._rank2params[wrapper._sharding_rank]))
        return [self._share(p, None, p if id(p) in own else None) for p in wrapper._parameter_list]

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

    def await_gathers(self) -> None:
        """Waits for gathers that would write old weights over loaded ones."""
        for buffer in self._buffers:
            if (task := getattr(buffer, "sync_param_task", None)) is not None:
                task.wait()

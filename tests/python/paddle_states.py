"""Small Paddle models, and their live state as bytes, read without Shardkeep."""

import contextlib
import functools
import importlib
import math
from typing import NamedTuple

import numpy as np
from paddle_ranks import paddle

import shardkeep as sk


def net(seed, sizes=(6, 7, 5), dtype=None):
    """Its static names differ with each call, as Paddle counts them up."""
    paddle.seed(seed)
    nn = paddle.nn
    bias = paddle.ParamAttr(initializer=nn.initializer.Normal())
    model = nn.Sequential(
        ("up", nn.Linear(*sizes[:2], bias_attr=bias)),
        ("act", nn.Tanh()),
        ("drop", nn.Dropout(0.3)),
        ("down", nn.Linear(*sizes[1:], bias_attr=bias)),
    )
    return model.to(dtype=dtype) if dtype else model


@functools.cache
def let_adamw_step_masters():
    """Paddle has no 16-bit AdamW kernel for the CPU, so this steps the masters in 32 bits."""
    update = paddle.optimizer.AdamW._append_optimize_op

    def update_master(self, block, pair):
        master = None if isinstance(pair, dict) else self._master_weights.get(pair[0].name)
        if master is None:
            return update(self, block, pair)
        weight, gradient = pair
        update(self, block, (master, gradient.astype("float32")))
        return paddle.assign(master.astype(weight.dtype), weight)

    paddle.optimizer.AdamW._append_optimize_op = update_master


def mixed_adamw(parameters, rate=0.01):
    let_adamw_step_masters()
    return paddle.optimizer.AdamW(rate, parameters=parameters, multi_precision=True)


def made_up_step(model, optimizer, step):
    """The gradients depend only on the step and the shapes."""
    for parameter in model.parameters():
        if not parameter.stop_gradient:
            values = np.random.default_rng(step).normal(size=parameter.shape).astype("float32")
            parameter.grad = paddle.to_tensor(values).astype(parameter.dtype)
    optimizer.step()
    optimizer.clear_grad()


def array_of(tensor):
    """This rank's elements. bfloat16 comes as uint16."""
    local = tensor._local_value() if tensor.is_dist() else tensor
    return local.numpy() if local._is_initialized() else np.empty(local.shape, "float32")


def tensors_of(model, optimizer=None):
    """By structured name, and by Paddle's name for the slot."""
    found = {(name, "weight"): tensor for name, tensor in model.state_dict().items()}
    for name, weight in model.state_dict().items() if optimizer else ():
        master = optimizer._master_weights.get(weight.name)
        if master is not None:
            found[name, "master"] = master
        owner = (weight if master is None else master).name
        for slot, tensors in optimizer._accumulators.items():
            if owner in tensors:
                found[name, slot] = tensors[owner]
    return found


def bits_of(model, optimizer=None):
    return {key: array_of(t).tobytes() for key, t in tensors_of(model, optimizer).items()}


def stored_bits(path):
    return {name: tensor[...].tobytes() for name, tensor in sk.open(path).items()}


def same(a, b):
    differing = sorted(key for key in a.keys() | b.keys() if a.get(key) != b.get(key))
    assert a and not differing, differing


def let_fleet_run_on_a_cpu():
    """Stands in for a device's number and alignment, and for the reduce-scatter that gloo lacks."""
    dist = paddle.distributed
    dist.ParallelEnv._device_id = 0
    vars(dist.fleet.utils.tensor_fusion_helper)["__current_device_type__"] = "gpu"

    def reduce_scatter(own, whole, op, group, sync_op):
        total = whole.astype("float32")
        task = dist.all_reduce(total, op, group)
        own.copy_(total.chunk(group.nranks)[group.rank].astype(own.dtype), True)
        return task

    dist.reduce_scatter = reduce_scatter
    let_adamw_step_masters()


class _With:
    """A module with some of its attributes replaced."""

    def __init__(self, module, **replaced):
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


def let_stages_run_on_a_cpu():
    """Tells the modules of stages 2 and 3 that there is a GPU, and leaves their tensors here."""
    let_fleet_run_on_a_cpu()
    replaced = {
        "paddle": _With(importlib.import_module("paddle"), get_device=lambda: "gpu:0"),
        "core": _With(paddle.framework.core, is_compiled_with_cuda=lambda: True),
        "device_guard": lambda *_, **__: contextlib.nullcontext(),
        "cvt_to_device": lambda tensor, _: tensor,
        "_device2cpu": lambda tensor: tensor.clone(),
    }
    parts = ("optimizer_stage2", "stage2", "stage3", "storage", "utils")
    names = [f"fleet.meta_parallel.sharding.group_sharded_{part}" for part in parts]
    for name in (*names, "sharding.group_sharded"):
        module = vars(importlib.import_module(f"paddle.distributed.{name}"))
        module.update({key: value for key, value in replaced.items() if key in module})
    storage = paddle.distributed.fleet.meta_parallel.sharding.group_sharded_storage.ParamStorage
    add = storage.add_rank_params
    storage.add_rank_params = lambda self, given, padding, *_: add(self, given, padding, False)


def let_tensor_parallel_layers_run_on_a_cpu():
    """Stands in for their two collectives. Only the first layer's input may be replicated."""

    def all_reduce(part, group, **_):
        total = part.detach().clone()
        paddle.distributed.all_reduce(total, group=group)
        return total + (part - part.detach())

    operations = paddle.distributed.fleet.layers.mpu.mp_ops
    vars(operations).update(_c_identity=lambda tensor, **_: tensor, _mp_allreduce=all_reduce)


def descend(model):
    """The gradient is the weight itself, under any layout."""
    loss = sum(p.astype("float32").square().sum() for p in model.parameters()) / 2
    loss.backward()
    return loss.detach()


class Share(NamedTuple):
    """Flat, from `start` on in a tensor-parallel rank's part of a tensor, with any padding."""

    name: str
    slot: str
    tp_rank: int
    shape: list
    start: int
    values: np.ndarray

    @property
    def size(self):
        return math.prod(self.shape)


def _range_of(weight, optimizer, views):
    """Where its state starts, its name in the optimizer, and its values with their start."""
    if not hasattr(weight, "fw_storage"):
        view = views.get(weight.name)
        return view._param_begin - view._index if view else 0, weight.name, (0, weight)
    wrapper = optimizer.update_slice.__self__
    start = wrapper._param2buffer[weight.name][wrapper._rank][0]
    values = (0, weight) if weight.status == "all" else (start, weight.fw_storage)
    return start, f"slice@{weight.name}", values


def shares_of(weights, optimizer, tp_rank=0):
    """What a rank of fleet has: "held" of masters and moments, and "whole" of the rest."""
    buffers = getattr(optimizer, "_comm_buffer_list", [])
    views = {name: v for buffer in buffers for name, v in buffer._sharding_param_grad_view.items()}
    found = {"held": [], "whole": []}
    optimizer = getattr(optimizer, "_optim", optimizer)
    for name, weight in weights.items():
        start, stepped, (first, values) = _range_of(weight, optimizer, views)
        flat = values.astype("float32").numpy().ravel()
        found["whole"].append(Share(name, "weight", tp_rank, weight.shape, first, flat))
        master = optimizer._master_weights.get(stepped)
        owner = stepped if master is None else master.name
        slots = {
            slot: held[owner] for slot, held in optimizer._accumulators.items() if owner in held
        }
        for slot, tensor in (slots | ({} if master is None else {"master": master})).items():
            if "pow" in slot:
                found["whole"].append(Share(name, slot, 0, [1], 0, tensor.numpy()))
                continue
            flat = tensor.numpy().ravel()
            assert not flat[max(math.prod(weight.shape) - start, 0) :].any()
            found["held"].append(Share(name, slot, tp_rank, weight.shape, start, flat))
    return found


def whole_of(by_rank, cuts):
    """Joins the ranks' shares. `cuts` has the dimension of each name that is cut for TP."""
    parts = {}
    for share in (s for found in by_rank for shares in found.values() for s in shares):
        dim = None if "pow" in share.slot else cuts.get(share.name)
        blank = np.full(share.shape, np.nan, share.values.dtype)
        by_tp_rank = parts.setdefault((share.name, share.slot, dim), {})
        flat = by_tp_rank.setdefault(0 if dim is None else share.tp_rank, blank).reshape(-1)
        there = flat[share.start : share.start + len(share.values)]
        values = share.values[: len(there)]
        assert np.all(np.isnan(there) | (there == values)), share[:2]
        there[:] = values
    whole = {
        (name, slot): np.concatenate([arrays[rank] for rank in sorted(arrays)], dim or 0)
        for (name, slot, dim), arrays in parts.items()
    }
    assert not (gaps := [key for key, array in whole.items() if np.isnan(array).any()]), gaps
    return whole

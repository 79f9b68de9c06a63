"""Lets the real megatron-core run on CPU ranks, by standing in for its calls to CUDA.

Transformer Engine and Apex are absent, so Megatron uses its own layers and PyTorch's AdamW.
"""

import contextlib
import functools
import logging
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh


class _Stream:
    """Stands for a stream or an event. All work on the CPU is done when its call returns."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *_, **__: self


_DEVICE = torch.device


def _is_cuda(device: Any) -> bool:
    return isinstance(device, str | _DEVICE) and str(device).startswith("cuda")


class _DeviceClass(type):
    """Makes the CPU where torch.device would make a GPU."""

    def __call__(cls, *args: Any, **options: Any) -> Any:
        return _DEVICE("cpu") if args and _is_cuda(args[0]) else _DEVICE(*args, **options)

    def __instancecheck__(cls, other: Any) -> bool:
        return isinstance(other, _DEVICE)


def _on_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapped(*args: Any, **options: Any) -> Any:
        if _is_cuda(options.get("device")):
            options["device"] = "cpu"
        return function(*args, **options)

    return wrapped


def _stand_in_for_tensors() -> None:
    tensor: Any = torch.Tensor
    for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    vars(torch)["device"] = _DeviceClass("device", (), {})
    kind_of = tensor.type
    tensor.type = lambda self, *args, **options: (
        kind_of(self, *args, **options) if args or options else kind_of(self).replace(".", ".cuda.")
    )
    tensor.cuda = tensor.pin_memory = lambda self, *_, **__: self
    tensor.record_stream = lambda *_: None


def _stand_in_for_generators() -> None:
    """The CPU's generator takes the place of the GPU's, so dropout draws from the real tracker."""
    from megatron.core.tensor_parallel import random

    cuda: Any = torch.cuda
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.set_rng_state = random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(
        state
    )
    cuda.manual_seed = torch.default_generator.manual_seed
    logging.getLogger(random.__name__).setLevel(logging.ERROR)  # It warns of the CPU's generator.


def stand_in_for_cuda() -> None:
    """Call it once in each rank, as it changes torch."""
    from megatron.core.transformer.moe import moe_utils

    torch.compiler.set_stance("force_eager")  # Megatron compiles its fused functions.
    cuda: Any = torch.cuda
    cuda.current_device = lambda: "cpu"
    cuda.is_current_stream_capturing = lambda: False
    cuda.Stream = cuda.Event = _Stream
    # The compiler, which lists torch's functions, wants each to be another object.
    for name in ("synchronize", "set_device", "current_stream", "default_stream"):
        setattr(cuda, name, lambda *_, **__: _Stream())
    cuda.stream = lambda _: contextlib.nullcontext()
    _stand_in_for_tensors()
    _stand_in_for_generators()
    vars(moe_utils).setdefault("te_general_gemm", None)


def stand_in_for_a_device() -> None:
    """Megatron-LM's training loop also asks about the GPU."""
    cuda: Any = torch.cuda
    cuda.is_available, cuda.device_count = lambda: True, lambda: 1
    cuda.get_device_properties = lambda *_: types.SimpleNamespace(
        major=9, minor=0, name="CPU", total_memory=1 << 30
    )
    cuda.memory_stats = lambda *_, **__: {}
    cuda.empty_cache = lambda: None


def let_megatron_load() -> None:
    """Megatron's own loader is written for an Adam that has no step counter for each parameter."""
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    state_dict, load_state_dict = (
        DistributedOptimizer.state_dict,
        DistributedOptimizer.load_state_dict,
    )

    def with_state(self: Any) -> Any:
        self.init_state_fn(self.optimizer, self.config)
        for state in self.optimizer.state.values():
            state.setdefault("step", torch.zeros(()))
        return state_dict(self)

    def counting_apart(self: Any, saved: Any) -> None:
        load_state_dict(self, saved)
        for state in self.optimizer.state.values():
            state["step"] = state["step"].clone()

    def keeping_count(self: Any, parameter: Any, tensors: dict[str, Any]) -> None:
        set_states(self, parameter, self._get_main_param_and_optimizer_states(parameter) | tensors)

    DistributedOptimizer.state_dict, DistributedOptimizer.load_state_dict = (
        with_state,
        counting_apart,
    )
    set_states = DistributedOptimizer._set_main_param_and_optimizer_states
    DistributedOptimizer._set_main_param_and_optimizer_states = keeping_count


def stand_in_for_fsdp() -> None:
    """Megatron-FSDP asks for meshes of GPUs, and for a sum that only NCCL scales on its way.

    Its save also needs state for a rank's empty shards, which Transformer Engine's Adam has.
    """
    from megatron.core.distributed.fsdp.src.megatron_fsdp import param_and_grad_buffer as buffers
    from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer

    build = DeviceMesh.__init__
    mesh: Any = DeviceMesh
    mesh.__init__ = lambda self, device_type, *args, **options: build(self, "cpu", *args, **options)

    def scaled(gradients: torch.Tensor, factor: float | None, *_: Any, **__: Any) -> Any:
        gradients.mul_(factor or 1.0)
        return torch.distributed.ReduceOp.SUM

    buffers.gradient_reduce_preprocessing = scaled
    named_state = DistributedOptimizer.sharded_param_state_fsdp_dtensor

    def with_all_state(self: Any, *args: Any) -> Any:
        state = self.optimizer.state
        step = next(iter(state.values()))["step"]
        for parameter in (p for group in self.optimizer.param_groups for p in group["params"]):
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            state[parameter] = state.pop(parameter, None) or {"step": step.clone(), **moments}
        return named_state(self, *args)

    DistributedOptimizer.sharded_param_state_fsdp_dtensor = with_all_state

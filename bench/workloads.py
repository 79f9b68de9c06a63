"""The states that the benchmark saves and loads, as DTensors."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, zeros

Shapes: TypeAlias = dict[str, tuple[int, ...]]


def _transformer(width: int, layers: int, words: int) -> Shapes:
    shapes: Shapes = {"wte": (words, width), "wpe": (1024, width)}
    linears = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    for layer in range(layers):
        for name, (rows, columns) in linears.items():
            shapes[f"h.{layer}.{name}.weight"] = (rows * width, columns * width)
            shapes[f"h.{layer}.{name}.bias"] = (columns * width,)
    for norm in [f"h.{layer}.ln_{i}" for layer in range(layers) for i in (1, 2)] + ["ln_f"]:
        shapes[f"{norm}.weight"] = shapes[f"{norm}.bias"] = (width,)
    slots = ("param", "exp_avg", "exp_avg_sq")
    return {f"{slot}.{name}": shape for slot in slots for name, shape in shapes.items()}


def gpt2_with_adam() -> Shapes:
    """GPT-2 small and its two moments: 444 tensors, 1,493 MB."""
    return _transformer(768, 12, 50257)


def three_times_the_size() -> Shapes:
    """Three times the size: 444 tensors, 4,485 MB."""
    return _transformer(1408, 12, 61532)


def ten_times_the_tensors() -> Shapes:
    """Ten times the tensors: 4,440 tensors, 1,493 MB."""
    return _transformer(240, 123, 161_534)


def small_tensors() -> Shapes:
    """20,000 tensors of 4 KB."""
    return {f"layer.{i}.weight": (32, 32) for i in range(20_000)}


def gpt2_in_paddle() -> Shapes:
    """GPT-2 small as a Paddle layer, and its AdamW: 1,493 MB."""
    return gpt2_with_adam()


WORKLOADS: dict[str, Callable[[], Shapes]] = {
    "gpt2": gpt2_with_adam,
    "large": three_times_the_size,
    "many": ten_times_the_tensors,
    "small": small_tensors,
    "paddle": gpt2_in_paddle,
}


@functools.cache
def pattern(shape: tuple[int, ...], dim: int, rank: int, size: int) -> torch.Tensor:
    axes = [torch.arange(length, dtype=torch.float32) for length in shape]
    axes[dim] = axes[dim].chunk(size)[rank]
    return axes[0] if len(axes) == 1 else axes[0][:, None] + axes[1] / 4096


class State:
    """Each element follows from its position and a version, so any load can be checked."""

    group: Any = None  # Of the ranks, if it is not PyTorch's.

    def __init__(self, shapes: Shapes, mesh: DeviceMesh, dim: int) -> None:
        self.tensors: dict[str, Any] = {}
        self._patterns = []
        for name, shape in shapes.items():
            cut = min(dim, len(shape) - 1)
            self.tensors[name] = zeros(shape, device_mesh=mesh, placements=[Shard(cut)])
            self._patterns.append(pattern(shape, cut, mesh.get_local_rank(), mesh.size()))
        self.locals = {name: tensor.to_local() for name, tensor in self.tensors.items()}

    def _compute(self, number: int, version: int, out: torch.Tensor | None = None) -> torch.Tensor:
        return torch.add(self._patterns[number], number + version, out=out)

    def set(self, version: int) -> None:
        for number, local in enumerate(self.locals.values()):
            self._compute(number, version, out=local)

    def clear(self) -> None:
        for local in self.locals.values():
            local.zero_()

    def check(self, version: int) -> None:
        for number, (name, local) in enumerate(self.locals.items()):
            if not torch.equal(local, self._compute(number, version)):
                raise AssertionError(f"{name} was loaded wrongly")


class NoisyState(State):
    """Normally distributed, as weights are, for storage that would compress a pattern."""

    def __init__(self, shapes: Shapes, mesh: DeviceMesh, dim: int) -> None:
        super().__init__(shapes, mesh, dim)
        random = torch.Generator().manual_seed(mesh.get_local_rank())
        self._patterns = [torch.randn(one.shape, generator=random) for one in self._patterns]

    def _compute(self, number: int, version: int, out: torch.Tensor | None = None) -> torch.Tensor:
        return torch.mul(self._patterns[number], 0.02 * version, out=out)

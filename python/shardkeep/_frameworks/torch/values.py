"""The ValueCodec for PyTorch's dtypes, devices and sizes."""

from typing import Any

import torch

from .tensors import dtype_named


def encode(value: Any) -> list[Any] | None:
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if isinstance(value, torch.device):
        return ["device", str(value)]
    if isinstance(value, torch.Size):
        return ["size", tuple(value)]
    if type(value) is torch.Tensor:  # A learning rate, in an optimizer's group.
        return ["tensor", value.tolist(), value.dtype]
    return None


def decode(parts: list[Any]) -> Any:
    kind, content = parts[:2]
    if kind == "tensor":
        return torch.tensor(content, dtype=parts[2], device="cpu")
    makers: dict[str, Any] = {"dtype": dtype_named, "device": torch.device, "size": torch.Size}
    return makers[kind](content)

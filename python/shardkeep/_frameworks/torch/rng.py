"""PyTorch's global generators: the CPU's, and that of this rank's current CUDA device."""

from typing import Any

import torch


def _bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def _tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def capture() -> dict[str, Any]:
    state = {"torch": _bytes(torch.get_rng_state())}
    if torch.cuda.is_initialized():  # Asking earlier would create a context on device 0.
        state["cuda"] = _bytes(torch.cuda.get_rng_state())
    return state


def restore(state: dict[str, Any]) -> None:
    if "torch" in state:
        torch.set_rng_state(_tensor(state["torch"]))
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(_tensor(state["cuda"]))


def seed(number: int) -> None:
    torch.manual_seed(number)

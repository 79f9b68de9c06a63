"""PyTorch's global generators: the CPU's, and those of the GPUs that this rank uses."""

from typing import Any

import torch


def as_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _gpus_in_use() -> list[int | None]:
    """Their numbers. The current one is None and comes first, as a resumed rank may get another.

    A program need not call set_device, so the current GPU may be none of its own.
    """
    if not torch.cuda.is_initialized():  # Asking earlier would create a context on device 0.
        return []
    current = torch.cuda.current_device()
    has_context = torch._C._cuda_hasPrimaryContext  # type: ignore[attr-defined]
    used = [n for n in range(torch.cuda.device_count()) if has_context(n)]
    return [None] * (current in used or not used) + [n for n in used if n != current]


def _gpu(number: int | None) -> torch.device:
    return torch.device("cuda" if number is None else f"cuda:{number}")


def capture() -> dict[str, Any]:
    state: dict[str, Any] = {"torch": as_bytes(torch.get_rng_state())}
    gpus = [[n, as_bytes(torch.cuda.get_rng_state(_gpu(n)))] for n in _gpus_in_use()]
    if gpus and gpus[0][0] is None:
        state["cuda"] = gpus.pop(0)[1]
    if gpus:
        state["cuda_others"] = gpus
    return state


def restore(state: dict[str, Any]) -> None:
    if "torch" in state:
        torch.set_rng_state(as_tensor(state["torch"]))
    saved = [(None, state["cuda"])] if "cuda" in state else []
    saved += state.get("cuda_others", [])
    if not saved or not torch.cuda.is_available():
        return
    numbers = _gpus_in_use()
    if len(numbers) != len(saved):
        numbers = [number for number, _ in saved]
    for number, (_, own) in reversed(list(zip(numbers, saved, strict=True))):
        if number is None or number < torch.cuda.device_count():
            torch.cuda.set_rng_state(as_tensor(own), _gpu(number))


def seed(number: int) -> None:
    torch.manual_seed(number)

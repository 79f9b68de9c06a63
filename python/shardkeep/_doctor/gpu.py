"""Checks that tensors on a GPU are saved and loaded exactly, and at the speed of its bus."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardkeep import Checkpointer, Error, load
from shardkeep._base.errors import logger
from shardkeep._frameworks.torch.devices import RUNTIMES

from .findings import Finding, Severity, first_line

_LEAST_SHARE = 0.5  # Of the pinned copy's speed. With a small state, a save's fixed costs show.
_REPORT = "Update the driver and PyTorch; if that does not help, report this with their versions"


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.texts.append(record.getMessage())


def _model(device: torch.device, size: int) -> torch.nn.Module:
    """It has tensors that cross the bus alone, joined or repacked, and one that is frozen."""
    tensors = {"large": torch.randn(size // 4), "transposed": torch.randn(300, 500).T}
    tensors |= {f"small{n}": torch.randn(n + 1).bfloat16() for n in range(20)}
    tensors["frozen"] = torch.randn(1 << 20)
    pairs = ((key, torch.nn.Parameter(x.to(device), key != "frozen")) for key, x in tensors.items())
    return torch.nn.ParameterDict(pairs)


def _shortest(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def _is_exact(folder: str, model: Any) -> bool:
    """Whether the checkpoint has the model's values, and a load brings them back."""
    expected = {key: x.detach().to("cpu", copy=True) for key, x in model.items()}
    stored = {key: torch.zeros_like(x) for key, x in expected.items()}
    load(folder, {"model": stored}, local=True)
    for _ in range(2):  # The first load checks itself, and the second does not.
        for weight in model.values():
            weight.data.zero_()
        load(folder, {"model": model}, local=True)
    return all(
        torch.equal(x, stored[key]) and torch.equal(x, model[key].detach().cpu())
        for key, x in expected.items()
    )


def _trial(device: torch.device, shared_memory: str, size: int) -> tuple[bool, float, float]:
    """Whether all was exact, and the seconds of a snapshot and of one pinned copy."""
    model: Any = _model(device, size)
    pinned = RUNTIMES[device.type].allocate_pinned(size)
    whole, steps = model["large"].detach().view(torch.uint8), iter(range(10))
    with tempfile.TemporaryDirectory() as folder:
        with Checkpointer(folder, local=True, shared_memory=shared_memory, timeout=20) as ckpt:

            def save() -> float:
                handle = ckpt.save(next(steps), {"model": model}, persist=False)
                ckpt.wait_for_snapshot()  # Until the slots are pinned.
                return handle.snapshot_seconds

            seconds = min(save() for _ in range(5))
            for weight in model.values():
                weight.data[-1].neg_()
            save()
        return _is_exact(folder, model), seconds, _shortest(lambda: pinned.copy_(whole))


def check_gpu(
    device: torch.device, name: str, shared_memory: str, size: int = 256 << 20
) -> Iterator[Finding]:
    logger.addHandler(warnings := _Warnings())
    try:
        is_exact, snapshot, copy = _trial(device, shared_memory, size)
    except (RuntimeError, OSError, Error) as error:
        advice = f"Check that the GPU and TMPDIR each have 1 GiB free. {_REPORT}"
        yield Finding("GPU", Severity.PROBLEM, f"{name}: {first_line(error)}", advice)
        return
    finally:
        logger.removeHandler(warnings)
    if not is_exact:
        found = f"{name}: a save or a load has given other values than PyTorch's own copies"
        yield Finding("GPU", Severity.PROBLEM, found, f"Do not train on it. {_REPORT}")
        return
    yield Finding("GPU", Severity.OK, f"{name}: saves and loads are exact")
    for text in warnings.texts:
        if "ordinary copies" in text:
            yield Finding("GPU", Severity.WARNING, text, _REPORT)
        elif "pinned" in text:
            advice = "Use `ulimit -l unlimited`, or Docker's --ulimit memlock=-1"
            yield Finding("GPU", Severity.WARNING, text, advice)
    found = f"a snapshot takes {size / snapshot / 1e9:.1f} GB/s, and one pinned copy "
    found += f"{size / copy / 1e9:.1f} GB/s"
    if copy / snapshot >= _LEAST_SHARE:
        yield Finding("GPU speed", Severity.OK, found)
    else:
        advice = "Give each rank at least 4 cores, on its GPU's NUMA node, for the checksums"
        yield Finding("GPU speed", Severity.WARNING, found, advice)

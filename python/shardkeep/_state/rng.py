"""The state of the global random number generators."""

import hashlib
import importlib
import random
import sys
from typing import Any

import numpy as np

from shardkeep._base.errors import logger


class RNG:
    """Stands in a state for the global generators of Python, numpy, PyTorch and Paddle.

    With as many ranks as saved it, each gets its own state back exactly. With another number,
    each gets a new one that is derived from the checkpoint: distinct, and the same every time.
    """

    def _restore(self, state: dict[str, Any]) -> None:
        restore(state)

    def _derive(self, name: str, saved: str, saved_size: int, rank: int, size: int) -> None:
        _derive(name, saved, saved_size, rank, size)


def _adapters() -> list[Any]:
    """Those of the frameworks that the program uses."""
    used = (name for name in ("torch", "paddle") if name in sys.modules)
    return [importlib.import_module(f"shardkeep._frameworks.{name}.rng") for name in used]


def capture(rank: int) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    legacy: dict[str, Any] = dict(np.random.get_state(legacy=False))  # noqa: NPY002
    legacy["state"] = {
        key: value.tolist() if isinstance(value, np.ndarray) else value
        for key, value in legacy["state"].items()
    }
    state = {"python": [version, np.array(words, "<u4").tobytes(), gauss], "numpy": legacy}
    for adapter in _adapters():
        state |= adapter.capture()
    return {"rank": rank} | state


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), gauss))
    np.random.set_state(state["numpy"])  # noqa: NPY002
    for adapter in _adapters():
        adapter.restore(state)


def _derive(name: str, saved: str, saved_size: int, rank: int, size: int) -> None:
    """Seeds the generators from `saved`, the text of the state of the lowest rank that saved."""
    digest = hashlib.sha256(f"{size} {saved}".encode()).digest()
    # PyTorch's CPU generator uses only 32 bits of a seed, so the ranks count up in those.
    seed = int.from_bytes(digest[:7], "little") + rank
    random.seed(f"python {seed}")
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, size])  # noqa: NPY002
    for adapter in _adapters():
        adapter.seed(seed)
    logger.warning(
        "rank %d of %d gets a new random state, derived from %r, which was saved by a job of %d",
        rank,
        size,
        name,
        saved_size,
    )

"""For overlap=True: has every optimizer wait for the copy before it changes a tensor.

Paddle has no hook for that, so the optimizers' methods are wrapped. Fleet's wrappers, a GradScaler
and a mesh's optimizer all call one of these methods before they write or broadcast a weight.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import paddle

_WRITERS = ("step", "minimize", "_apply_optimize", "_create_optimization_pass")
_MARK = "_waits_for_shardkeep"


def _make_wait(kind: type, name: str, wait: Callable[[], None]) -> None:
    method = vars(kind).get(name)
    if not isinstance(method, FunctionType) or hasattr(method, _MARK):
        return

    @functools.wraps(method)
    def wait_first(*args: Any, **kwargs: Any) -> Any:
        wait()
        return method(*args, **kwargs)

    setattr(wait_first, _MARK, True)
    setattr(kind, name, wait_first)


def call_before_each_step(wait: Callable[[], None]) -> None:
    """Each call also finds the classes and the methods that are new since the last."""
    kinds = [paddle.optimizer.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
        for name in _WRITERS:
            _make_wait(kind, name, wait)
    _make_wait(paddle.distributed.DistModel, "__call__", wait)  # Its graph has the step in it.

"""Accelerate steps a scheduler of PyTorch's itself, and does not give it to the engine."""

import gc
import sys
import weakref
from typing import Any

# By engine. The references are weak, since a scheduler leads back to its engine.
_found: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = weakref.WeakKeyDictionary()


def scheduler_beside(engine: Any) -> Any:
    """That scheduler, or None. Nothing in the engine refers to it, so the heap is searched once."""
    wrapper = getattr(sys.modules.get("accelerate.scheduler"), "AcceleratedScheduler", None)
    if wrapper is None or engine.optimizer is None:
        return None
    if engine not in _found:
        _found[engine] = [
            weakref.ref(scheduler)
            for scheduler in gc.get_referrers(wrapper)
            if type(scheduler) is wrapper
            and any(getattr(x, "optimizer", x) is engine.optimizer for x in scheduler.optimizers)
        ]
    return _found[engine][0]() if _found[engine] else None

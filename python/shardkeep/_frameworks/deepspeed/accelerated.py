"""Accelerate steps a scheduler of PyTorch's itself, and does not give it to the engine."""

import gc
import sys
import warnings
import weakref
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from shardkeep._frameworks.common import logger
from shardkeep.adapters import InvalidError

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


def catch_up(engine: Any, ranks: int) -> None:
    """Brings a new scheduler to the engine's step, after a load that had none for it.

    DeepSpeed's own files lack that scheduler, and so do the checkpoints of Shardkeep 0.1.0.
    """
    wrapper = scheduler_beside(engine)
    if wrapper is None or not engine.global_steps:
        return
    scheduler, groups = wrapper.scheduler, wrapper.scheduler.optimizer.param_groups
    kind, saved = type(scheduler).__name__, [group["lr"] for group in groups]
    if isinstance(scheduler, ReduceLROnPlateau) or not isinstance(scheduler, LRScheduler):
        logger.warning("the checkpoint has no state for the %s, only the rate it has set", kind)
        return
    if scheduler.last_epoch:  # The program has stepped it.
        return
    if wrapper.step_with_optimizer:
        for group, rate in zip(groups, scheduler.get_last_lr(), strict=True):
            group["lr"] = rate
        steps = engine.global_steps - engine.skipped_steps
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of steps that no step of the optimizer precedes.
            for _ in range(steps * (1 if wrapper.split_batches else ranks)):
                scheduler.step()
    if scheduler.get_last_lr() != saved:
        raise InvalidError(
            f"the checkpoint has no state for the {kind} that Accelerate steps, and step "
            f"{engine.global_steps} does not lead to the saved learning rate. Before the load, "
            "step that scheduler to where its schedule is to go on"
        )

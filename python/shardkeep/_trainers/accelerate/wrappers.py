"""Prepared optimizers and schedulers, which are stored as the objects that they wrap."""

from typing import Any

import torch
from accelerate import PartialState
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils.deepspeed import DeepSpeedOptimizerWrapper, DeepSpeedSchedulerWrapper

from shardkeep._frameworks.deepspeed.engine import engines_seen
from shardkeep.adapters import (
    Context,
    Finish,
    Handler,
    InvalidError,
    LoadContext,
    Mode,
    SaveContext,
    Scope,
)

_SCALER = "accelerate/scaler"


def unwrapped_optimizer(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def unwrapped_scheduler(scheduler: Any) -> Any:
    return scheduler.scheduler if isinstance(scheduler, AcceleratedScheduler) else scheduler


def _scalers_seen(_context: Context) -> list[Any]:
    return []


def _new_scaler(context: Context, optimizer: Any) -> Any:
    """The loss scaler of fp16, the first time that it comes up. All optimizers share it."""
    seen = context.shared(_scalers_seen)
    if optimizer.scaler is None or seen:
        return None
    seen.append(optimizer.scaler)
    return optimizer.scaler


def _leave_to_engine(context: Context, name: str, wrapper: Any) -> None:
    def check() -> None:
        if not any(e.optimizer is wrapper.optimizer for e in context.shared(engines_seen)):
            raise InvalidError(
                f"{name!r} is a part of a DeepSpeed engine, and is saved with that. Put the model "
                "that accelerator.prepare has returned into the state too, and do not unwrap it"
            )

    context.defer(check, last=True)


class OptimizerHandler(Handler):
    def save(self, context: SaveContext, name: str, node: Any, scope: Scope) -> None:
        if isinstance(node, DeepSpeedOptimizerWrapper):
            return _leave_to_engine(context, name, node)
        if (scaler := _new_scaler(context, node)) is not None:
            context.visit(_SCALER, scaler, Scope.BUFFER)
        return context.visit(name, unwrapped_optimizer(node), scope)

    def load(
        self, context: LoadContext, name: str, node: Any, scope: Scope, mode: Mode
    ) -> Finish | None:
        if isinstance(node, DeepSpeedOptimizerWrapper):
            _leave_to_engine(context, name, node)
            return None
        steps = [context.visit(name, unwrapped_optimizer(node), scope, mode)]
        if context.stored.has(_SCALER) and (scaler := _new_scaler(context, node)) is not None:
            steps.append(context.visit(_SCALER, scaler, Scope.BUFFER, mode))

        def finish() -> None:
            for step in filter(None, steps):
                step()

        return finish


def _follow_ranks(wrapper: Any, saved_ranks: int) -> None:
    """Accelerate steps a scheduler once for each rank, so scripts stretch it by their number.

    A LambdaLR's function is the new script's. If that gives the saved rates only at a count that is
    stretched alike, the scheduler goes on from there.
    """
    scheduler, ranks = wrapper.scheduler, PartialState().num_processes
    counts_ranks = wrapper.step_with_optimizer and not wrapper.split_batches
    if not counts_ranks or not isinstance(scheduler, torch.optim.lr_scheduler.LambdaLR):
        return

    def distance(count: int) -> float:
        groups = zip(scheduler.base_lrs, scheduler.lr_lambdas, scheduler.get_last_lr(), strict=True)
        return sum(abs(float(base * factor(count) - rate)) for base, factor, rate in groups)

    count = scheduler.last_epoch
    scheduler.last_epoch = min(count, count * ranks // saved_ranks, key=distance)


class SchedulerHandler(Handler):
    def save(self, context: SaveContext, name: str, node: Any, scope: Scope) -> None:
        context.visit(name, node.scheduler, scope)

    def load(
        self, context: LoadContext, name: str, node: Any, scope: Scope, mode: Mode
    ) -> Finish | None:
        fill, stored = context.visit(name, node.scheduler, scope, mode), context.stored
        is_resized = stored.has(name) and stored.world_size != context.group.size

        def finish() -> None:
            if fill is not None:
                fill()
            if is_resized and not isinstance(node, DeepSpeedSchedulerWrapper):
                _follow_ranks(node, stored.world_size)

        return finish


def handler_for(cls: type) -> Handler | None:
    if issubclass(cls, AcceleratedOptimizer):
        return OptimizerHandler()
    return SchedulerHandler() if issubclass(cls, AcceleratedScheduler) else None

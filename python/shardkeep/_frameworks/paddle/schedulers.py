"""Learning-rate schedulers, in the state or only inside an optimizer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import paddle

from shardkeep._state.load_walk import Mode

if TYPE_CHECKING:
    from shardkeep._core import Scope
    from shardkeep._state.builder import Builder
    from shardkeep._state.load_walk import Finish, Loader
    from shardkeep._state.save_walk import Saver

_KEY = "scheduler"


def save(saver: Saver, name: str, scheduler: Any, scope: Scope) -> None:
    saver.builder.cache[__name__, id(scheduler)] = name
    saver.stateful(name, scheduler, scope)


def load(loader: Loader, name: str, scheduler: Any, scope: Scope) -> Finish:
    loader.builder.cache[__name__, id(scheduler)] = name
    contents, stored = scheduler.state_dict(), loader.stored
    # Of PyTorch's schedulers only the count is of use, and the rate follows from it.
    by_count = (
        stored.has(f"{name}/_last_lr")
        and not stored.has(f"{name}/last_lr")
        and not isinstance(scheduler, paddle.optimizer.lr.ReduceOnPlateau)
    )
    wanted = {"last_epoch": scheduler.last_epoch} if by_count else contents
    fix = loader.visit(name, wanted, scope, Mode.COPY)

    def finish() -> Any:
        values = fix() if fix else wanted
        if by_count:
            scheduler.step(values["last_epoch"])
        else:
            scheduler.set_state_dict({key: values[key] for key in contents})
        if isinstance(scheduler, paddle.optimizer.lr.CosineAnnealingWarmRestarts):
            _find_cycle(scheduler)
        return scheduler

    return finish


def _find_cycle(scheduler: Any) -> None:
    """Its state_dict leaves out which cycle it is in, and where."""
    place, length = max(scheduler.last_epoch, 0), scheduler.T_0
    while scheduler.T_mult > 1 and place >= length:
        place, length = place - length, length * scheduler.T_mult
    scheduler.T_cur, scheduler.T_i = place % length, length


def _hidden(builder: Builder, optimizer: Any) -> Any:
    """The optimizer's scheduler, unless the state has that elsewhere."""
    scheduler = optimizer._learning_rate
    is_one = isinstance(scheduler, paddle.optimizer.lr.LRScheduler)
    return scheduler if is_one and (__name__, id(scheduler)) not in builder.cache else None


def _place(builder: Builder, name: str) -> str:
    """The usual optimizer's has the usual key, so that a state may name it or not."""
    return _KEY if name == "optimizer" and _KEY not in builder.top else f"{name}/@{_KEY}"


def save_inside(saver: Saver, name: str, optimizer: Any, scope: Scope) -> None:
    if (scheduler := _hidden(saver.builder, optimizer)) is not None:
        save(saver, _place(saver.builder, name), scheduler, scope)


def load_inside(loader: Loader, name: str, optimizer: Any, scope: Scope) -> Finish | None:
    if (scheduler := _hidden(loader.builder, optimizer)) is None:
        return None
    own = (f"{name}/@{_KEY}", f"{name}_{_KEY}")  # The second is of a file with several optimizers.
    place = next(filter(loader.stored.has, own), _place(loader.builder, name))
    return load(loader, place, scheduler, scope)

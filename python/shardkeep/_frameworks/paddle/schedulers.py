"""Learning-rate schedulers, in the state or only inside an optimizer."""

from typing import Any

import paddle

from shardkeep.adapters import Context, Finish, Handler, LoadContext, Mode, SaveContext, Scope

_KEY = "scheduler"


def _seen_ids(_context: Context) -> set[int]:
    return set()


class SchedulerHandler(Handler):
    def save(self, context: SaveContext, name: str, scheduler: Any, scope: Scope) -> None:
        context.shared(_seen_ids).add(id(scheduler))
        context.stateful(name, scheduler, scope)

    def load(
        self, context: LoadContext, name: str, scheduler: Any, scope: Scope, mode: Mode
    ) -> Finish:
        context.shared(_seen_ids).add(id(scheduler))
        contents, stored = scheduler.state_dict(), context.stored
        # Of PyTorch's schedulers only the count is of use, and the rate follows from it.
        by_count = (
            stored.has(f"{name}/_last_lr")
            and not stored.has(f"{name}/last_lr")
            and not isinstance(scheduler, paddle.optimizer.lr.ReduceOnPlateau)
        )
        wanted = {"last_epoch": scheduler.last_epoch} if by_count else contents
        fix = context.visit(name, wanted, scope, Mode.COPY)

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
    """Works out the cycle and the place in it, which the state_dict leaves out."""
    place, length = max(scheduler.last_epoch, 0), scheduler.T_0
    while scheduler.T_mult > 1 and place >= length:
        place, length = place - length, length * scheduler.T_mult
    scheduler.T_cur, scheduler.T_i = place % length, length


def _hidden(context: Context, optimizer: Any) -> Any:
    """The optimizer's scheduler, unless the state has that elsewhere."""
    scheduler = optimizer._learning_rate
    is_one = isinstance(scheduler, paddle.optimizer.lr.LRScheduler)
    return scheduler if is_one and id(scheduler) not in context.shared(_seen_ids) else None


def _place(context: Context, name: str) -> str:
    """The scheduler of "optimizer" is "scheduler", whether or not the state names it."""
    return _KEY if name == "optimizer" and _KEY not in context.top_level else f"{name}/@{_KEY}"


def save_inside(context: SaveContext, name: str, optimizer: Any, scope: Scope) -> None:
    if (scheduler := _hidden(context, optimizer)) is not None:
        SchedulerHandler().save(context, _place(context, name), scheduler, scope)


def load_inside(context: LoadContext, name: str, optimizer: Any, scope: Scope) -> Finish | None:
    if (scheduler := _hidden(context, optimizer)) is None:
        return None
    own = (f"{name}/@{_KEY}", f"{name}_{_KEY}")  # The second is of a file with several optimizers.
    place = next(filter(context.stored.has, own), _place(context, name))
    return SchedulerHandler().load(context, place, scheduler, scope, Mode.EXACT)

"""Learning-rate schedulers, whose state goes by the position of the optimizer's groups."""

from typing import Any

from shardkeep.adapters import Finish, Handler, InvalidError, LoadContext, Mode, SaveContext, Scope


class SchedulerHandler(Handler):
    def save(self, context: SaveContext, name: str, scheduler: Any, scope: Scope) -> None:
        if context.options.dry_run:  # It has an optimizer, but leaves that alone.
            context.visit(name, scheduler.state_dict(), scope)
        else:
            context.stateful(name, scheduler, scope)

    def load(
        self, context: LoadContext, name: str, scheduler: Any, scope: Scope, mode: Mode
    ) -> Finish:
        context.after_finishing(lambda: _check_order(name, scheduler))
        regrouped = context.stateful(name, _Regrouped(scheduler), scope)
        return lambda: regrouped().scheduler


class _Regrouped:
    """Takes the state of a scheduler for more or fewer groups, if all of them have one rate.

    DeepSpeed's stage 3 drops the empty groups that a Trainer gives its optimizer.
    """

    def __init__(self, scheduler: Any) -> None:
        self.scheduler, self.state_dict = scheduler, scheduler.state_dict

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved, own = state.get("base_lrs", ()), getattr(self.scheduler, "base_lrs", ())
        if len(saved) != len(own) and len({float(rate) for rate in (*saved, *own)}) == 1:
            for key in ("base_lrs", "_last_lr", "lr_lambdas"):
                if key in state:
                    state = state | {key: state[key][:1] * len(own)}
        self.scheduler.load_state_dict(state)


def _check_order(name: str, scheduler: Any) -> None:
    """The optimizer is restored by name, so its groups may have moved under the scheduler."""
    for inner in getattr(scheduler, "_schedulers", ()):
        _check_order(name, inner)
    if not hasattr(scheduler, "base_lrs") or not hasattr(scheduler, "optimizer"):
        return
    saved = [float(rate) for rate in scheduler.base_lrs]
    now = [float(group.get("initial_lr", -1)) for group in scheduler.optimizer.param_groups]
    while len(now) > len(saved) and now[-1] == -1:  # It was added after the scheduler was made.
        now.pop()
    if len(saved) > len(now) and len({*saved, *now}) == 1:
        return  # Under transformers 4, DeepSpeed drops empty groups after the scheduler is made.
    if len(saved) != len(now) or (saved != now and sorted(saved) == sorted(now)):
        raise InvalidError(
            f"{name!r} was saved for groups with the rates {saved}, but its optimizer's have "
            f"{now}; give the optimizer its groups as they were saved"
        )

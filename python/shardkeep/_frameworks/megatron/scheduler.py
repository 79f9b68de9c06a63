"""OptimizerParamScheduler, whose load_state_dict adds the saved steps to its own."""

import copy
import types
from typing import Any

from shardkeep.adapters import (
    Finish,
    Handler,
    InvalidError,
    Kind,
    LoadContext,
    Mode,
    SaveContext,
    Scope,
    unescape,
)

_MEGATRONS_KEY = "opt_param_scheduler"
_GROUP_LIMITS = ("max_lr", "min_lr", "start_wd", "end_wd")  # They take the scheduler's place.


def _put_in(scheduler: Any, state: dict[str, Any]) -> None:
    scheduler.num_steps = 0
    scheduler.load_state_dict(state)
    scheduler.step(0)  # It has set the weight decay before taking the saved settings for that.


def _check(name: str, scheduler: Any, state: dict[str, Any]) -> None:
    trial = copy.copy(scheduler)
    trial.optimizer = types.SimpleNamespace(param_groups=[])
    try:
        _put_in(trial, state)
    except AssertionError as error:
        raise InvalidError(
            f"{name!r} was saved with another schedule ({error}). Give the scheduler "
            "override_opt_param_scheduler or use_checkpoint_opt_param_scheduler to choose"
        ) from None
    except KeyError as error:
        raise InvalidError(f"{name!r} is not Megatron's scheduler: it lacks {error}") from None


class SchedulerHandler(Handler):
    def save(self, context: SaveContext, name: str, node: Any, scope: Scope) -> None:
        context.value([name], node.state_dict(), scope)

    def load(
        self, context: LoadContext, name: str, node: Any, scope: Scope, mode: Mode
    ) -> Finish | None:
        stored = context.stored
        if not stored.has(name):
            if "/" in name or not stored.has(_MEGATRONS_KEY):
                context.request_value(name, scope)  # The core reports it as missing.
                return None
            name = _MEGATRONS_KEY
        if (found := stored.find(name)) and found.kind is Kind.VALUE:
            state = stored.value(name)
        else:
            state = {unescape(x): stored.value(f"{name}/{x}") for x in stored.children(name)}
        _check(name, node, state)
        loaded = context.build(name, scope)
        groups = node.optimizer.param_groups if node.override_opt_param_scheduler else []
        limits = [(group, {k: group[k] for k in _GROUP_LIMITS if k in group}) for group in groups]

        def put_in(state: dict[str, Any]) -> None:
            for group, own in limits:
                group.update(own)
            _put_in(node, state)

        def finish() -> None:  # It writes into the groups, and so comes after the optimizer.
            state = loaded()
            context.after_finishing(lambda: put_in(state))

        return finish

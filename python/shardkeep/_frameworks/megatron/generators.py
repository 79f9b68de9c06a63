"""The tracker of Megatron's CUDA generators, and the seeds that a tensor-parallel group shares."""

import random
import sys
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shardkeep._frameworks.common import logger
from shardkeep._frameworks.torch.rng import as_bytes, as_tensor
from shardkeep.adapters import Finish, Handler, LoadContext, Mode, SaveContext, Scope

_KEY = "megatron"
_GROUPS = ("tensor_model", "pipeline_model", "context", "expert_model", "expert_tensor")


def _parallel_state() -> Any:
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state is not None and state.is_initialized() else None


def _layout() -> list[int]:
    """The number of ranks, and each group's size and stride. All ranks get the same."""
    state, layout = _parallel_state(), [dist.get_world_size() if dist.is_initialized() else 1]
    for kind in _GROUPS if state else ():
        ranks = dist.get_process_group_ranks(getattr(state, f"get_{kind}_parallel_group")())
        layout += len(ranks), ranks[-1] - ranks[0]
    return layout


def _global_tracker() -> Any:
    """None if it has not been made. Asking for it would make it, and choose its kind."""
    module = sys.modules.get("megatron.core.tensor_parallel.random")
    return getattr(module, "_CUDA_RNG_STATE_TRACKER", None)


def _captured(tracker: Any) -> dict[str, Any]:
    states = {} if tracker is None else tracker.get_states()
    plain = {k: x.get_state() if isinstance(x, torch.Generator) else x for k, x in states.items()}
    return {"layout": _layout(), "states": {key: as_bytes(x) for key, x in plain.items()}}


def _put_in(tracker: Any, saved: dict[str, Any]) -> None:
    states = tracker.get_states()
    for key, state in saved["states"].items():
        if isinstance(states.get(key), torch.Generator):  # A CUDA graph may have captured it.
            states[key].set_state(as_tensor(state))
        else:
            states[key] = as_tensor(state)
    if states:
        tracker.set_states(states)


def capture() -> dict[str, Any]:
    return {_KEY: _captured(_global_tracker())} if _parallel_state() else {}


def can_restore(state: dict[str, Any]) -> bool:
    return _KEY not in state or not _parallel_state() or state[_KEY]["layout"] == _layout()


def restore(state: dict[str, Any]) -> None:
    if _KEY in state and (tracker := _global_tracker()) is not None:
        _put_in(tracker, state[_KEY])


def seed(number: int) -> None:
    """The ranks of a tensor-parallel group compute the same activations, with the same dropout.

    The tracker keeps the states that this job has seeded it with, as under Megatron's own loader.
    """
    if (state := _parallel_state()) is None:
        return
    first = dist.get_process_group_ranks(state.get_tensor_model_parallel_group())[0]
    shared = number - dist.get_rank() + first
    random.seed(shared)
    np.random.seed(shared & 0xFFFFFFFF)  # noqa: NPY002
    torch.manual_seed(shared)


class TrackerHandler(Handler):
    def save(self, context: SaveContext, name: str, node: Any, scope: Scope) -> None:
        context.value([name], _captured(node), Scope.BUFFER)

    def load(self, context: LoadContext, name: str, node: Any, scope: Scope, mode: Mode) -> Finish:
        context.request_value(name, Scope.BUFFER)

        def finish() -> None:
            saved = context.loaded_value(name)
            if saved["layout"] == _layout():
                context.after_finishing(lambda: _put_in(node, saved))
            elif context.group.rank == 0:
                logger.warning("%r keeps this job's seeds, as another layout has saved it", name)

        return finish

"""The objects of a sharded_state_dict, such as Transformer Engine's scaling factors for FP8."""

from collections.abc import Callable
from typing import Any

import torch

from shardkeep.adapters import LoadContext, SaveContext, Scope, or_else

from .classes import is_a
from .live import Model

SUFFIX = "_extra_state"
_DEFAULT = torch.nn.Module.get_extra_state


def _is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, torch.Tensor) and not state.numel())


def _has_any(model: Model) -> bool:
    """It is much faster than sharded_state_dict."""
    own = (m for m in model.modules if type(m).get_extra_state is not _DEFAULT)
    are_all_extra = all(SUFFIX in label for label in model.layout.objects)
    return not (are_all_extra and all(_is_empty(module.get_extra_state()) for module in own))


def save(context: SaveContext, model: Model) -> None:
    """Empty ones are stored too, since Megatron's own loader asks for them."""
    has_any, empty = _has_any(model), []
    for label, (chunk, key) in model.layout.objects.items():
        name, state = f"{model.name}/{label}", has_any and model.states()[chunk][key].data
        if not has_any or _is_empty(state):
            empty.append(name)
        else:  # Megatron gives one rank's copy to all.
            context.visit(name, state, Scope.BUFFER)
            context.mark_extra([name])
    if empty:
        context.value(empty, None, model.scope)


def load(context: LoadContext, model: Model) -> Callable[[], None]:
    """A module keeps its own extra state if the checkpoint has none for it."""
    builds = {}
    for label, place in model.layout.objects.items():
        name = f"{model.name}/{label}"
        if context.stored.has(name):
            builds[place] = context.build(name, Scope.BUFFER, framework="torch")
        elif SUFFIX not in label:
            context.request_value(name, model.scope)  # The core reports it as missing.

    def finish() -> None:
        loaded = {place: or_else(build, None) for place, build in builds.items()}
        loaded = {place: state for place, state in loaded.items() if not _is_empty(state)}
        for number in {number for number, _ in loaded}:
            entries = model.states()[number].items()
            state = {
                key: loaded.get((number, key), entry.data)
                for key, entry in entries
                if is_a(type(entry), "ShardedObject")
            }
            model.chunks[number].load_state_dict(state, strict=False)

    return finish

"""Refuses a model that would not come back whole from its state_dict."""

from typing import Any

import torch

from shardkeep._frameworks.common import entries_seen
from shardkeep.adapters import Context, InvalidError, Part, SaveContext

from .hooks import Hooks
from .survey import Survey, standard_entries


def optimized(_context: Context) -> list[list[torch.Tensor]]:
    """The parameters of each of the state's optimizers."""
    return []


def check_complete(context: SaveContext, name: str, root: torch.nn.Module, survey: Survey) -> None:
    """A state_dict may leave out what is not trained, and what the state has elsewhere."""
    if not survey.left_out:
        return
    entries = standard_entries(root)
    doubtful = {key: x for key, x in entries if key in survey.left_out and x.requires_grad}

    def check() -> None:
        nodes = (node for _, node, _ in entries_seen(context))
        saved = {id(node.local if isinstance(node, Part) else node) for node in nodes}
        stepped = {id(x) for parameters in context.shared(optimized) for x in parameters}
        has_optimizer = not stepped.isdisjoint(map(id, root.parameters()))
        for key, tensor in doubtful.items():
            is_trained = id(tensor) in stepped or tensor.grad is not None or not has_optimizer
            if is_trained and id(tensor) not in saved:
                raise InvalidError(
                    f"the state_dict of {name!r} leaves out {key!r}, which is trained, so a resume "
                    "would lose it. Keep it in the state_dict, put it into the state beside the "
                    "model, or freeze it with requires_grad_(False)"
                )

    if doubtful:
        context.defer(check, last=True)


def check_loadable(
    context: SaveContext, name: str, hooks: Hooks, computed: set[str], state_dict: Any
) -> None:
    """The entries that a state_dict has `computed` need code that takes them back."""
    if lost := sorted(key for key in computed if not hooks.see(key)):
        raise InvalidError(
            f"the state_dict of {name!r} has {lost[0]!r}, which its load_state_dict does not take, "
            "so the model could not be restored. Give it a load hook for that, or for an export "
            "alone, save its state_dict()"
        )
    if not context.options.dry_run:
        return
    try:
        hooks.rehearse(state_dict)
    except Exception as error:
        raise InvalidError(
            f"{name!r} cannot load its own state_dict, so it could not be restored: {error}"
        ) from error
    hooks.survey.is_loadable = True

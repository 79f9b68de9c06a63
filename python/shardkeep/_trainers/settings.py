"""The settings by which a trainer tells its own run from another job's."""

import json
import numbers
from collections.abc import Sequence
from typing import Any

_OF_THE_OPTIMIZER = ("betas", "eps", "momentum", "decoupled_weight_decay")


def _plain(value: Any) -> Any:
    if isinstance(value, Sequence):  # As a config has it.
        return list(value)
    return sorted(value) if isinstance(value, set) else type(value).__name__


def as_json(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings as values that compare equal in the next job."""
    return dict(json.loads(json.dumps(settings, default=_plain), parse_constant=str))


def optimizer_settings(name: str, optimizer: Any) -> dict[str, Any]:
    """As the script has made it. Schedulers change the groups, and strategies regroup them."""
    while hasattr(optimizer, "optimizer"):
        optimizer = optimizer.optimizer
    defaults = getattr(optimizer, "defaults", {})
    every = getattr(optimizer, "param_groups", [])  # Under ZeRO 3, all are empty between steps.
    groups = [group for group in every if group["params"]] or every
    found = {key: defaults[key] for key in _OF_THE_OPTIMIZER if key in defaults}
    for key, values in (
        ("lr", [group.get("initial_lr", defaults.get("lr")) for group in groups]),
        ("weight_decay", [group.get("weight_decay") for group in groups]),
    ):
        if known := [float(x) for x in values if isinstance(x, numbers.Real) or hasattr(x, "item")]:
            found[key] = max(known)
    return {f"{name}.{key}": value for key, value in as_json(found).items()}

"""Tells a model's adapters from the model that they adapt. It needs no import of PEFT."""

from collections.abc import Iterable
from typing import Any

from shardkeep._frameworks.torch.wrappers import prefixed_modules

from .kinds import library_of

FILE_PREFIX = "base_model.model."
_WRAPPERS = {"base_layer", "original_module", "token_adapter"}  # PEFT's, around a base's module.


def adapters_of(model: Any) -> dict[str, Any]:
    """The configs of a model's adapters, by name."""
    return dict(getattr(model, "peft_config", None) or {})


def is_merged(model: Any) -> bool:
    """Whether `merge_adapter` has added an adapter to the base's weights, for the time being."""
    return any(vars(module).get("merged_adapters") for module in model.modules())


def active_adapters(model: Any) -> list[str]:
    active = getattr(model, "active_adapters", list(adapters_of(model)))
    return list(active() if callable(active) else active)


def _base_prefix(model: Any) -> str:
    if library_of(model) != "peft":
        return ""
    return "base_model." if model.active_peft_config.is_prompt_learning else FILE_PREFIX


def base_names(model: Any, names: Iterable[str], *, with_copies: bool = False) -> dict[str, str]:
    """For each name that is no adapter's, the name in the model without adapters.

    With `with_copies`, also for the copies of modules that an adapter trains in full.
    """
    prefix, adapters, found = _base_prefix(model), adapters_of(model), {}
    if not adapters:
        return {name: name for name in names}
    modules = list(prefixed_modules(model))
    # PEFT keeps each adapter's tensors in a dict, under the adapter's name.
    dicts = {
        path + key
        for path, module in modules
        for attribute in ("adapter_layer_names", "other_param_names")
        if hasattr(type(module), attribute)
        for key in getattr(module, attribute)
    }
    dicts |= {path[:-1] for path, _ in modules if path.endswith(".modules_to_save.")}  # PEFT 0.17's
    for name in names:
        parts = name.split(".")
        at = next(
            (i for i, p in enumerate(parts) if p in adapters and ".".join(parts[:i]) in dicts), 0
        )
        if at and with_copies and parts[at - 1] == "modules_to_save":
            del parts[at - 1 : at + 1]
        elif at or not name.startswith(prefix):
            continue
        found[name] = ".".join(p for p in parts if p not in _WRAPPERS).removeprefix(prefix)
    return found

"""Traces transformers' conversions between the names in its files and those in a state_dict."""

import copy
import functools
import importlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import transformers

from shardkeep.adapters import InvalidError

from .building import IS_CURRENT, quietly
from .skeleton import Skeleton
from .tracing import Shape, UntraceableError, traced


class MisfitError(InvalidError):
    """transformers would refuse the stored tensors, or take them for others."""


def to_files(model: Any, shapes: Mapping[str, Shape]) -> dict[str, Any]:
    """The traced tensors that `save_pretrained` would make of a state_dict."""
    if not IS_CURRENT:
        return traced(shapes)
    from transformers.core_model_loading import revert_weight_conversion

    with quietly():
        return dict(revert_weight_conversion(model, traced(shapes)))


def _rules_for(model: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping

    return list(get_model_conversion_mapping(model))


def _label(rule: Any) -> str:
    return f"{rule.scope_prefix}: {rule.source_patterns}"


def labels_of_used_rules(model: Any) -> list[str] | None:
    """A model that came from files keeps the rules that they needed, and saves by those alone."""
    used = getattr(model, "_weight_conversions", None)
    return None if used is None else list(map(_label, used))


def rules_labelled(model: Any, labels: list[str]) -> list[Any] | None:
    """None if this version of transformers lacks any of them."""
    rules = [rule for rule in _rules_for(model) if _label(rule) in labels] if IS_CURRENT else []
    return rules if IS_CURRENT and set(map(_label, rules)) == set(labels) else None


def _converted(
    model: Any, rules: list[Any], names: Collection[str], tensors: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """What `from_pretrained` would make of stored tensors, for a state_dict with `names`.

    Returns:
        The traced tensors, and for each stored name that has no place, what it would be called.
    """
    from transformers import core_model_loading as loading

    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    known, prefix = dict.fromkeys(names, True), model.base_model_prefix
    found, left, jobs = {}, {}, {}
    for key in sorted(tensors, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if name not in known and key in known:
            name, pattern = key, None
        if name not in known or (pattern is None and name in found):
            left[key] = name
        elif pattern is None:
            found[name] = tensors[key]
        else:
            if name not in jobs:
                jobs[name] = copy.deepcopy(by_pattern[pattern])
            jobs[name].add_tensor(name, key, pattern, tensors[key])
    for name, job in jobs.items():
        _check_numbers(job.collected_tensors.values())
        try:
            made = job.convert(name, model=model, config=model.config)
        except Exception as error:
            kind = InvalidError if isinstance(error, UntraceableError) else MisfitError
            raise kind(f"transformers' rule for {name!r} cannot be followed: {error}") from error
        found |= {key: x[0] if isinstance(x, list) else x for key, x in made.items()}
    return found, left


def _check_numbers(stacks: Iterable[list[Any]]) -> None:
    """transformers stacks experts in the order of their names, whatever their numbers are."""
    for stack in stacks:
        rows = [re.findall(r"\d+", tensor.expression) for tensor in stack]
        for column in zip(*rows, strict=False):
            numbers = sorted(set(map(int, column)))
            if len(numbers) > 1 and numbers[-1] >= len(numbers):
                raise MisfitError(f"the numbers of {stack[0].expression!r} and its like have gaps")


def _renamed_by_older(
    model: Any, names: Collection[str], tensors: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    prefix = model.base_model_prefix + "."
    with quietly():
        renamed = model._get_key_renaming_mapping(
            list(tensors), model._checkpoint_conversion_mapping
        )
    found, left = {}, {}
    for key, name in renamed.items():
        spellings = (key, name, prefix + name, name.removeprefix(prefix))
        if fitting := next((one for one in spellings if one in names), None):
            found[fitting] = tensors[key]
        else:
            left[key] = name
    return found, left


class Reading(NamedTuple):
    """What a model makes of stored tensors."""

    tensors: dict[str, Any]  # Traced, by their names in the state_dict.
    ignored: list[str]  # Stored names that the class leaves out on purpose.
    other_parts: list[str]  # Stored names of a head or a tower that the class does not have.
    unknown: list[str]
    rules: list[Any] | None = None  # Those that the names have needed.


def from_files(
    model: Any, skeleton: Skeleton | None, names: Collection[str], stored: Mapping[str, Shape]
) -> Reading:
    """As `from_pretrained`, which only warns of unknown names. `model` serves with no skeleton."""
    model = skeleton.model if skeleton else model
    names = {*names, *(skeleton.shapes if skeleton else ())}  # A pipeline stage has only some.
    if IS_CURRENT:
        rules = _rules_for(model)
        found, left = _converted(model, rules, names, traced(stored))
        reading = Reading(found, [], [], [], [rule for rule in rules if rule.was_used()])
    else:
        found, left = _renamed_by_older(model, names, traced(stored))
        reading = Reading(found, [], [], [])
    is_other_part = _other_part_test(model, names)
    for key, name in left.items():
        if skeleton and (skeleton.ignores(name) or skeleton.ignores(key)):
            reading.ignored.append(key)
        else:
            (reading.other_parts if is_other_part(name) else reading.unknown).append(key)
    for tie in skeleton.ties if skeleton else ():
        if owner := next((name for name in tie if name in found), None):
            found.update(
                {name: found[owner] for name in tie if name in names and name not in found}
            )
    return reading


def classes_for(config: Any) -> list[Any]:
    """The models that transformers builds from such a config: the bare one, and each head's."""
    source = type(config).__module__.replace(".configuration_", ".modeling_")
    try:
        module = importlib.import_module(source)
    except ImportError:
        return []
    return [
        cls
        for cls in vars(module).values()
        if isinstance(cls, type)
        and issubclass(cls, transformers.PreTrainedModel)
        and cls.config_class is type(config)
        and "PreTrainedModel" not in cls.__name__
    ]


def _other_part_test(model: Any, names: Collection[str]) -> Callable[[str], bool]:
    """A further layer, or a further weight in a layer, means that the model is another one."""
    prefix = model.base_model_prefix + "."
    own_parts = {name.removeprefix(prefix).split(".")[0] for name in names}

    @functools.cache
    def names_in(cls: Any) -> set[str]:
        try:
            return {name.removeprefix(prefix) for name in Skeleton(cls, model.config).shapes}
        except Exception:  # Not every head suits every config.
            return set()

    def test(name: str) -> bool:
        name = name.removeprefix(prefix)
        parts = name.split(".")
        if parts[0] not in own_parts:
            return True
        is_in_layer = any(map(str.isdigit, parts))
        return not is_in_layer and any(name in names_in(cls) for cls in classes_for(model.config))

    return test

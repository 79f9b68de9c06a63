"""Asks PEFT how an adapter's tensors and config go into its files, and come from them."""

import contextlib
import copy
import json
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import peft

from shardkeep._frameworks.torch.wrappers import prefixed_modules
from shardkeep.adapters import InvalidError

from .adapted import FILE_PREFIX, active_adapters, adapters_of, base_names, is_merged
from .kinds import base_of, class_of, library_of
from .tracing import Shape, inputs_of, traced, views_of

# A load checks the shapes. These settings change what the same weights compute.
_SETTINGS = (
    "peft_type",
    "lora_alpha",
    "alpha_pattern",
    "use_rslora",
    "alpha",
    "alora_invocation_tokens",
    "trainable_token_indices",
)


def _is_resized(model: Any, adapter: str) -> bool | None:
    """Whether the vocabulary is not the base's, if that is known. PEFT would ask the hub for it."""
    own: Any = getattr(model, "config", None)
    base = model.peft_config[adapter].base_model_name_or_path
    if not base or not hasattr(own, "get_text_config"):
        return False
    with contextlib.suppress(Exception):
        revision = getattr(own, "_commit_hash", None) or "main"
        stored = type(own).from_pretrained(base, revision=revision, local_files_only=True)
        return bool(stored.get_text_config().vocab_size != own.get_text_config().vocab_size)
    return None if hasattr(own.get_text_config(), "vocab_size") else False


def _has_embeddings(model: Any) -> bool:
    try:
        model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return False
    return True


def _plain_head(model: Any) -> list[str]:
    """The names of a head that is neither adapted nor tied."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    weight = getattr(head, "_parameters", {}).get("weight")
    if weight is None or weight is getattr(model.get_input_embeddings(), "weight", None):
        return []
    paths = [path for path, module in prefixed_modules(model) if module is head]
    return [path + key for path in paths[:1] for key in ("weight", "bias")]


def _prefix_in_file(model: Any) -> str:
    return "" if library_of(model) == "peft" else FILE_PREFIX


def to_file(
    model: Any, adapter: str, shapes: Mapping[str, Shape], *, all_embeddings: bool = False
) -> dict[str, Any]:
    """The traced tensors that `save_pretrained` would write for one adapter."""
    configs, tensors = model.peft_config, traced(shapes)
    config = configs[adapter]
    if config.is_prompt_learning:
        own = [name for name in shapes if name.startswith(f"prompt_encoder.{adapter}.")]
        if len(own) != 1:
            raise InvalidError("its prompt is computed by an encoder, and is no stored tensor")
    all_embeddings = all_embeddings and _has_embeddings(model)
    embeddings = all_embeddings or "auto"
    configs[adapter] = offline = copy.copy(config)
    offline.base_model_name_or_path, offline.inference_mode = None, True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            saved = peft.get_peft_model_state_dict(model, tensors, adapter, False, embeddings)
    finally:
        configs[adapter] = config
    if config.is_prompt_learning:
        saved["prompt_embeddings"] = tensors[own[0]]
    if all_embeddings:  # PEFT leaves a resized head out if only the embeddings are adapted.
        saved |= {name: tensors[name] for name in _plain_head(model) if name in tensors}
    if computed := [name for name, tensor in saved.items() if not hasattr(tensor, "expression")]:
        raise InvalidError(f"PEFT computes {computed[0]!r} as it saves")
    return {_prefix_in_file(model) + name: tensor for name, tensor in saved.items()}


def _config_text(model: Any, adapter: str) -> str:
    config, base, auto = copy.copy(model.peft_config[adapter]), base_of(model), None
    if library_of(model) == "peft":
        config.inference_mode = True
        if config.base_model_name_or_path is None:
            config.base_model_name_or_path = getattr(base, "name_or_path", None) or None
        if config.task_type is None:
            cls = class_of(base)
            auto = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder, auto_mapping_dict=auto)
        return Path(folder, "adapter_config.json").read_text(encoding="utf-8")


def describe(model: Any, shapes: Mapping[str, Shape], trained: Iterable[str]) -> dict[str, Any]:
    """The part of a model's record that is about its adapters. `trained` are trainable names."""
    adapters = []
    covered: set[str] = set()
    active, remark = active_adapters(model), ""
    for name, config in adapters_of(model).items():
        if (is_resized := _is_resized(model, name)) is None:
            remark = (
                f"the config of {config.base_model_name_or_path!r} was not at hand when the model "
                "was saved, so the adapter has the embeddings too, in case they were resized"
            )
        own: dict[str, Any] = {
            "name": name,
            "config": _config_text(model, name),
            "is_active": name in active,
        }
        try:
            saved = to_file(model, name, shapes, all_embeddings=is_resized is not False)
            expressions = {key: x.expression for key, x in saved.items()}
            covered.update(*map(inputs_of, expressions.values()))
            own["to_file"] = views_of(expressions)
        except Exception as error:
            own["problem"] = str(error)
        adapters.append(own)
    plain = base_names(model, shapes)
    return {
        "names": list(shapes),
        "remark": remark,
        "adapters": adapters,
        "to_base": views_of({base: name for name, base in plain.items()}),
        "trained_in_base": [name for name in trained if name in plain and name not in covered],
        "is_merged": is_merged(model),
    }


def from_file(
    model: Any, shapes: Mapping[str, Shape], stored: Mapping[str, Shape], config: bytes | None
) -> tuple[dict[str, Any], set[str], list[str]] | None:
    """What the active adapter makes of stored tensors. None if they are not an adapter's file.

    Returns:
        The traced tensors by their names in the state_dict, the names that the file must fill, and
        the keys under which it has a tensor a second time.
    """
    adapter, *others = active_adapters(model)
    required = {key: x.expression for key, x in to_file(model, adapter, shapes).items()}
    places = {
        key: x.expression for key, x in to_file(model, adapter, shapes, all_embeddings=True).items()
    }
    places |= required
    if not all(isinstance(place, str) for place in places.values()):
        raise InvalidError(
            f"PEFT rearranges the weights of the adapter {adapter!r} as it saves them"
        )
    if config is None and not any(key in stored and places[key] not in stored for key in places):
        return None
    if others:
        raise InvalidError("several adapters are active; choose the one to fill with set_adapter")
    if config is not None:
        _check_settings(model.peft_config[adapter], json.loads(config), stored)
    tensors = traced(stored)
    base = base_names(model, shapes)
    # PEFT takes any weight of the base that the file has.
    places = {_prefix_in_file(model) + name: name for name in base} | places
    if not places.keys() >= stored.keys():
        tensors = _converted(model, adapter, tensors)
    # PEFT writes a head that is both resized and trained twice, and reads the shorter key.
    keys = {places[key]: key for key in sorted(places, key=len, reverse=True) if key in tensors}
    repeated = [key for key in tensors if key in places and keys[places[key]] != key]
    # An adapter's file need not have the base's embeddings.
    needed = {name for name in required.values() if name not in base or name.endswith("bias")}
    return {name: tensors[key] for name, key in keys.items()}, needed, repeated


def _converted(model: Any, adapter: str, tensors: dict[str, Any]) -> dict[str, Any]:
    """An adapter that was trained under transformers 4 has that version's names and experts."""
    try:
        from peft.utils.transformers_weight_conversion import (
            convert_peft_adapter_state_dict_for_transformers as convert,
        )
    except ImportError:
        return tensors
    return dict(convert(model, model.peft_config[adapter], tensors, adapter))


def _check_settings(live: Any, stored: dict[str, Any], names: Iterable[str]) -> None:
    own = json.loads(json.dumps(live.to_dict(), default=list))
    converts = bool(own.get("target_parameters")) and not stored.get("target_parameters")
    for key in _SETTINGS:
        # PEFT adds patterns of its own where it fuses an older adapter's experts.
        if (own.get(key) or None) != (stored.get(key) or None) and not (
            converts and key == "alpha_pattern"
        ):
            raise InvalidError(
                f"the adapter was saved with {key}={stored.get(key)!r}, but the model's has "
                f"{own.get(key)!r}. Build the model with the folder's adapter_config.json"
            )
    if stored.get("peft_version") != own.get("peft_version") and any(
        ".base_layer.out_proj.lora_" in name for name in names
    ):
        raise InvalidError(
            "the adapter is on a MultiheadAttention, which PEFT's versions scale differently. Load "
            "it with PeftModel.from_pretrained"
        )

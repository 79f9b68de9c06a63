"""The config files of a transformers model, in a form that its version 4 reads too."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import transformers

from .building import IS_CURRENT, quietly
from .kinds import class_of

# Version 4 has one key for each kind of layer's base, and scales only the full layers' angles.
_OLDER_BASES = (
    {"full_attention": "rope_theta", "sliding_attention": "rope_local_base_freq"},
    {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"},
    {"full_attention": "rope_theta"},
)


def files_in(folder: str) -> dict[str, bytes]:
    files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def files_of(model: Any) -> dict[str, bytes]:
    """What `save_pretrained` writes beside the weights."""
    config, files = copy.deepcopy(model.config), {}
    config.architectures = [class_of(model).__name__]
    with quietly():
        if model._auto_class is not None:
            from transformers.dynamic_module_utils import custom_object_save

            with tempfile.TemporaryDirectory() as folder:
                custom_object_save(model, folder, config=config)
                if config._auto_class is not None:
                    custom_object_save(config, folder, config=config)
                files = files_in(folder)
        files["config.json"] = config.to_json_string().encode()
        if model.can_generate() and (generation := model.generation_config) is not None:
            generation = copy.copy(generation)
            generation.compile_config = None
            files["generation_config.json"] = generation.to_json_string().encode()
    return files


def _reads_as(cls: Any, settings: dict[str, Any]) -> dict[str, Any] | None:
    try:
        with quietly():
            return dict(cls.from_dict(copy.deepcopy(settings)).to_dict())
    except Exception:
        return None


def _older_rope_keys(rope: dict[str, Any]) -> list[dict[str, Any]]:
    """How version 4 may spell a RoPE for each kind of layer. The core spells the other RoPEs."""
    if not all(isinstance(own, dict) and "rope_theta" in own for own in rope.values()):
        return []
    scaling = {k: v for k, v in rope.get("full_attention", {}).items() if k != "rope_theta"}
    scaled = {} if scaling in ({}, {"rope_type": "default"}) else {"rope_scaling": scaling}
    return [
        {key: rope[kind]["rope_theta"] for kind, key in bases.items() if kind in rope} | scaled
        for bases in _OLDER_BASES
    ]


def older_keys(config: Any) -> dict[str, Any]:
    """The keys to add for version 4, which would silently take its defaults in their place.

    A key is added only if the config's class reads the result as it reads the original.
    """
    if not IS_CURRENT:
        return {}
    cls, added = type(config), {}
    for key, inner in vars(config).items():
        if isinstance(inner, transformers.PreTrainedConfig) and (own := older_keys(inner)):
            added[key] = own
    settings = config.to_dict()
    spellings = _older_rope_keys(rope) if (rope := settings.get("rope_parameters")) else []
    # Version 5 has renamed some counts of experts. The other aliases are as old as the classes.
    aliases = {
        old: settings[new]
        for old, new in cls.attribute_map.items()
        if "expert" in old and new in settings and old not in settings
    }
    if not (spellings or aliases) or (right := _reads_as(cls, settings)) is None:
        return added

    def is_harmless(base: dict[str, Any], keys: dict[str, Any]) -> bool:
        read = _reads_as(cls, base | keys)
        return read is not None and all(read.get(key) == value for key, value in right.items())

    without = {key: value for key, value in settings.items() if key != "rope_parameters"}
    for keys in spellings:
        if is_harmless(without, keys) and is_harmless(settings, keys):
            added |= keys
            break
    if aliases and is_harmless(settings, aliases):
        added |= aliases
    return dict(json.loads(json.dumps(added)))


def untying_keys(config: Any) -> dict[str, Any]:
    """The keys that say that the head is not tied, unless they would change the model otherwise."""
    cls, settings, key = type(config), config.to_dict(), "tie_word_embeddings"
    keys: dict[str, Any] = {key: False}
    keys |= {k: {key: False} for k, v in settings.items() if isinstance(v, dict) and v.get(key)}
    # T5 derives a setting from this key, and version 4 would not read that setting if it is stored.
    tied, untied = (_reads_as(cls, {key: value}) or {} for value in (True, False))
    given = {k: v for k, v in settings.items() if tied.get(k) == untied.get(k)}
    before, after = _reads_as(cls, settings), _reads_as(cls, given | {key: False})
    if before is None or after is None:
        return {}
    changed = [k for k in before if k not in keys and before[k] != after.get(k)]
    return {} if changed else keys

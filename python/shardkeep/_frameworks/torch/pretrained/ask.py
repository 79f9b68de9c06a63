"""Answers the program, which asks what transformers expects of the tensors that it is to export.

It builds only the classes that come with transformers, and so runs no code that a config names.
"""

import contextlib
import copy
import json
import os
import sys
from collections.abc import Mapping
from typing import Any

import transformers

from shardkeep.adapters import InvalidError

from . import configs, description
from .building import quietly
from .naming import MisfitError, Reading, classes_for, from_files
from .skeleton import Skeleton
from .tracing import Shape, inputs_of, traced, views_of

# These may name code to download, or are about the weights' form and not the model's.
_LEFT_OUT = (
    "attn_implementation",
    "experts_implementation",
    "fusion_config",
    "quantization_config",
    "kernel_config",
)


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not any(word in key for word in _LEFT_OUT)
    }


def _config_from(settings: dict[str, Any]) -> Any:
    kind = settings.get("model_type", "")
    if kind not in transformers.CONFIG_MAPPING:
        raise InvalidError(f"transformers {transformers.__version__} has no model_type {kind!r}")
    cls = transformers.CONFIG_MAPPING[kind]
    if hasattr(cls, "_decode_special_floats"):
        settings = cls._decode_special_floats(settings)
    with quietly():
        return cls.from_dict(_without_code(settings))


class _Fit:
    """How well one class takes the tensors."""

    def __init__(self, skeleton: Skeleton, stored: Mapping[str, Shape], are_files: bool) -> None:
        self.skeleton = skeleton
        self.reading = self._read(stored, are_files)
        shapes = {name: tuple(x.shape) for name, x in self.reading.tensors.items()}
        self.skeleton, self.keys = description.with_grown_vocabulary(skeleton, shapes)
        optional = set(self.skeleton.may_lack())
        wrong = [
            n
            for n, own in self.skeleton.shapes.items()
            if shapes.get(n) != own and n not in optional
        ]
        self.faults = len(wrong) + len(self.reading.unknown) + len(self.reading.other_parts)

    def _read(self, stored: Mapping[str, Shape], are_files: bool) -> Reading:
        known = self.skeleton.shapes
        if not are_files and all(tuple(shape) == known.get(name) for name, shape in stored.items()):
            return Reading(traced(stored), [], [], [])
        return from_files(None, self.skeleton, known, stored)


def _best_fit(config: Any, stored: Mapping[str, Shape], are_files: bool) -> _Fit:
    """The config's class, unless it names none or the tensors are plainly those of another head."""
    classes = classes_for(config)
    named = [cls for cls in classes if cls.__name__ in (config.architectures or ())]
    first = _Fit(Skeleton(named[0], config), stored, are_files) if named else None
    if first and (not first.faults or are_files):
        return first
    fits = []
    for cls in sorted(
        classes, key=lambda cls: not cls.__name__.endswith(("CausalLM", "LMHeadModel"))
    ):
        try:
            skeleton = Skeleton(cls, config)
        except Exception:  # Not every head suits every config.
            continue
        prefix = cls.base_model_prefix + "."
        # The bare model would take any head's backbone, and hide that the head is missing.
        if any(n.startswith(prefix) for n in stored) and not any(
            n.startswith(prefix) for n in skeleton.shapes
        ):
            continue
        fits.append(fit := _Fit(skeleton, stored, are_files))
        if not fit.faults and (not first or skeleton.shapes.keys() >= stored.keys()):
            fit.keys |= {"architectures": [cls.__name__]}
            return fit
    if not (first or fits):
        raise InvalidError(
            f"transformers cannot build a model of the type {config.model_type!r} from the config"
        )
    return first or min(fits, key=lambda fit: fit.faults)


def _with_new_head(config: Any, stored: Mapping[str, Shape], head: list[str]) -> _Fit | None:
    """The class that takes the head which a merged adapter has added to a base, if one does."""
    keys: dict[str, Any] = {}
    if (labels := (*stored[head[-1]], 1)[0]) != config.num_labels:
        config = copy.deepcopy(config)
        config.num_labels = labels
        keys = {"id2label": config.id2label, "label2id": config.label2id}
    for cls in sorted(classes_for(config), key=lambda cls: "Sequence" not in cls.__name__):
        with contextlib.suppress(Exception):  # Not every head suits every config.
            fit = _Fit(Skeleton(cls, config), stored, are_files=True)
            if fit.faults == len(fit.reading.other_parts) and fit.skeleton.shapes.keys() >= {*head}:
                fit.keys |= keys | {"architectures": [cls.__name__]}
                return fit
    return None


def answer(question: dict[str, Any]) -> dict[str, Any]:
    """A record as a live save has it, and how the stored tensors become the model's."""
    settings, stored = json.loads(question["config"]), question["shapes"]
    config = _config_from(settings)
    fit = _best_fit(config, stored, question["are_files"])
    if head := [name for name in question["from_adapter"] if name in fit.reading.other_parts]:
        fit = _with_new_head(config, stored, head) or fit
    if fit.faults and "auto_map" in settings and question["are_files"]:
        raise InvalidError("the config is for code that does not come with transformers")
    if fit.reading.rules:
        fit.skeleton.model._weight_conversions = fit.reading.rules  # The way back to these files.
    record = description.describe(fit.skeleton, fit.keys)
    expressions = {name: x.expression for name, x in fit.reading.tensors.items()}
    # A tie's second name is left for the check, which knows the ties.
    tied = {name for names in fit.skeleton.ties for name in names}
    changed = {
        k: own for k, own in expressions.items() if own != k and not (k in tied and own in tied)
    }
    for names in record["fp32"].values():
        names.extend({key for name in names if name in changed for key in inputs_of(changed[name])})
    return record | {
        "from_files": views_of(changed),
        "ignored": fit.reading.ignored,
        "other_parts": fit.reading.other_parts,
        "older_keys": configs.older_keys(config) if "rope_parameters" in question["config"] else {},
    }


def main() -> None:
    """Reads the question from the standard input, and writes the answer to the standard output."""
    with os.fdopen(os.dup(1), "w") as output:
        os.dup2(2, 1)  # Libraries print.
        try:
            result = answer(json.load(sys.stdin))
        except Exception as error:
            text = (
                str(error) if isinstance(error, InvalidError) else f"transformers fails: {error!r}"
            )
            result = {"problem": text, "is_misfit": isinstance(error, MisfitError)}
        json.dump(result, output)
    os._exit(0)  # Unloading PyTorch takes half a second.

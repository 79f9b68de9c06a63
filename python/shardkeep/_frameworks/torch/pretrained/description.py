"""What an export must know of a transformers model: its names and shapes, also in files."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from . import configs
from .naming import to_files
from .skeleton import Skeleton
from .tracing import Shape, inputs_of, views_of


def with_grown_vocabulary(
    skeleton: Skeleton, shapes: Mapping[str, Shape], like: Any = None
) -> tuple[Skeleton, dict[str, Any]]:
    """The skeleton whose vocabulary is that of `shapes`, and the keys that its config gets."""
    model = skeleton.model
    config = copy.deepcopy(model.config)
    text = config.get_text_config()
    size = getattr(text, "vocab_size", 0)
    sizes = {
        shapes[name][0]
        for name, own in skeleton.shapes.items()
        if own[:1] == (size,)
        and name in shapes
        and tuple(shapes[name][1:]) == own[1:]
        and shapes[name]
    }
    if len(sizes) != 1 or (grown := sizes.pop()) <= size:
        return skeleton, {}
    text.vocab_size = grown
    keys: dict[str, Any] = {"vocab_size": grown}
    if text is not config:
        keys = {key: keys for key, inner in vars(config).items() if inner is text}
    return (Skeleton(type(model), config, like), keys) if keys else (skeleton, {})


def describe(skeleton: Skeleton, config_keys: dict[str, Any]) -> dict[str, Any]:
    """The part of a record that follows from the class and the config. See docs/format.md."""
    model, saved = skeleton.model, skeleton.saved_names()
    kept = set(saved)
    ties = {
        name: owner
        for names in skeleton.ties
        if (owner := next((name for name in names if name in kept), None))
        for name in names
        if name not in kept
    }
    shapes = {name: skeleton.shapes[name] for name in (*saved, *ties)}
    expressions = {name: x.expression for name, x in to_files(model, shapes).items()}
    fp32 = {}
    for dtype in (torch.float16, torch.bfloat16):
        names = set(skeleton.kept_in_fp32(dtype))
        in_files = (
            [k for k, own in expressions.items() if not names.isdisjoint(inputs_of(own))]
            if names
            else []
        )
        fp32[str(dtype).removeprefix("torch.")] = sorted(names.union(in_files))
    return {
        "class": type(model).__name__,
        "shapes": skeleton.shapes,
        "optional": skeleton.may_lack(),
        "unsaved": [name for name in skeleton.shapes if name not in shapes],
        "ties": ties,
        "to_files": views_of({name: own for name, own in expressions.items() if own != name}),
        "fp32": fp32,
        "config_keys": config_keys,
        "untying_keys": configs.untying_keys(model.config) if ties else {},
    }

"""Finds the libraries' models in a module. It imports no library that the program has not."""

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from shardkeep._frameworks.torch.wrappers import prefixed_modules

Member = tuple[str, Any, Any]
"""A plain name of a state_dict, with its tensor or shard and the tensor that is trained."""

_BASES = {
    "peft": ("peft.peft_model", "PeftModel"),
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
}


# The models that have been saved or loaded, whose buffers and ties are the program's own affair.
settled: "weakref.WeakSet[Any]" = weakref.WeakSet()


def library_of(module: torch.nn.Module) -> str | None:
    for library, (source, name) in _BASES.items():
        if isinstance(module, getattr(sys.modules.get(source), name, ())):
            return library
    return "timm" if "timm" in sys.modules and "pretrained_cfg" in vars(module) else None


def models_in(root: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """The outermost models, each with what its names begin with."""
    return (pair for pair in prefixed_modules(root, library_of) if library_of(pair[1]))


def models_among(modules: list[torch.nn.Module]) -> list[tuple[str, Any]]:
    """The same for a root and all of its modules, which is quick where there is no such model."""
    samples = dict(zip(map(type, modules), modules, strict=True)).values()
    return list(models_in(modules[0])) if any(map(library_of, samples)) else []


def class_of(model: Any) -> Any:
    """FSDP2 gives a model a subclass of its own."""
    return next(k for k in type(model).__mro__ if not k.__module__.startswith("torch.distributed"))


def base_of(model: Any) -> Any:
    """The model that a PeftModel adapts. Any other model is its own base."""
    if library_of(model) != "peft":
        return model
    base = model.get_base_model()
    return next((inner for _, inner in models_in(base)), base)


def shapes_below(prefix: str, members: list[Member]) -> dict[str, tuple[int, ...]]:
    """The shapes of the whole tensors, also of shards and of ZeRO 3's placeholders."""
    shapes = {}
    for name, node, _ in members:
        known = (getattr(node, key, None) for key in ("global_shape", "ds_shape", "shape"))
        if (
            name.startswith(prefix)
            and (shape := next((s for s in known if s is not None), None)) is not None
        ):
            shapes[name.removeprefix(prefix)] = tuple(shape)
    return shapes

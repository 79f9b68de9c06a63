"""A transformers model built anew from its config, on the meta device.

It has no wrappers, shards or adapters, so it shows what `from_pretrained` would expect and do.
"""

import contextlib
import copy
import functools
import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers import modeling_utils

from .building import IS_CURRENT, on_meta, quietly, with_real_buffers
from .kinds import class_of


def _set_dtype(config: Any) -> None:
    config.dtype = torch.bfloat16
    for inner in vars(config).values():
        if isinstance(inner, transformers.PretrainedConfig):
            _set_dtype(inner)


class Skeleton:
    """`like` is the live model, if there is one."""

    def __init__(self, cls: Any, config: Any, like: Any = None) -> None:
        config = copy.deepcopy(config)
        config._attn_implementation = "eager"  # Another might want a GPU, or a download.
        _set_dtype(config)
        with on_meta():
            self.model = cls(config)
        self.tensors = self.model.state_dict(keep_vars=True)
        self.shapes = {k: tuple(x.shape) for k, x in self.tensors.items() if torch.is_tensor(x)}
        if (used := getattr(like, "_weight_conversions", None)) is not None:
            self.model._weight_conversions = used

    @classmethod
    def of(cls, model: Any) -> "Skeleton | None":
        """None for a quantized model, and for a class that needs more than its config."""
        if getattr(model, "hf_quantizer", None) is None:
            try:
                return cls(class_of(model), model.config, model)
            except Exception:
                message = "a %s cannot be built from its config alone"
                logging.getLogger("shardkeep").debug(message, type(model).__name__, exc_info=True)
        return None

    @functools.cached_property
    def ties(self) -> list[list[str]]:
        """The groups of names that are one tensor."""
        groups: dict[int, list[str]] = {}
        for name in self.shapes:
            groups.setdefault(id(self.tensors[name]), []).append(name)
        return [names for names in groups.values() if len(names) > 1]

    def saved_names(self) -> list[str]:
        """The names that `save_pretrained` keeps."""
        unsaved = self.model._keys_to_ignore_on_save or ()
        kept = {name: self.tensors[name] for name in self.shapes if name not in unsaved}
        if IS_CURRENT:
            with contextlib.suppress(RuntimeError):  # It has ties that it does not declare.
                remove = modeling_utils.remove_tied_weights_from_state_dict
                return list(remove(dict(kept), self.model))
        declared = modeling_utils._get_tied_weight_keys(self.model)
        aliases = {name for names in self.ties for name in names[1:]}
        return [name for name in kept if name not in aliases or not _matches(name, declared)]

    def may_lack(self) -> list[str]:
        """The names that `from_pretrained` does not miss."""
        patterns = self.model._keys_to_ignore_on_load_missing or ()
        unsaved = self.model._keys_to_ignore_on_save or ()
        tied = {name for names in self.ties for name in names}
        return [n for n in self.shapes if n in unsaved or (n not in tied and _matches(n, patterns))]

    def ignores(self, name: str) -> bool:
        """Whether the class declares a stored tensor needless, or derives it from its config."""
        declared = self.model._keys_to_ignore_on_load_unexpected or ()
        return _matches(name, declared) or tuple(name.split(".")[-2:]) in self._derived_endings

    @functools.cached_property
    def _derived_endings(self) -> set[tuple[str, ...]]:
        buffers = (name for name, _ in self.model.named_buffers() if name not in self.shapes)
        return {tuple(name.split(".")[-2:]) for name in buffers}

    def kept_in_fp32(self, dtype: torch.dtype) -> list[str]:
        """The names that stay in fp32 in a model of `dtype`."""
        plan = self.model._get_dtype_plan(dtype) if IS_CURRENT else ()
        patterns = [pattern.replace("*", ".*") for pattern in plan]
        return [
            name
            for name in self.shapes
            if self.tensors[name].dtype == torch.float32 or _matches(name, patterns)
        ]

    @torch.inference_mode(False)
    def initial_values(self, wanted: Mapping[str, torch.dtype]) -> dict[str, torch.Tensor]:
        """What `from_pretrained` puts into tensors that its files lack, as far as that is known."""
        model, fresh = self.model, {}
        for module in model.modules():
            vars(module).pop("_is_hf_initialized", None)
        for tensor in model.parameters():
            tensor._is_hf_initialized = True
        for name, dtype in wanted.items():
            module, key = _place(model, name)
            new = torch.zeros(getattr(module, key).shape, dtype=dtype, device="cpu")
            fresh[name] = torch.nn.Parameter(new, False) if key in module._parameters else new
            setattr(module, key, fresh[name])
        # Code that was written for another version may fail here, and then sets only some.
        with quietly(), torch.device("cpu"), contextlib.suppress(Exception):
            model.initialize_weights()
        now = {name: getattr(*_place(model, name)) for name in wanted}
        values = {k: x.detach() for k, x in now.items() if x is not fresh[k] or x._version}
        for name, tensor in now.items():
            blank = tensor.to("meta")
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            setattr(
                *_place(model, name), torch.nn.Parameter(blank, False) if is_parameter else blank
            )
        if rest := [name for name in wanted if name not in values and name not in self.shapes]:
            built = self._constructed_buffers()
            values |= {name: built[name].to(wanted[name]) for name in rest if name in built}
        return values

    def _constructed_buffers(self) -> dict[str, torch.Tensor]:
        """A model of version 4, or a user's own, sets up its buffers only in its constructor."""
        with with_real_buffers():
            model = type(self.model)(copy.deepcopy(self.model.config))
        return {k: x for k, x in model.named_buffers(remove_duplicate=False) if not x.is_meta}


def _place(model: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str]:
    path, _, key = name.rpartition(".")
    return model.get_submodule(path), key


def _matches(name: str, patterns: Any) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)

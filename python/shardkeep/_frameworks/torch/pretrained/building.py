"""The contexts in which a model of transformers is built only to be looked at."""

import contextlib
import logging
import random
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import huggingface_hub.constants
import numpy as np
import torch
import transformers

# From version 5 on, transformers converts weights as it loads them, and marks what it initializes.
IS_CURRENT = int(transformers.__version__.split(".")[0]) >= 5


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The program has seen a library's remarks on its model already."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(level)


@contextlib.contextmanager
def _set_for_now(holder: Any, key: str, value: Any) -> Iterator[None]:
    before = getattr(holder, key)
    setattr(holder, key, value)
    try:
        yield
    finally:
        setattr(holder, key, before)


@contextlib.contextmanager
def _unseen() -> Iterator[contextlib.ExitStack]:
    """One rank may build alone, so that must use no collective, no network and no generator."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.enter_context(torch.random.fork_rng([]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(quietly())
        stack.enter_context(_set_for_now(huggingface_hub.constants, "HF_HUB_OFFLINE", True))
        # Under ZeRO 3, a constructor would partition the towers that it builds.
        if zero := sys.modules.get("transformers.integrations.deepspeed"):
            stack.enter_context(_set_for_now(zero, "_hf_deepspeed_config_weak_ref", None))
        yield stack


class _In16Bits(torch.overrides.TorchFunctionMode):
    """As `torch.set_default_dtype(torch.bfloat16)`, which other threads would see too."""

    def __torch_function__(
        self, function: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        made = function(*arguments, **options or {})
        if type(made) is not torch.Tensor or made.dtype != torch.float32:
            return made
        given = [*arguments, *(options or {}).values()]
        given += [item for one in given if isinstance(one, list | tuple) for item in one]
        is_chosen = any(isinstance(one, torch.Tensor | torch.dtype) for one in given)
        return made if is_chosen else made.bfloat16()


@contextlib.contextmanager
def on_meta() -> Iterator[None]:
    """In 16 bits, so that a tensor in 32 bits is one that the class insists on."""
    with _unseen() as stack:
        stack.enter_context(torch.device("meta"))
        stack.enter_context(_In16Bits())
        if IS_CURRENT:
            from transformers.initialization import meta_device_safe_creation_ops

            stack.enter_context(meta_device_safe_creation_ops())
        yield


def _to_meta(_module: Any, _key: str, parameter: Any) -> Any:
    return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), False)


@contextlib.contextmanager
def with_real_buffers() -> Iterator[None]:
    """Only the parameters go to the meta device."""
    hooks = torch.nn.modules.module
    with (
        _unseen(),
        torch.device("cpu"),
        hooks.register_module_parameter_registration_hook(_to_meta),
    ):
        yield

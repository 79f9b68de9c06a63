"""What PyTorch's wrappers add to a module: prefixes of its names, and hooks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

# The attributes under which torch.compile, FSDP1 and activation checkpointing keep a module.
WRAPPED = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_DATA_PARALLEL = (torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel)
# Their hooks only look after prefixes and padding, which filling in place does not disturb.
_BENIGN = (
    "torch._dynamo.",
    "torch.distributed._composable.",
    "torch.distributed.algorithms._checkpoint.",
    "torch.distributed.fsdp._fully_shard",
    "torch.nn.modules.",
)


def is_own_code(code: Any) -> bool:
    """Whether a hook or a method is the model's, and not that of PyTorch or its wrappers."""
    return not (getattr(getattr(code, "hook", code), "__module__", None) or "").startswith(_BENIGN)


def _is_hidden(module: torch.nn.Module | None, part: str) -> bool:
    # A user's own attribute may be called "module" too.
    return part in WRAPPED or (part == "module" and isinstance(module, _DATA_PARALLEL))


def _child(module: torch.nn.Module, part: str) -> torch.nn.Module | None:
    """Finds a submodule, also through wrappers that hide their prefix in the state_dict."""
    if part in module._modules:
        return module._modules[part]
    inner = next((module._modules[key] for key in WRAPPED if key in module._modules), None)
    return None if inner is None else _child(inner, part)


def unwrapped(root: torch.nn.Module, key: str) -> str:
    """The name of a key of `root.state_dict()`."""
    kept = []
    module: torch.nn.Module | None = root
    for part in key.split("."):
        if not _is_hidden(module, part):
            kept.append(part)
        module = None if module is None else _child(module, part)
    return ".".join(kept)


def wrapped(root: torch.nn.Module, name: str) -> str:
    """The key under which `root.load_state_dict` takes a name."""
    parts = []
    module: torch.nn.Module | None = root
    for part in name.split("."):
        while module is not None and (
            hidden := next((key for key in module._modules if _is_hidden(module, key)), None)
        ):
            parts += [hidden] * (hidden != "_checkpoint_wrapped_module")  # Its hook adds that.
            module = module._modules[hidden]
        parts.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(parts)


def prefixed_modules(
    root: torch.nn.Module, stop: Callable[[torch.nn.Module], object] | None = None, prefix: str = ""
) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each module, with what its names begin with. It does not enter those that `stop` picks."""
    yield prefix, root
    for key, child in () if stop and stop(root) else root._modules.items():
        if child is not None:
            below = prefix if _is_hidden(root, key) else f"{prefix}{key}."
            yield from prefixed_modules(child, stop, below)

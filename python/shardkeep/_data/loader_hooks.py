"""Finds what the built-in adapters know about their frameworks' data loaders."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from shardkeep._protocols import registry


@functools.cache
def _loaders_of(framework: str) -> object:
    try:
        return importlib.import_module(f"shardkeep._frameworks.{framework}.loaders")
    except ModuleNotFoundError:
        return None


def loader_hooks(name: str) -> list[Callable[..., Any]]:
    """The function `name` in the module `loaders` of each adapter in use that has one."""
    modules = map(_loaders_of, registry.frameworks())
    return [getattr(module, name) for module in modules if hasattr(module, name)]

"""The adapter for Accelerate.

Many programs only import Accelerate, through transformers. So its release matters, and the rest of
the adapter is imported, only once a state has something that it has prepared.
"""

from typing import Any

from shardkeep._frameworks.versions import require
from shardkeep.adapters import DataLoaders, Framework, Handler

_MODULES = {"accelerate.data_loader", "accelerate.optimizer", "accelerate.scheduler"}


def _is_prepared(cls: type) -> bool:
    if _MODULES.isdisjoint(base.__module__ for base in cls.__mro__):
        return False
    require("accelerate")
    return True


class _Loaders(DataLoaders):
    def position_in(self, loader: Any) -> Any:
        if not _is_prepared(type(loader)):
            return None
        from . import loaders

        return loaders.position_in(loader)

    def with_indices(self, loader: Any, sampler: Any, indices: Any) -> Any:
        if not _is_prepared(type(loader)):
            return None
        from . import loaders

        return loaders.with_indices(loader, sampler, indices)


class Accelerate(Framework):
    def handler_for(self, cls: type) -> Handler | None:
        if not _is_prepared(cls):
            return None
        from . import loaders, wrappers

        return wrappers.handler_for(cls) or loaders.handler_for(cls)

    def data_loaders(self) -> DataLoaders:
        return _Loaders()

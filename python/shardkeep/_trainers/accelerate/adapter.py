"""The adapter for Accelerate. It is imported only once the program has imported that."""

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler

from shardkeep._frameworks.versions import require
from shardkeep.adapters import DataLoaders, Framework, Handler

from . import loaders, wrappers
from .position import Position
from .tracking import PREPARED


class Accelerate(Framework):
    def handler_for(self, cls: type) -> Handler | None:
        if issubclass(cls, (AcceleratedOptimizer, AcceleratedScheduler, *PREPARED)):
            require("accelerate")
        if issubclass(cls, AcceleratedOptimizer):
            return wrappers.OptimizerHandler()
        if issubclass(cls, AcceleratedScheduler):
            return wrappers.SchedulerHandler()
        if issubclass(cls, PREPARED):
            return loaders.LoaderHandler()
        return loaders.PositionHandler() if cls is Position else None

    def data_loaders(self) -> DataLoaders:
        return loaders.PreparedLoaders()

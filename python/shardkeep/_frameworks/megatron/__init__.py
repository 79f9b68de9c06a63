"""The adapter for Megatron-Core. It is imported only once the program has imported that."""

from shardkeep.adapters import Framework, Generators, Handler

from . import generators
from .classes import is_a
from .models import ModelHandler
from .optimizers import OptimizerHandler
from .scheduler import SchedulerHandler


class Megatron(Framework):
    def handler_for(self, cls: type) -> Handler | None:
        if is_a(cls, "MegatronModule"):
            return ModelHandler()
        if is_a(cls, "MegatronOptimizer"):
            return OptimizerHandler()
        if is_a(cls, "OptimizerParamScheduler"):
            return SchedulerHandler()
        if is_a(cls, "CudaRNGStatesTracker", "TECudaRNGStatesTracker"):
            return generators.TrackerHandler()
        return None

    def generators(self) -> Generators:
        return generators

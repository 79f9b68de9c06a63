"""The adapter for PaddlePaddle. It is imported only once the program has imported paddle."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import paddle

from shardkeep import adapters

from . import loaders, models, schedulers, slices, stepping, tensors
from .classes import class_names
from .wrapping import WRAPPERS

_STATIC = ("DistModel", "Program", "Variable", "Value")


class _StaticGraphHandler(adapters.Handler):
    def save(self, context: Any, name: str, node: Any, *_: Any) -> NoReturn:
        raise adapters.InvalidError(
            f"{name!r} is a {type(node).__name__} of Paddle's static graph, which is not "
            "supported; train in dynamic mode"
        )

    def load(self, context: Any, name: str, node: Any, *_: Any) -> NoReturn:
        self.save(context, name, node)


class Paddle(adapters.Framework):
    def handler_for(self, cls: type) -> adapters.Handler | adapters.TensorHandler | None:
        if issubclass(cls, paddle.base.framework.EagerParamBase):
            return slices.BareParameterHandler(cls)
        if issubclass(cls, paddle.Tensor):
            return tensors.PaddleTensorHandler(cls)
        if issubclass(cls, paddle.nn.Layer):
            return models.LayerHandler()
        if issubclass(cls, paddle.optimizer.Optimizer) or class_names(cls) & WRAPPERS:
            return models.OptimizerHandler()
        if issubclass(cls, paddle.optimizer.lr.LRScheduler):
            return schedulers.SchedulerHandler()
        return _StaticGraphHandler() if class_names(cls).intersection(_STATIC) else None

    def allocate(self, entry: adapters.StoredEntry) -> Any:
        return tensors.allocate(entry)

    def generators(self) -> adapters.Generators:
        from . import rng  # It imports fleet.

        return rng

    def data_loaders(self) -> adapters.DataLoaders:
        return loaders.PaddleLoaders()

    def job(self) -> adapters.Job | None:
        if (dist := sys.modules.get("paddle.distributed")) is None:
            return None
        return adapters.Job(dist.get_rank(), dist.get_world_size(), dist.is_initialized())

    def owns_group(self, group: Any) -> bool:
        return type(group).__module__.startswith("paddle.")

    def process_group(self, group: Any) -> adapters.ProcessGroup:
        from .group import side_group

        return side_group(group)

    def before_each_step(self, wait: Callable[[], None], is_needed: Callable[[], bool]) -> None:
        stepping.call_before_each_step(wait)

"""The adapter for PaddlePaddle. It is imported only once the program has imported paddle."""

from typing import Any, NoReturn

import paddle

from shardkeep._base.errors import InvalidError
from shardkeep._state.nodes import Handling, Node

from . import models, schedulers, tensors
from .wrapping import WRAPPERS, class_names

_STATIC = ("DistModel", "Program", "Variable", "Value")


def _refuse_static(_walker: Any, name: str, node: Any, _scope: Any) -> NoReturn:
    raise InvalidError(
        f"{name!r} is a {type(node).__name__} of Paddle's static graph, which is not supported; "
        "train in dynamic mode"
    )


def handling_of(kind: type) -> Handling | None:
    """How to save and load objects of `kind`, if it is one of Paddle's."""
    if issubclass(kind, paddle.Tensor):
        return Handling(Node.TENSOR, add=tensors.add_tensors)
    if issubclass(kind, paddle.nn.Layer):
        return Handling(Node.ADAPTED, save=models.save_layer, load=models.load_layer)
    if issubclass(kind, paddle.optimizer.Optimizer) or class_names(kind) & WRAPPERS:
        return Handling(Node.ADAPTED, save=models.save_optimizer, load=models.load_optimizer)
    if issubclass(kind, paddle.optimizer.lr.LRScheduler):
        return Handling(Node.ADAPTED, save=schedulers.save, load=schedulers.load)
    if class_names(kind).intersection(_STATIC):
        return Handling(Node.ADAPTED, save=_refuse_static, load=_refuse_static)
    return None

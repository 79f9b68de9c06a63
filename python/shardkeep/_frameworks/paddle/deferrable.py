"""For overlap=True: which tensors only an optimizer's step changes, and the watch over them."""

import math
import operator
from collections.abc import Collection
from typing import Any

import paddle

from shardkeep._frameworks.deferrable import LEAST_BYTES, DeferrableNames
from shardkeep.adapters import SaveContext

from .layers import Contents
from .meshes import local_of
from .tensors import Pending
from .weights import working_name
from .wrapping import Stack

_version_of = operator.attrgetter("inplace_version")


def _changed_by_forward(contents: Contents) -> set[int]:
    """The ids of its buffers, and of the embeddings that are renormed."""
    embeddings = (layer for layer in contents.layers if isinstance(layer, paddle.nn.Embedding))
    renormed = (layer.weight for layer in embeddings if getattr(layer, "_max_norm", None))
    return {*contents.buffers, *map(id, renormed)}


def _names(models: list[Contents], stacks: list[Stack], described: Collection[str]) -> set[str]:
    found = DeferrableNames()
    stepped = {id(share.parameter) for stack in stacks for share in stack.shares}
    changing = set().union(*map(_changed_by_forward, models))
    for prefix in (stack.name + "/" for stack in stacks):
        found.add_optimizer(name for name in described if name.startswith(prefix))
    for contents in models:
        own: list[str] = []
        is_trainable = False
        for name, tensor, _ in contents.weights:
            if id(tensor) in changing or not hasattr(tensor, "trainable"):
                continue
            names = name, working_name(name)
            own += names
            is_trainable |= not tensor.stop_gradient
            if id(tensor) in stepped:
                found.add_optimizer(names)
        found.add_weights(own, is_trainable)
    return found.names()


def mark_deferrable(context: SaveContext, models: list[Contents], stacks: list[Stack]) -> None:
    """Once their tensors have been added."""
    pending = context.shared(Pending)
    pending.describe()
    wanted = _names(models, stacks, pending.described)
    locals_ = {name: local_of(one) for name, one in pending.described.items() if name in wanted}
    large = {
        name: local
        for name, local in locals_.items()
        if math.prod(local.shape) * local.element_size() > LEAST_BYTES
    }
    if large:
        context.mark_deferrable(list(large), Watch(large))


class Watch:
    """Detects the writes that Paddle counts.

    It keeps the tensors' memory alive, so one that is given other memory, or whose memory is
    released as under sharding stage 3, is still saved as it was.
    """

    def __init__(self, tensors: dict[str, Any]) -> None:
        self._names = list(tensors)
        self._aliases = [tensor.detach() for tensor in tensors.values()]
        self._owners = [paddle.base.core.DenseTensor() for _ in tensors]
        for owner, alias in zip(self._owners, self._aliases, strict=True):
            owner._share_data_with(alias.get_tensor())
        self._versions = list(map(_version_of, self._aliases))

    def __call__(self) -> str | None:
        """The name of one that has been written."""
        are_same = list(map(operator.eq, self._versions, map(_version_of, self._aliases)))
        return None if all(are_same) else self._names[are_same.index(False)]

"""For overlap=True: which tensors only an optimizer's step changes, and the watch over them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from .._wrappers import Part

if TYPE_CHECKING:
    from .._builder import Builder

# A smaller tensor is copied sooner than watched.
_LEAST_BYTES = 16 << 10
_EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
_version_of = operator.attrgetter("_version")


class Steady:
    """Collects names while a state is walked."""

    def __init__(self) -> None:
        self._models: list[
            tuple[list[str], bool]
        ] = []  # Its weights, and whether any is trainable.
        self._stepped: set[str] = set()  # An optimizer's parameters and slots.
        self._restless: set[str] = set()  # Weights that a forward pass changes.
        self._has_optimizer = False

    def add_model(
        self, weights: list[tuple[str, Any]], is_trainable: bool, modules: Iterable[torch.nn.Module]
    ) -> None:
        self._models.append(([name for name, _ in weights], is_trainable))
        for module in modules:
            if isinstance(module, _EMBEDDINGS) and module.max_norm is not None:
                # Where a wrapper has taken its weight away, that may be any of the model's.
                own = [
                    name for name, weight in weights if weight is module._parameters.get("weight")
                ]
                self._restless.update(own or self._models[-1][0])

    def add_optimizer(self, names: Iterable[str]) -> None:
        """Those of its parameters and slots."""
        self._has_optimizer = True
        self._stepped.update(names)

    def names(self) -> set[str]:
        """A model that nothing trains, such as an average of another, is updated by other code."""
        names = set(self._stepped)
        for weights, is_trainable in self._models:
            if not self._stepped.isdisjoint(weights) if self._has_optimizer else is_trainable:
                names.update(weights)
        return names - self._restless


def steady_of(builder: Builder) -> Steady | None:
    """None unless the save is overlapped."""
    if not builder.occasion.overlaps:
        return None
    if Steady not in builder.cache:
        steady = builder.cache[Steady] = Steady()
        builder.at_last.append(lambda: _mark(builder, steady.names()))
    return builder.cache[Steady]  # type: ignore[no-any-return]


def _mark(builder: Builder, wanted: set[str]) -> None:
    names, tensors, locals_ = [], [], []
    for name, node, _ in builder.tensors():
        tensor = node.local if isinstance(node, Part) else node
        local = getattr(tensor, "_local_tensor", tensor)
        if name not in wanted or not isinstance(local, torch.Tensor):
            continue
        if local.nbytes > _LEAST_BYTES and not local.is_inference():  # That counts no writes.
            names.append(name)
            tensors.append(tensor)
            locals_.append(local)
    builder.state.set_steady(names)
    if names:
        builder.watch = Watch(names, tensors, locals_)


class Watch:
    """Tells of the writes that PyTorch counts. It also keeps the tensors' memory alive, so one that
    is given other memory (`p.data = ...`) is still saved as it was."""

    def __init__(self, names: list[str], tensors: list[Any], locals_: list[torch.Tensor]) -> None:
        self._names, self._tensors, self._locals = names, tensors, locals_
        self._storages = [local.untyped_storage() for local in locals_]
        self._marks = self._read()

    def _read(self) -> list[list[int]]:
        return [
            list(map(_version_of, self._tensors)),
            list(map(_version_of, self._locals)),
            list(map(torch.UntypedStorage.data_ptr, self._storages)),
        ]

    def __call__(self) -> str | None:
        """The name of one that has been written."""
        for before, now in zip(self._marks, self._read(), strict=True):
            if before != now:
                return self._names[list(map(operator.eq, before, now)).index(False)]
        return None


@functools.cache
def call_before_each_step(wait: Callable[[], None]) -> None:
    """Of every optimizer of the process, for good: a hook that came and went would have a compiled
    step compiled anew."""
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    eager: Any = torch.compiler.disable(wait)

    def hook(_optimizer: Any, _args: Any, _kwargs: Any) -> None:
        eager()

    register_optimizer_step_pre_hook(hook)

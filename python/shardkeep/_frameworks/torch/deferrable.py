"""For overlap=True: which tensors only an optimizer's step changes, and the watch over them."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from shardkeep._frameworks.deferrable import LEAST_BYTES, DeferrableNames
from shardkeep.adapters import Part, SaveContext

from .flattening import Flattened, is_flattened
from .reuse import derived
from .tensors import is_dtensor_class
from .torchao import values_in

_EMBEDDINGS = (torch.nn.Embedding, torch.nn.EmbeddingBag)
_version_of, _local_of = map(operator.attrgetter, ("_version", "_local_tensor"))


class Deferrable(DeferrableNames):
    """Marks the deferrable tensors once the whole state has been walked."""

    def __init__(self, context: SaveContext) -> None:
        super().__init__()
        context.defer(lambda: _mark(context, self.names()), last=True)

    def add_model(
        self, weights: list[tuple[str, Any]], is_trainable: bool, modules: Iterable[torch.nn.Module]
    ) -> None:
        names = [name for name, _ in weights]
        self.add_weights(names, is_trainable)
        for module in modules:
            if isinstance(module, _EMBEDDINGS) and module.max_norm is not None:
                # Where a wrapper has taken its weight away, that may be any of the model's.
                own = [
                    name for name, weight in weights if weight is module._parameters.get("weight")
                ]
                self.exclude(own or names)


def deferrable_in(context: SaveContext) -> Deferrable | None:
    """The call's collector, or None unless the save is overlapped."""
    return context.shared(Deferrable) if context.options.overlaps else None


def _plain_locals(names: Sequence[str], tensors: Sequence[Any]) -> list[Any]:
    """None for a subclass whose inner tensors are copied in the call."""
    locals_ = list(map(_local_of, tensors) if is_dtensor_class(type(tensors[0])) else tensors)
    if kinds := set(filter(is_flattened, set(map(type, locals_)))):
        pairs = zip(names, locals_, strict=True)
        return [values_in(Flattened(name, x)) if type(x) in kinds else x for name, x in pairs]
    return locals_


def _worth_watching(locals_: Sequence[Any]) -> list[int]:
    """Their positions. A tensor that was made for inference counts no writes."""
    return [
        at
        for at, x in enumerate(locals_)
        if x is not None and x.nbytes > LEAST_BYTES and not x.is_inference()
    ]


def _mark(context: SaveContext, wanted: set[str]) -> None:
    names: list[str] = []
    tensors: list[Any] = []
    locals_: list[Any] = []
    for some, nodes, _ in context.tensors_seen():  # The nodes of each are of one type.
        own = [nodes[0].local] if isinstance(nodes[0], Part) else nodes
        if not isinstance(own[0], torch.Tensor) or wanted.isdisjoint(some):
            continue
        inner = _plain_locals(some, own)
        for at in derived(context, some, _worth_watching, inner):
            if some[at] in wanted:
                names.append(some[at])
                tensors.append(own[at])
                locals_.append(inner[at])
    if names:
        context.mark_deferrable(names, Watch(names, tensors, locals_))


def defer_stepped(context: SaveContext, names: list[str], tensors: list[torch.Tensor]) -> None:
    """For plain tensors that only a step changes, and that `tensors_seen` does not have."""
    if deferrable := deferrable_in(context):
        deferrable.add_optimizer(())
        if large := _worth_watching(tensors):
            names, tensors = [names[at] for at in large], [tensors[at] for at in large]
            context.mark_deferrable(names, Watch(names, tensors, tensors))


class Watch:
    """Detects the writes that PyTorch counts.

    It keeps the tensors' memory alive, so one that gets other memory (`p.data = ...`) is still
    saved as it was.
    """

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


def _calls_closure_first(optimizer: Any) -> bool:
    """Whether the step changes nothing before its closure returns. Another hook might."""
    from torch.optim.optimizer import _global_optimizer_pre_hooks

    hooks = len(_global_optimizer_pre_hooks) + len(optimizer._optimizer_step_pre_hooks)
    return type(optimizer).step.__module__.startswith("torch.optim.") and hooks == 1


@functools.cache
def call_before_each_step(wait: Callable[[], None], is_needed: Callable[[], bool]) -> None:
    """Hooks every optimizer of the process.

    The hook is never removed, since that would have a compiled step compiled again.
    """
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def hook(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
        if not (is_needed() and callable(closure) and _calls_closure_first(optimizer)):
            return wait()

        def then_wait() -> Any:  # It has the forward and backward passes, as under Lightning.
            loss = closure()
            wait()
            return loss

        return args[:1], kwargs | {"closure": then_wait}

    eager: Any = torch.compiler.disable(hook)
    register_optimizer_step_pre_hook(lambda *given: eager(*given))  # noqa: PLW0108

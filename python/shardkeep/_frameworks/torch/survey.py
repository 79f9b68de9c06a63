"""Finds out what a state_dict is made of, where the model's own code has a hand in it."""

import collections
import gc
import inspect
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.parameter import is_lazy

from .storages import Intercepting, Operation, Span, dense_in, span_of
from .wrappers import is_own_code, prefixed_modules, unwrapped

_Module = torch.nn.Module


def state_dict_of(module: torch.nn.Module) -> dict[str, Any]:
    parameters = inspect.signature(module.state_dict).parameters
    takes = "keep_vars" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    return module.state_dict(keep_vars=True) if takes else module.state_dict()


def standard_entries(root: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """The names that PyTorch's own code loads, each with its tensor, or None for extra state."""
    for prefix, module in prefixed_modules(root):
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and key not in module._non_persistent_buffers_set:
                yield prefix + key, tensor
        if type(module).set_extra_state is not _Module.set_extra_state:
            yield prefix + "_extra_state", None


@dataclass
class Survey:
    """Its names have no wrappers' prefixes, except in `keys`."""

    keys: list[str] = field(default_factory=list)
    # The entries that PyTorch's own code does not load. A view is of memory that the model keeps.
    views: set[str] = field(default_factory=set)
    computed: set[str] = field(default_factory=set)
    # The model's tensors that have no entry of their own.
    folded: set[str] = field(default_factory=set)  # Computed entries were made of them.
    left_out: set[str] = field(default_factory=set)
    is_loadable: bool = False  # Whether the model has been seen to take its computed entries.


class _Lineage:
    """For each storage that is allocated under it, the older memory that went into it."""

    def __init__(self) -> None:
        self.sources: dict[int, set[Span]] = {}

    def handle(self, operation: Operation) -> Any:
        spans = list(map(span_of, operation.inputs()))
        read = set().union(*(self.sources.get(span.storage, {span}) for span in spans))
        result = operation.run()
        for tensor in operation.allocated(result):
            self.sources[span_of(tensor).storage] = set(read)
        for tensor in dense_in(operation.targets()):
            self.sources.get(span_of(tensor).storage, set()).update(read)
        return result


class _Memory:
    """A set of bytes."""

    def __init__(self) -> None:
        self._spans: dict[int, set[Span]] = collections.defaultdict(set)

    def add(self, spans: Any) -> None:
        for span in spans:
            self._spans[span.storage].add(span)

    def touches(self, tensor: Any) -> bool:
        own = map(span_of, dense_in(tensor))
        return any(span.overlaps(other) for span in own for other in self._spans[span.storage])

    def covers(self, tensor: Any) -> bool:
        def covers(wanted: Span) -> bool:
            reached = wanted.start
            for span in sorted(self._spans[wanted.storage]):
                reached = max(reached, span.end) if span.start <= reached else reached
            return reached >= wanted.end

        spans = list(map(span_of, dense_in(tensor)))
        return bool(spans) and all(map(covers, spans))


def _survey(root: torch.nn.Module) -> Survey:
    lineage = _Lineage()
    with Intercepting(lineage.handle):
        state_dict = state_dict_of(root)
    standard = dict(standard_entries(root))  # Afterwards, as FSDP2 puts its parameters back.
    survey, own = Survey(list(state_dict)), set(map(id, standard.values())) - {id(None)}
    names = [unwrapped(root, key) for key in state_dict]
    given = set(map(id, state_dict.values()))
    traces = [
        (id(node) in own, [(span_of(x), StorageWeakRef(x.untyped_storage())) for x in dense])
        for node in state_dict.values()
        for dense in [dense_in(node) if isinstance(node, torch.Tensor) else ()]
    ]
    del state_dict
    gc.collect(0)
    viewed, read = _Memory(), _Memory()
    for name, (is_own, parts) in zip(names, traces, strict=True):
        is_new = any(ref.expired() or span.storage in lineage.sources for span, ref in parts)
        if is_own or (parts and not is_new):
            viewed.add(span for span, _ in parts)
            survey.views.add(name)
        else:
            read.add(x for span, _ in parts for x in lineage.sources.get(span.storage, ()))
            survey.computed.add(name)
    given.update(id(standard[name]) for name in survey.computed & standard.keys())
    for name, tensor in standard.items():
        if tensor is not None and id(tensor) not in given and not viewed.covers(tensor):
            (survey.folded if read.touches(tensor) else survey.left_out).add(name)
    survey.views -= standard.keys()
    survey.computed -= standard.keys()
    return survey


def _shapes_state_dict(kind: type[torch.nn.Module]) -> bool:
    has_getter = kind.get_extra_state is not _Module.get_extra_state
    return any(map(is_own_code, (kind.state_dict, kind._save_to_state_dict))) or (
        has_getter and kind.set_extra_state is _Module.set_extra_state
    )


def _has_own_code(modules: list[torch.nn.Module]) -> bool:
    return (
        any(map(_shapes_state_dict, set(map(type, modules))))
        or any("state_dict" in vars(module) for module in modules)
        or any(is_own_code(x) for m in modules for x in m._state_dict_hooks.values())
    )


_known: "weakref.WeakKeyDictionary[Any, tuple[Any, Survey]]" = weakref.WeakKeyDictionary()


def survey_of(modules: list[torch.nn.Module], *, anew: bool = False) -> Survey | None:
    """For the first of `modules`, which has the others. None if only PyTorch's code is at work.

    Call it before `state_dict`, so that the entries which that computes do not exist twice.
    """
    if not _has_own_code(modules):
        return None
    parameters = [x for module in modules for x in module._parameters.values() if x is not None]
    mark = [is_lazy(x) or x.is_meta for x in parameters]
    if anew or _known.get(modules[0], [None])[0] != mark:
        _known[modules[0]] = mark, _survey(modules[0])
    return _known[modules[0]][1]

"""Adds tensors as the last save did, if PyTorch's own guards show that they lie as they did."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from shardkeep.adapters import Context, SaveContext, Scope

from .devices import RUNTIMES, reach

T = TypeVar("T")
PLAIN = {torch.Tensor, torch.nn.Parameter}
_FEWEST = 8  # Fewer are described as quickly as they are checked.
_address, _device = torch.Tensor.data_ptr, operator.attrgetter("device")


class _Run:
    """What is known of tensors that were added together. It keeps none of them alive."""

    def __init__(self, facts: Any, tensors: Sequence[torch.Tensor], entries: object) -> None:
        self.entries = entries
        self.device = tensors[0].device
        self.derived: dict[Any, Any] = {}
        self._facts = facts
        self._addresses = list(map(_address, tensors))
        # An empty tensor's id stands for its address.
        self._empty = [(at, id(tensor)) for at, tensor in enumerate(tensors) if not tensor.numel()]
        firsts: dict[int, int] = {}
        places = [firsts.setdefault(id(tensor), at) for at, tensor in enumerate(tensors)]
        self._ties = [(at, first) for at, first in enumerate(places) if at != first]
        # They check class, device, dtype, shape, strides, and lazy negation and conjugation.
        self._guards = torch._C._dynamo.guards.TensorGuards(
            *self._distinct(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None
        )

    def _distinct(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The guards take no tensor twice."""
        distinct = list(tensors)
        for at, _ in reversed(self._ties):
            del distinct[at]
        return distinct

    def fits(self, facts: Any, tensors: Sequence[torch.Tensor]) -> bool:
        return (
            facts == self._facts
            and all(tensors[at] is tensors[first] for at, first in self._ties)
            and self._guards.check(*self._distinct(tensors))
            and list(map(_address, tensors)) == self._addresses
            and all(id(tensors[at]) == known for at, known in self._empty)
        )


def _are_reached_in_place(tensors: Sequence[torch.Tensor]) -> bool:
    if not PLAIN.issuperset(map(type, tensors)):
        return False
    device, *others = set(map(_device, tensors))
    is_lazy = any(map(torch.Tensor.is_conj, tensors)) or any(map(torch.Tensor.is_neg, tensors))
    return not others and not is_lazy and (device.type == "cpu" or device.type in RUNTIMES)


def add_reusing(
    context: Context,
    names: Sequence[str],
    scope: Scope,
    tensors: Sequence[torch.Tensor],
    sharding: object,
    add: Callable[[], None],
) -> None:
    """`add` adds them afresh. `sharding` is equal whenever they are parts of the same wholes."""
    if not context.options.remembers or len(names) < _FEWEST:
        add()
        return
    saver, key = cast("SaveContext", context), (_Run, names[0])
    facts = list(names), scope, sharding
    run = saver.recall(key)
    if run is not None and run.fits(facts, tensors):
        saver.replay(run.entries)
        if run.device.type != "cpu":
            reach(context, run.device, tensors)
    else:
        entries = saver.record(add)
        run = _Run(facts, tensors, entries) if _are_reached_in_place(tensors) else None
    saver.remember(key, run)
    context.shared(_runs)[names[0]] = run


def _runs(_context: Context) -> dict[str, _Run | None]:
    """Those of this save, by their first name."""
    return {}


def derived(
    context: Context,
    names: Sequence[str],
    work: Callable[[Sequence[Any]], T],
    tensors: Sequence[Any],
) -> T:
    """`work(tensors)`, which must follow from their layouts. They were added together."""
    run = context.shared(_runs).get(names[0])
    if run is None:
        return work(tensors)
    if work not in run.derived:
        run.derived[work] = work(tensors)
    return cast("T", run.derived[work])

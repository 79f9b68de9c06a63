"""Optimizers, by structured name and with PyTorch's names for the slots."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import paddle

from shardkeep._base.errors import InvalidError, logger
from shardkeep._base.names import escape
from shardkeep._core import Kind, Scope
from shardkeep._frameworks.optimizer_dicts import GROUP, POWERS, check_model, origin_of
from shardkeep._state.arrays import numpy_dtype

from . import counts, schedulers, tensors
from .counts import STEP
from .naming import Named, Naming
from .optimizer_state import Shelf, Slots, is_number
from .settings import Settings, algorithm_of
from .weights import Trained

if TYPE_CHECKING:
    from shardkeep._state.builder import Builder
    from shardkeep._state.load_walk import Loader
    from shardkeep._state.save_walk import Saver

    from .layers import Weight
    from .wrapping import Share, Stack

_STATIC_NAMES = "@static_names"  # Marks the state of a file that does not tell the others.
_MASTER = "master_weight"  # There, a slot.


def _add_slot(builder: Builder, name: str, slot: str, tensor: Any, named: Named) -> None:
    share = named.share
    scope = Scope.PER_RANK if named.scope is Scope.PER_RANK else Scope.SHARED
    if is_number(slot, tensor, share):
        tensors.add_as_number(builder, name, tensor, scope)
    elif share.part is None or tensor.shape == share.stepped.shape:
        tensors.add(builder, name, tensor, scope, share.part)
    else:
        raise InvalidError(
            f"{name!r} is not shaped like its sharded parameter, which is not supported"
        )


def _foresee_slots(
    builder: Builder, prefix: str, share: Share, inner: Any, has_master: bool
) -> None:
    """A guess, as tensors like the parameter. A master and its slots are twice as wide as that."""
    slots = 2 if hasattr(inner, "_beta2") else int(not isinstance(inner, paddle.optimizer.SGD))
    for number in range((2 * (slots + 1) if has_master else slots) * (share.stepped is not None)):
        tensors.add(builder, f"{prefix}/@slot{number}", share.stepped, Scope.SHARED, share.part)
        builder.state.foresee_last()


def save(saver: Saver, stack: Stack, weights: list[Weight], scope: Scope) -> list[Trained]:
    builder, inner = saver.builder, stack.inner
    naming, shelf, settings = Naming(builder, stack, weights), Shelf(stack), Settings(inner)
    saver.container(stack.name, f"optimizer:{algorithm_of(inner)}:{naming.model}", scope)
    steps = builder.cache[id(stack)] = np.zeros(len(stack.shares), np.float32)
    first_step = steps.ctypes.data
    groups: dict[Any, tuple[Share, list[str]]] = {}
    trained = []
    for number, named in enumerate(naming.parameters):
        share, prefix = named.share, naming.prefix_of(named)
        named.scope = max(named.scope, scope)
        groups.setdefault(settings.key_of(share), (share, []))[1].append(f"{prefix}/{GROUP}")
        live = shelf.live(share)
        has_master = live.master is not None or (share.may_have_master and share.is_trained)
        trained.append(Trained(share, has_master, live.master))
        if builder.occasion.foresees and not live.accumulators and share.is_trained:
            _foresee_slots(builder, prefix, share, inner, has_master)
        powers = []
        for key, tensor in live.accumulators.items():
            slot = shelf.slot_of(key)
            _add_slot(builder, f"{prefix}/{escape(slot, prefix)}", slot, tensor, named)
            if slot in POWERS:
                powers.append((tensor, settings.beta(share, slot)))
        if powers:
            steps[number] = counts.count_of(inner, share.parameter, powers, builder.occasion.step)
            address = first_step + number * steps.itemsize
            tensors.add_number(builder, f"{prefix}/{STEP}", "float32", address, named.scope)
    for share, names in groups.values():
        saver.value(names, settings.of(share), scope)
    schedulers.save_inside(saver, stack.name, inner, scope)
    return trained


class Restorer:
    """Has the optimizer's own code make the slots that it lacks, so a fresh one needs no step."""

    def __init__(self, loader: Loader, stack: Stack, scope: Scope) -> None:
        self._loader = loader
        self._stored = loader.stored
        self._stack = stack
        self._scope = scope
        self._shelf = Shelf(stack)
        self._settings = Settings(stack.inner)
        self._groups: list[tuple[Share, str]] = []
        self._works: list[Callable[[], object]] = []

    def request(self, weights: list[Weight]) -> list[Trained]:
        loader, stack = self._loader, self._stack
        stack.settle()
        is_static = self._stored.has(f"{stack.name}/{_STATIC_NAMES}")
        naming = Naming(loader.builder, stack, weights, by_static_names=is_static)
        saved_model = origin_of(self._stored, stack.name, stack.inner, algorithm_of(stack.inner))
        check_model(loader, stack.name, saved_model, naming.model)
        if is_static:
            places = [[f"{stack.name}/{escape(s.parameter.name, '')}"] for s in stack.shares]
        else:
            places = list(naming.stored_prefixes(self._stored, saved_model))
        trained = list(map(self._request, naming.parameters, places))
        for part in self._stored.children(stack.name):
            if part == _STATIC_NAMES or part.startswith("@group"):
                loader.ask_value(f"{stack.name}/{part}", self._scope)
        if fix := schedulers.load_inside(loader, stack.name, stack.inner, self._scope):
            self._works.append(fix)
        return trained

    def _is_owed(self, named: Named) -> bool:
        """Paddle's files say nothing of a parameter that has had no gradient, or has no slots."""
        stored, stack = self._stored, self._stack
        if not named.share.is_trained:
            return False
        if stored.format != "paddle" or not any(map(stored.has, named.names)):
            return True
        if isinstance(stack.inner, paddle.optimizer.SGD):
            return False
        if stored.has(stack.name):
            logger.warning(
                "%r has no state for %r, which starts afresh", stack.name, named.names[0]
            )
        return not stored.has(stack.name)

    def _starts_afresh(self, named: Named) -> bool:
        """Whether it had no state yet when Paddle saved it and its optimizer."""
        return self._stored.has(self._stack.name) and any(map(self._stored.has, named.names))

    def _request(self, named: Named, prefixes: list[str]) -> Trained:
        share, first, shelf = named.share, prefixes[0], self._shelf
        named.scope = max(named.scope, self._scope)
        parts = set(self._stored.children(first))
        for prefix in prefixes:
            if self._stored.has(f"{prefix}/{GROUP}") or self._is_owed(named):
                self._loader.ask_value(f"{prefix}/{GROUP}", self._scope)
        self._groups.append((share, f"{first}/{GROUP}"))
        has_slots = bool(parts - {GROUP, _MASTER})
        live = shelf.live(share)
        has_master = live.master is not None or (
            share.may_have_master and (share.is_trained or has_slots)
        )
        if share.stepped is None:
            return Trained(share, has_master, None)
        slots = Slots(live.master, live.accumulators)
        if (has_master and live.master is None) or (has_slots and not live.accumulators):
            fresh = shelf.fresh(share)
            slots.master = fresh.master if live.master is None else live.master
            slots.accumulators = live.accumulators or (fresh.accumulators if has_slots else {})
            if parts or any(map(self._stored.has, named.names)):
                self._works.append(lambda: shelf.put(share, slots))
        if has_slots:
            for prefix in prefixes:  # The core checks that the others equal the first.
                self._request_slots(named, prefix, slots)
        elif parts or (self._stored.format == "paddle" and self._starts_afresh(named)):
            self._works.append(lambda: shelf.reset(share))
        if _MASTER in parts and slots.master is not None:
            _add_slot(self._loader.builder, f"{first}/{_MASTER}", _MASTER, slots.master, named)
            return Trained(share, has_master, None)
        return Trained(share, has_master, slots.master)

    def _request_slots(self, named: Named, prefix: str, slots: Slots) -> None:
        share, inner = named.share, self._stack.inner
        by_slot = {self._shelf.slot_of(key): tensor for key, tensor in slots.accumulators.items()}
        counts_steps = not by_slot.keys().isdisjoint(POWERS)
        count = self._request_count(f"{prefix}/{STEP}", named.scope) if counts_steps else None
        derived = []
        for slot, tensor in by_slot.items():
            name = f"{prefix}/{escape(slot, prefix)}"
            if slot in POWERS and count is not None and not self._stored.has(name):
                derived.append((tensor, self._settings.beta(share, slot)))
            else:
                _add_slot(self._loader.builder, name, slot, tensor, named)

        def finish() -> None:
            if count is None or (number := self._loader.or_else(count, None)) is None:
                return
            counts.note_loaded(inner, share.parameter, int(number), self._stored.step)
            for tensor, beta in derived:
                counts.set_power(tensor, beta, int(number))

        self._works.append(finish)

    def _request_count(self, name: str, scope: Scope) -> Callable[[], Any] | None:
        found = self._stored.find(name)
        if found is None:
            return None
        if found.kind is not Kind.TENSOR:
            return self._loader.adopt(name, scope)
        filled = self._loader.fill(found, np.zeros(found.shape, numpy_dtype(found.dtype)), scope)
        return lambda: filled().item()

    def finish(self) -> None:
        loader = self._loader
        for work in self._works:
            work()
        self._shelf.finish()
        # One parameter of each kind is enough.
        kinds = {
            (self._settings.key_of(share), loader.texts[name]): (share, name)
            for share, name in self._groups
            if name in loader.texts
        }
        stored = [(share, loader.value(name)) for share, name in kinds.values()]
        if (differing := self._settings.restore(stored)) and loader.builder.ranks.rank == 0:
            logger.warning(
                "%r keeps its own %s, though the checkpoint has others",
                self._stack.name,
                ", ".join(differing),
            )

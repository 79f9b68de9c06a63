"""Loads an optimizer, by structured name and with PyTorch's names for its state."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from shardkeep._frameworks.common import logger
from shardkeep._frameworks.optimizer_dicts import GROUP, POWERS, check_model, origin_of
from shardkeep.adapters import (
    Kind,
    LoadContext,
    Scope,
    escape,
    or_else,
)

from . import counts, schedulers
from .counts import STEP
from .naming import Named, Naming
from .optimizer_state import Held, StateAccess, add_state
from .settings import Settings, algorithm_of
from .tensors import Weight
from .weights import Trained
from .wrapping import Share, Stack

_STATIC_NAMES = "@static_names"  # Marks a file that has no structured names.
_MASTER = "master_weight"  # In such a file, the master is a part of the state.


class Restorer:
    """Has the optimizer's own code make the state that it lacks, so a fresh one needs no step."""

    def __init__(self, context: LoadContext, stack: Stack, scope: Scope) -> None:
        self._context = context
        self._stored = context.stored
        self._stack = stack
        self._scope = scope
        self._access = StateAccess(stack)
        self._settings = Settings(stack.inner)
        self._groups: list[tuple[Share, str]] = []
        self._works: list[Callable[[], object]] = []

    def request(self, weights: list[Weight]) -> list[Trained]:
        context, stack = self._context, self._stack
        stack.await_gathers()
        is_static = self._stored.has(f"{stack.name}/{_STATIC_NAMES}")
        naming = Naming(context, stack, weights, by_static_names=is_static)
        saved_model = origin_of(self._stored, stack.name, stack.inner, algorithm_of(stack.inner))
        check_model(context, stack.name, saved_model, naming.model)
        if is_static:
            places = [[f"{stack.name}/{escape(s.parameter.name, '')}"] for s in stack.shares]
        else:
            places = list(naming.stored_prefixes(self._stored, saved_model))
        trained = list(map(self._request, naming.parameters, places))
        # Under split_param an optimizer must not list frozen parameters, while others may.
        for prefix in sorted(naming.prefixes_of_frozen(weights).difference(*places)):
            if list(self._stored.children(prefix)) == [GROUP]:
                context.request_value(f"{prefix}/{GROUP}", self._scope)
        for part in self._stored.children(stack.name):
            if part == _STATIC_NAMES or part.startswith("@group"):
                context.request_value(f"{stack.name}/{part}", self._scope)
        if fix := schedulers.load_inside(context, stack.name, stack.inner, self._scope):
            self._works.append(fix)
        return trained

    def _is_owed(self, named: Named) -> bool:
        """Whether it must be stored. Paddle's files omit a parameter that has no state yet."""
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
        share, first, access = named.share, prefixes[0], self._access
        named.scope = max(named.scope, self._scope)
        parts = set(self._stored.children(first))
        for prefix in prefixes:
            if self._stored.has(f"{prefix}/{GROUP}") or self._is_owed(named):
                self._context.request_value(f"{prefix}/{GROUP}", self._scope)
        self._groups.append((share, f"{first}/{GROUP}"))
        has_state = bool(parts - {GROUP, _MASTER})
        live = access.live(share)
        is_expected = self._stack.expects_master(share) or (share.may_have_master and has_state)
        if has_master := live.master is not None or is_expected:
            self._works.append(lambda: self._stack.with_masters.add(share.parameter.name))
        if share.stepped is None:
            return Trained(share, has_master, None)
        held = Held(live.master, live.accumulators)
        if (has_master and live.master is None) or (has_state and not live.accumulators):
            fresh = access.fresh(share)
            held.master = fresh.master if live.master is None else live.master
            held.accumulators = live.accumulators or (fresh.accumulators if has_state else {})
            if parts or any(map(self._stored.has, named.names)):
                self._works.append(lambda: access.put(share, held))
        if has_state:
            for prefix in prefixes:  # The core checks that the others equal the first.
                self._request_state(named, prefix, held)
        elif parts or (self._stored.format == "paddle" and self._starts_afresh(named)):
            self._works.append(lambda: access.reset(share))
        if _MASTER in parts and held.master is not None:
            add_state(self._context, f"{first}/{_MASTER}", _MASTER, held.master, named)
            return Trained(share, has_master, None)
        return Trained(share, has_master, held.master)

    def _request_state(self, named: Named, prefix: str, held: Held) -> None:
        share, inner = named.share, self._stack.inner
        by_key = {self._access.name_of(key): tensor for key, tensor in held.accumulators.items()}
        counts_steps = not by_key.keys().isdisjoint(POWERS)
        count = self._request_count(f"{prefix}/{STEP}", named.scope) if counts_steps else None
        derived = []
        for kind, tensor in by_key.items():
            name = f"{prefix}/{escape(kind, prefix)}"
            if kind in POWERS and count is not None and not self._stored.has(name):
                derived.append((tensor, self._settings.beta(share, kind)))
            else:
                add_state(self._context, name, kind, tensor, named)

        def finish() -> None:
            if count is None or (number := or_else(count, None)) is None:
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
            return self._context.build(name, scope)
        filled = self._context.fill(name, np.zeros(found.shape, found.dtype), scope)
        return lambda: filled().item()

    def finish(self) -> None:
        context = self._context
        for work in self._works:
            work()
        self._access.finish()
        # Parameters with equal live and stored settings are compared only once.
        kinds = {
            (self._settings.key_of(share), text): (share, name)
            for share, name in self._groups
            if (text := context.loaded_text(name)) is not None
        }
        stored = [
            (share, context.loaded_value(name, exact=False)) for share, name in kinds.values()
        ]
        if (differing := self._settings.restore(stored)) and context.group.rank == 0:
            logger.warning(
                "%r keeps its own %s, though the checkpoint has others",
                self._stack.name,
                ", ".join(differing),
            )

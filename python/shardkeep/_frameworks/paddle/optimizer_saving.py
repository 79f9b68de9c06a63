"""Saves an optimizer: first its tensors, which a later save may replay, and then its values."""

import collections
import ctypes
from typing import Any, NamedTuple

import numpy as np
import paddle

from shardkeep._frameworks.optimizer_dicts import GROUP, POWERS
from shardkeep.adapters import SaveContext, Scope, escape

from . import counts, schedulers, tensors
from .meshes import local_of
from .naming import Naming
from .optimizer_state import StateAccess, add_state
from .settings import Settings, algorithm_of
from .tensors import Weight
from .weights import Trained
from .wrapping import Share, Stack


class _Count(NamedTuple):
    """Where a parameter's step count comes from."""

    name: str
    number: int  # Of its share.
    owner: str  # The static name that its accumulators are under.
    memories: list[ctypes.c_float | None]  # Of its powers. A replay finds them in the same place.


# What parameters must share to be counted together: the scope, and the optimizer's key and the
# catalog's name for each of their powers.
_Alike = tuple[Scope, tuple[tuple[str, str], ...]]


class Outline(NamedTuple):
    """What an optimizer's values need to know about its tensors."""

    model: str
    groups: list[str]  # For each share, the name of its settings.
    counts: dict[_Alike, list[_Count]]


class Saver:
    def __init__(self, context: SaveContext, stack: Stack, scope: Scope) -> None:
        self.stack = stack
        self._context, self._scope = context, scope
        self._access = StateAccess(stack)

    def survey(self) -> tuple[list[Any], Any]:
        """The tensors that it holds, and all else that `add_tensors` goes by."""
        stack, inner = self.stack, self.stack.inner
        tables = [inner._master_weights, *inner._accumulators.values()]
        held = [tensor for table in tables for tensor in table.values()]
        held += [share.own_values for share in stack.shares if share.view and share.part]
        shares = [
            (
                id(share.parameter),
                share.parameter.name,
                share.stepped is not None and share.stepped.name,
                share.may_have_master,
                share.is_trained,
                share.view is None,
                share.part and share.part.key(),
            )
            for share in stack.shares
        ]
        masters = [master.name for master in tables[0].values()], set(stack.with_masters)
        keys = inner._name, list(inner._accumulators), list(map(list, tables))
        return held, (stack.name, self._scope, shares, masters, keys)

    def add_tensors(self, weights: list[Weight]) -> tuple[list[Trained], Outline]:
        context, stack, access = self._context, self.stack, self._access
        naming = Naming(context, stack, weights)
        trained, outline = [], Outline(naming.model, [], collections.defaultdict(list))
        for number, named in enumerate(naming.parameters):
            share, prefix = named.share, naming.prefix_of(named)
            named.scope = max(named.scope, self._scope)
            outline.groups.append(f"{prefix}/{GROUP}")
            live = access.live(share)
            has_master = live.master is not None or stack.expects_master(share)
            if has_master:
                stack.with_masters.add(share.parameter.name)
            trained.append(Trained(share, has_master, live.master))
            if context.options.dry_run and not live.accumulators and share.is_trained:
                self._preallocate(prefix, share, has_master)
            kinds = {key: access.name_of(key) for key in live.accumulators}
            for key, kind in kinds.items():
                name = f"{prefix}/{escape(kind, prefix)}"
                add_state(context, name, kind, live.accumulators[key], named)
            if powers := tuple(pair for pair in kinds.items() if pair[1] in POWERS):
                owner = (share.stepped if live.master is None else live.master).name
                memories = [counts.number_in(live.accumulators[key]) for key, _ in powers]
                count = _Count(f"{prefix}/{counts.STEP}", number, owner, memories)
                outline.counts[named.scope, powers].append(count)
        return trained, outline

    def _preallocate(self, prefix: str, share: Share, has_master: bool) -> None:
        """Guesses the state as tensors like the parameter. With a master, each is twice as wide."""
        inner = self.stack.inner
        count = 2 if hasattr(inner, "_beta2") else int(not isinstance(inner, paddle.optimizer.SGD))
        like = share.stepped if share.part is None else share.part.with_local(share.stepped)
        for number in range(
            (2 * (count + 1) if has_master else count) * (share.stepped is not None)
        ):
            self._context.preallocate(f"{prefix}/@expected{number}", like, Scope.SHARED)

    def add_values(self, outline: Outline) -> None:
        context, stack, inner = self._context, self.stack, self.stack.inner
        settings = Settings(inner)
        context.container(
            stack.name, f"optimizer:{algorithm_of(inner)}:{outline.model}", self._scope
        )
        for alike, own in outline.counts.items():
            self._add_counts(own, alike, settings)
        groups: dict[Any, tuple[Share, list[str]]] = {}
        for share, name in zip(stack.shares, outline.groups, strict=True):
            groups.setdefault(settings.key_of(share), (share, []))[1].append(name)
        for share, names in groups.values():
            context.value(names, settings.of(share), self._scope)
        schedulers.save_inside(context, stack.name, inner, self._scope)

    def _add_counts(self, wanted: list[_Count], alike: _Alike, settings: Settings) -> None:
        (scope, powers), inner = alike, self.stack.inner
        names, numbers, owners, memories = zip(*wanted, strict=True)
        shares = [self.stack.shares[number] for number in numbers]
        columns = []
        for (key, kind), own in zip(powers, zip(*memories, strict=True), strict=True):
            table = inner._accumulators[key]
            values = [
                local_of(table[owner]).item() if memory is None else memory.value
                for owner, memory in zip(owners, own, strict=True)
            ]
            columns.append(zip(values, settings.betas(shares, kind), strict=True))
        static_names = [share.parameter.name for share in shares]
        found = zip(static_names, zip(*columns, strict=True), strict=True)
        steps = counts.counts_of(inner, found, self._context.options.step)
        tensors.add_numbers(self._context, list(names), np.array(steps, np.float32), scope)

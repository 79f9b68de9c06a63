"""The state of the global random number generators."""

import hashlib
import random
import struct
from functools import partial
from typing import Any

import numpy as np

from shardkeep._base.errors import InvalidError, logger
from shardkeep._core import Scope
from shardkeep._protocols import registry
from shardkeep._protocols.contexts import Finish, LoadContext, Mode, SaveContext
from shardkeep._protocols.framework import Generators
from shardkeep._protocols.handlers import Handler

from .generators import listed


def derived_seed(saved: str, size: int, rank: int) -> int:
    digest = hashlib.sha256(f"{size} {saved}".encode()).digest()
    # Some generators use only the low 32 bits of a seed, so the ranks count up in those.
    return int.from_bytes(digest[:7], "little") + rank


class RNG:
    """Stands in a state for the global random number generators.

    It covers Python's, numpy's, and those of each framework that the program has imported.

    With as many ranks as saved it, each rank gets its own state back exactly. With another number,
    or under another layout of Megatron's, each gets a new one that is derived from the
    checkpoint: distinct, and the same every time.

    Examples:
        >>> sk.save("random", {"rng": sk.RNG()})
        >>> drawn = np.random.rand()
        >>> _ = sk.load("random", {"rng": sk.RNG()})
        >>> np.random.rand() == drawn
        True
    """

    def _restore(self, state: dict[str, Any]) -> None:
        restore(state)

    def _derive(self, name: str, saved: str, saved_size: int, rank: int, size: int) -> None:
        """Seeds the generators from `saved`, the encoded state of the lowest rank that saved."""
        seed = derived_seed(saved, size, rank)
        random.seed(f"python {seed}")
        np.random.seed([seed & 0xFFFFFFFF, seed >> 32, size])  # noqa: NPY002
        for generators in _generators():
            generators.seed(seed)
        logger.warning(
            "rank %d of %d gets a new random state, derived from %r, which was saved by a job "
            "of %d%s",
            rank,
            size,
            name,
            saved_size,
            " under another layout" * (saved_size == size),
        )


class _RngHandler(Handler):
    needs_object = False

    def save(self, context: SaveContext, name: str, node: RNG, scope: Scope) -> None:
        if not context.options.dry_run:
            context.value([name], capture(context.group.rank), Scope.BUFFER)

    def load(self, context: LoadContext, name: str, node: RNG, scope: Scope, mode: Mode) -> Finish:
        context.request_value(name, Scope.BUFFER)
        group, saved_size = context.group, context.stored.world_size

        def finish() -> None:
            state = context.loaded_value(name, exact=False)
            is_own = (state["rank"], saved_size) == (group.rank, group.size)
            if is_own and _can_restore(state):
                work = partial(node._restore, state)
            else:
                text = context.loaded_text(name) or ""
                if is_own:  # All ranks must derive their seeds from one state.
                    text = repr(next(context.stored.values_by_rank(name, [0])))
                work = partial(node._derive, name, text, saved_size, group.rank, group.size)
            context.after_finishing(work)  # Loading a later object may draw random numbers.

        return finish


registry.register_handler(RNG, _RngHandler())


def _generators() -> list[Generators]:
    found = (framework.generators() for framework in registry.frameworks().values())
    return [generators for generators in found if generators is not None]


def _can_restore(state: dict[str, Any]) -> bool:
    checks = (getattr(generators, "can_restore", None) for generators in _generators())
    return all(check(state) for check in checks if check is not None)


def capture(rank: int) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    legacy: Any = np.random.get_state(legacy=False)  # noqa: NPY002
    if legacy["bit_generator"] == "MT19937":  # As a list, its key would take longer than the rest.
        legacy["state"]["key"] = legacy["state"]["key"].astype("<u4").tobytes()
    python = [version, struct.pack(f"<{len(words)}I", *words), gauss]
    state = {"rank": rank, "python": python, "numpy": listed(legacy)}
    for generators in _generators():
        own = generators.capture()
        if taken := own.keys() & state.keys():
            raise InvalidError(f"two adapters keep a random state under the key {min(taken)!r}")
        state |= own
    return state


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), gauss))
    legacy = state["numpy"]
    if isinstance(key := legacy["state"].get("key"), bytes):
        legacy = legacy | {"state": legacy["state"] | {"key": np.frombuffer(key, "<u4")}}
    np.random.set_state(legacy)  # noqa: NPY002
    for generators in _generators():
        generators.restore(state)

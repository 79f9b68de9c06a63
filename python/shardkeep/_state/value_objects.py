"""Loads the objects that have a ValueHandler, such as generators and configs, on any ranks."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from shardkeep import _core
from shardkeep._base.errors import InvalidError, logger
from shardkeep._core import Kind
from shardkeep._protocols.contexts import Finish, LoadContext
from shardkeep._protocols.handlers import GeneratorHandler, ValueHandler

from . import rng, values
from .classes import Classes, name_in
from .nodes import Node, dispatch
from .stored import StoredTree

_GENERATOR, _OBJECT = "generator|", "object|"


def type_of(node: Any) -> str:
    """The type of its entry in the catalog."""
    kind = type(node)
    family = _GENERATOR if isinstance(dispatch[kind].handler, GeneratorHandler) else _OBJECT
    return f"{family}{kind.__module__}:{kind.__qualname__}:"


def is_value_object(found: _core.Found | None) -> bool:
    return bool(found and found.kind is Kind.VALUE and found.type.startswith((_GENERATOR, _OBJECT)))


class ValueObjects:
    """Those of one load. `decode` turns a name and a stored text into a state."""

    def __init__(
        self,
        context: LoadContext,
        stored: StoredTree,
        classes: Classes,
        decode: Callable[[str, str], Any],
    ) -> None:
        self._context, self._stored, self._classes, self._decode = context, stored, classes, decode
        self._is_resized = stored.world_size != context.group.size
        self._filled: dict[int, str] = {}  # What each object is filled with, by its id.
        # By name: a generator that may need a new seed, its digest before the load, and its texts.
        self._generators: dict[str, tuple[Any, int, list[str]]] = {}
        is_compared = self._is_resized and context.group.size > 1 and stored.format == "shardkeep"
        self._compared = sorted(stored.names_of_type(_GENERATOR)) if is_compared else []

    def _texts(self, found: _core.Found) -> list[str]:
        """This rank's, or on other ranks each that was saved."""
        if not (found.by_rank and self._is_resized):
            return [self._stored.text_of(found)]
        texts = self._stored.texts_by_rank(found.name, range(self._stored.world_size))
        return list(dict.fromkeys(texts))

    def _recorded_class(self, found: _core.Found) -> type:
        record = found.type.partition("|")[2]
        package = record.partition(":")[0].partition(".")[0]

        def suits(cls: type) -> bool:  # Both numpy and others have a Generator.
            return cls.__module__.partition(".")[0] == package and dispatch[cls].node is Node.VALUE

        kind = self._classes.named(record, suits)
        if kind is None:
            raise InvalidError(
                f"{found.name!r} was saved from a {name_in(record)}, which the program has not "
                "imported; import it before the load"
            )
        return kind

    def request(self, found: _core.Found, node: Any) -> Finish:
        """The result fills `node`, or builds a new object for None."""
        name, texts = found.name, self._texts(found)
        kind = self._recorded_class(found) if node is None else type(node)
        handler: ValueHandler = dispatch[kind].handler
        states = [self._decode(name, text) for text in texts]
        is_generator = isinstance(handler, GeneratorHandler)
        try:
            state = states[0] if is_generator or len(states) == 1 else handler.merge(node, states)
            if node is None and type(handler.build(state)) is not kind:
                raise TypeError("a load cannot build one anew; put one there to be filled")
            for lacking in () if node is None else handler.check(node, state):
                self._context.request_value(f"{name}/{lacking}", _core.Scope.SHARED)
        except Exception as error:
            raise InvalidError(
                f"{name!r} is a {kind.__name__}, and cannot take what is stored there: {error}"
            ) from error
        # An object that the state has under two names takes only the first's value.
        is_free = node is not None and self._filled.setdefault(id(node), texts[0]) == texts[0]
        if is_generator and is_free and self._is_resized:
            before = values.encode(name, handler.capture(node)).encode()
            digest = int.from_bytes(hashlib.sha256(before).digest()[:8], "little") | 1
            self._generators[name] = node, digest, texts

        def finish() -> Any:
            if is_free:
                handler.restore(node, state)
            filled = node if is_free else handler.build(state)
            if is_generator and len(texts) > 1:
                self._seed(filled, texts, self._context.group.rank)
            return filled

        if is_generator and len(texts) > 1:
            self._tell(name)
        return finish

    def _seed(self, generator: Any, texts: list[str], number: int) -> None:
        seed = rng.derived_seed("\n".join(texts), self._context.group.size, number)
        dispatch[type(generator)].handler.seed(generator, seed)

    def _tell(self, name: str) -> None:
        if self._context.group.rank == 0:
            logger.warning(
                "the %d ranks get new random states, derived from %r, which a job of %d saved",
                self._context.group.size,
                name,
                self._stored.world_size,
            )

    def conclude(self) -> None:
        """On other ranks, generators are alike just where the program had seeded them alike.

        A checkpoint of one rank cannot say whether ranks share a generator, nor one of other ranks
        which of them do. All ranks must call this.
        """
        group, stored = self._context.group, self._stored
        if not (names := self._compared):
            return
        words = bytearray(8 * len(names) * group.size)
        digests = np.frombuffer(words, "<u8").reshape(len(names), group.size)
        for name, row in zip(names, digests, strict=True):
            row[group.rank] = self._generators[name][1] if name in self._generators else 0
        group.sum(words, "comparing generators", self._context.options.timeout)
        for name, row in zip(names, digests.tolist(), strict=True):
            if name not in self._generators or len(set(row) - {0}) == 1:
                continue
            generator, digest, texts = self._generators[name]
            if stored.world_size == 1:
                self._tell(name)
            if stored.world_size == 1 or len(texts) > 1:
                self._seed(generator, texts, row.index(digest))

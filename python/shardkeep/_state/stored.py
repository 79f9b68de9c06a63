"""A checkpoint's names as a tree, as one rank sees it."""

import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from shardkeep import _core
from shardkeep._base.errors import DamagedError, InvalidError
from shardkeep._protocols.groups import ProcessGroup
from shardkeep._protocols.stored import Stored

from . import values

T = TypeVar("T")


class StoredTree(Stored):
    def __init__(self, checkpoint: _core.Checkpoint, group: ProcessGroup) -> None:
        self._checkpoint = checkpoint
        self._place = (group.rank, group.size)
        self.world_size = checkpoint.world_size
        self.format = checkpoint.format
        self.step = checkpoint.step
        self.is_pretrained = checkpoint.is_pretrained
        self.translations: list[_core.Translation] = []
        self.damage: DamagedError | None = None  # What a read has found in the checkpoint.

    def find(self, name: str) -> _core.Found | None:
        return self._checkpoint.find(name, *self._place)

    @functools.cached_property
    def _tree(self) -> dict[str, dict[str, None]]:
        """For each name, the parts that follow it, in the order in which they were saved."""
        tree: dict[str, dict[str, None]] = {}
        for full in self._checkpoint.names():
            name = full
            while "/" in name:
                name, _, part = name.rpartition("/")
                known = name in tree
                tree.setdefault(name, {})[part] = None
                if known:
                    break
        return tree

    def children(self, name: str) -> list[str]:
        """It leaves out those that only other ranks saved for themselves."""
        return [part for part in self._tree.get(name, ()) if self.has(f"{name}/{part}")]

    def has(self, name: str) -> bool:
        return self.find(name) is not None or any(
            self.has(f"{name}/{part}") for part in self._tree.get(name, ())
        )

    def has_tensors(self, name: str) -> bool:
        found = self.find(name)
        if found is not None and found.kind is _core.Kind.TENSOR:
            return True
        return any(self.has_tensors(f"{name}/{part}") for part in self._tree.get(name, ()))

    def names_of_type(self, start: str) -> list[str]:
        """The names whose types begin with `start`. Every rank gets the same."""
        found = (
            self._checkpoint.find(name, 0, self.world_size) for name in self._checkpoint.names()
        )
        return [entry.name for entry in found if entry and entry.type.startswith(start)]

    def translate(self, prefix: str, views: Any, ignored: Sequence[str] = ()) -> None:
        self.translations.append(_core.Translation(prefix, json.dumps(views), ignored))
        self._checkpoint = self._checkpoint.translated(self.translations[-1])
        vars(self).pop("_tree", None)

    def _read(self, read: Callable[..., T], *arguments: str) -> T:
        try:
            return read(*arguments)
        except DamagedError as error:
            self.damage = error
            raise

    def attachment(self, name: str, file: str) -> bytes | None:
        return self._read(self._checkpoint.attachment, name, file)

    def model_files(self, name: str) -> dict[str, bytes]:
        return self._read(self._checkpoint.model_files, name)

    def are_equal(self, first: str, second: str) -> bool:
        return self._read(self._checkpoint.are_equal, first, second)

    def text_of(self, found: _core.Found) -> str:
        return self._read(found.json)

    def texts_by_rank(self, name: str, ranks: Iterable[int]) -> Iterator[str]:
        copies = (self._checkpoint.find(name, rank, self.world_size) for rank in ranks)
        return (self.text_of(found) for found in copies if found)

    def value(self, name: str) -> Any:
        if (found := self.find(name)) is None or found.kind is not _core.Kind.VALUE:
            raise InvalidError(f"the checkpoint has no plain value {name!r}")
        return values.decode(name, self.text_of(found))

    def values_by_rank(self, name: str, ranks: Iterable[int]) -> Iterator[Any]:
        return (values.decode(name, text) for text in self.texts_by_rank(name, ranks))

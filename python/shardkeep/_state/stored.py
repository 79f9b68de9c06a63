"""A checkpoint's names as a tree, as one rank sees it."""

import functools

from shardkeep import _core
from shardkeep._distributed.ranks import Ranks


class Stored:
    def __init__(self, checkpoint: _core.Checkpoint, ranks: Ranks) -> None:
        self._checkpoint = checkpoint
        self._place = (ranks.rank, ranks.size)
        self.world_size = checkpoint.world_size
        self.format = checkpoint.format
        self.step = checkpoint.step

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
        """Without those that only other ranks saved for themselves."""
        return [part for part in self._tree.get(name, ()) if self.has(f"{name}/{part}")]

    def has(self, name: str) -> bool:
        """Whether anything is stored at or below `name`."""
        return self.find(name) is not None or any(
            self.has(f"{name}/{part}") for part in self._tree.get(name, ())
        )

    def has_tensors(self, name: str) -> bool:
        found = self.find(name)
        if found is not None and found.kind is _core.Kind.TENSOR:
            return True
        return any(self.has_tensors(f"{name}/{part}") for part in self._tree.get(name, ()))

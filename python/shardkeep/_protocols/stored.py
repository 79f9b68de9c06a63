"""What a handler can learn about a checkpoint before any tensor is read."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

from shardkeep._core import Kind

SUBCLASS_TYPE = "subclass:"
"""Starts the type of a container that is one tensor, stored as the inner tensors of its class."""


class StoredEntry(Protocol):
    """One name of a checkpoint, as `Stored.find` returns it.

    Attributes:
        name: The full name.
        kind: Whether it is a tensor, a plain value, or a container of the names below it.
        type: For a tensor, the framework that saved it, followed by " shard" if it was saved in
            shards. For a container, what `SaveContext.container` was given.
        dtype: A tensor's dtype.
        shape: The shape of the whole tensor.
        tied_to: The name under which its data is stored, if that is another; otherwise empty.
        loadable: False if this load leaves it out, as `only=` may.
        by_rank: Whether the ranks that saved it each stored their own.

    Examples:
        >>> class Mine(sk.adapters.Framework):
        ...     def allocate(self, entry):
        ...         return np.empty(entry.shape, entry.dtype)
    """

    name: str
    kind: Kind
    type: str
    dtype: str
    shape: list[int]
    tied_to: str
    loadable: bool
    by_rank: bool


class Stored(Protocol):
    """The names of the checkpoint that is being loaded, as this rank sees them.

    Attributes:
        format: The checkpoint's format, such as "shardkeep" or "dcp".
        step: The checkpoint's step, if it has one.
        world_size: The number of ranks that saved it.
        is_pretrained: Whether it is the files of a `save_pretrained`, under their own names.

    Examples:
        >>> class Names(list): ...
        >>> class NamesHandler(sk.adapters.Handler):
        ...     def load(self, context, name, node, scope, mode):
        ...         node += context.stored.children("model")
        >>> sk.adapters.register_handler(Names, NamesHandler())
        >>> sk.save("small", {"model": {"weight": np.ones(2), "bias": np.ones(1)}})
        >>> _ = sk.load("small", {"names": (names := Names())})
        >>> names
        ['weight', 'bias']
    """

    format: str
    step: int | None
    world_size: int
    is_pretrained: bool

    def find(self, name: str) -> StoredEntry | None:
        """Returns the entry of exactly that name. A plain dict has none, though its items do."""

    def has(self, name: str) -> bool:
        """Returns whether anything is stored at or below `name`."""

    def children(self, name: str) -> list[str]:
        """Returns the escaped keys directly below `name`, in the order in which they were saved."""

    def attachment(self, name: str, file: str) -> bytes | None:
        """Reads a file that `SaveContext.attach` stored with the model of the tensor `name`."""

    def model_files(self, name: str) -> dict[str, bytes]:
        """Reads the config, the tokenizer and such files of the model of the tensor `name`."""

    def are_equal(self, first: str, second: str) -> bool:
        """Returns whether two stored tensors have the same values. It reads only what it must."""

    def translate(self, prefix: str, views: Any, ignored: Sequence[str] = ()) -> None:
        """Changes the stored names for the rest of this rank's load. It moves no data.

        Args:
            prefix: What the names begin with, such as "model/". The other arguments leave it out.
            views: How new names are made of stored ones, as the page on the format describes.
            ignored: Stored names that are left out, and do not count as unused.
        """

    def value(self, name: str) -> Any:
        """Reads a plain value at once, for a check that must come before any tensor changes."""

    def values_by_rank(self, name: str, ranks: Iterable[int]) -> Iterator[Any]:
        """Reads a plain value as each of `ranks` saved it, skipping those that saved none."""

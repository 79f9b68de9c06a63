"""An `argparse.Namespace` on other ranks, where some arguments are each rank's own."""

from collections.abc import Collection

from shardkeep._base.errors import InvalidError, logger
from shardkeep._base.names import unescape
from shardkeep._core import Kind, Scope
from shardkeep._protocols.contexts import LoadContext

from .classes import is_of_arguments
from .stored import StoredTree
from .value_objects import is_value_object


def keep_own_arguments(
    context: LoadContext, stored: StoredTree, name: str, record: str, keys: Collection[str]
) -> set[str]:
    """Returns those of `keys` that stay as they are, as the ranks that saved them differed."""
    kept: set[str] = set()
    if stored.world_size == context.group.size or not is_of_arguments(record):
        return kept
    for part in stored.children(name):
        found = stored.find(entry := f"{name}/{part}")
        if not (found and found.kind is Kind.VALUE and found.loadable and found.by_rank):
            continue
        texts = set(stored.texts_by_rank(entry, range(stored.world_size)))
        if len(texts) == 1 or is_value_object(found):
            continue
        if unescape(part) not in keys:
            raise InvalidError(
                f"{entry!r} differed among the ranks that saved it, and the state has no value of "
                "its own to keep there. Give it one, or load it on as many ranks"
            )
        context.request_value(entry, Scope.BUFFER)  # So that it does not count as unused.
        kept.add(unescape(part))
        if context.group.rank == 0:
            logger.warning("%r differed among the ranks that saved it, and stays as it is", entry)
    return kept

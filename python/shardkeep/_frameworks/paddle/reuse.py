"""Adds tensors as the last save did, if each of them still lies as it did."""

import collections
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import paddle

from shardkeep.adapters import SaveContext

from .devices import device_of, reach
from .memory import Memories, layout_of, mesh_of
from .meshes import Meshes
from .tensors import Pending

T = TypeVar("T")
_kind_of = operator.attrgetter("dtype", "shape")  # All that matters of a number.


class _Run(Generic[T]):
    """What a save has added. It knows tensors by their positions, and keeps none of them alive."""

    def __init__(
        self, context: SaveContext, members: Sequence[Any], guarded: int, add: Callable[[], T]
    ) -> None:
        pending, memories = context.shared(Pending), context.shared(Memories)

        def add_now() -> None:
            self.result = add()
            pending.describe()

        self.entries = context.record(add_now)
        places = {id(member): at for at, member in enumerate(members)}
        self.positions = {name: places.get(id(one), -1) for name, one in pending.described.items()}
        added = set(map(id, pending.described.values()))
        used = [at for at, one in enumerate(members) if at < guarded or id(one) in added]
        self._numbers = [at for at in used if id(members[at]) in pending.numbers]
        self._arrays = sorted(set(used).difference(self._numbers))
        self._known: list[list[Any]] | None = None
        self._on_devices: dict[str, list[int]] = collections.defaultdict(list)
        # Otherwise some were made for this save: a cast, a slice or a copy on the host.
        are_own = added.issubset(places) and memories.are_in_place
        if are_own and all(members[at]._is_initialized() for at in used):
            for at in set(self.positions.values()):
                if device := device_of(members[at]):
                    self._on_devices[device].append(at)
            self._known = list(map(list, self._marks(context, members)))

    def _marks(self, context: SaveContext, members: Sequence[Any]) -> Iterator[Iterable[Any]]:
        """All that their description follows from. Only the first is safe without memory.

        An address shows that a tensor is still on the host, but two GPUs may use one in turn.
        """
        arrays, numbers = ([members[at] for at in own] for own in (self._arrays, self._numbers))
        meshes = context.shared(Meshes)
        yield map(paddle.Tensor._is_initialized, arrays + numbers)
        yield map(paddle.Tensor.data_ptr, arrays + numbers)
        yield map(_kind_of, numbers)
        yield map(layout_of, arrays)
        yield map(meshes.number_of, map(mesh_of, arrays))
        yield [list(meshes.grids)]
        yield (members[at]._place_str for own in self._on_devices.values() for at in own)

    def fits(self, context: SaveContext, members: Sequence[Any]) -> bool:
        """Each mark is compared as it is read, so that no long list is made."""
        return self._known is not None and all(
            all(map(operator.eq, now, known))
            for now, known in zip(self._marks(context, members), self._known, strict=True)
        )

    def replay(self, context: SaveContext, members: Sequence[Any]) -> None:
        context.replay(self.entries)
        context.shared(Memories).kept.append(members)
        for device, positions in self._on_devices.items():
            reach(context, device, [members[at] for at in positions])
        if context.options.overlaps:
            context.shared(Pending).described = {n: members[at] for n, at in self.positions.items()}


def add_reusing(
    context: SaveContext, weights: list[Any], others: list[Any], facts: Any, add: Callable[[], T]
) -> T:
    """Returns `add()`, or what that gave in the last save. It may be called once in a save.

    Args:
        context: The save.
        weights: The layers' tensors.
        others: Any others that `add` may add.
        facts: All else that `add` goes by, which must settle the order of the tensors too. Neither
            they nor the result of `add` may hold a tensor. None means that they are not known.
        add: Adds tensors, and nothing else.
    """
    if facts is None or not context.options.remembers:
        return add()
    members = weights + others
    known, run = context.recall(_Run) or (None, None)
    if run is not None and known == facts and run.fits(context, members):
        run.replay(context, members)
    else:
        run = _Run(context, members, len(weights), add)
    context.remember(_Run, (facts, run))
    result: T = run.result
    return result

"""Where a model-parallel rank is, and its state as a guide places it."""

from collections.abc import Iterable
from typing import Any

from shardkeep import _core
from shardkeep._base.arguments import whole_number
from shardkeep._base.errors import InvalidError, logger

from .guide import GuideLike, guide_options_of


def _axis(what: str, pair: Any) -> tuple[int, int]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InvalidError(f"{what} must be a pair (rank, size), not {pair!r}")
    size = whole_number(f"the size of {what}", pair[1], 1, 1 << 16)
    rank = whole_number(f"the rank of {what}", pair[0], 0)
    if rank >= size:
        raise InvalidError(
            f"{what} must be a pair (rank, size), with the rank below the size: {pair!r}"
        )
    return rank, size


def _numbers(what: str, numbers: Any) -> list[int] | None:
    if numbers is None:
        return None
    if not isinstance(numbers, Iterable):
        raise InvalidError(f"{what} must be the global numbers of this rank's, not {numbers!r}")
    found = [whole_number(f"each of {what}", number, 0, 999_999_999) for number in numbers]
    if len(set(found)) < len(found):
        raise InvalidError(f"{what} has a number twice: {found}")
    return found


class Coordinates:
    """A rank's place in model parallelism that is made of plain tensors. It goes with a `Guide`.

    Args:
        tp: Its (rank, size) in tensor parallelism. By default there is none.
        pp: Its (rank, size) in pipeline parallelism. By default there is none.
        ep: Its (rank, size) in expert parallelism. By default there is none.
        layers: The global numbers of its layers, in order. By default it has an even share of the
            guide's count, so give them for uneven or virtual stages.
        experts: The global numbers of its experts, likewise.

    Raises:
        InvalidError: If a rank is not below its size, or a number is given twice.

    Examples:
        >>> sk.save("whole", {"model": {"fc.weight": np.arange(4.0)}})
        >>> state = {"model": {"fc.weight": np.zeros(2)}}
        >>> guide = sk.Guide().split("fc.weight")
        >>> _ = sk.load("whole", state, guide=guide, coordinates=sk.Coordinates(tp=(1, 2)))
        >>> state["model"]["fc.weight"]
        array([2., 3.])
    """

    def __init__(
        self,
        *,
        tp: tuple[int, int] = (0, 1),
        pp: tuple[int, int] = (0, 1),
        ep: tuple[int, int] = (0, 1),
        layers: Iterable[int] | None = None,
        experts: Iterable[int] | None = None,
    ) -> None:
        self._axes = (_axis("tp", tp), _axis("pp", pp), _axis("ep", ep))
        self._lists = (_numbers("layers", layers), _numbers("experts", experts))

    def __repr__(self) -> str:
        named = zip(("tp", "pp", "ep", "layers", "experts"), self._axes + self._lists, strict=True)
        return f"Coordinates({', '.join(f'{k}={v}' for k, v in named if v is not None)})"


def coordinates_of(coordinates: Coordinates | None) -> _core.Coordinates | None:
    if coordinates is None:
        return None
    if not isinstance(coordinates, Coordinates):
        raise InvalidError(f"coordinates must be an sk.Coordinates, not {coordinates!r}")
    (tp, pp, ep), (layers, experts) = coordinates._axes, coordinates._lists
    return _core.Coordinates(tp=tp, pp=pp, ep=ep, layers=layers, experts=experts)


class Placement:
    """Places a rank's tensors by the `guide` and `coordinates` of a save, if it has them."""

    def __init__(self, guide: GuideLike | None, coordinates: Coordinates | None) -> None:
        if (guide is None) != (coordinates is None):
            lacking = "guide=" if guide is None else "coordinates=sk.Coordinates(tp=(rank, size))"
            raise InvalidError(f"to save, guide= and coordinates= go together; pass {lacking} too")
        self.coordinates = coordinates_of(coordinates)
        self._guide = _core.Guide(guide_options_of(guide))
        self.text = self._guide.text()
        self._must_check = False
        if coordinates is not None:  # Only a rank that is the sole stage sees all names.
            tp, pp, ep = coordinates._axes
            self._must_check = (tp[0], pp[1], ep[0]) == (0, 1, 0)

    def place(self, state: _core.State, *, checks: bool = True) -> _core.State:
        if self.coordinates is None:
            return state
        if self._must_check and checks:
            complaints, harmful = self._guide.complaints(state)
            if harmful:
                raise InvalidError(
                    "\n".join(harmful) + "\nThe tensors that such a rule is for would be saved "
                    "by another. Correct or remove it, or if it need not match, end its "
                    "line with `optional`"
                )
            self._must_check = False
            for complaint in complaints:
                logger.warning("%s", complaint)
        return self._guide.place(state, self.coordinates)

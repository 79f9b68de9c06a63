"""Adds Paddle's tensors to a save or a load."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import paddle
from numpy.typing import NDArray

from shardkeep.adapters import (
    Context,
    FlatShard,
    InvalidError,
    Memory,
    Part,
    Scope,
    StoredEntry,
    TensorHandler,
)

from .memory import ORIGIN, Entry, Memories


class Weight(NamedTuple):
    """An entry of a layer's state_dict."""

    name: str
    tensor: Any
    scope: Scope


def allocate(found: StoredEntry) -> Any:
    try:
        return paddle.empty(found.shape, found.dtype).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidError(
            f"{found.name!r} is {found.dtype}, of which Paddle makes no tensors"
        ) from error


class Pending:
    """The tensors of layers and optimizers. They are described together, which is much faster."""

    def __init__(self, context: Context) -> None:
        self.described: dict[str, Any] = {}  # By name.
        self.numbers: set[int] = set()  # The ids of those that stand for one.
        self._context = context
        self._waiting: dict[Scope, list[Entry]] = collections.defaultdict(list)

    def of(self, scope: Scope) -> list[Entry]:
        """The list to append to."""
        if not self._waiting:
            self._context.defer(self.describe)
        return self._waiting[scope]

    def describe(self) -> None:
        for scope, entries in self._waiting.items():
            self._context.shared(Memories).add(entries, scope)
            self.described.update(entry[:2] for entry in entries)
        self._waiting.clear()


def add(
    context: Context,
    name: str,
    tensor: Any,
    scope: Scope,
    part: Part | None = None,
    trained_in: str = "",
) -> None:
    """`part` says where it lies, and `trained_in` is the dtype that it is a master copy for."""
    context.shared(Pending).of(scope).append((name, tensor, part, trained_in))


class PaddleTensorHandler(TensorHandler):
    def __init__(self, cls: type) -> None:
        self.is_weight = cls.__name__ == "EagerParamBase"

    def add(
        self,
        context: Context,
        names: Sequence[str],
        tensors: Sequence[Any],
        scope: Scope,
        part: Part | None,
    ) -> None:
        entries = [(name, tensor, part, "") for name, tensor in zip(names, tensors, strict=True)]
        context.shared(Memories).add(entries, scope)

    def copy(self, tensor: Any) -> Any:
        return tensor.detach().clone()

    def is_trainable(self, tensor: Any) -> bool:
        return bool(getattr(tensor, "requires_grad", False))


def add_numbers(context: Context, names: list[str], numbers: NDArray[Any], scope: Scope) -> None:
    """Adds each element as a 0-d tensor."""
    context.shared(Memories).kept.append(numbers)
    first = Memory(ORIGIN, numbers.ctypes.data, numbers.dtype.name, (), ())
    addresses = range(first.address, first.address + numbers.nbytes, numbers.itemsize)
    keys = [(ORIGIN, first.dtype)] * len(names)
    context.add_memory_batch(names, scope, list(addresses), keys, lambda _: first)


def add_as_number(context: Context, name: str, tensor: Any, scope: Scope) -> None:
    """Adds a tensor of shape [1], which is how Paddle keeps a number, as a 0-d tensor."""
    pending = context.shared(Pending)
    pending.of(scope).append((name, tensor, None, None))
    pending.numbers.add(id(tensor))


def add_nothing(
    context: Context, name: str, like: Any, dtype: str, trained_in: str = "", *, tied: bool = True
) -> None:
    """Names a tensor that is shaped `like` another, and of which this rank has no element."""
    address, part = id(like) if tied else 0, FlatShard(None, like.shape, 0)
    context.add_memory(
        name, Scope.SHARED, Memory(ORIGIN, address, dtype, (0,), (1,), part, trained_in)
    )

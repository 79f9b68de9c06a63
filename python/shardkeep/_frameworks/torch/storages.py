"""Which memory a tensor has, and which memory an operation reads and writes."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy
from torch.utils._python_dispatch import TorchDispatchMode


class Span(NamedTuple):
    """A range of bytes in a storage."""

    storage: int
    start: int
    end: int

    def overlaps(self, other: "Span") -> bool:
        return self.storage == other.storage and self.start < other.end and other.start < self.end


def _intercepts(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_dense(node: Any) -> bool:
    """Whether it is a tensor whose values lie in a storage of its own."""
    return (
        isinstance(node, torch.Tensor)
        and not (_intercepts(type(node)) or is_lazy(node) or node.is_meta or node.is_nested)
        and node.layout == torch.strided
    )


def dense_in(node: Any) -> Iterator[torch.Tensor]:
    """The dense tensors in containers and in tensor subclasses."""
    if is_dense(node):
        yield node
    elif isinstance(node, torch.Tensor) and hasattr(node, "__tensor_flatten__"):
        yield from dense_in([getattr(node, key) for key in node.__tensor_flatten__()[0]])
    elif isinstance(node, dict | list | tuple):
        for item in node.values() if isinstance(node, dict) else node:
            yield from dense_in(item)


def span_of(tensor: torch.Tensor) -> Span:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = sum((size - 1) * step for size, step in steps) + 1 if tensor.numel() else 0
    first, width = int(tensor.storage_offset()), tensor.element_size()
    return Span(tensor.untyped_storage()._cdata, first * width, (first + count) * width)


class Operation(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def inputs(self) -> list[torch.Tensor]:
        return list(dense_in((self.args, self.kwargs)))

    def targets(self) -> list[Any]:
        """The arguments that it changes."""
        formal = self.function._schema.arguments
        given = dict(zip((one.name for one in formal), self.args, strict=False)) | self.kwargs
        return [given.get(x.name) for x in formal if x.alias_info and x.alias_info.is_write]

    def allocated(self, result: Any) -> list[torch.Tensor]:
        """The tensors of its result that have new memory."""
        is_literal = self.function is torch.ops.aten.lift_fresh.default
        known = set() if is_literal else {span_of(x).storage for x in self.inputs()}
        return [x for x in dense_in(result) if span_of(x).storage not in known]


class Intercepting(TorchDispatchMode):
    """Gives each operation of this thread to a function, once subclasses have taken it apart."""

    def __init__(self, handle: Callable[[Operation], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping imports it, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = Operation(func, args, kwargs or {})
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):  # A DTensor's trial.
            return operation.run()
        return NotImplemented if any(map(_intercepts, types)) else self._handle(operation)

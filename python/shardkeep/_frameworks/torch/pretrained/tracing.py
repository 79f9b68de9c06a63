"""Turns code that rearranges tensors into views, by running it on tensors without data.

docs/format.md describes a view's JSON, and src/guide/traced.cpp applies it.
"""

import itertools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shardkeep.adapters import InvalidError

Shape = Sequence[int]


class UntraceableError(InvalidError):
    """The code does more than move elements."""


class Traced(torch.Tensor):
    """A tensor that only remembers how it came about. A view is a name, or a list."""

    expression: Any

    def __new__(cls, expression: Any, shape: Shape) -> "Traced":
        traced: Traced = torch.Tensor._make_wrapper_subclass(cls, tuple(shape))
        traced.expression = expression
        return traced

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Traced({list(self.shape)})"

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        name = operation.overloadpacket.__name__
        # Under inference_mode, operations such as chunk come here before they are taken apart.
        result = _OPERATIONS.get(name, operation.decompose)(*arguments, **options or {})
        if result is NotImplemented:
            raise UntraceableError(f"it computes new values with torch's {name}")
        return result


def _slice(
    x: Traced, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Traced:
    shape, dim = list(x.shape), dim % x.ndim
    span = range(shape[dim])[start:end:step]
    if len(span) == shape[dim]:
        return Traced(x.expression, shape)
    if step != 1:
        return _cat([_slice(x, dim, at, at + 1) for at in span], dim)
    shape[dim] = len(span)
    return Traced(["slice", x.expression, dim, span.start, len(span)], shape)


def _cat(parts: Sequence[Traced], dim: int = 0) -> Traced:
    shape, dim = list(parts[0].shape), dim % parts[0].ndim
    if len({(*part.shape[:dim], *part.shape[dim + 1 :]) for part in parts}) > 1:
        raise InvalidError("it joins tensors whose shapes do not fit together")
    shape[dim] = sum(part.shape[dim] for part in parts)
    return Traced(["cat", [part.expression for part in parts], dim], shape)


def _permute(x: Traced, dims: Sequence[int]) -> Traced:
    order = [dim % x.ndim for dim in dims]
    return Traced(["permute", x.expression, order], [x.shape[dim] for dim in order])


def _transpose(x: Traced, first: int = 0, second: int = -1) -> Traced:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(x, order)


def _reshape(x: Traced, size: Shape) -> Traced:
    shape = [x.numel() // -math.prod(size) if n == -1 else n for n in size]
    if math.prod(shape) != x.numel():
        raise InvalidError(f"it views a tensor of shape {list(x.shape)} as {list(size)}")
    if shape == list(x.shape):
        return Traced(x.expression, shape)
    inner = x.expression[1] if x.expression[0] == "reshape" else x.expression
    return Traced(["reshape", inner, shape], shape)


def _squeeze(x: Traced, dims: int | Sequence[int] | None = None) -> Traced:
    given = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    chosen = {dim % x.ndim for dim in given}
    return _reshape(x, [n for dim, n in enumerate(x.shape) if n != 1 or dim not in chosen])


def _unsqueeze(x: Traced, dim: int) -> Traced:
    dim %= x.ndim + 1
    return _reshape(x, [*x.shape[:dim], 1, *x.shape[dim:]])


def _select(x: Traced, dim: int, index: int) -> Traced:
    return _squeeze(_slice(x, dim, index, index + 1 or None), dim)


def _split(x: Traced, sizes: int | Shape, dim: int = 0) -> list[Traced]:
    total = x.shape[dim]
    if not isinstance(sizes, int) and sum(sizes) != total:
        raise InvalidError(f"it cuts a dimension of {total} into {list(sizes)}")
    ends = (
        range(sizes, total + sizes, sizes)
        if isinstance(sizes, int)
        else itertools.accumulate(sizes)
    )
    return [_slice(x, dim, *span) for span in itertools.pairwise([0, *ends])]


def _index(x: Traced, indices: Sequence[torch.Tensor | None]) -> Traced:
    ((dim, chosen),) = [(dim, one) for dim, one in enumerate(indices) if one is not None]
    return _cat([_slice(x, dim, at, at + 1 or None) for at in chosen.tolist()], dim)


def _zeros(like: Traced, size: Shape, **_: Any) -> Traced:
    return Traced(["zeros", like.expression, list(size)], size)


def _block_diag(blocks: Sequence[Traced]) -> Traced:
    rows = [
        [own if own is other else _zeros(own, (own.shape[0], other.shape[1])) for other in blocks]
        for own in blocks
    ]
    return _cat([_cat(row, 1) for row in rows])


def _same(x: Traced, **_: Any) -> Traced:
    """A cast is left to the load or to the export."""
    return Traced(x.expression, x.shape)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "detach", "_to_copy"), _same),
    **dict.fromkeys(("view", "_unsafe_view"), _reshape),
    **dict.fromkeys(("split", "split_with_sizes"), _split),
    **dict.fromkeys(("transpose", "t"), _transpose),
    "block_diag": _block_diag,
    "cat": _cat,
    "index": _index,
    "new_zeros": _zeros,
    "permute": _permute,
    "select": _select,
    "slice": _slice,
    "squeeze": _squeeze,
    "stack": lambda parts, dim=0: _cat([_unsqueeze(part, dim) for part in parts], dim),
    "unbind": lambda x, dim=0: [_select(x, dim, at) for at in range(x.shape[dim])],
    "unsqueeze": _unsqueeze,
}


def traced(shapes: Mapping[str, Shape]) -> dict[str, Any]:
    return {name: Traced(name, shape) for name, shape in shapes.items()}


def inputs_of(expression: Any) -> set[str]:
    if isinstance(expression, str):
        return {expression}
    parts = expression[1] if expression[0] == "cat" else [expression[1]]
    return set().union(*map(inputs_of, parts))


_FIRST_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def views_of(expressions: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The core's form of some views, by name. It has once what differs only in a layer's number."""
    numbers: dict[str, list[str]] = {}
    single = {}
    for name, expression in expressions.items():
        text = json.dumps([name, expression])
        if (found := _FIRST_NUMBER.search(name)) is None or "{n}" in text:
            single[name] = expression
            continue
        own = re.compile(rf'("[^"\d]*(?:\d+[^"\d.][^"\d]*)*\.){found[0]}\.')
        numbers.setdefault(own.sub(r"\1{n}.", text), []).append(found[0])
    groups: dict[tuple[str, ...], dict[str, Any]] = {}
    for text, own_numbers in numbers.items():
        name, expression = json.loads(text)
        groups.setdefault(tuple(own_numbers), {})[name] = expression
    return [{"tensors": single}, *({"for": key, "tensors": own} for key, own in groups.items())]

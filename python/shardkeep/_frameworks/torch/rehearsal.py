"""Lets a model's load hooks run, to see what they accept, and takes back what they did."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from .storages import Intercepting, Operation, dense_in, is_dense, span_of


def _sparing_old_memory() -> Intercepting:
    """Skips the operations that would write to memory which was there before."""
    new: set[int] = set()

    def handle(operation: Operation) -> Any:
        targets = operation.targets()
        is_old = any(span_of(x).storage not in new for x in dense_in(targets))
        if is_old and torch.Tag.inplace_view not in operation.function.tags:
            if operation.function is torch.ops.aten.copy_.default:
                operation.args[1].expand_as(operation.args[0])  # It fails as the copy would.
            count = len(operation.function._schema.returns)
            return None if not count else targets[0] if count == 1 else tuple(targets)
        result = operation.run()
        new.update(span_of(x).storage for x in operation.allocated(result))
        return result

    return Intercepting(handle)


@contextlib.contextmanager
def rehearsal(modules: list[torch.nn.Module]) -> Iterator[None]:
    holders: list[Any] = [vars(module) for module in modules]
    holders += [x for own in holders for x in own.values() if isinstance(x, dict | set | list)]
    before = [(own, dict(own) if isinstance(own, dict) else copy.copy(own)) for own in holders]
    held = (x for own in holders if isinstance(own, dict) for x in own.values())
    tensors = [(x, x.data) for x in held if is_dense(x)]
    try:
        with torch.random.fork_rng([]), _sparing_old_memory():
            yield
    finally:
        for holder, contents in before:
            if not _is_same(holder, contents):
                holder.clear()
                (holder.extend if isinstance(holder, list) else holder.update)(contents)
        for tensor, data in tensors:
            if not tensor.is_set_to(data):
                tensor.data = data


def _is_same(holder: Any, contents: Any) -> bool:
    now, then = ([*x, *x.values()] if isinstance(x, dict) else x for x in (holder, contents))
    return list(map(id, now)) == list(map(id, then))

"""Tells when a process opens a run again to go on saving the very objects that it saved before."""

import itertools
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

_MOST_ANCHORS = 16

# By run: the step that was last saved, and the objects that stood for its state.
_last_saves: dict[bytes, tuple[int, list[weakref.ref[Any]]]] = {}


def _anchors_in(node: Any, depth: int = 0) -> Iterator[Any]:
    """The tensors, models and optimizers among the first items of a state."""
    kind = type(node)
    if hasattr(kind, "state_dict") or hasattr(kind, "shape"):
        if kind.__weakrefoffset__:
            yield node
    elif isinstance(node, Mapping | list | tuple) and depth < 3:
        items = node.values() if isinstance(node, Mapping) else node
        for item in itertools.islice(items, _MOST_ANCHORS if depth == 0 else 1):
            yield from _anchors_in(item, depth + 1)


def note_save(run: bytes, step: int, state: Any) -> None:
    _last_saves[run] = step, [weakref.ref(anchor) for anchor in _anchors_in(state)]


def step_saved_from(run: bytes, state: Any) -> int | None:
    """The step that this process last saved to `run`, if `state` is made of the same objects."""
    step, before = _last_saves.get(run, (None, []))
    now = {id(anchor) for anchor in _anchors_in(state)}
    return step if now and now == {id(anchor()) for anchor in before} else None

"""Digests of the weights that a job begins with, which are the same under any layout."""

import hashlib
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from shardkeep._distributed.ranks import collectively_by, in_step, ranks_for
from shardkeep._protocols.contexts import CallOptions
from shardkeep._protocols.shards import FlatShard
from shardkeep._state.save_walk import SaveWalk

_AT_ONCE = 1 << 22  # Elements.
_PROBES = 8  # The largest tensors, which tell one pretrained model from another.


class _Walk(SaveWalk):
    frozen: tuple[str, ...] = ()

    def mark_frozen(self, names: Iterable[str]) -> None:
        self.frozen += tuple(names)


class _Part(NamedTuple):
    """What this rank has of a weight."""

    local: Any
    whole: int  # The elements of all of it.


def _part_of(node: Any) -> _Part:
    if not isinstance(node, FlatShard):
        return _Part(getattr(node, "_local_tensor", node).detach(), node.numel())
    whole = math.prod(node.global_shape)
    unpadded = max(whole - (node._start or 0), 0)
    return _Part(node.local.detach()[:unpadded], whole)


def _sum_of_bits(tensor: Any) -> int:
    import torch

    kinds = {1: torch.int8, 2: torch.int16}
    return int(tensor.view(kinds.get(tensor.element_size(), torch.int32)).sum(dtype=torch.int64))


def _sums(part: _Part) -> tuple[int, int, int]:
    """Its count of elements, the sum of their bits, and the same after rounding to bfloat16."""
    exact = rounded = 0
    for chunk in part.local.reshape(-1).split(_AT_ONCE) if part.local.numel() else ():
        own = _sum_of_bits(chunk.contiguous())
        short = chunk.bfloat16() if chunk.is_floating_point() else chunk
        exact, rounded = exact + own, rounded + (own if short is chunk else _sum_of_bits(short))
    return part.local.numel(), exact, rounded


def _weights_in(walk: _Walk) -> Iterator[tuple[str, Any, bool]]:
    """Each tensor's name and node, and whether it is frozen, or a part of a frozen weight."""
    torch, frozen = sys.modules["torch"], set(walk.frozen)
    for names, nodes, _ in walk.tensors_seen():
        for name, node in zip(names, nodes, strict=True):
            local = node.local if isinstance(node, FlatShard) else node
            if name.startswith("model/") and isinstance(local, torch.Tensor):
                yield name, node, "/".join(name.split("/")[:2]) in frozen


def _digest(items: Any) -> str:
    return hashlib.sha256(repr(items).encode()).hexdigest()[:16]


def fingerprint_of(state: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any] | None:
    """Collective. It is None unless the state has a model of PyTorch's, alike on all ranks."""
    models = {key: state[key] for key in ("model", "engine") if key in state}
    if "torch" not in sys.modules or not models:
        return None
    ranks = ranks_for(options.get("group"), options.get("local", False))
    with collectively_by(options, "the look at the model's weights"):
        walk = _Walk(ranks, CallOptions(dry_run=True))
        walk.describe(models)
        found = sorted(
            (name, _part_of(node), is_frozen) for name, node, is_frozen in _weights_in(walk)
        )
        frozen = {name: part for name, part, is_frozen in found if is_frozen}
        largest = sorted(found, key=lambda entry: -entry[1].whole)[:_PROBES]
        probes = {name: part for name, part, _ in largest}
        parts = frozen | probes
        own = np.array([_sums(part) for part in parts.values()], np.int64).reshape(-1, 3)

    def summed(words: Any) -> Any:
        if ranks.size == 1 or not words.size:
            return words
        with in_step(ranks):
            buffer = bytearray(words.tobytes())
            ranks.sum(buffer, "the look at the model's weights", walk.options.timeout)
        return np.frombuffer(buffer, np.int64).reshape(words.shape)

    names = np.array([int(_digest(list(parts))[:12], 16)])
    if summed(names) != ranks.size * names:  # Stages of a pipeline, or experts.
        return None
    exact, rounded = {}, {}
    for (name, part), (count, *sums) in zip(parts.items(), summed(own).tolist(), strict=True):
        # Several ranks may hold each element.
        exact[name], rounded[name] = (total * part.whole // max(count, 1) for total in sums)
    return {
        "dtypes": _digest([str(part.local.dtype) for part in frozen.values()]),
        "frozen": _digest([(name, exact[name]) for name in frozen]),
        "rounded": _digest([(name, rounded[name]) for name in frozen]),
        "probes": [_digest((name, rounded[name])) for name in probes if rounded[name]],
    }


def has_same_frozen(saved: dict[str, Any], now: dict[str, Any]) -> bool:
    """One strategy keeps frozen weights in 32 bits, and another rounds them."""
    key = "frozen" if saved["dtypes"] == now["dtypes"] else "rounded"
    return bool(saved[key] == now[key])


def has_same_base(saved: dict[str, Any], now: dict[str, Any]) -> bool:
    """One equal tensor is enough, since a new head or a grown vocabulary is random.

    Tensors of zeros are not among them.
    """
    return not saved["probes"] or not set(saved["probes"]).isdisjoint(now["probes"])

"""What a rank has summed up so far: for `self.log(on_epoch=True)`, and in torchmetrics."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities import data as reductions

from shardkeep._base.errors import InvalidError

from .strategies import plain_name

_OF_RESULT = ("value", "cumulated_batch_size")
_JOINS: dict[Any, Callable[[Any, Any], Any]] = {
    reductions.dim_zero_sum: torch.add,
    reductions.dim_zero_max: torch.maximum,
    reductions.dim_zero_min: torch.minimum,
    reductions.dim_zero_cat: lambda a, b: reductions.dim_zero_cat([a, b]),
}


def _packed(held: Any) -> Any:
    """`held` as a plain value. Tensors that grow would change the layout at every save."""
    if isinstance(held, list):
        return list(map(_packed, held))
    if not isinstance(held, torch.Tensor):
        return {"value": held}
    data = held.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().tobytes()
    return held.dtype, tuple(held.shape), data


def _unpacked(held: Any, device: torch.device) -> Any:
    if isinstance(held, list):
        return [_unpacked(item, device) for item in held]
    if isinstance(held, dict):
        return held["value"]
    dtype, shape, data = held
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.view(shape).to(device)


class Sums:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._results = trainer.fit_loop.epoch_loop._results
        self._pending: dict[str, dict[str, Any]] = {}  # Restored sums, until their next log.

    def _metrics(self) -> dict[str, Any]:
        modules = self._trainer.lightning_module.named_modules()
        return {plain_name(name): each for name, each in modules if isinstance(each, Metric)}

    def record(self, *, within: bool) -> dict[str, Any]:
        logged = {
            key: {name: _packed(getattr(own, name)) for name in _OF_RESULT if hasattr(own, name)}
            for key, own in self._results.items()
            if own.is_tensor and own.meta.on_epoch and not own.has_reset
        }
        if not within:
            self._pending = {}
        metrics = {
            name: {
                key: _packed(getattr(metric, key)) for key in (*metric._defaults, "_update_count")
            }
            for name, metric in self._metrics().items()
            if metric._update_count
        }
        latest = self._trainer.callback_metrics.items()  # Schedulers and callbacks read them later.
        return {
            "ranks": self._trainer.world_size,
            "logged": self._pending | logged if within else {},
            "metrics": metrics,
            "latest": {name: _packed(value) for name, value in latest},
        }

    def resume(self, record: dict[str, Any], shares: list[dict[str, Any]]) -> None:
        """`shares` are the records of the ranks whose sums this one goes on with."""
        self._put(self._trainer.callback_metrics, record["latest"])
        self._pending = {}
        for key, sums in (item for share in shares for item in share["logged"].items()):
            for name, held in sums.items():
                parts = self._pending.setdefault(key, {}).setdefault(name, [])
                parts += held if isinstance(held, list) else [held]
        saved = [{plain_name(k): x for k, x in share["metrics"].items()} for share in shares]
        for name, metric in self._metrics().items():
            states = [own[name] for own in saved if name in own]
            if record["ranks"] == self._trainer.world_size:
                self._put(vars(metric), states[0] if states else {})
            elif states:
                self._join(name, metric, states, record["ranks"])

    def _join(self, name: str, metric: Any, states: list[dict[str, Any]], ranks: int) -> None:
        """Joins several ranks' states of a metric, as its `compute` would."""
        for key in states[0]:
            parts = [_unpacked(state[key], self._trainer.strategy.root_device) for state in states]
            is_count = key == "_update_count" or isinstance(parts[0], list)
            join = operator.add if is_count else _JOINS.get(metric._reductions[key])
            if join is None:
                raise InvalidError(
                    f"the metric {name!r} has a state {key!r} from each of {ranks} ranks, which "
                    "cannot be added up. Resume on as many ranks, or give fit the ckpt_path of a "
                    "step at which it had been reset, as at an epoch's end"
                )
            setattr(metric, key, functools.reduce(join, parts))

    def update(self, method: Callable[..., None], key: str, *arguments: Any) -> None:
        """Wraps Lightning's update of a logged sum, and first puts the restored sum in place."""
        result = self._results[key]
        is_extreme = result.meta.is_max_reduction or result.meta.is_min_reduction
        for name, held in self._pending.pop(key, {}).items():
            parts = _unpacked(held, self._trainer.strategy.root_device)
            join = result.meta.reduce_fx if is_extreme else torch.add
            setattr(result, name, functools.reduce(join, parts))
        method(key, *arguments)

    def _put(self, into: dict[str, Any], packed: dict[str, Any]) -> None:
        device = self._trainer.strategy.root_device
        into.update({key: _unpacked(held, device) for key, held in packed.items()})

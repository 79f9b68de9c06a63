"""Keeping the best steps: the rule, and the metrics that it goes by."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shardkeep._base import arguments
from shardkeep._base.errors import InvalidError
from shardkeep._base.names import names_under


@dataclass(frozen=True)
class Best:
    """A rule for `keep_best`: keeps the persisted steps with the best value of a metric.

    Only finite values count, and a tie goes to the newer step. While no step has the metric,
    nothing is deleted.

    Args:
        metric: A key of the `metrics` that `Checkpointer.save` is given.
        count: How many steps to keep. By default only the best one stays.
        mode: "min" if lower is better, as for a loss, or "max".

    Raises:
        InvalidError: If `count` is below 1, or `mode` is neither of those.

    Examples:
        >>> import os
        >>> with sk.Checkpointer("run", keep=1, keep_best=sk.Best("loss")) as ckpt:
        ...     for step, loss in [(1, 0.9), (2, 0.4), (3, 0.6), (4, 0.5)]:
        ...         _ = ckpt.save(step, {"step": step}, metrics={"loss": loss})
        >>> sorted(sk.open(f"run/{name}").step for name in os.listdir("run") if "step" in name)
        [2, 4]
    """

    metric: str
    count: int = 1
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        _check_name(self.metric)
        arguments.whole_number("count", self.count, 1)
        if self.mode not in ("min", "max"):
            raise InvalidError(f'mode must be "min" or "max", not {self.mode!r}')


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InvalidError(f"the name of a metric must be printable text, not {name!r}")


def rule_of(keep_best: Best | None) -> tuple[str, int, bool] | None:
    if keep_best is None:
        return None
    if not isinstance(keep_best, Best):
        raise InvalidError(f'keep_best must be as sk.Best("val_loss", 2), not {keep_best!r}')
    return keep_best.metric, int(keep_best.count), keep_best.mode == "max"


def numbers_of(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise InvalidError(f'metrics must be as {{"val_loss": 0.3}}, not {metrics!r}')
    numbers = {}
    for name, value in metrics.items():
        _check_name(name)
        try:
            if isinstance(value, str | bytes):
                raise TypeError
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise InvalidError(f"the metric {name!r} must be one number, not {value!r}") from None
    return numbers


def fresh_keys(fresh: Any) -> list[str] | None:
    """The top-level keys that a job starts anew, as names. None stands for all."""
    if fresh is None or isinstance(fresh, bool):
        return None if fresh else []
    keys = [fresh] if isinstance(fresh, str) or not isinstance(fresh, Iterable) else list(fresh)
    if not all(isinstance(key, str) or type(key) is int for key in keys):
        raise InvalidError(
            f'fresh must be True or top-level keys, as in ["optimizer"], not {fresh!r}'
        )
    return names_under("", keys)

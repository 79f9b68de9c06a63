"""An optimizer's algorithm and hyperparameters, in PyTorch's spelling."""

import math
from typing import Any

import paddle

from .slices import is_sliced
from .wrapping import Share

# The optimizers whose state means what PyTorch's does.
_ALGORITHMS = {"Adam": "Adam", "AdamW": "Adam", "Momentum": "SGD", "SGD": "SGD"}
_BETAS = {"beta1_pow_acc": "beta1", "beta2_pow_acc": "beta2"}


def algorithm_of(optimizer: Any) -> str:
    """The name of its algorithm, or "" if it derives from none of Paddle's optimizers."""
    own = [k.__name__ for k in type(optimizer).__mro__ if k.__module__.startswith("paddle.")]
    return _ALGORITHMS.get(own[-2], f"paddle.{own[-2]}") if len(own) > 1 else ""


def _as_asked(share: Share) -> Any:
    """What the optimizer's functions are asked about. Stage 3 gives them the slice and its name."""
    return share.stepped if is_sliced(share.parameter) else share.parameter


class Settings:
    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._rate = float(optimizer.get_lr())
        self._is_decoupled = isinstance(optimizer, paddle.optimizer.AdamW)
        self._groups: dict[int, dict[str, Any]] = {}

    def _get(self, group: dict[str, Any] | None, key: str) -> Any:
        """With groups, the optimizer's attributes are those of the last that it has stepped."""
        own = getattr(self._optimizer, "_" + key, None)
        return own if group is None else group.get(key, self._optimizer._default_dict.get(key, own))

    def _common(self, group: dict[str, Any] | None) -> dict[str, Any]:
        if id(group) not in self._groups:
            keys = ("beta1", "beta2", "epsilon", "momentum", "amsgrad", "use_nesterov")
            given = {key: value for key in keys if (value := self._get(group, key)) is not None}
            self._groups[id(group)] = {
                key: value if isinstance(value, bool) else float(value)
                for key, value in given.items()
            }
        return self._groups[id(group)]

    def beta(self, share: Share, power: str) -> float:
        return float(self._common(share.group)[_BETAS[power]])

    def betas(self, shares: list[Share], power: str) -> list[float]:
        one_of_each = {id(share.group): share for share in shares}
        by_group = {group: self.beta(share, power) for group, share in one_of_each.items()}
        return [by_group[id(share.group)] for share in shares]

    def _factor(self, share: Share) -> float:
        factor = (getattr(share.parameter, "optimize_attr", None) or {}).get("learning_rate", 1.0)
        ratio = getattr(self._optimizer, "_lr_ratio", None)
        return float(factor) * (float(ratio(_as_asked(share))) if ratio else 1.0)

    def _decay(self, share: Share) -> float:
        optimizer, parameter = self._optimizer, share.parameter
        if self._is_decoupled:
            applies = optimizer._apply_decay_param_fun
            wanted = applies is None or applies(_as_asked(share).name)
            return float(self._get(share.group, "weight_decay")) if wanted else 0.0
        penalty = getattr(parameter, "regularizer", None) or optimizer.regularization
        if isinstance(penalty, paddle.regularizer.L2Decay):
            return float(penalty._coeff)
        # Momentum moves the penalty's coefficient there.
        return float(self._get(share.group, "regularization_coeff") or 0)

    def key_of(self, share: Share) -> tuple[int, float, float]:
        """Equal for parameters that have the same settings."""
        return id(share.group), self._factor(share), self._decay(share)

    def of(self, share: Share) -> dict[str, Any]:
        common = dict(self._common(share.group))
        _, factor, decay = self.key_of(share)
        settings: dict[str, Any] = {"lr": self._rate * factor, "weight_decay": decay}
        if "beta2" in common:
            settings["betas"] = (common.pop("beta1"), common.pop("beta2"))
        if algorithm_of(self._optimizer) == "Adam":
            settings["decoupled_weight_decay"] = self._is_decoupled
        spelling = {"epsilon": "eps", "use_nesterov": "nesterov"}
        return settings | {spelling.get(key, key): value for key, value in common.items()}

    def restore(self, stored: list[tuple[Share, dict[str, Any]]]) -> list[str]:
        """Sets a rate that no scheduler gives. Returns the other settings that differ.

        Those stay as the program has them, since Paddle takes some of them from functions.
        """
        optimizer = self._optimizer
        differing = set()
        rates = []
        for share, saved in stored:
            live = self.of(share)
            differing |= {k for k in live.keys() & saved.keys() - {"lr"} if live[k] != saved[k]}
            if "lr" in saved and (factor := self._factor(share)):
                rates.append((factor != 1, float(saved["lr"]) / factor, saved["lr"] == live["lr"]))
        if isinstance(optimizer._learning_rate, float) and not all(same for *_, same in rates):
            rate = min(rates)[1]
            if all(math.isclose(rate, other) for _, other, _ in rates):
                optimizer.set_lr(rate)
            else:
                differing.add("lr")
        return sorted(differing)

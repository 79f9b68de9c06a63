"""The core's conversions between frameworks' optimizer states, which its file readers use too."""

from collections.abc import Sequence

from shardkeep import _core

ROUNDED_SUFFIX = _core.rounded_suffix
"""Appended to a master weight's name, it asks a load for that weight again, in another dtype."""


def optimizer_state_name(key: str) -> str:
    """Returns the name that checkpoints use for a framework's kind of optimizer state.

    Args:
        key: The framework's name for it. An unknown one is returned as it is.

    Examples:
        >>> sk.adapters.optimizer_state_name("moment1")
        'exp_avg'
    """
    return _core.optimizer_state_name(key)


def beta_power(beta: float, steps: int, wide: bool = False) -> float:
    """Returns the power of `beta` that an Adam which keeps powers has after `steps` steps.

    Args:
        beta: One of Adam's betas.
        steps: The number of steps that are done.
        wide: Whether the power is kept in float64. By default it is kept in float32.

    Examples:
        >>> sk.adapters.beta_power(0.5, 2)
        0.125
    """
    return _core.beta_power(beta, steps, wide)


def steps_of_powers(powers: Sequence[tuple[float, float]], recorded: int | None) -> int | None:
    """Returns the number of steps after which Adam has these powers, or None if they do not tell.

    Args:
        powers: Pairs of a power and its beta.
        recorded: The count that is known from elsewhere, which is preferred if it fits.

    Examples:
        >>> sk.adapters.steps_of_powers([(0.125, 0.5)], None)
        2
    """
    return _core.steps_of_powers(powers, recorded)

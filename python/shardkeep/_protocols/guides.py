"""The names that the built-in guides give, for adapters whose frameworks have such names."""

import functools
from collections.abc import Sequence

from shardkeep import _core


@functools.cache
def _builtin(name: str) -> _core.Guide:
    text = _core.GuideText(f"include {name}", "the guide")
    return _core.Guide(_core.GuideOptions(text, config={}, settings={}, reverse=False))


def renamed(guide: str, name: str, index: Sequence[int] = ()) -> tuple[str, list[int]]:
    """Returns the name that a built-in guide's aliases and renames give to a parameter.

    Args:
        guide: The guide's name.
        name: The parameter's name. It stays as it is if no rule with one name on each side matches.
        index: An index along the first dimensions of its tensor. A rule takes from it the numbers
            that only its right side has, as for stacked layers.

    Returns:
        The new name, and what is left of `index`.

    Examples:
        >>> sk.adapters.renamed("megatron-stacks", "decoder.layers.mlp.linear_fc2.weight", [3])
        ('decoder.layers.3.mlp.linear_fc2.weight', [])
    """
    return _builtin(guide).renamed(name, index)

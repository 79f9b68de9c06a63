"""Reshaping guides, as Python gives them. The core parses and applies them."""

from __future__ import annotations

import copy
import json
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from shardkeep import _core
from shardkeep._base import arguments
from shardkeep._base.arguments import PathLike
from shardkeep._base.errors import InvalidError

Size: TypeAlias = int | str
"""A number, or an expression over the config, such as "num_attention_heads"."""


def _sizes_in(config: Any) -> dict[str, int]:
    if config is None:
        return {}
    if isinstance(config, str | bytes | os.PathLike):
        return _core.read_sizes(arguments.path_of(config, "a guide's config"))
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping) and not hasattr(config, "__dict__"):
        raise InvalidError(
            f"config must be a dict, an object or the path of a JSON file, not {config!r}"
        )
    items = config if isinstance(config, Mapping) else vars(config)
    plain = lambda value: int(value) if isinstance(value, numbers.Integral) else None  # noqa: E731
    return _core.sizes_in(json.dumps(dict(items), default=plain, skipkeys=True))


def _word(what: str, value: Any) -> str:
    """One word of a line."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and what != "a pattern":
        return str(value)
    if not isinstance(value, str) or not value or value.split() != [value] or value[0] == "#":
        hint = "" if what == "a pattern" else "a number, or "
        raise InvalidError(f"{what} must be {hint}a text with no blanks, not {value!r}")
    return value


def _listed(what: str, values: Any, separator: str = ",") -> str:
    many = isinstance(values, Iterable) and not isinstance(values, str)
    return separator.join(_word(what, value) for value in (values if many else [values]))


class Guide:
    """How model-parallel shards fit together, and what they are called elsewhere.

    `text` is in the format of a guide's file. Sizes that it names come from `sizes`, or else from
    `config`: a dict, an object such as transformers' config or Megatron's args, or a JSON file.
    Each method adds one rule after those that are there, and returns the guide. For a name, the
    first rule of a kind that matches counts.
    """

    def __init__(self, text: str = "", *, config: Any = None, **sizes: int) -> None:
        if not isinstance(text, str):
            raise InvalidError(f"a Guide takes the text of its rules, not {text!r}; see Guide.open")
        self._origin = "the guide"
        self._config = _sizes_in(config)
        self._sizes = {
            name: int(size) if isinstance(size, bool) else arguments.whole_number(name, size)
            for name, size in sizes.items()
        }
        self._reverse = False
        self._text = ""
        self._add(text)

    @classmethod
    def open(cls, source: PathLike, *, config: Any = None, **sizes: int) -> Guide:
        """A built-in guide by its name, or the file at that path."""
        path = arguments.path_of(source, "a guide")
        is_name = isinstance(source, str) and not {"/", "~"} & set(source)
        found = _core.read_guide(os.fsencode(source) if is_name else path)
        guide = cls("", config=config, **sizes)
        guide._origin = found.origin
        return guide._add(found.text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return f"Guide({self._text!r})"

    def reversed(self) -> Guide:
        """A copy whose renames go from right to left."""
        other = copy.copy(self)
        other._reverse = not self._reverse
        return other

    def include(self, name: str) -> Guide:
        """Adds the rules of a built-in guide."""
        return self._add(f"include {_word('the name', name)}")

    def allow(self, risk: str) -> Guide:
        """Lets a read go on that would be refused for this reason, which its error names."""
        return self._add(f"allow {_word('the name', risk)}")

    def split(
        self,
        *patterns: str,
        dim: Size = 0,
        sections: Iterable[Size] | None = None,
        heads: Size | Iterable[Size] | None = None,
        interleaved: bool = False,
        size: Size | None = None,
    ) -> Guide:
        """Tensor-parallel ranks each have a part along `dim`.

        With `sections`, the proportions of a fused weight, each has its part of every section. With
        `heads` likewise, but no head is cut, and ranks share those that are fewer than they.
        `size` is that of the whole, if it is cut unevenly.
        """
        options = {"sections": sections, "heads": heads, "interleaved": interleaved, "size": size}
        return self._rule("split", patterns, "", (), dim=dim, **options)

    def replicate(self, *patterns: str) -> Guide:
        """Tensor-parallel ranks have equal copies."""
        return self._rule("replicate", patterns)

    def average(self, *patterns: str) -> Guide:
        """Tensor-parallel ranks have copies that may differ, and another layout gets their mean."""
        return self._rule("average", patterns)

    def pad(self, *patterns: str, size: Size, multiple: Size = 1, dim: Size = 0) -> Guide:
        """Past `size` is padding, up to a multiple of `multiple` for each tensor-parallel rank."""
        return self._rule("pad", patterns, size=size, multiple=multiple, dim=dim)

    def tie(self, pattern: str, to: str | None = None) -> Guide:
        """It is the same tensor as `to`. With no `to`, the first stage's copy counts."""
        return self._rule("tie", [pattern], *(() if to is None else ("=", to)))

    def layers(self, *patterns: str, count: Size | None = None) -> Guide:
        """Each pipeline stage counts the "{n}" in these from 0. There are `count` in all."""
        return self._rule("layers", patterns, count=count)

    def experts(self, *patterns: str, count: Size | None = None) -> Guide:
        """Each expert-parallel rank counts the "{n}" in these from 0. There are `count` in all."""
        return self._rule("experts", patterns, count=count)

    def first(self, *patterns: str) -> Guide:
        """The first pipeline stage has these, which are in no layer."""
        return self._rule("first", patterns)

    def last(self, *patterns: str) -> Guide:
        """The last pipeline stage has these, which are in no layer."""
        return self._rule("last", patterns)

    def drop(self, *patterns: str) -> Guide:
        """These are left out of what is read."""
        return self._rule("drop", patterns)

    def rename(
        self,
        old: str | Iterable[str],
        new: str | Iterable[str],
        *,
        sections: Iterable[Size] | None = None,
        groups: Size | None = None,
        dim: Size = 0,
        transpose: bool = False,
    ) -> Guide:
        """Several names on one side are the `sections` of the other, interleaved in `groups`.

        A "{n}" that only one side has is the first dimension of the other.
        """
        options = {"sections": sections, "groups": groups, "transpose": transpose}
        return self._rule("rename", old, "->", new, dim=dim, **options)

    def _rule(self, verb: str, left: Any, sign: str = "", right: Any = (), **options: Any) -> Guide:
        words = [verb, _listed("a pattern", left, ", "), sign, _listed("a pattern", right, ", ")]
        for key, value in options.items():
            if value is True and key in ("interleaved", "transpose"):
                words.append(key)
            elif value is not None and value is not False and (key, value) != ("dim", 0):
                words.append(f"{key}={_listed(key, value)}")
        return self._add(" ".join(filter(None, words)))

    def _add(self, lines: str) -> Guide:
        text = self._text + lines + ("\n" if lines and not lines.endswith("\n") else "")
        _core.Guide(self._options(text))
        self._text = text
        return self

    def _options(self, text: str) -> _core.GuideOptions:
        own = _core.GuideText(text, self._origin)
        return _core.GuideOptions(
            own, config=self._config, settings=self._sizes, reverse=self._reverse
        )


GuideLike: TypeAlias = Guide | PathLike


def guide_options_of(guide: GuideLike | None, copies: Any = None) -> _core.GuideOptions:
    options = _core.GuideOptions() if guide is None else _options_from(guide)
    options.copies = arguments.copy_choices(copies)
    return options


def _options_from(guide: GuideLike) -> _core.GuideOptions:
    if isinstance(guide, str) and "\n" in guide:
        raise InvalidError(
            "guide= takes a name, a path or an sk.Guide; for a text, pass sk.Guide(text)"
        )
    own = guide if isinstance(guide, Guide) else Guide.open(guide)
    return own._options(own._text)

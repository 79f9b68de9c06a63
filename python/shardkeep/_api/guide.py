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
    """Returns `value` as one word of a rule's line."""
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
    """Rules for how model-parallel shards fit together, and what they are called elsewhere.

    Each method for a rule adds it after those that are there, and returns the guide, so calls can
    be chained. For each name, the first rule of a kind that matches counts. In a pattern, `*`
    matches any text and `{n}` a number. A size is a number, or an expression over the config.

    Args:
        text: Rules in the format of a guide's file. By default it starts with none.
        config: Where the sizes that rules name come from: a dict, an object such as transformers'
            config or Megatron's args, or the path of a JSON file.
        **sizes: Sizes by name, which take precedence over `config`.

    Raises:
        InvalidError: If a rule is malformed, here or in a method.

    Examples:
        >>> sk.save("old", {"model": {"fc.w": np.ones((2, 3))}})
        >>> guide = sk.Guide().rename("fc.w", "linear.weight", transpose=True)
        >>> sk.open("old", guide=guide)["model/linear.weight"].shape
        (3, 2)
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
        """Reads a built-in guide, or a guide's file.

        Args:
            source: The name of a built-in guide, such as "llama", or a path.
            config: As for `Guide`.
            **sizes: As for `Guide`.

        Returns:
            A new guide, to which more rules can be added.

        Examples:
            >>> guide = sk.Guide.open("llama", num_attention_heads=32, num_key_value_heads=8)
        """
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
        """Returns a copy whose renames go from right to left.

        Examples:
            >>> sk.save("new", {"model": {"weight": np.ones(2)}})
            >>> list(sk.open("new", guide=sk.Guide().rename("w", "weight").reversed()))
            ['model/w']
        """
        other = copy.copy(self)
        other._reverse = not self._reverse
        return other

    def include(self, name: str) -> Guide:
        """Adds the rules of a built-in guide.

        Args:
            name: The guide's name.

        Examples:
            >>> sk.Guide().include("megatron")
            Guide('include megatron\\n')
        """
        return self._add(f"include {_word('the name', name)}")

    def allow(self, risk: str) -> Guide:
        """Lets a read go on that would be refused for a risk.

        Args:
            risk: The risk's name, which the error gives.

        Examples:
            >>> sk.Guide().allow("unscaled-cast")
            Guide('allow unscaled-cast\\n')
        """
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
        """Says that each tensor-parallel rank has a part of these tensors.

        Args:
            *patterns: The names of the tensors.
            dim: The dimension that is cut. By default it is the first.
            sections: The proportions of a fused weight. Each rank has its part of every section.
                By default the tensor is one section.
            heads: As `sections`, but in heads. No head is cut, and ranks have copies of those that
                are fewer than the ranks.
            interleaved: With `heads`, whether the whole is ordered by key-value head. By default
                it is ordered by section.
            size: The size of the whole along `dim`, if it is cut unevenly. By default it is not.

        Examples:
            >>> sk.Guide().split("*.qkv.weight", heads=[32, 8, 8])
            Guide('split *.qkv.weight heads=32,8,8\\n')
        """
        options = {"sections": sections, "heads": heads, "interleaved": interleaved, "size": size}
        return self._rule("split", patterns, "", (), dim=dim, **options)

    def replicate(self, *patterns: str) -> Guide:
        """Says that tensor-parallel ranks have equal copies, which are compared when read.

        Args:
            *patterns: The names of the tensors.

        Examples:
            >>> sk.Guide().replicate("*norm*")
            Guide('replicate *norm*\\n')
        """
        return self._rule("replicate", patterns)

    def average(self, *patterns: str) -> Guide:
        """Says that tensor-parallel ranks' copies may differ. Another layout gets their mean.

        Args:
            *patterns: The names of the tensors.

        Examples:
            >>> sk.Guide().average("*.router.bias")
            Guide('average *.router.bias\\n')
        """
        return self._rule("average", patterns)

    def pad(self, *patterns: str, size: Size, multiple: Size = 1, dim: Size = 0) -> Guide:
        """Says that these tensors end in padding, which is dropped when they are read.

        Args:
            *patterns: The names of the tensors.
            size: The size without padding.
            multiple: Each tensor-parallel rank's part is padded to a multiple of this. By default
                the tensor is padded only until the ranks divide it.
            dim: The padded dimension. By default it is the first.

        Examples:
            >>> sk.Guide().pad("embed.weight", size=50257, multiple=128)
            Guide('pad embed.weight size=50257 multiple=128\\n')
        """
        return self._rule("pad", patterns, size=size, multiple=multiple, dim=dim)

    def tie(self, pattern: str, to: str | None = None) -> Guide:
        """Says that a tensor is another under a second name, as on the last pipeline stage.

        Args:
            pattern: The second name.
            to: The first name. By default, several stages have `pattern` itself, and the first
                stage's copy counts.

        Examples:
            >>> sk.Guide().tie("head.weight", to="embed.weight")
            Guide('tie head.weight = embed.weight\\n')
        """
        return self._rule("tie", [pattern], *(() if to is None else ("=", to)))

    def layers(self, *patterns: str, count: Size | None = None) -> Guide:
        """Says that each pipeline stage counts the `{n}` in these names from 0.

        Args:
            *patterns: The names of the tensors.
            count: The number of layers in all. By default there are as many as the checkpoint has,
                and a missing stage cannot always be noticed.

        Examples:
            >>> sk.Guide().layers("layers.{n}.*", count=24)
            Guide('layers layers.{n}.* count=24\\n')
        """
        return self._rule("layers", patterns, count=count)

    def experts(self, *patterns: str, count: Size | None = None) -> Guide:
        """Says that each expert-parallel rank counts the `{n}` in these names from 0.

        Args:
            *patterns: The names of the tensors.
            count: The number of experts in all. By default there are as many as the checkpoint has.

        Examples:
            >>> sk.Guide().experts("*.experts.{n}.*", count=8)
            Guide('experts *.experts.{n}.* count=8\\n')
        """
        return self._rule("experts", patterns, count=count)

    def first(self, *patterns: str) -> Guide:
        """Says that the first pipeline stage has these tensors, which are in no layer.

        Args:
            *patterns: The names of the tensors.

        Examples:
            >>> sk.Guide().first("embed.*")
            Guide('first embed.*\\n')
        """
        return self._rule("first", patterns)

    def last(self, *patterns: str) -> Guide:
        """Says that the last pipeline stage has these tensors, which are in no layer.

        Args:
            *patterns: The names of the tensors.

        Examples:
            >>> sk.Guide().last("head.*")
            Guide('last head.*\\n')
        """
        return self._rule("last", patterns)

    def drop(self, *patterns: str) -> Guide:
        """Leaves these tensors out of what is read.

        Args:
            *patterns: The names of the tensors.

        Examples:
            >>> sk.Guide().drop("*.inv_freq")
            Guide('drop *.inv_freq\\n')
        """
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
        interleaved: bool = False,
        beside: str | None = None,
    ) -> Guide:
        """Renames tensors, takes a fused weight apart, or fuses several.

        A `{n}` that only one side has is the first dimension of the other, as for stacked layers.

        Args:
            old: The stored name, or several to fuse.
            new: The new name, or several to take `old` apart into.
            sections: The proportions of the fused weight's parts.
            groups: The number of groups in the fused weight, each with its part of every section.
                By default the sections are not interleaved.
            dim: The fused dimension. By default it is the first.
            transpose: Whether a matrix is also transposed.
            interleaved: Whether the equal sections of `old` take turns in `new`, index by index.
            beside: The name of another parameter. The rule applies only where that is there too.

        Examples:
            >>> sk.Guide().rename("qkv", ["q", "k", "v"], sections=[4, 1, 1])
            Guide('rename qkv -> q, k, v sections=4,1,1\\n')
        """
        options = {"sections": sections, "groups": groups, "transpose": transpose}
        options |= {"interleaved": interleaved, "beside": beside}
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
    if isinstance(guide, str) and "\n" in guide:
        raise InvalidError(
            "guide= takes a name, a path or an sk.Guide; for a text, pass sk.Guide(text)"
        )
    own = guide if guide is None or isinstance(guide, Guide) else Guide.open(guide)
    options = _core.GuideOptions() if own is None else own._options(own._text)
    options.copies = arguments.copy_choices(copies)
    return options

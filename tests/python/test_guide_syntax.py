"""Guides as people type them, and as Python builds them."""

import json
import re
import types

import pytest
from by_hand import numbered, weights_in, write_deepspeed
from helpers import ROOT, cli

import shardkeep as sk


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("splt w", "'splt' is no kind of rule; did you mean split?"),
        ("split", "pattern"),
        ("split w dims=1", "did you mean dim=?"),
        ("split w dim = 1", "no blank around '='"),
        ("split a b", "A comma goes between patterns"),
        ("split a,b", "a blank follows each comma"),
        ('split "w"', "Patterns have no quotes"),
        ("split w dim=1 dim=0", "dim= is given twice"),
        ("split w sections=1, 1", "must have no blanks"),
        ("split w sections=1,0", "must be at least 1, not 0"),
        ("split w sections=2", "as in sections=1,1"),
        ("split w size=4 heads=2", "give only one of"),
        ("split w interleaved", "interleaved needs heads="),
        ("split w ranges=0-4", "is no range such as 0:4"),
        ("split w dim=1.5", "1.5"),
        ("split re:(w", "regular expression"),
        ("split a.{n", "a.{n"),
        ("replicate w dim=1", "is no option of replicate"),
        ("layers blocks.*", "must have one number"),
        ("rename a b", "write rename OLD -> NEW"),
        ("rename a->b", "stands where a pattern should"),
        ("rename a \u2192 b", "typographic"),
        ("rename a.* -> b", "does not have the same wildcards"),
        ("rename a -> b, c", "2 names need sections= with 2 numbers"),
        ("rename a, b -> c, d sections=1,1", "only on one side"),
        ("rename a.{n} -> b.{m}", "a number that the left side does not give"),
        ("tie a.{n} = b", "must have the same numbers"),
        ("include lama", "'llama'"),
        ("let size 4", "write let NAME = VALUE"),
        ("let size = 4 / 0", "4 / 0"),
    ],
)
def test_a_bad_line_is_named(line, message):
    with pytest.raises(sk.Error, match=f"line 3 of the guide: .*{re.escape(message)}"):
        sk.Guide(f"# A comment.\n\n{line}\nreplicate w")


@pytest.fixture
def halves(tmp_path):
    return write_deepspeed(tmp_path / "tag", [{"w": numbered(2, 3, start=s)} for s in (0, 6)])


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbfsplit w dim=1\r\n",
        b"\r\n\tsplit\tw   dim=1  # why\r",
        b"split w dim=-1",
        b"split w if=0\nsplit w if=unknown\nsplit * dim=1\nsplit w optional",
        b"let axis = (2 + 4) / 3 - 1\nsplit re:[v-x] dim=axis",
        b"let axis = unknown or 1\nsplit w dim=axis if=axis==1",
    ],
)
def test_spellings_of_one_rule(tmp_path, halves, text):
    (tmp_path / "g").write_bytes(text)
    assert weights_in(halves, tmp_path / "g")["w"].tolist() == [
        [0, 1, 2, 6, 7, 8],
        [3, 4, 5, 9, 10, 11],
    ]


def test_what_is_no_guide(tmp_path, halves):
    (tmp_path / "g").write_text("split w", encoding="utf-16")
    assert "is not text in UTF-8" in cli("inspect", halves, "--guide", tmp_path / "g", status=2)
    assert "none of the built-in guides: 'bloom'" in cli("verify", halves, "--guide", "x", status=2)
    assert "--set takes NAME=NUMBER" in cli("inspect", halves, "--set", "size", status=2)
    with pytest.raises(sk.Error, match=r"pass sk\.Guide\(text\)"):
        sk.open(halves, guide="split w\n")
    with pytest.raises(sk.Error, match="no blanks"):
        sk.Guide().split("w dim=1")


def test_where_sizes_come_from(tmp_path, halves):
    text = "pad w size=vocab_size\nsplit w"
    rows = lambda guide: len(weights_in(halves, guide)["w"])  # noqa: E731
    (tmp_path / "config.json").write_text(json.dumps({"vocab_size": 3, "model_type": "x"}))
    assert rows(sk.Guide(text)) == 3
    assert rows(sk.Guide(text, config={"vocab_size": 2})) == 2
    assert rows(sk.Guide(text, config=types.SimpleNamespace(vocab_size=1))) == 1
    assert rows(sk.Guide(text, config={"vocab_size": 1, "padded_vocab_size": 4, "x": 1.5})) == 4
    assert rows(sk.Guide("let vocab_size = 2\n" + text, config=tmp_path)) == 2
    assert rows(sk.Guide("let vocab_size = 2\n" + text, config=tmp_path, vocab_size=1)) == 1
    with pytest.raises(sk.Error, match="line 1 of the guide needs n_head, which no config gives"):
        rows(sk.Guide("split w heads=n_head"))
    assert "'vocab' is set, but no guide uses it" in cli("inspect", halves, "--set", "vocab=1")


def test_python_builds_the_same_lines():
    guide = (
        sk.Guide()
        .split("a", "b", dim=1, sections=[2, "kv"])
        .split("c", heads=(8, 2, 2), interleaved=True)
        .replicate("d")
        .average("e")
        .pad("f", size="vocab_size", multiple=8)
        .tie("g", "f")
        .layers("h.{n}.*", count=4)
        .experts("*.x.{n}")
        .first("f")
        .last("g")
        .drop("i")
        .rename("j", ["k", "l"], sections=(1, 1), groups=2, transpose=True)
        .include("megatron")
    )
    assert str(guide).splitlines() == [
        "split a, b dim=1 sections=2,kv",
        "split c heads=8,2,2 interleaved",
        "replicate d",
        "average e",
        "pad f size=vocab_size multiple=8",
        "tie g = f",
        "layers h.{n}.* count=4",
        "experts *.x.{n}",
        "first f",
        "last g",
        "drop i",
        "rename j -> k, l sections=1,1 groups=2 transpose",
        "include megatron",
    ]


def test_the_built_in_guides_are_listed_and_printed():
    names = cli("guide").split()
    assert {"gpt2", "bloom", "llama", "qwen2", "mistral", "mixtral", "megatron"} <= set(names)
    for name in names:
        assert cli("guide", name) == (ROOT / f"guides/{name}.guide").read_text()
        assert str(sk.Guide.open(name)) == f"include {name}\n"

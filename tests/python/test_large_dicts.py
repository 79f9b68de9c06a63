"""Dicts of very many plain values."""

import pytest
from helpers import python, run_ranks
from test_state import Holder

import shardkeep as sk
from shardkeep._state import large_dicts

MANY = large_dicts.MOST_NAMES + 1


def numbered(count, prefix="k"):
    return {f"{prefix}{number}": number for number in range(count)}


@pytest.mark.slow
def test_str_keys_take_no_more_memory_than_int_keys(tmp_path):
    code = """
import re, sys, shardkeep as sk
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
state = {"x": {%s(number): number for number in range(100_000)}}
before = peak()
sk.save(sys.argv[1], state)
sk.load(sys.argv[1], state)
print(peak() - before)
"""
    of_int, of_str = (int(python(code % kind, tmp_path / kind)) for kind in ("int", "str"))
    assert of_str < 1.5 * of_int


def test_only_the_dict_that_is_large_loses_its_names(path):
    nested = {f"row{number}": numbered(40) for number in range(40)}
    log = {"epoch": 3, "seen": numbered(MANY), "nested": nested}
    sk.save(path, {"log": log, "o": Holder(**numbered(MANY))})
    expected = {f"log/{key}": item for key, item in log.items()} | {"o": numbered(MANY)}
    assert sk.open(path).plain_values() == expected
    for live in (None, {}, {"epoch": 0, "seen": {"stale": 1}, "nested": {}}):
        sk.load(path, state := {"log": live, "o": Holder()})
        assert (state["log"], vars(state["o"])) == (log, numbered(MANY))
        assert live is None or live == log


def test_a_dict_may_grow_and_shrink_between_saves(path):
    sizes = [3, MANY - 1, MANY, 3 * MANY, 5]
    with sk.Checkpointer(path) as ckpt:
        for step, size in enumerate(sizes):
            ckpt.save(step, {"x": numbered(size)})
    for step, size in reversed(list(enumerate(sizes))):
        for live in ({}, dict.fromkeys(numbered(size))):
            with sk.Checkpointer(path) as ckpt:
                assert (ckpt.restore({"x": live}, step=step), live) == (step, numbered(size))


def test_a_large_dict_that_has_a_name_for_each_item_still_loads(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(large_dicts, "MOST_NAMES", 10**9)
        sk.save(path, {"x": numbered(3 * MANY), "o": Holder(**numbered(MANY))})
    assert len(sk.open(path).plain_values()) == 4 * MANY
    for live in (None, {}, dict.fromkeys(numbered(3 * MANY))):
        sk.load(path, state := {"x": live, "o": Holder()})
        assert (state["x"], vars(state["o"])) == (numbered(3 * MANY), numbered(MANY))


@pytest.mark.parametrize("sizes", [(MANY, MANY), (MANY, 3), (3, MANY)])
def test_ranks_may_hold_different_keys(path, sizes):
    parts = [numbered(size, f"rank{rank}.") for rank, size in enumerate(sizes)]

    def work(rank):
        sk.save(path, {"x": parts[rank]})
        sk.load(path, state := {"x": dict.fromkeys(parts[rank])})
        return state["x"]

    assert run_ranks(2, work) == parts
    sk.load(path, state := {"x": {}})
    assert state["x"] == parts[0] | parts[1]


def test_items_that_differ_among_ranks_load_only_on_as_many(path):
    def work(rank):
        sk.save(path, {"x": numbered(MANY) | {"own": rank}})
        sk.load(path, state := {"x": {}})
        return state["x"]["own"]

    assert run_ranks(2, work) == [0, 1]
    with pytest.raises(sk.InvalidError, match="'x/own' differs among the ranks"):
        sk.load(path, {"x": {}})

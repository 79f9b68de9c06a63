"""Dataclasses, enums, namespaces, times and generators come back without any pickle."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import random
import types

import numpy as np
import pytest
import torch
from helpers import bits, cli, python, run_ranks
from test_state import Holder

import shardkeep as sk


class Phase(enum.Enum):
    WARMUP = 1
    DECAY = ("cosine", 2)
    DONE = print


class Level(enum.IntEnum):
    LOW = 0
    HIGH = 1


class Side(str, enum.Enum):
    LEFT = "l"
    RIGHT = "r"


class Parts(enum.Flag):
    A = 1
    B = 2
    C = 4


@dataclasses.dataclass(frozen=True)
class Shape:
    width: object
    phase: Phase = Phase.WARMUP


@dataclasses.dataclass(slots=True)
class Count:
    seen: object


@dataclasses.dataclass
class Progress:
    step: object
    best: object = None
    history: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.derived = [self.step]

    @functools.cached_property
    def doubled(self):
        return 2 * self.step


def values(n):
    zone = datetime.timezone(datetime.timedelta(hours=n))
    return {
        "enums": [list(Phase)[n], Level(n % 2), list(Side)[n % 2], Parts(3 * n), Parts(0)],
        "enum": list(Phase)[n],
        "keys": {Shape(n): {Parts(n)}, list(Phase)[n]: n},
        "datetime": datetime.datetime(2020, 1, 2, 3, 4, 5, n, zone),
        "times": (datetime.date(2020, 1, 1 + n), datetime.time(n), datetime.timedelta(-n, 2, 3)),
        "frozen": Shape(Shape(n), list(Phase)[n]),
        "slots": Count(n),
        "nested": Progress(Count(n), Shape(n), [Progress(k) for k in range(3 - n)]),
        "tensors": Progress(torch.full((2,), n), Shape(np.full(1, n)), [Count(torch.tensor(n))]),
        "arguments": argparse.Namespace(lr=n / 2, inner=types.SimpleNamespace(sizes=[n] * n)),
    }


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("wrap", [dict, Holder, types.SimpleNamespace])
@pytest.mark.parametrize("n", [1, 2])
def test_they_come_back_in_their_classes(path, wrap, is_built, n):
    state = {"o": wrap(**dict.fromkeys(values(0)) if is_built else values(0))}
    with sk.Checkpointer(path) as ckpt:
        assert ckpt.restore({"o": wrap(**values(0))}) is None
        ckpt.save(1, {"o": wrap(**values(n))})
    with sk.Checkpointer(path) as ckpt:
        assert ckpt.restore(state) == 1
    assert repr(getattr(state["o"], "__dict__", state["o"])) == repr(values(n))


@pytest.mark.parametrize("wrap", [dict, Holder, lambda **x: Holder(deep=[x])])
def test_what_is_mutable_is_filled_in_place(path, wrap):
    def make(n):
        progress = Progress(n, Count(n))
        return {"a": progress, "again": progress, "b": argparse.Namespace(**{"x": n, f"k{n}": 1})}

    saved, live = make(1), make(0)
    saved["b"].k0, count = 2, live["a"].best
    assert live["a"].doubled == 0
    sk.save(path, {"o": wrap(**saved)})
    sk.load(path, {"o": wrap(**live)})
    assert (live, count, live["a"].derived, live["a"].doubled) == (saved, Count(1), [1], 2)


def test_one_object_under_two_names_gets_each_value(path):
    sk.save(path, {"best": Count(1), "last": Count(2), "all": [Count(3), Count(4)]})
    sk.load(path, state := {"best": (one := Count(0)), "last": one, "all": [one, one]})
    assert state == {"best": Count(1), "last": Count(2), "all": [Count(3), Count(4)]}


def test_a_dataclass_may_hold_the_model_and_its_optimizer(path):
    def make():
        model = torch.nn.Linear(2, 2)
        return Progress(0, Shape(model), [torch.optim.Adam(model.parameters())])

    def step(state):
        state.best.width(torch.ones(2)).square().sum().backward()
        state.history[0].step()
        state.history[0].zero_grad()
        return bits(state.best.width.weight)

    saved, loaded = make(), make()
    step(saved)
    sk.save(path, {"state": saved})
    sk.load(path, {"state": loaded})
    assert step(loaded) == step(saved)
    with pytest.raises(sk.InvalidError, match="saved with modules or other objects"):
        sk.load(path, {"state": Progress(0)})


def test_a_class_that_has_changed_is_noticed(path):
    sk.save(path, {"x": Count(1), "list": [Count(1)], "phase": Phase.DECAY})
    other = dataclasses.make_dataclass("Count", ["new"])
    with pytest.raises(sk.InvalidError, match="lacks 'x/new'"):
        sk.load(path, {"x": other(0)})
    result = sk.load(path, state := {"x": other(0)}, strict=False)
    assert (result.missing, result.unused, vars(state["x"])) == (["x/new"], ["x/seen"], {"new": 0})
    with pytest.raises(sk.InvalidError, match=r"fields \(seen\) in the checkpoint, but \(new\)"):
        sk.load(path, {"list": [other(0)]})
    with pytest.raises(sk.InvalidError, match=r"Phase\.DECAY, and the program has no such member"):
        sk.load(path, {"phase": enum.Enum("Phase", "WARMUP").WARMUP})
    renumbered = enum.Enum("Phase", "DECAY WARMUP")
    sk.load(path, state := {"phase": renumbered.WARMUP})
    assert state["phase"] is renumbered.DECAY


def test_a_load_imports_nothing_and_calls_no_constructor(path, monkeypatch):
    sk.save(path, {"a": Progress(1), "b": Level.HIGH, "c": torch.Generator(), "d": [Count(2)]})
    code = """
import sys, shardkeep as sk
for key in "abcd":
    try:
        sk.load(sys.argv[1], {key: None})
    except sk.InvalidError as error:
        print(error)
found = sk.open(sys.argv[1]).plain_values()
print(found["a/step"], found["b"], found["d"], {"torch", "test_everyday_values"} & set(sys.modules))
"""
    said = python(code, path)
    assert "1 1 [{'seen': 2}] set()" in said and said.count("test_everyday_values.") == 3
    assert "Generator, which the program has not imported" in said
    monkeypatch.setattr(Progress, "__post_init__", lambda _: pytest.fail("it was called"))
    sk.load(path, state := {"a": None})
    assert vars(state["a"]) == {"step": 1, "best": None, "history": [], "derived": [1]}


def test_the_program_shows_and_exports_them(path, tmp_path):
    day, saved = datetime.date(2020, 1, 2), [Count(Level.HIGH), datetime.timedelta(1)]
    sk.save(path, {"a": Count(torch.ones(1)), "day": day, "list": saved})
    shown = cli("inspect", path)
    assert "date.fromisoformat('2020-01-02')" in shown
    assert "[Count({'seen': Level.HIGH}), timedelta(1, 0, 0)]" in shown
    cli("convert", path, tmp_path / "out.pt")
    expected = {"a": {"seen": 1}, "day": "2020-01-02", "list": [{"seen": 1}, [1, 0, 0]]}
    assert torch.load(tmp_path / "out.pt") == expected


def test_arguments_and_times_may_differ_among_ranks(path):
    def make(rank, lr):
        began = datetime.datetime(2020, 1, 1, microsecond=rank + lr)
        return {"args": argparse.Namespace(lr=lr, local_rank=rank), "began": began}

    def load(rank, shift):
        sk.load(path, state := make(rank + shift, 0))
        return state["args"].lr, state["args"].local_rank, state["began"].microsecond

    run_ranks(2, lambda rank: sk.save(path, make(rank, 5)))
    assert run_ranks(2, load, 10) == [(5, 0, 5), (5, 1, 6)]
    assert run_ranks(3, load, 0) == [(5, rank, 5) for rank in range(3)]
    with pytest.raises(sk.InvalidError, match="'args/local_rank' differed among the ranks"):
        sk.load(path, {"args": None})


GENERATORS = {
    "torch": (lambda n: torch.Generator().manual_seed(n), lambda g: torch.randn(3, generator=g)),
    "numpy": (np.random.default_rng, lambda g: [g.random(dtype="f"), g.spawn(1)[0].random()]),
    "philox": (lambda n: np.random.Generator(np.random.Philox(n)), lambda g: g.random(3)),
    "bits": (np.random.MT19937, lambda g: g.random_raw(3)),
    "legacy": (np.random.RandomState, lambda g: g.randn(3)),
    "python": (random.Random, lambda g: [g.gauss(0, 1) for _ in range(3)]),
}


def generators(seed):
    return {key: make(seed) for key, (make, _) in GENERATORS.items()}


def draws(held):
    return [tuple(map(float, draw(held[key]))) for key, (_, draw) in GENERATORS.items()]


@pytest.mark.parametrize("wrap", [dict, Holder, types.SimpleNamespace, lambda **x: sk.PerRank(x)])
def test_generators_go_on_where_they_were(path, wrap):
    saved, live = generators(1), generators(2)
    draws(saved)
    sk.save(path, {"filled": wrap(**saved), "built": saved})
    sk.load(path, state := {"filled": wrap(**live), "built": None})
    assert draws(live) == draws(state["built"]) == draws(saved)


def test_a_generator_of_another_kind_is_refused_before_anything_changes(path):
    sk.save(path, {"w": np.ones(1), "g": np.random.default_rng(0)})
    for other in (np.random.Generator(np.random.SFC64()), random.Random(), torch.Generator()):
        with pytest.raises(sk.InvalidError, match=r"'g' is a \w+, and cannot take"):
            sk.load(path, {"w": (weight := np.zeros(1)), "g": other}, strict=False)
        assert weight == 0


@pytest.mark.parametrize("saved_by", [1, 2])
def test_generators_on_any_ranks(path, saved_by):
    def save(rank):
        state = {"shared": generators(7)}
        state |= {key: generators(10 + rank) for key in ("own", "pairs", "blank")}
        sk.save(path, state)
        return {key: draws(held) for key, held in state.items()}

    def load(rank):
        seeds = {"shared": 0, "own": rank, "pairs": rank // 2, "blank": 0}
        sk.load(path, state := {key: generators(seed) for key, seed in seeds.items()})
        return {key: draws(held) for key, held in state.items()}

    def count(results, key):
        return {len(set(own)) for own in zip(*(result[key] for result in results), strict=True)}

    saved = run_ranks(saved_by, save)
    assert run_ranks(saved_by, load) == saved
    loaded = run_ranks(3, load)
    assert run_ranks(3, load) == loaded
    assert all(result["shared"] == saved[0]["shared"] for result in loaded)
    assert count(saved + loaded, "own") == {saved_by + 3}
    assert count(loaded, "pairs") == {2} and loaded[0]["pairs"] == loaded[1]["pairs"]
    assert count(loaded, "blank") == {1 if saved_by == 1 else 3}


def test_flags_with_no_name_and_a_deque_that_has_filled_up(path):
    flags = enum.IntFlag("Flags", "A B")
    sk.save(path, {"flags": flags(9), "recent": collections.deque([torch.ones(2)], 3)})
    state = {"flags": flags.A, "recent": (recent := collections.deque(maxlen=3))}
    sk.load(path, state)
    assert state["flags"] is flags(9) and [x.tolist() for x in recent] == [[1, 1]]

"""Plain values, containers, objects and names, in one process."""

import collections
import pathlib
import random

import numpy as np
import pytest
import torch
from helpers import bits, data_files
from hypothesis import given, settings
from hypothesis import strategies as st

import shardkeep as sk

ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
KEYS = st.text() | st.sampled_from(["$tuple", "@0", "a/b", "%2F", ""]) | st.integers()
VALUES = st.recursive(
    ATOMS | st.integers(2**62, 2**130) | st.complex_numbers(),
    lambda inner: (
        st.lists(inner, max_size=4)
        | st.lists(inner, max_size=4).map(tuple)
        | st.dictionaries(KEYS | st.tuples(st.integers()), inner, max_size=4)
    ),
    max_leaves=12,
)


@settings(max_examples=150)
@given(value=VALUES)
def test_values_come_back_with_their_types(tmp_path_factory, value):
    path = tmp_path_factory.mktemp("value")
    sk.save(path, {"v": value})
    state = {"v": None}
    sk.load(path, state)
    assert repr(state["v"]) == repr(value)


def test_less_common_values(path):
    values = [
        {3, 1, 2},
        frozenset(["a"]),
        bytearray(b"\0\xff"),
        range(1, 9, 2),
        collections.deque([1, 2], maxlen=5),
        collections.Counter({30: 1, 80: 2}),
        collections.Counter("aab"),
        collections.OrderedDict(b=1, a=2),
        pathlib.Path("data/train"),
        np.float32(0.1),
        np.int64(2**62),
        np.bool_(True),
        torch.bfloat16,
        torch.device("cuda:1"),
        torch.Size([2, 3]),
        "\ud800 \n\t",
        -0.0,
    ]
    sk.save(path, dict(enumerate(values)))
    loaded = [None] * len(values)
    sk.load(path, loaded)
    assert list(map(repr, loaded)) == list(map(repr, values))


def test_containers_are_filled_in_place(path):
    point = collections.namedtuple("point", "x y")
    sk.save(
        path,
        {
            "history": [1.5, 2.5],
            "best": {"loss": 0.1, "at": (3, 4)},
            "seen": {"b": 1, "a": {"c": 2}},
            "mixed": (np.ones(2), 7, [np.full(1, 2.0), "x"]),
            "point": point(1, 2),
        },
    )
    history, best, seen, array = [], {"loss": None, "at": None}, {}, np.zeros(2)
    state = {"history": history, "best": best, "seen": seen, "point": point(0, 0)}
    state["mixed"] = (array, 0, [np.zeros(1), ""])
    sk.load(path, state)
    assert (history, best) == ([1.5, 2.5], {"loss": 0.1, "at": (3, 4)})
    assert repr(seen) == "{'b': 1, 'a': {'c': 2}}"
    assert state["mixed"][0] is array
    assert repr(state["mixed"]) == "(array([1., 1.]), 7, [array([2.]), 'x'])"
    assert state["point"].y == 2


def test_names_join_escaped_keys(path):
    state = {"a/b": np.zeros(1), "a": {"b": np.ones(1), "@1": np.ones(2), "50%": np.ones(3)}}
    state |= {"list": [np.ones(4)], "__metadata__": np.ones(5), 'é "q"\n': np.ones(6)}
    sk.save(path, state)
    names = ["a%2Fb", "a/b", "a/%401", "a/50%25", "list/0", "__metadata__", 'é "q"\n']
    assert list(sk.open(path)) == names
    loaded = dict.fromkeys(state)
    sk.load(path, loaded)
    assert repr(loaded) == repr(state)


class Buffer:
    """An object whose state_dict is its own dict, and has little in it at first."""

    def __init__(self):
        self.contents = {"items": [], "by_id": {}, "mean": None, "count": 0, "fixed": np.zeros(2)}

    def state_dict(self):
        return self.contents

    def load_state_dict(self, contents):
        self.contents.clear()
        self.contents.update(contents)


def test_a_fresh_object_gets_all_that_was_saved(path):
    saved = Buffer()
    saved.contents |= {
        "items": [torch.full((2,), float(i)) for i in range(12)],
        "by_id": {7: (np.arange(3), "x"), -1: np.ones(1, np.int8)},
        "mean": torch.tensor(0.5),
        "count": 12,
        "fixed": np.ones(2),
        "late": {"a": 1},
    }
    sk.save(path, {"buffer": saved})
    loaded = Buffer()
    sk.load(path, {"buffer": loaded})
    assert repr(loaded.contents) == repr(saved.contents)


def test_a_failure_in_an_object_is_an_error_with_its_cause(path):
    class Broken(Buffer):
        def state_dict(self):
            raise ZeroDivisionError("mine")

    with pytest.raises(sk.Error, match="ZeroDivisionError: mine") as caught:
        sk.save(path, {"b": Broken()})
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def cyclic():
    state = {"w": np.ones(1)}
    state["self"] = state
    return state


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"args": {"f": print}}, "'args/f' holds a builtin_function"),
        ({"a": {1: np.ones(1), "1": np.ones(1)}}, "int keys and str keys"),
        ({1: np.ones(1), "1": np.ones(1)}, "two entries"),
        ({"a": {(1, 2): np.ones(1)}}, r"key \(1, 2\)"),
        (torch.nn.Linear(1, 1), "give it a name"),
        (cyclic(), "contains itself"),
        ({"w": sk.Shard([1, 2], (2,), (0,))}, "not of a tensor"),
        ({"w": sk.Shard(np.ones(2), (4,), (0,))}, "gap"),
        ({"w": sk.PerRank(sk.Shard(np.ones(2), (2,), (0,)))}, "cannot be in a PerRank"),
    ],
)
def test_states_that_cannot_be_saved(path, state, message):
    with pytest.raises(sk.Error, match=message):
        sk.save(path, state)


def draw():
    return random.random(), random.gauss(0, 1), np.random.normal(), torch.rand(1).item()


def test_rng_is_exact_and_saving_does_not_advance_it(path):
    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1), draw()

    seed()
    expected = draw()
    seed()
    sk.save(path, {"rng": sk.RNG()})
    assert draw() == expected
    sk.load(path, {"rng": sk.RNG()})
    assert draw() == expected


class Tied(torch.nn.Module):
    """Two tied pairs, neither first; a frozen layer; buffers; a child that is called "module"."""

    def __init__(self):
        super().__init__()
        self.module = torch.nn.Linear(64, 64).requires_grad_(False)
        self.a, self.b, self.c, self.d = (torch.nn.Linear(64, 64, bias=False) for _ in range(4))
        self.c.weight, self.d.weight = self.b.weight, self.a.weight
        self.norm = torch.nn.BatchNorm1d(64)
        self.register_buffer("table", torch.randn(5))
        self.register_buffer("scratch", torch.zeros(5), persistent=False)


def test_ties_frozen_weights_and_buffers(path):
    saved, loaded = Tied(), Tied()
    sk.save(path, {"model": saved})
    assert list(sk.open(path)) == [f"model/{key}" for key in saved.state_dict()]
    assert data_files(path)[0].stat().st_size < 3.5 * 64 * 64 * 4  # Three matrices, not five.
    loaded.d.weight = torch.nn.Parameter(
        torch.empty(64, 64)
    )  # An alias can fill a tensor of its own.
    for tensor in loaded.state_dict().values():
        tensor.fill_(float("nan") if tensor.is_floating_point() else -1)
    sk.load(path, {"model": loaded})
    for key, tensor in saved.state_dict().items():
        assert bits(loaded.state_dict()[key]) == bits(tensor), key


def test_tensors_that_were_saved_apart_can_be_tied_only_if_equal(path, tmp_path):
    tied = torch.zeros(3)
    sk.save(path, {"a": torch.ones(3), "b": torch.ones(3)})
    sk.load(path, {"a": tied, "b": tied})
    assert tied.tolist() == [1, 1, 1]
    sk.save(tmp_path / "other", {"a": torch.ones(3), "b": torch.zeros(3)})
    with pytest.raises(sk.Error, match="'a' and 'b' are one tensor in the state"):
        sk.load(tmp_path / "other", {"a": tied, "b": tied})


def test_wrappers_leave_no_trace_in_names(path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    def wrapped():
        model = Tied()
        model.module = checkpoint_wrapper(model.module)
        model.norm = torch.compile(model.norm, backend="eager")
        return torch.compile(torch.nn.DataParallel(model), backend="eager")

    saved, plain, loaded = wrapped(), Tied(), wrapped()
    sk.save(path, {"model": saved})
    sk.load(path, {"model": plain})
    sk.load(path, {"model": loaded})
    for other in (plain, loaded):
        assert list(map(bits, other.parameters())) == list(map(bits, saved.parameters()))


class Custom(torch.nn.Linear):
    extra = None

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("extra", [7, {"mode": "fp8"}, torch.ones(2)], ids=repr)
def test_extra_state_that_begins_as_none_is_restored(path, bias, extra):
    saved, loaded = Custom(2, 2, bias), Custom(2, 2, bias)
    saved.extra = extra
    sk.save(path, {"model": saved})
    sk.load(path, {"model": loaded})
    assert repr(loaded.extra) == repr(extra)


def test_extra_state_hooks_and_copies_reach_the_module(path):

    def halved(module, state_dict, prefix, metadata):
        state_dict[prefix + "weight"] = state_dict[prefix + "weight"].detach().double()

    saved, loaded = Custom(2, 2), Custom(2, 2)
    saved.extra = {"scale": torch.ones(2), "mode": "fp8"}
    for module in (saved, loaded):
        module.register_state_dict_post_hook(halved)
    sk.save(path, {"model": saved})
    sk.load(path, {"model": loaded})
    assert repr(loaded.extra) == repr(saved.extra)
    assert bits(loaded.weight) == bits(saved.weight)

    hooked, calls = torch.nn.Linear(2, 2), []
    hooked.register_load_state_dict_post_hook(lambda module, _: calls.append(bits(module.bias)))
    sk.load(path, {"model": hooked}, strict=False)
    assert calls == [bits(saved.bias)]


class Holder:
    def __init__(self, **contents):
        vars(self).update(contents)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, contents):
        vars(self).update(contents)


def test_load_state_dict_is_never_given_the_live_tensors(path):
    class Resetting(Holder):
        def load_state_dict(self, contents):
            self.total.zero_().add_(contents["total"])

    class Reinitializing(torch.nn.Linear):
        def _load_from_state_dict(self, *args):
            self.reset_parameters()
            super()._load_from_state_dict(*args)

    def job(fill):
        model = torch.nn.Sequential(Reinitializing(2, 2), torch.nn.Linear(2, 2))
        state = {"model": model, "best": Holder(weights=model.state_dict())}
        state["sum"] = Resetting(total=torch.full((2,), fill))
        return state | {"optimizer": torch.optim.Adam(model.parameters())}

    saved, loaded = job(1.0), job(0.0)
    saved["best"].weights = {key: tensor + 1 for key, tensor in saved["best"].weights.items()}
    sk.save(path, saved)
    sk.load(path, loaded)
    assert list(map(bits, loaded["model"].parameters())) == list(
        map(bits, saved["model"].parameters())
    )
    assert bits(loaded["best"].weights["1.bias"]) == bits(saved["best"].weights["1.bias"])
    assert loaded["sum"].total.tolist() == [1, 1]


def test_an_object_may_have_grown_or_shrunk(path):
    one = torch.ones(1)
    saved = Holder(grown=torch.ones(3), short=[one], none=None, queue=collections.deque([one], 3))
    loaded = Holder(
        grown=torch.empty(0), short=[one * 0, 7], none=[one], queue=collections.deque(maxlen=3)
    )
    sk.save(path, {"o": saved})
    sk.load(path, {"o": loaded})
    assert repr(vars(loaded)) == repr(vars(saved))
    with pytest.raises(sk.Error, match="has shape"):
        sk.load(path, {"o": Holder(**vars(saved) | {"grown": torch.ones(2)})})


def test_what_could_not_be_restored_is_never_passed_over(path):
    sk.save(path, ((torch.ones(1), 7),))
    with pytest.raises(sk.Error, match="tuple cannot be filled"):
        sk.load(path, ((torch.ones(1), 0),))
    for placeholder in ({}, sk.PerRank({}), Holder()):
        with pytest.raises(sk.Error, match="lacks 'data'"):
            sk.load(path, {0: None, "data": placeholder})


def test_modules_in_a_per_rank_list_stay_modules(path):
    saved, loaded = ([torch.nn.ReLU(), torch.nn.Linear(2, 2)] for _ in range(2))
    sk.save(path, {"own": sk.PerRank(saved)})
    sk.load(path, {"own": sk.PerRank(loaded)})
    assert bits(loaded[1].weight) == bits(saved[1].weight)

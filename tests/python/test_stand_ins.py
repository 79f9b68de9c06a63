"""A load gives each object in its own class and each list in its own length, or it fails."""

import collections
import dataclasses
import enum
import io
import time
import types

import numpy as np
import pytest
import torch
from helpers import bits, cli, python, run_ranks
from test_state import Holder
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import shardkeep as sk

Move = collections.namedtuple("Move", "state reward")


class Table(dict):
    pass


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Bounded(collections.OrderedDict):
    def __init__(self, limit, **items):
        super().__init__(items)
        self.limit = limit


@dataclasses.dataclass
class Progress:
    step: int


def shown(node):
    """With the class of each container, which a repr may not have."""
    if isinstance(node, dict | collections.UserDict):
        items = [(shown(key), shown(item)) for key, item in node.items()]
        return type(node), getattr(node, "default_factory", None), items
    if isinstance(node, list | tuple | collections.deque):
        return type(node), getattr(node, "maxlen", None), list(map(shown, node))
    return repr(node)


@pytest.mark.parametrize("leaf", [1.5, torch.ones(2)], ids=["values", "tensors"])
@pytest.mark.parametrize("wrap", [dict, Holder], ids=["dict", "object"])
def test_containers_that_are_built_anew_have_their_classes(path, leaf, wrap):
    saved = {
        "moves": collections.deque([Move(leaf, 1), Move(leaf, 2)], 5),
        "lists": collections.defaultdict(list, a=[leaf]),
        "table": Table({3: Table(a=leaf)}),
        "attributes": Attributes(a=leaf),
        "by_move": {Move(0, 1): time.gmtime(0)},
    }
    sk.save(path, {"o": wrap(**saved)})
    sk.load(path, state := {"o": wrap(**dict.fromkeys(saved))})
    loaded = getattr(state["o"], "__dict__", state["o"])
    assert shown(loaded) == shown(saved)
    assert loaded["attributes"].a is loaded["attributes"]["a"]


def test_nested_containers_keep_the_classes_that_the_state_has(path):
    def holder(number):
        counts = collections.defaultdict(lambda: collections.defaultdict(lambda: 7))
        for key in range(number):
            counts[key][key] += 1
        nested = [Bounded(3, a=number), Attributes(b=number)]
        return Holder(counts=counts, nested=nested, user=collections.UserDict(w=np.full(1, number)))

    sk.save(path, {"o": holder(2)})
    sk.load(path, {"o": (loaded := holder(0))})
    assert (loaded.counts[1][1], loaded.counts[1]["new"], loaded.counts[9][9]) == (8, 7, 7)
    assert (loaded.nested[0].limit, loaded.nested[0]["a"], loaded.nested[1].b) == (3, 2, 2)
    assert shown(loaded.user) == shown(holder(2).user)


def test_classes_that_a_file_does_not_record_come_from_the_state(tmp_path):
    torch.save({"o": {"at": [(1, 2), {"a": {"b": 3}}]}}, tmp_path / "file.pt")
    live = Holder(at=[Move(0, 0), Table(a=Attributes(b=0))])
    sk.load(tmp_path / "file.pt", {"o": live})
    assert shown(live.at) == shown([Move(1, 2), Table(a=Attributes(b=3))])


@pytest.mark.parametrize("leaf", [1, np.ones(1)], ids=["values", "tensors"])
@pytest.mark.parametrize(
    "make",
    [lambda **items: Bounded(3, **items), lambda **items: collections.defaultdict(print, items)],
)
def test_what_is_more_than_its_items_needs_a_live_one(path, make, leaf):
    sk.save(path, {"w": np.ones(1), "x": [make(a=leaf)]})
    state = {"w": np.zeros(1), "x": None}
    for strict in (True, False):
        with pytest.raises(sk.InvalidError, match=r"'x/0' was saved from a .* cannot build anew"):
            sk.load(path, state, strict)
    assert state == {"w": 0, "x": None}
    for live in (make(a=leaf * 0), {"a": leaf * 0}):
        sk.load(path, state := {"x": [live]})
        assert (type(state["x"][0]), state["x"][0]) == (type(live), {"a": 1})


def test_a_program_without_the_class_or_the_framework_is_told(path):
    sk.save(path, {"moves": [Move(1, 2)], "dtype": torch.int8})
    code = """
import sys, shardkeep as sk
for key in ("moves", "dtype"):
    try:
        sk.load(sys.argv[1], {key: None})
    except sk.InvalidError as error:
        print(error)
print(sk.open(sys.argv[1]).plain_values(), "test_stand_ins" in sys.modules)
"""
    said = python(code, path)
    assert "'moves/0' was saved from a test_stand_ins.Move" in said and "import torch" in said
    assert "{'moves': [(1, 2)], 'dtype': 'int8'} False" in said


@pytest.mark.parametrize("leaf", [1, np.ones(1)], ids=["values", "tensors"])
def test_a_named_tuple_with_other_fields_is_refused(path, leaf):
    sk.save(path, {"move": Move(leaf, leaf)})
    swapped = collections.namedtuple("Move", "reward state")
    with pytest.raises(sk.InvalidError, match=r"fields \(state,reward\) in the checkpoint"):
        sk.load(path, {"move": swapped(leaf * 0, leaf * 0)})


def test_an_export_has_the_items_of_such_containers(path, tmp_path):
    sk.save(path, {"a": [Move(torch.ones(1), Table(n=Move(1, 2)))], "b": Table({3: torch.ones(1)})})
    cli("convert", path, tmp_path / "out.pt")
    expected = {"a": [(torch.ones(1), {"n": (1, 2)})], "b": {3: torch.ones(1)}}
    assert shown(torch.load(tmp_path / "out.pt")) == shown(expected)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("stored", [{"step": 3}, {"step": np.ones(1)}, "text"])
@pytest.mark.parametrize(
    "live", [Progress(0), types.SimpleNamespace(), enum.Enum("E", "A").A, io.BytesIO()]
)
def test_an_object_is_never_replaced_by_a_dict_or_a_text(path, live, stored, strict):
    sk.save(path, {"w": np.ones(1), "bare": stored, "o": Holder(inside=[stored])})
    for state in ({"bare": live}, {"o": Holder(inside=[live])}):
        with pytest.raises(sk.InvalidError, match="in the state, which a load cannot build"):
            sk.load(path, state | {"w": (weight := np.zeros(1))}, strict)
        assert weight == 0


@pytest.mark.parametrize("saved", [[], [torch.ones(1)]], ids=["empty", "shorter"])
@pytest.mark.parametrize(
    "wrap", [sk.PerRank, lambda x: Holder(x=x), lambda x: Holder(x={"deep": [x]})]
)
def test_a_list_of_tensors_is_never_shortened(path, wrap, saved):
    sk.save(path, {"o": wrap(saved)})
    live = [torch.zeros(1), torch.zeros(1)]
    for strict in (True, False):
        with pytest.raises(sk.InvalidError, match=r"has 2 items in the state.* empty it before"):
            sk.load(path, {"o": wrap(live)}, strict)
    assert [tensor.item() for tensor in live] == [0, 0]
    sk.load(path, {"o": (emptied := wrap([]))})
    assert repr(vars(emptied)) == repr(vars(wrap(saved)))


def test_a_list_neither_loses_items_nor_closes_gaps(path):
    sk.save(path, {"list": [np.zeros(1), np.ones(1), np.full(1, 2.0)], "n": [1, 2, 3]})
    with pytest.raises(sk.InvalidError, match="'list/2', which no rank asks for"):
        sk.load(path, {"list": [np.zeros(1), np.zeros(1)]})
    with pytest.raises(sk.InvalidError, match="no item 1 of 'list'"):
        sk.load(path, {"list": None}, only=["list/0", "list/2"])
    with pytest.raises(sk.InvalidError, match="3 items in the checkpoint, but maxlen=2"):
        sk.load(path, {"n": collections.deque(maxlen=2)})


def test_a_module_or_an_object_is_never_built_as_a_dict(path):
    def objects():
        return [torch.nn.Linear(1, 1), Holder(n=torch.rand(1).item())]

    saved, loaded = objects(), objects()
    sk.save(path, {"list": saved, "o": Holder(net=saved[0], n=1)})
    for key, live in [("list", []), ("list", None), ("o", Holder()), ("o", Holder(net=None))]:
        with pytest.raises(sk.InvalidError, match="was saved with modules or other objects"):
            sk.load(path, {key: live})
    sk.load(path, {"list": loaded, "o": (holder := Holder(net=objects()[0], n=None))})
    assert bits(loaded[0].bias) == bits(holder.net.bias) == bits(saved[0].bias)
    assert (loaded[1].n, holder.n) == (saved[1].n, 1)


def test_one_placeholder_under_two_names_gets_each_value(path):
    sk.save(path, {"a": [1], "b": [2], "c": [1]})
    sk.load(path, state := dict.fromkeys("abc", []))  # noqa: RUF024
    assert state == {"a": [1], "b": [2], "c": [1]}


def test_a_bytes_io_comes_back_with_its_position(path):
    saved = io.BytesIO(b"abc")
    saved.read(1)
    sk.save(path, {"live": saved, "anew": saved, "o": Holder(inside=[saved]), "bytes": b"bc"})
    live, holder = io.BytesIO(b"much longer"), Holder(inside=[io.BytesIO()])
    sk.load(path, state := {"live": live, "anew": None, "o": holder, "bytes": io.BytesIO()})
    streams = live, state["anew"], holder.inside[0], state["bytes"]
    assert [stream.read() for stream in streams] == [b"bc"] * 4 and live.getvalue() == b"abc"


def views_of(base):
    return {"conjugate": base.conj(), "negative": base.conj().imag, "turned": base.mH}


def test_conjugate_and_negative_views(path):
    base = torch.complex(torch.rand(2, 3), torch.rand(2, 3))
    expected = {name: bits(view) for name, view in views_of(base).items()}
    sk.save(path, views_of(base) | {"base": base, "o": Holder(**views_of(base))})
    assert {name: bits(sk.open(path)[name][...]) for name in expected} == expected
    for name, values in expected.items():
        view, holder = views_of(base * 0)[name], Holder(**views_of(base * 0))
        sk.load(path, {name: view, "o": holder})
        assert bits(view) == bits(getattr(holder, name)) == values
    live = base * 0
    assert sk.load(path, {"base": live, "new": live.conj()}, strict=False).missing == ["new"]
    assert bits(live) == bits(base)


def test_a_conjugate_view_of_a_dtensor(path):
    whole = torch.complex(torch.rand(4, 2), torch.rand(4, 2))

    def work(_):
        mesh = init_device_mesh("cpu", (2,))
        sk.save(path, {"z": distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None).conj()})
        live = distribute_tensor(whole * 0, mesh, [Shard(1)], src_data_rank=None)
        sk.load(path, {"z": live.conj()})
        return live.to_local()

    assert bits(torch.cat(run_ranks(2, work), 1)) == bits(whole)
    assert bits(sk.open(path)["z"][...]) == bits(whole.conj())


def test_a_subclass_of_tensor_is_filled_or_refused(path):
    class Tagged(torch.Tensor):
        pass

    sk.save(path, {"t": torch.ones(2).as_subclass(Tagged), "o": Holder(t=torch.ones(2))})
    live, holder = torch.zeros(2).as_subclass(Tagged), Holder(t=torch.zeros(2).as_subclass(Tagged))
    sk.load(path, {"t": live, "o": holder})
    assert type(holder.t) is Tagged and live.tolist() == holder.t.tolist() == [1, 1]
    masked = torch.masked.masked_tensor(torch.zeros(2), torch.ones(2, dtype=torch.bool))
    for state in ({"t": masked}, {"o": Holder(t=masked)}):
        with pytest.raises(sk.InvalidError, match="is a MaskedTensor"):
            sk.load(path, state, strict=False)

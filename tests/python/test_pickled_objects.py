"""What a pickle holds comes back as it was saved, or its load is an error that names it."""

import argparse
import collections
import dataclasses
import enum
import io
import math

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from foreign import fresh, trained
from helpers import bits, cli, run_ranks

import shardkeep as sk
import shardkeep.dcp

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@dataclasses.dataclass(frozen=True)
class Progress:
    step: object


class Phase(enum.Enum):
    WARMUP = 1


Pair = collections.namedtuple("Pair", "first second")


class Holder:
    def __init__(self, **contents):
        self.contents = contents

    def state_dict(self):
        return self.contents

    def load_state_dict(self, contents):
        self.contents = contents


def holding_itself():
    loop = [1]
    loop.append(loop)
    return loop


UNBUILDABLE = {
    "dataclass": lambda: Progress(3),
    "with a tensor": lambda: Progress(torch.ones(2)),
    "namespace": lambda: argparse.Namespace(lr=0.5),
    "enum": lambda: Phase.WARMUP,
    "named tuple": lambda: Pair(1, torch.ones(1)),
    "function": lambda: math.cos,
    "in a list": lambda: [1, [Progress(3)]],
    "among tensors": lambda: [torch.ones(1), Progress(3), torch.ones(1)],
    "in a set": lambda: {Progress(3)},
    "in a deque": lambda: collections.deque([Phase.WARMUP]),
    "as a key": lambda: {Phase.WARMUP: 1},
    "tensor as a key": lambda: {torch.ones(1): 1},
    "tensors by tuple": lambda: {(0, 1): torch.ones(1)},
    "loop": holding_itself,
    "sparse": lambda: torch.eye(3).to_sparse(),
    "quantized": lambda: torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint8),
    "negated integers": lambda: torch._neg_view(torch.arange(3)),
    "array of text": lambda: np.array(["a", "b"]),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file.pt"


@pytest.mark.parametrize("kind", UNBUILDABLE)
def test_what_cannot_be_rebuilt_is_named_and_can_be_left_out(file, kind):
    torch.save({"own": {"it": UNBUILDABLE[kind](), "w": torch.ones(2)}}, file)
    for strict in (True, False):
        for own in (None, {"it": None, "w": torch.zeros(2)}, Holder(w=torch.zeros(2))):
            with pytest.raises(sk.Error, match=r"'own/it.* cannot be rebuilt.*only=\['!own/it"):
                sk.load(file, {"own": own}, strict=strict)
    state = {"own": {"it": "mine", "w": torch.zeros(2)}}
    sk.load(file, state, only="!own/it")
    assert (state["own"]["it"], state["own"]["w"].tolist()) == ("mine", [1, 1])


def test_a_sparse_weight_is_not_merely_missing(file):
    torch.save({"model": {"w": torch.eye(3).to_sparse()}}, file)
    with pytest.raises(sk.Error, match=r"'model/w' is or holds a tensor that is not a plain dense"):
        sk.load(file, {"model": {"w": torch.zeros(3, 3)}}, strict=False)


def test_attributes_that_are_asked_for_by_name_load(file):
    torch.save({"args": argparse.Namespace(lr=0.5, w=torch.ones(1))}, file)
    state = {"args": {"lr": 0.0, "w": torch.zeros(1)}}
    sk.load(file, state, only=["args/lr", "args/w"])
    assert (state["args"]["lr"], state["args"]["w"].item()) == (0.5, 1)


def test_a_dict_that_only_looks_like_an_object_loads(file):
    saved = {"own": {"config": {"__class__": "a.B", "size": 3}}}
    torch.save(saved, file)
    sk.load(file, state := {"own": None})
    assert state == saved


def test_one_ranks_object_stops_all_ranks(path):
    dcp.save({"at": {"progress": Progress(3)}, "w": torch.ones(1)}, checkpoint_id=path)

    def work(rank):
        state = {"w": torch.zeros(1)} | ({"at": None} if rank else {})
        with pytest.raises(sk.Error, match=r"'at/progress' .* test_pickled_objects\.Progress"):
            sk.load(path, state, strict=False)
        assert state["w"].item() == 0

    run_ranks(2, work)


@pytest.mark.parametrize("to", ["shardkeep", "safetensors"])
def test_a_conversion_does_not_make_it_a_dict(file, path, to):
    torch.save({"args": Progress(torch.ones(1)), "own": {"phase": Phase.WARMUP}}, file)
    cli("convert", file, path, "--to", to)
    for key in ("args", "own"):
        with pytest.raises(sk.Error, match="cannot be rebuilt"):
            sk.load(path, {key: None})


@pytest.mark.parametrize("to", ["torch", "dcp"])
def test_pytorchs_formats_get_a_dict_only_by_choice(file, path, to):
    torch.save({"args": argparse.Namespace(lr=0.5), "own": {"w": torch.ones(1)}}, file)
    said = cli("convert", file, path, "--to", to, status=2)
    assert "--only '!args'" in said and "--allow objects-as-dicts" in said
    cli("convert", file, path, "--to", to, "--only", "!args")
    assert (list(sk.open(path)), sk.open(path).plain_values()) == (["own/w"], {})
    cli("convert", file, path, "--to", to, "--allow", "objects-as-dicts", "--force")
    assert sk.open(path).plain_values()["args/lr"] == 0.5


@pytest.mark.parametrize(
    "setting", [torch.tensor(0.25), torch.tensor([7], dtype=torch.int32), torch.rand(2, 3)]
)
def test_a_tensor_among_an_optimizers_settings(file, setting):
    old, new = trained(named=True), fresh(named=True)
    old["optimizer"].param_groups[0]["own"] = setting
    torch.save({key: part.state_dict() for key, part in old.items()}, file)
    sk.load(file, new)
    assert bits(new["optimizer"].param_groups[0]["own"]) == bits(setting)


@pytest.mark.parametrize("setting", [torch.ones(5000), Phase.WARMUP])
def test_a_setting_that_cannot_be_read_does_not_become_none(file, setting):
    old = trained(named=True)
    old["optimizer"].param_groups[0]["own"] = setting
    torch.save({key: part.state_dict() for key, part in old.items()}, file)
    with pytest.raises(sk.Error, match="/param_group' is or holds"):
        sk.load(file, fresh(named=True))


@pytest.mark.parametrize("size", [0, 3, 100_000])
def test_a_buffer_of_bytes(file, path, tmp_path, size):
    data = np.random.default_rng(0).bytes(size)
    (saved := io.BytesIO(data)).seek(size // 2)
    torch.save({"log": {"bytes": saved}}, file, pickle_protocol=4)
    dcp.save({"log": {"bytes": saved}}, checkpoint_id=path)
    cli("convert", path, tmp_path / "again.pt")
    states = [{"log": {"bytes": io.BytesIO()}} for _ in range(3)]
    sk.load(file, states[0])
    sk.load(path, states[1])
    dcp.load(states[2], storage_reader=shardkeep.dcp.StorageReader(path))
    for state in (*states, torch.load(tmp_path / "again.pt", weights_only=False)):
        assert (state["log"]["bytes"].getvalue(), state["log"]["bytes"].tell()) == (data, size // 2)


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_conjugate_and_negative_views(file, path, tmp_path, dtype):
    z = torch.randn(301, 257, dtype=dtype)
    views = {"z": z, "conj": z.conj(), "adjoint": z.mH, "imag": z.clone().conj().imag[5:, ::2]}
    views |= {"both": torch._neg_view(z.conj())}
    torch.save({"t": views}, file)
    dcp.save({"t": views}, checkpoint_id=path)
    cli("convert", file, tmp_path / "native", "--max-memory", "2MiB")
    expected = {name: view.resolve_conj().resolve_neg() for name, view in views.items()}
    for source in (file, path, tmp_path / "native"):
        state = {"t": {name: torch.zeros(v.shape, dtype=v.dtype) for name, v in views.items()}}
        sk.load(source, state)
        assert [n for n, t in state["t"].items() if not torch.equal(t, expected[n])] == []
        assert np.array_equal(sk.open(source)["t/adjoint"][7:9, 3], expected["adjoint"][7:9, 3])
        cli("verify", source)


def test_a_list_keeps_its_places_where_dcp_stores_nothing(path):
    dcp.save({"own": {"parts": [torch.ones(1), {}, torch.zeros(1)]}}, checkpoint_id=path)
    sk.load(path, state := {"own": None})
    assert repr(state["own"]["parts"]) == repr([torch.ones(1), {}, torch.zeros(1)])

"""Files of torch.save, and what --to torch writes, against PyTorch itself."""

import argparse
import collections
import io
import os
import pathlib
import pickle
import struct
import types
import zipfile

import numpy as np
import pytest
import torch
from foreign import contents, fresh, snapshot, trained
from helpers import bits, cli, cli_json, differing, flip_bit, run_ranks

import shardkeep as sk

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES += [torch.complex64, torch.complex128]
NEWER = [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]
VALUES = {
    "numbers": [0, -1, 255, 256, 65536, -(2**31), 2**31, 2**63 - 1, -(2**63)],
    "large": [2**63, -(2**80), 10**700],
    "floats": (0.1, 1e-8, 1e16, 3.0, -0.0, float("inf"), 5e-324),
    "text": ["", "é☃𝄞\n\x7f", "long" * 5000],
    "bytes": [b"", bytes(range(256)) * 40, bytearray(b"\xff\0")],
    "sets": [{3, 1, "a"}, set()],
    "odd keys": {1: None, (2, "x"): True, "$tag": False},
    "ordered": [collections.OrderedDict(b=1, a=2), collections.Counter("aab")],
    "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cpu"), 1 - 2j],
    "many": list(range(3000)),
}  # fmt: skip


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file.pt"


def views():
    base = torch.randn(6, 8, 10)
    return {
        "base": base,
        "same": base,
        "transposed": base.permute(2, 0, 1),
        "part": base[1:5:2, 3, 2:9:3],
        "expanded": base[0, 0].expand(4, 3, 10),
        "overlapping": base.flatten().unfold(0, 7, 2),
        "scalar": base[2, 2, 2],
        "empty": base[:, :0],
        "parameter": torch.nn.Parameter(torch.randn(3)),
        "bytes": base.view(torch.float32)[5],
    }


@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
def test_every_dtype_view_and_value(file, protocol, zipped):
    tensors = {str(d): (torch.randn(3, 5) * 50).abs().to(d) for d in DTYPES + NEWER * zipped}
    tensors |= views()
    tensors["tagged"] = torch.randn(2)
    tensors["tagged"].remark = "has an attribute"
    arrays = {
        "c": np.arange(3000.0).reshape(30, 100),
        "f": np.asfortranarray(np.eye(3, 4, 1, "i2")),
    }
    values = VALUES | {"rare": [frozenset([1]), range(1, 9, 2), collections.deque([1], 4)]}
    values["others"] = [pathlib.Path("a/b"), np.float32(1.5), np.int8(-3)]
    state = {"t": tensors, "a": arrays, "v": values, "nested": [({"deep": tensors["base"][0]},)]}
    torch.save(state, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)

    expected = {f"t/{k}": bits(v) for k, v in tensors.items()}
    expected |= {f"a/{k}": bits(v) for k, v in arrays.items()}
    assert not differing(contents(file), expected | {"nested/0/0/deep": bits(tensors["base"][0])})
    assert repr(sk.open(file).plain_values()["v/floats"]) == repr(values["floats"])
    assert sk.open(file).plain_values() == {f"v/{k}": v for k, v in values.items()}
    ties = {t["name"]: t["tied_to"] for t in cli_json("inspect", file)["tensors"] if "tied_to" in t}
    assert ties == {"t/same": "t/base"}
    assert np.array_equal(
        sk.open(file)["t/transposed"][3:7, ::2, 5], tensors["transposed"][3:7, ::2, 5]
    )
    assert bool(cli_json("verify", file)["unchecked"]) != zipped


def test_values_are_spelled_as_a_save_of_the_same_state_spells_them(file, path):
    state = {"w": torch.ones(2), "values": VALUES}
    torch.save(state, file)
    sk.save(path, state)
    cli("diff", file, path)


class Trap:
    def __init__(self, target):
        self.target = target

    def __reduce__(self):
        return os.mkdir, (str(self.target),)


def test_nothing_is_imported_or_called_and_tensors_in_unknown_objects_are_listed(file, tmp_path):
    loop = [1]
    loop.append(loop)
    state = {"trap": Trap(tmp_path / "made"), "args": argparse.Namespace(lr=0.5), "loop": loop}
    torch.save(state | {"box": types.SimpleNamespace(w=torch.ones(2))}, file)
    assert contents(file) == {"box/w": bits(torch.ones(2))}
    values = sk.open(file).plain_values()
    assert (values["args/lr"], values["trap/__class__"]) == (0.5, "posix.mkdir")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("protocol", [1, 2])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_module_gives_its_state_dict(file, zipped, protocol):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    model.register_buffer("passing", torch.ones(1), persistent=False)
    torch.save(model, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert contents(file) == {f"model/{k}": bits(v) for k, v in model.state_dict().items()}


def test_what_is_not_a_dense_tensor_is_never_shown_as_one(file, caplog):
    torch.save({"m": {"s": torch.eye(3).to_sparse(), "w": torch.ones(1)}}, file)
    assert {"m/s", "m/w"} & set(sk.open(file)) == {"m/w"}
    assert "not plain dense" in caplog.text


@pytest.mark.parametrize(
    "keys",
    [("model", "optimizer"), ("state_dict", "optim"), ("model_state_dict", "optimizer_state_dict")],
)
@pytest.mark.parametrize("named", [True, False])
def test_a_training_state_resumes_under_either_spelling(file, keys, named, caplog):
    old = trained(named=named)
    wrapped = {f"module._orig_mod.{k}": v for k, v in old["model"].state_dict().items()}
    saved = {keys[0]: wrapped, keys[1]: old["optimizer"].state_dict(), "step": 3}
    torch.save(saved | {"lr_scheduler": old["scheduler"].state_dict()}, file)
    assert ("optimizer/embed.weight/exp_avg" in sk.open(file)) == named
    assert ("optimizer/@param0/exp_avg" in sk.open(file)) != named
    for model_key, optimizer_key in (keys, ("model", "optimizer")):
        new = fresh(named=named)
        caplog.clear()
        state = {
            model_key: new["model"],
            optimizer_key: new["optimizer"],
            "scheduler": new["scheduler"],
        }
        assert sk.load(file, state).step == 3
        assert not differing(snapshot(new), snapshot(old))
        assert ("by position" in caplog.text) != named


def test_state_by_position_is_refused_by_an_optimizer_with_other_groups(file):
    old = trained()
    torch.save({k: v.state_dict() for k, v in old.items()}, file)
    model = fresh()["model"]
    with pytest.raises(sk.Error, match=r"stored by position, for groups of \[\d, \d\]"):
        sk.load(
            file, {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, strict=False
        )


def test_a_learning_rate_that_is_a_tensor(file):
    model = torch.nn.Linear(2, 2)
    torch.save(torch.optim.Adam(model.named_parameters(), torch.tensor(0.25)).state_dict(), file)
    assert sk.open(file).plain_values()["optimizer/bias/param_group"]["lr"] == 0.25


def offset_of(file, tensor):
    return file.read_bytes().index(tensor.numpy().tobytes()[:64])


def test_a_flipped_bit_fails_verify_load_and_convert_and_names_the_tensor(file, tmp_path):
    state = {"a": torch.randn(300, 1000), "b": torch.randn(300, 1000)}
    torch.save(state, file)
    flip_bit(file, offset_of(file, state["b"]) + 1_000_000)
    (damage,) = cli_json("verify", file, status=1)["damage"]
    assert damage["tensors"] == ["model/b"]
    for part in (torch.empty(300, 1000), sk.Shard(torch.empty(1, 1000), (300, 1000), (0, 0))):
        with pytest.raises(sk.Error, match=r"'model/b'.* fail their CRC"):
            sk.load(file, {"model": {"b": part}}, strict=False)
    with pytest.raises(sk.Error, match="CRC"):
        sk.open(file)["model/b"][...]
    for to in ("shardkeep", "safetensors", "torch", "dcp", "hf"):
        assert "'model/b'" in cli("convert", file, tmp_path / "out", "--to", to, status=2).replace(
            "'b'", "'model/b'"
        )
        assert [f.name for f in tmp_path.iterdir()] == [file.name]
    cli("convert", file, tmp_path / "out.pt", "--only", "model/a")


@pytest.mark.parametrize("at", [0, 599_999, 1_199_999])
def test_ranks_that_each_read_a_part_of_a_storage_all_learn_of_its_damage(file, at):
    weight = torch.randn(300, 1000)
    torch.save({"w": weight}, file)

    def work(rank):
        part = sk.Shard(torch.empty(100, 1000), (300, 1000), (100 * rank, 0))
        sk.load(file, {"model": {"w": part}})
        assert torch.equal(part.local, weight[100 * rank :][:100])
        torch.distributed.barrier()
        if rank == 0:
            flip_bit(file, offset_of(file, weight) + at)
        torch.distributed.barrier()
        with pytest.raises(sk.Error, match="fail their CRC"):
            sk.load(file, {"model": {"w": part}})

    run_ranks(3, work)


def test_a_file_without_crcs_loads_and_says_so(file):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.arange(5)}, file)
    finally:
        torch.serialization.set_crc32_options(True)
    assert contents(file) == {"model/w": bits(torch.arange(5))}
    assert "no checksums" in cli("verify", file)


def repack(file, change, compression=zipfile.ZIP_STORED):
    with (
        zipfile.ZipFile(io.BytesIO(file.read_bytes())) as old,
        zipfile.ZipFile(file, "w", compression) as new,
    ):
        for name in old.namelist():
            if (data := change(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, data)
        new.comment = b"packed anew"


def with_pickle(data):
    return lambda name, old: data if name == "data.pkl" else old


def doubling(levels):
    value = [0]
    for _ in range(levels):
        value = [value, value]
    return pickle.dumps(value, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name, data: None if name == "data/0" else data, "lacks its storage"),
        (lambda name, data: data[:-4] if name == "data/0" else data, "past the end of its storage"),
        (lambda name, data: b"big" if name == "byteorder" else data, "big-endian"),
        (lambda name, data: None if name == "data.pkl" else data, "no data.pkl"),
        (lambda name, data: data[:-9] if name == "data.pkl" else data, "pickle is cut off"),
        (with_pickle(pickle.dumps({}, 0)), "none of protocols 1 to 5"),
        (with_pickle(b"\x80\x02N" + b"\x85" * 100_000 + b"."), "deeper than the limit of 200"),
        (with_pickle(b"\x80\x02" + b"(" * 100_000), "deeper than the limit of 200"),
        (with_pickle(b"\x80\x04\x8e" + struct.pack("<Q", 2**62) + b"."), "cut off"),
        (with_pickle(b"\x80\x02Nr" + struct.pack("<I", 2**32 - 1) + b"."), "malformed"),
        (with_pickle(doubling(60)), "more memory than the limit"),
    ],
)
def test_a_malformed_file_is_refused_with_its_cause(file, change, message):
    torch.save({"w": torch.ones(9)}, file)
    repack(file, change)
    output = cli("inspect", file, status=2)
    assert message in output
    assert file.name in output


def test_a_repacked_file_opens_unless_it_is_compressed(file):
    torch.save({"w": torch.ones(9)}, file)
    repack(file, lambda _, data: data)
    assert contents(file) == {"model/w": bits(torch.ones(9))}
    repack(file, lambda _, data: data, zipfile.ZIP_DEFLATED)
    assert "compressed" in cli("inspect", file, status=2)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_that_is_cut_off_anywhere_is_named_as_such(file, zipped):
    torch.save({"w": torch.ones(900)}, file, _use_new_zipfile_serialization=zipped)
    whole = file.read_bytes()
    for size in (40, 200, len(whole) // 2, len(whole) - 30, len(whole) - 1):
        file.write_bytes(whole[:size])
        assert "cut off" in cli("verify", file, status=1)


def test_torch_load_reads_what_is_written(path, file):
    state = trained() | {"values": VALUES, "views": views(), "nested": {"a": {"b": {"c": 1}}}}
    state["dtypes"] = [(torch.rand(3, 5) * 50).to(dtype) for dtype in DTYPES + NEWER]
    with sk.Checkpointer(path) as ckpt:
        ckpt.save(7, state)
    cli("convert", path, file, "--max-memory", "2MiB")
    assert zipfile.ZipFile(file).testzip() is None
    cli("diff", path, file)
    assert sk.open(file).step == 7

    loaded = torch.load(file, weights_only=False, mmap=True)
    assert (loaded["values"], loaded["nested"]) == (VALUES, state["nested"])
    assert list(map(bits, loaded["dtypes"])) == list(map(bits, state["dtypes"]))
    assert {k: bits(v) for k, v in loaded["views"].items()} == {
        k: bits(v) for k, v in state["views"].items()
    }
    assert loaded["model"]["head.weight"].data_ptr() == loaded["model"]["embed.weight"].data_ptr()

    cli("convert", path, file, "--force", "--only", "[mosd]*", "--only", "values/[bfost]*")
    loaded, new = torch.load(file, weights_only=True), fresh()
    for key, part in new.items():
        part.load_state_dict(loaded[key])
    assert not differing(snapshot(new), snapshot(state))


def test_what_weights_only_refuses_is_written_as_the_nearest_that_it_takes(path, file):
    values = [np.float16(1.5), np.int8(-3), np.uint64(2**64 - 1), np.complex64(1j), np.bool_(True)]
    sk.save(path, {"v": [*values, pathlib.Path("a"), collections.deque([1]), frozenset([2])]})
    cli("convert", path, file)
    assert torch.load(file, weights_only=True) == {
        "v": [1.5, -3, 2**64 - 1, 1j, True, "a", [1], {2}]
    }


@pytest.mark.parametrize("to", ["torch", "dcp"])
def test_groups_of_one_parameter_keep_their_places(file, tmp_path, to):
    parameters = [torch.nn.Parameter(torch.rand(2)) for _ in range(3)]
    groups = [{"params": [p], "lr": lr} for p, lr in zip(parameters, (0.1, 0.2, 0.1), strict=True)]
    optimizer = torch.optim.Adam(groups)
    torch.stack(parameters).square().sum().backward()
    optimizer.step()
    torch.save({"optimizer": optimizer.state_dict()}, file)
    cli("convert", file, tmp_path / "out", "--to", to)
    cli("diff", file, tmp_path / "out")


@pytest.mark.parametrize("layers", [["up"], ["up", "down"]])
def test_parameter_names_that_are_relative_to_layers(file, layers):
    def job():
        model = fresh()["model"]
        groups = [{"params": getattr(model, layer).named_parameters()} for layer in layers]
        return {"model": model, "optimizer": torch.optim.Adam(groups)}

    old, new = job(), job()
    old["model"](torch.arange(37)).backward()
    old["optimizer"].step()
    torch.save({key: part.state_dict() for key, part in old.items()}, file)
    sk.load(file, new)
    assert not differing(snapshot(new), snapshot(old))

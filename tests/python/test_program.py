"""The shardkeep program."""

import collections
import fcntl
import html
import io
import math
import os
import pathlib
import pty
import re
import struct
import subprocess
import termios

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from helpers import PROGRAM, bits, cli, cli_json, flip_bit

import shardkeep as sk


def state():
    weight = torch.linspace(0, 1, 12).reshape(3, 4)
    model = {"weight": weight, "head": weight, "ids": torch.arange(5)}
    return {"model": model, "optimizer": {"weight": {"exp_avg": weight / 3}}, "epoch": (1, "x")}


@pytest.fixture
def run(path):
    with sk.Checkpointer(path) as ckpt:
        for step in (100, 1200):
            ckpt.save(step, state())
    return path


def test_inspect(run):
    text = cli("inspect", run)
    for row in (
        r" 100 +committed +1 ",
        r"step +1200",
        r"model/weight +float32 +\[3, 4\] +48 B +whole",
        r"model/head .* tied to model/weight",
        r"model +3 +0 +88 B",
    ):
        assert re.search(row, text), row
    found = cli_json("inspect", run / "step-000000100" / "manifest.json")
    assert (found["format"], found["step"], found["tensor_bytes"]) == ("shardkeep", 100, 136)
    assert (
        found["tensors"][2].items() >= {"name": "model/ids", "dtype": "int64", "shape": [5]}.items()
    )
    assert found["values"] == [{"name": "epoch", "value": {"$tuple": [1, "x"]}}]


Point = collections.namedtuple("Point", "x y")
WRITTEN = io.BytesIO()
WRITTEN.write(b"ab")
AS_REPR = [
    *((0.9, 0.999), (1,), (), None, True, [1.0, 1e-8, 1e16, -math.inf, math.nan], -(2**70)),
    *(b"a\x00\xff'", bytearray(b"\n"), "it's \\ é\t", "'\"", {2: "a", (1, 2): {"$b": [3]}}),
    *({3}, set(), frozenset({"a"}), collections.Counter("aab"), collections.deque([1], 4)),
    *(range(1, 9, 2), torch.bfloat16, torch.Size([2, 3]), np.float32(0.1), np.int8(-3)),
    *(np.uint64(2**64 - 1), np.float64(0.1)),
]
LITERALS = [(value, repr(value)) for value in AS_REPR] + [
    (collections.OrderedDict(b=1, a=2), "OrderedDict({'b': 1, 'a': 2})"),
    (1 + 2j, "complex(1.0, 2.0)"),
    (np.complex64(1 + 2j), "np.complex64(complex(1.0, 2.0))"),
    (np.True_, "np.bool(True)"),
    (pathlib.Path("a/b"), "Path('a/b')"),
    (io.BytesIO(b"ab"), "BytesIO(b'ab')"),
    (WRITTEN, "BytesIO(b'ab') at position 2"),
    (torch.device("cuda:1"), "torch.device('cuda:1')"),
    (Point(1, None), "Point(1, None)"),
    ("<b>\x1b\u202e", r"'<b>\x1b\u202e'"),
    ("é" * 1000, "'" + "é" * 95 + "..."),
]


def test_inspect_shows_values_as_python_writes_them(path):
    # In a list, so that a dict stays one value.
    sk.save(path, {f"v{i}": [value] for i, (value, _) in enumerate(LITERALS)})
    expected = [f"[{text}" + ("" if text.endswith("...") else "]") for _, text in LITERALS]
    assert re.findall(r"^v\d+ +(.*)$", cli("inspect", path), re.MULTILINE) == expected
    cells = re.findall(r"<td>v\d+<td>([^<]*)\n", cli("inspect", path, "--html"))
    assert [html.unescape(cell) for cell in cells] == expected


def test_inspect_shows_an_optimizers_settings(path):
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.Optimizer(model.parameters(), {"lr": torch.tensor(0.5)})
    sk.save(path, {"model": model, "optimizer": optimizer})
    assert "{'lr': torch.tensor(0.5, dtype=torch.float32)}" in cli("inspect", path)


def test_inspect_lists_the_steps_of_a_run_whose_newest_is_damaged(run):
    flip_bit(run / "step-000001200/manifest.json", 60)
    steps = cli_json("inspect", run, status=2)["steps"]
    assert [(s["step"], s["state"]) for s in steps] == [(100, "committed"), (1200, "damaged")]


def test_names_stay_text_on_the_terminal(path, tmp_path):
    sk.save(path, {"\x1b[2J\x9b": np.ones(1), "v": "\x1b]0;x\x07"})
    sk.save(tmp_path / "other", {"a": 1})
    output = cli("inspect", path) + cli("inspect", path, "--json")
    output += cli("diff", path, tmp_path / "other", status=1)
    assert not set(output) & {"\x1b", "\x9b", "\x07"}


def test_diff(run, tmp_path):
    assert "equal" in cli("diff", run, run / "step-000000100")
    other = state() | {"epoch": (2, "x"), "new": 1}
    other["model"] |= {"head": other["model"]["head"].double(), "ids": torch.arange(6)}
    other["model"]["weight"][2, 1] += 0.5
    del other["optimizer"]
    sk.save(tmp_path / "other", other)
    found = cli_json("diff", run, tmp_path / "other", status=1)["differences"]
    assert {d["name"]: d["difference"] for d in found} == {
        "epoch": "values",
        "model/head": "dtype",
        "model/ids": "shape",
        "model/weight": "values",
        "new": "only in B",
        "optimizer/weight/exp_avg": "only in A",
    }
    text = cli("diff", run, tmp_path / "other", status=1)
    assert "in 1 of 12 elements, first at [2, 1], by up to 0.5" in text
    assert "float32 vs float64; the values are equal" in text
    assert "(1, 'x') vs (2, 'x')" in text


def test_diff_goes_by_bits_to_the_last_element(tmp_path):
    array = np.full(5_000_001, np.nan, np.float32)
    for name, last in (("a", 0.0), ("b", 0.0), ("c", -0.0)):
        array[-1] = last
        sk.save(tmp_path / name, {"w": array})
    cli("diff", tmp_path / "a", tmp_path / "b", "--max-memory", "2MiB")
    assert "first at [5000000]" in cli("diff", tmp_path / "a", tmp_path / "c", status=1)


def test_an_export_reopens_with_its_names_values_and_step(run, tmp_path):
    export = tmp_path / "new folder" / "all.bin"
    cli("convert", run, export, "--to", "safetensors")
    loaded = dict.fromkeys(state())
    assert sk.load(export, loaded).step == 1200
    assert repr(loaded) == repr(state())
    assert "not checked" in cli("verify", export)
    export.write_bytes(export.read_bytes()[:-1])
    assert "cut off" in cli("verify", export, status=1)


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_convert_selects_and_casts(run, tmp_path, name):
    out = tmp_path / name
    cli("convert", run, out, "--dtype", "bf16", "--only", "model/[hi]*", "--only", "optimizer")
    expected = state()
    assert {key: bits(tensor[...]) for key, tensor in sk.open(out).items()} == {
        "model/head": bits(expected["model"]["head"].bfloat16()),
        "model/ids": bits(expected["model"]["ids"]),
        "optimizer/weight/exp_avg": bits(expected["optimizer"]["weight"]["exp_avg"].bfloat16()),
    }
    assert "--force" in cli("convert", run, out, status=2)
    cli("convert", run, out, "--force")
    cli("diff", run, out)
    assert "is the source" in cli("convert", out, out, "--force", status=2)


def test_another_program_s_safetensors_file_is_a_model(tmp_path):
    saved, loaded = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    safetensors.torch.save_file(saved.state_dict(), tmp_path / "model.safetensors")
    cli("convert", tmp_path / "model.safetensors", tmp_path / "native")
    sk.load(tmp_path / "native", {"model": loaded})
    assert list(map(bits, loaded.parameters())) == list(map(bits, saved.parameters()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Usage"),
        (["frobnicate"], "frobnicate"),
        (["verify"], "PATH is required"),
        (["verify", "none"], "does not exist"),
        (["diff", "RUN", "none"], "does not exist"),
        (["convert", "RUN", "out", "--to", "onnx"], "onnx"),
        (["convert", "RUN", "out", "--dtype", "fp7"], "fp7"),
        (["convert", "RUN", "out", "--dtype", "int8"], "floating-point"),
        (["convert", "RUN", "out", "--only", "weights"], "matches no name"),
        (["convert", "RUN", "out", "--max-memory", "lots"], "not a size"),
        (["convert", "RUN", "out", "--max-memory", "256"], "at least"),
        (["convert", "RUN", "RUN"], "folder of a run"),
        (["convert", "RUN", ".", "--to", "safetensors"], "is a folder"),
    ],
)
def test_wrong_usage_has_status_2(run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert message in cli(*[run if a == "RUN" else a for a in arguments], status=2)
    assert os.listdir(tmp_path) == ["ckpt"]


def test_the_progress_bar_shows_only_on_a_terminal(path):
    sk.save(path, {"w": np.ones(1 << 23)})
    assert "left" not in cli("verify", path)
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 24, 100, 0, 0))
    subprocess.run([PROGRAM, "verify", path], stdout=theirs, stderr=theirs, check=True)
    screen = os.read(ours, 65536).decode()
    os.close(ours), os.close(theirs)
    assert re.search(r"verifying \[#*-*\] +\d+% .* of 64.0 MiB .*iB/s +\d+:\d\d left", screen)


def test_the_version_is_the_package_s():
    assert cli("--version") == f"shardkeep {sk.__version__}\n"


def test_diff_shows_where_long_values_differ(path):
    for name, last in (("a", 7), ("b", 8)):
        sk.save(path / name, {"seen": ["é" * 9] * 50 + [last]})
    text = cli("diff", path / "a", path / "b", status=1)
    assert "é', 7] vs ..." in text and "é', 8]" in text

"""The C++ sources keep to the layers of docs/architecture.md."""

import re

import torch
from foreign import contents
from helpers import ROOT

import shardkeep as sk

SOURCES = ROOT / "src"
# Each uses only itself and those before it.
LAYERS = """
    base tensor kernels store plan engine guide
    catalog encoding/pickle encoding/zip encoding native export
    formats/common formats/tree formats/safetensors formats/torch formats/dcp formats/hf
    formats/megatron formats/deepspeed formats/paddle open
    run node comm job staging commit save load recovery checkpointer agent tools doctor
    api cli binding
""".split()  # noqa: SIM905
SYSTEM_HEADERS = r"filesystem|fstream|fcntl\.h|dirent\.h|unistd\.h|spawn\.h|sys/\w+\.h"


def matches(pattern):
    """Pairs of a source's path within `src`, and what it has of the pattern."""
    files = [file for file in SOURCES.rglob("*") if file.suffix in (".h", ".cpp")]
    return {
        (file.relative_to(SOURCES).as_posix(), found)
        for file in files
        for found in re.findall(pattern, file.read_text())
    }


def test_a_layer_includes_only_those_below_it():
    uses = {(file.rpartition("/")[0], used) for file, used in matches(r'#include "([^"]+)/')}
    uses = {(layer, used) for layer, used in uses if used != "shardkeep"}  # The public headers.
    assert {layer for layer, _ in uses} == set(LAYERS)
    assert not [(layer, used) for layer, used in uses if LAYERS.index(used) > LAYERS.index(layer)]


def test_only_the_store_calls_the_file_system():
    users = {file for file, _ in matches(rf"#include <({SYSTEM_HEADERS})>|\bfopen\(")}
    assert "store/posix.cpp" in users
    # For the terminal's width, for pause(), and for the name of the current folder.
    allowed = {"cli/progress.cpp", "binding/remote.cpp", "api/bridge.cpp"}
    assert {file for file in users if not file.startswith("store/")} <= allowed


def test_only_the_guides_know_a_model():
    guides = "".join(file.read_text() for file in (ROOT / "guides").iterdir())
    models = set(re.findall(r"^namings \w+ (\w+)", guides, re.MULTILINE)) - {"transformers"}
    assert {"llama", "gpt2"} <= models
    assert not matches(f"(?i){'|'.join(models)}|q_proj|query_key_value|embed_tokens")


def test_python_and_the_core_agree_on_names_and_values(tmp_path):
    """Python names a live state, and the core names what a pickle has. Each has to spell both."""
    from shardkeep._frameworks.torch.wrappers import WRAPPED

    model = torch.nn.Linear(2, 2)
    for wrapper in WRAPPED:
        model = torch.nn.ModuleDict({wrapper: model})
    own = {key: torch.ones(1) for key in ("a/b", "50%", "%2F", "@0", "a@", "é", 7)}
    values = [(1, None), {2: b"\xff"}, {"$a": 1}, {3}, -float("inf"), 2**70, torch.bfloat16]
    own |= {"values": values}
    sk.save(tmp_path / "live", {"model": model, "own": own})
    torch.save({"model": model.state_dict(), "own": own}, tmp_path / "file.pt")
    assert {"model/weight", "own/a%2Fb"} <= contents(tmp_path / "live").keys()
    assert contents(tmp_path / "file.pt") == contents(tmp_path / "live")
    for name in ("live", "file.pt"):
        assert sk.open(tmp_path / name).plain_values() == {"own/values": values}

"""The scripts in examples/ run with the commands that their docstrings give."""

import contextlib
import io
import runpy
import shlex
import sys

import pytest
import torch.distributed as dist
import transformers
from helpers import ROOT, bits, cli, eventually, steps_of
from pages import block
from resuming import launch

import shardkeep as sk

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(_, words):
    """Runs a script as one rank. The rank is forked, so it need not import the frameworks again."""
    sys.argv = [str(ROOT / words[0]), *words[1:]]
    sys.path.insert(0, str(ROOT / "examples"))
    dist.init_process_group = lambda *_, **__: None
    if dist.get_world_size() == 1:
        dist.destroy_process_group()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(sys.argv[0], run_name="__main__")
    return output.getvalue()


def follow(name):
    """Runs each command of an example's docstring, and yields what rank 0 has printed."""
    commands = (ROOT / "examples" / name).read_text().split('"""')[1].splitlines()[2:]
    for program, *words in map(shlex.split, commands):
        if program == "shardkeep":
            yield cli(*words)
            continue
        size, rest = (int(words[1]), words[2:]) if program == "torchrun" else (1, words)
        yield launch(size, run, rest, fatal="--crash-after" in words or None)[0].tensors


def test_dcp(tmp_path):
    lines = "".join(follow("with_dcp.py")).splitlines()
    losses = [float(line.split()[-1]) for line in lines]
    assert lines[5].startswith("step  6") and losses == sorted(losses, reverse=True)
    # get_state_dict has a fresh optimizer take a step, to create its state.
    assert sk.open(tmp_path / "runs/dcp")["optimizer/weight/step"][...] == 11


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "run", "final", "prefix"),
    [
        ("transformers", "runs/trainer", "runs/trainer/final", ""),
        ("lightning", "runs/lightning", "gpt2-hf", "gpt2."),
    ],
)
def test_trainers(tmp_path, name, run, final, prefix):
    __import__(f"with_{name}")
    change = {
        "transformers": block("docs/trainers.md", "import Trainer"),
        "lightning": block("docs/trainers.md", "import ModelCheckpoint"),
    }[name]
    assert change.side("-").run().keys() == change.side("+").run().keys()
    assert change.side("+").text.strip() in (ROOT / f"examples/train_{name}.py").read_text()
    commands, run = follow(f"train_{name}.py"), tmp_path / run / "shardkeep"
    next(commands)
    eventually(lambda: 5 in steps_of(run), "the commit")
    list(commands)
    assert steps_of(run) == [15, 20]
    stored = sk.open(run)
    assert stored[f"optimizer/{prefix}transformer.wpe.weight/step"][...] == 20
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / final)
    for key, weight in model.state_dict().items():
        assert bits(weight) == bits(stored[f"model/{prefix}{key}"][...])

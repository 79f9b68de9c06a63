"""The example, under Paddle's own launcher."""

import contextlib
import io
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from paddle_ranks import run_ranks, with_paddle
from pages import block, environment

import shardkeep as sk

pytestmark = pytest.mark.heavy

EXAMPLE = str(Path(__file__).parents[2] / "examples/train_paddle.py")


def example(_, *arguments):
    sys.argv = [EXAMPLE, *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(EXAMPLE, run_name="__main__")
    return output.getvalue().splitlines()


def contents(run):
    return {name: tensor[...].tobytes() for name, tensor in sk.open(run).items()}


@with_paddle
def test_it_goes_on_from_memory_after_a_kill_and_then_on_other_ranks(tmp_path):
    os.chdir(tmp_path)
    os.symlink(Path(EXAMPLE).parent, "examples")
    crash, go_on = map(str.split, block("docs/paddle.md", "train_paddle.py").lines)
    killed = subprocess.run(crash, env=environment(), capture_output=True, text=True, check=False)
    assert killed.returncode and "step  6" in killed.stdout, killed.stdout + killed.stderr

    unbroken = run_ranks(2, example, tmp_path / "unbroken", "--stop", 12)[0]
    resumed = run_ranks(2, example, "runs/mlp", "--stop", 12)[0]
    assert resumed == ["resumed from step 7, from memory", *unbroken[7:]]
    assert contents("runs/mlp") == contents(tmp_path / "unbroken")
    on_three = run_ranks(3, example, "runs/mlp", "--stop", 14)[0]
    assert go_on[0] == "python" and Path(go_on[1]).samefile(EXAMPLE)
    alone = example(0, *go_on[2:])
    assert [on_three[0], alone[0]] == [f"resumed from step {n}, from storage" for n in (12, 14)]
    assert alone[-1].startswith("step 20  epoch 1")

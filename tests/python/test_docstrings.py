"""Runs the examples in the docstrings of all public names. `sk` and `np` are imported for them."""

import doctest
import importlib
import inspect
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import shardkeep as sk

PADDLENLP = Path(sys.prefix, "paddlenlp/bin/python")


def public_names(module):
    own = (name for name, thing in vars(module).items() if not name.startswith("_"))
    for name in getattr(module, "__all__", None) or own:
        thing = getattr(module, name)
        home = getattr(thing, "__module__", None) or ""
        is_listed = hasattr(module, "__all__") and home.startswith("shardkeep")
        is_code = inspect.isfunction(thing) or inspect.isclass(thing)
        # The stub, _core.pyi, has the docstrings of the extension's enums.
        if is_code and home != "shardkeep._core" and (is_listed or home == module.__name__):
            yield name, thing


def run_examples(module_name):
    """Each docstring's examples run in an empty folder. Returns how many have failed."""
    module, runner = importlib.import_module(module_name), doctest.DocTestRunner(verbose=False)
    without = []
    for name, thing in public_names(module):
        finder = doctest.DocTestFinder()
        tests = finder.find(thing, name, module=False, globs={"sk": sk, "np": np, "__name__": name})
        if not any(test.examples for test in tests):
            without.append(name)
        for test in tests:
            with tempfile.TemporaryDirectory() as folder:
                os.chdir(folder)
                runner.run(test, clear_globs=False)  # Its handlers stay registered.
                os.chdir("/")
    assert runner.tries > 0 and not without, f"these have no example: {without}"
    return runner.failures


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    "module",
    [
        "shardkeep",
        "shardkeep.adapters",
        "shardkeep.dcp",
        "shardkeep.megatron",
        "shardkeep.transformers",
        pytest.param("shardkeep.lightning", marks=pytest.mark.heavy),
        pytest.param("shardkeep.paddlenlp", marks=pytest.mark.heavy),
    ],
)
def test_the_examples_run(module):
    """In a process of their own, since they register handlers and frameworks."""
    python = PADDLENLP if module.endswith("paddlenlp") else sys.executable
    done = subprocess.run([python, __file__, module], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


if __name__ == "__main__":
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # Or importing DeepSpeed prints its choice.
    sys.exit(run_examples(sys.argv[1]) > 0)

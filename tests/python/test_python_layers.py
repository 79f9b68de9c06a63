"""The rules for the lower layers that import-linter cannot check."""

import ast
import re
from pathlib import Path

from helpers import ROOT, python

PACKAGE = ROOT / "python/shardkeep"
LOWER_LAYERS = ("_base", "_protocols", "_state", "_distributed", "_storage", "_api")
FRAMEWORKS = re.compile("torch|paddle|deepspeed|lightning|transformers|cuda|gloo", re.IGNORECASE)


def code_of(file: Path):
    """Its source without comments and docstrings."""
    tree = ast.parse(file.read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.unparse(tree)


FILES = [file for layer in LOWER_LAYERS for file in (PACKAGE / layer).glob("*.py")]


def test_they_take_only_the_extension_from_the_top_of_the_package():
    """import-linter cannot tell the two apart."""
    lines = {
        x for file in FILES for x in re.findall(r"(?:from|import) shardkeep\s.*", code_of(file))
    }
    assert lines == {"from shardkeep import _core"}


def test_the_layers_below_the_adapters_name_no_framework():
    assert FRAMEWORKS.search(code_of(PACKAGE / "_builtin.py"))
    assert not {file.name: found for file in FILES if (found := FRAMEWORKS.findall(code_of(file)))}


def test_a_program_with_no_framework_imports_none(path):
    code = """if True:
        import sys, numpy, shardkeep as sk
        sk.save(sys.argv[1], state := {"w": numpy.ones(2), "rng": sk.RNG()})
        sk.load(sys.argv[1], state)
        print(*sys.modules)
    """
    imported = {name.partition(".")[0] for name in python(code, path).split()}
    assert "shardkeep" in imported and not list(filter(FRAMEWORKS.search, imported))

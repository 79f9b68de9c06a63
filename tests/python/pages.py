"""The fenced blocks of the README and the docs, and the means to run them.

After `from pages import block`, a test takes its block with block("docs/page.md", "words that only
it has"), both written as literals. test_docs.py finds those calls in all tests, and fails for a
block that none takes.
"""

import ast
import functools
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
_FENCED = re.compile(r"^( *)(`{3,}|~{3,})[^\n]*\n(.*?)^\1\2 *$", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    page: str
    line: int  # Of its opening fence.
    text: str

    def __repr__(self):
        return f"{self.page}:{self.line}"

    @property
    def lines(self):
        return self.text.splitlines()

    def run(self, **names):
        """Runs it as Python among `names`, and returns the names as it has left them."""
        exec(compile("\n" * self.line + self.text, ROOT / self.page, "exec"), names)
        return names

    def shell(self, **options):
        """Runs each line as a command, and returns what each has printed."""
        return [shell(line, **options) for line in self.lines]

    def side(self, sign):
        """Of a diff: the code before the change, for "-", or after it, for "+"."""
        kept = "".join(f"{line[1:]}\n" for line in self.lines if line[:1] in (sign, " "))
        return Block(self.page, self.line, kept)


def environment():
    """As with the virtual environment activated."""
    return os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def shell(command, *, before="", prefix=()):
    """Returns all that it has printed. `before` may define a function for it."""
    done = subprocess.run(
        [*prefix, "bash", "-e", "-o", "pipefail", "-c", f"{before}\n{command}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment(),
        text=True,
        timeout=200,
        check=False,
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}"
    return done.stdout


@functools.cache
def _blocks_of(page):
    text = (ROOT / page).read_text()
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, textwrap.dedent(found[3]))
        for found in _FENCED.finditer(text)
    ]


def block(page, words):
    """The one block of the page that has `words`."""
    found = [one for one in _blocks_of(page) if words in one.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} have {words!r}: {found}"
    return found[0]


def prose_of(page):
    return _FENCED.sub("", (ROOT / page).read_text())


def untaken_blocks():
    taken = set()
    for file in Path(__file__).parent.glob("test_*.py"):
        text = file.read_text()
        for node in ast.walk(ast.parse(text)) if "from pages import" in text else ():
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "block":
                taken.add(block(*map(ast.literal_eval, node.args)))
    return [one for page in PAGES for one in _blocks_of(page) if one not in taken]

"""Reads the examples in the README and the docs, and runs them.

test_docs.py runs the `python` and `sh` blocks of each section (a `##` heading) in order, in an
empty folder. So a new example needs no test of its own. The Python blocks of a section share their
names, and start with those of scenes.py. A block such as ```python title="a.py" is written to that
file instead. These comments, which no reader sees, direct the test:

    <!-- test: CODE -->    Runs Python here, to set up or to check. `output` is what the last `sh`
                           block printed. CODE may have several lines.
    <!-- skip: REASON -->  The next block is not run. The reason names the test that does run it.
    <!-- fails -->         The next `sh` block must end with an error.
    <!-- output -->        The next block has lines that the last `sh` block printed, in order.
    <!-- heavy -->         The section needs a heavy framework, or more than a few seconds.
"""

import functools
import math
import os
import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field, replace
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    str(page.relative_to(ROOT)) for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
)
_PARTS = re.compile(
    r"^(?P<indent> *)(?P<fence>```+)(?P<info>[^\n]*)\n(?P<code>.*?)^(?P=indent)(?P=fence) *$"
    r"|^<!-- (?P<mark>test|skip|fails|output|heavy)\b:?\s*(?P<argument>.*?)\s*-->"
    r"|^## (?P<heading>[^\n]*)",
    re.DOTALL | re.MULTILINE,
)


@dataclass(frozen=True)
class Block:
    page: str
    line: int  # The line of its opening fence.
    text: str
    info: str  # What follows the opening fence, such as "python".
    mark: str | None = None  # "test" for hidden code, or the mark that stands before the block.

    def __repr__(self):
        return f"{self.page}:{self.line}"

    @property
    def lines(self):
        return self.text.splitlines()

    def run(self, **names):
        """Runs the block as Python among `names`, and returns the names as it leaves them."""
        exec(compile("\n" * self.line + self.text, ROOT / self.page, "exec"), names)
        return names

    def side(self, sign):
        """The code of a diff before the change, for "-", or after it, for "+"."""
        kept = "".join(f"{line[1:]}\n" for line in self.lines if line[:1] in (sign, " "))
        return replace(self, text=kept)


@dataclass
class Section:
    name: str  # The page and the anchor, as in a link.
    blocks: list[Block] = field(default_factory=list)
    is_heavy: bool = False

    @property
    def shown(self):
        """The blocks that a reader sees."""
        return [block for block in self.blocks if block.mark != "test"]

    @property
    def has_examples(self):
        return any(b.info.startswith(("python", "sh")) and b.mark != "skip" for b in self.blocks)

    def run(self, names, prefix=()):
        """Returns the names as the blocks leave them. `prefix` goes before each shell."""
        for block in self.blocks:
            assert block.info, f"{block} does not say its language"
            if block.mark == "skip":
                continue
            if block.mark == "output":
                assert_printed(block.lines, names["output"])
            elif file := re.search(r'title="(.+)"', block.info):
                Path(file[1]).write_text(block.text)
            elif block.info == "python":
                names = block.run(**names)
            elif block.info == "sh":
                output = shell(block.text, prefix=prefix, fails=block.mark == "fails")
                names = names | {"output": output}
        return names


def environment():
    """The environment as it is with the virtual environment activated."""
    return os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def shell(commands, *, before="", prefix=(), fails=False):
    """Returns all that the commands print. `before` may define a function for them."""
    done = subprocess.run(
        [*prefix, "bash", "-e", "-o", "pipefail", "-c", f"{before}\n{commands}"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment(),
        text=True,
        timeout=200,
        check=False,
    )
    assert (done.returncode != 0) == fails, f"{commands}\n{done.stdout}"
    return done.stdout


def _reads_as(shown, printed):
    """Whether two lines have the same words. Decimals may differ, as they do among processors."""

    def same(a, b):
        if re.fullmatch(r"\d+\.\d+ \d+\.\d+", f"{a} {b}"):
            return math.isclose(float(a), float(b), rel_tol=2e-3)
        return a == b

    ours, theirs = shown.split(), printed.split()
    return len(ours) == len(theirs) and all(map(same, ours, theirs))


def assert_printed(lines, output):
    """The output must have these lines in this order. It may have others between them."""
    rest = iter(output.splitlines())
    for line in lines:
        found = line == "..." or any(_reads_as(line, printed) for printed in rest)
        assert found, f"the page shows {line!r}, but the output is:\n{output}"


def anchor_of(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@functools.cache
def sections_of(page):
    text, sections, mark = (ROOT / page).read_text(), [Section(page)], None
    for part in _PARTS.finditer(text):
        line, current = text.count("\n", 0, part.start()) + 1, sections[-1]
        if part["heading"]:
            sections.append(Section(f"{page}#{anchor_of(part['heading'])}"))
        elif part["fence"]:
            code = textwrap.dedent(part["code"])
            current.blocks.append(Block(page, line, code, part["info"].strip(), mark))
            mark = None
        elif part["mark"] == "test":
            current.blocks.append(Block(page, line - 1, part["argument"], "python", "test"))
        elif part["mark"] == "heavy":
            current.is_heavy = True
        else:
            mark = part["mark"]
    return sections


def section(link):
    """The section that a link names: "docs/page.md#heading", or "docs/page.md" for the top."""
    [found] = [one for one in sections_of(link.partition("#")[0]) if one.name == link]
    return found


def block(page, words):
    """The one block of the page that has `words`, for a test that runs it in its own way."""
    found = [one for part in sections_of(page) for one in part.shown if words in one.text]
    assert len(found) == 1, f"{len(found)} blocks of {page} have {words!r}: {found}"
    return found[0]


def prose_of(page):
    """The page without its blocks and hidden code."""
    return _PARTS.sub(lambda part: part[0] if part["heading"] else "", (ROOT / page).read_text())

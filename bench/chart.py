"""Draws the first table of docs/benchmarks.md into docs/benchmarks.svg."""

import re
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs/benchmarks.md"
CHART = PAGE.with_suffix(".svg")
PANELS = {
    "blocked": "Training blocked",
    "durable": "Until durable",
    "load warm": "Load, warm",
    "load cold": "Load, cold",
}
LABEL, BAR, PANEL, ROW = 150, 200, 420, 20  # Widths, and the height of a row.
OURS, THEIRS = "#1f6feb", "#9aa4af"


def tables_in(text: str) -> dict[str, dict[tuple[str, str], float]]:
    """Parses the output of bench/run.py: for each title, the seconds by contender and column."""
    tables = {}
    for title, header, rows in re.findall(r"(.*) Seconds, medians.\n\n(.*)\n((?:.+\n)+)", text):
        ends = {found[0]: found.end() for found in re.finditer(r"\S+(?: \S+)*", header)}
        tables[title] = {
            (row.split("  ")[0], column): float(row[end - 8 : end])
            for row in rows.splitlines()
            for column, end in ends.items()
            if row[end - 8 : end].strip()
        }
    return tables


def _panel(title: str, seconds: dict[str, float], x: int, y: int) -> Iterator[str]:
    yield f'<text x="{x + LABEL}" y="{y}" font-weight="bold">{title}</text>'
    for row, name in enumerate(sorted(seconds, key=seconds.__getitem__), 1):
        base, width = y + row * ROW, round(BAR * seconds[name] / max(seconds.values()))
        color = OURS if name.startswith("Shardkeep") else THEIRS
        yield (
            f'<text x="{x + LABEL - 8}" y="{base}" text-anchor="end">{name}</text>'
            f'<rect x="{x + LABEL}" y="{base - 12}" width="{width}" height="15" fill="{color}"/>'
            f'<text x="{x + LABEL + width + 6}" y="{base}">{seconds[name]:.3f} s</text>'
        )


def draw(page: str) -> str:
    title, table = next(iter(tables_in(page).items()))
    parts, y = [f'<text x="12" y="22">{title} Shorter is better.</text>'], 56
    columns = list(PANELS)
    for pair in (columns[:2], columns[2:]):
        rows = 0
        for x, column in zip((0, PANEL), pair, strict=True):
            seconds = {name: figure for (name, its), figure in table.items() if its == column}
            parts += _panel(PANELS[column], seconds, x, y)
            rows = max(rows, len(seconds))
        y += (rows + 2) * ROW
    size = f'width="{2 * PANEL}" height="{y - ROW}"'
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">\n'
        f'<rect {size} fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


if __name__ == "__main__":
    CHART.write_text(draw(PAGE.read_text()))

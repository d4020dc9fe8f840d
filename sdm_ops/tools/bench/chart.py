"""Draws the README's chart: `python -m sdm_ops.tools.bench.chart BENCH_JSON > CHART_SVG`."""

import html
import itertools
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LINE, _LINES, _TOP = 14, 37, 58  # pixels for a line, lines in a column, pixels above them
_COLUMN, _LEVEL, _DOUBLING = 330, 196, 26  # pixels: a column, where 1x lies in it, twice as fast
_FASTER, _SLOWER = "#2166ac", "#d6401f"


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{html.escape(words)}</text>'


def _family(rows: list[dict[str, Any]], x: int, y: int) -> Iterator[str]:
    yield _text(x + 12, y, f"{rows[0]['family']}, against {rows[0]['peer']}", 'font-weight="bold"')
    for i, row in enumerate(rows, 1):
        gain, line = row["peer_us"] / row["us"], y + i * _LINE
        length = _DOUBLING * math.log2(gain)
        fill = f'fill="{_FASTER if round(gain, 2) >= 1 else _SLOWER}"'
        yield _text(x + _LEVEL - 14, line, row["case"], 'text-anchor="end"')
        yield (
            f'<rect x="{x + _LEVEL + min(length, 0):.1f}" y="{line - 9}" '
            f'width="{max(abs(length), 1):.1f}" height="10" {fill}/>'
        )
        yield _text(x + _LEVEL + max(length, 0) + 5, line, f"{gain:.2f}", fill)


def draw(report: dict[str, Any]) -> str:
    """A bar for every case that has a peer's time, on a logarithmic scale."""
    title = f"Speed-up over each family's peer, as recorded, on an {report['card']}"
    key = "The peer's time over ours, on a logarithmic scale. Red is slower."
    parts = [_text(12, 20, title, 'font-size="14" font-weight="bold"'), _text(12, 36, key)]
    column = line = 0
    compared = (row for row in report["cases"] if row.get("peer_us"))
    for _, group in itertools.groupby(compared, lambda row: row["family"]):
        rows = list(group)
        if line and line + len(rows) >= _LINES:
            column, line = column + 1, 0
        parts += _family(rows, column * _COLUMN, _TOP + line * _LINE)
        line += len(rows) + 2
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" font-size="11" '
            f'viewBox="0 0 {(column + 1) * _COLUMN} {_TOP + (_LINES - 2) * _LINE}">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


if __name__ == "__main__":
    sys.stdout.write(draw(json.loads(Path(sys.argv[1]).read_bytes())))

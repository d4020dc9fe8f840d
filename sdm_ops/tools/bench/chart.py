"""Draws the docs' charts beside a bench's record: `python -m sdm_ops.tools.bench.chart JSON`."""

import html
import itertools
import json
import math
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

_LINE, _LINES, _TOP = 14, 37, 58  # pixels for a line, lines in a column, pixels above them
_COLUMN, _LEVEL, _DOUBLING = 330, 196, 26  # pixels: a column, where 1x lies in it, twice as fast
_FASTER, _SLOWER = "#2166ac", "#d6401f"

_PLOT_LEFT, _PLOT_BOTTOM, _PLOT_HEIGHT = 50, 290, 240  # pixels, of which a query token gets one
_SWEPT = {"sdm_ops": _FASTER, "cuDNN": _SLOWER, "flash": "#777777"}
_GRID_US, _GRID_QUERIES = 100, 64


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{html.escape(words)}</text>'


def _svg(width: int, height: int, parts: Iterable[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" font-size="11" '
            f'viewBox="0 0 {width} {height}">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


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


def draw_speed(report: dict[str, Any]) -> str:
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
    return _svg((column + 1) * _COLUMN, _TOP + (_LINES - 2) * _LINE, parts)


def draw_sweep(report: dict[str, Any]) -> str:
    """Attention's time against the number of query tokens, beside each baseline's."""
    times = {
        int(row["case"].removeprefix("Q")): {"sdm_ops": row["us"], **row["baselines_us"]}
        for row in report["cases"]
        if row["family"] == "sweep"
    }
    lines = math.ceil(max(us for row in times.values() for us in row.values()) / _GRID_US)
    most, right = max(times), _PLOT_LEFT + max(times)

    def height_of(us: float) -> float:
        return _PLOT_BOTTOM - us / (lines * _GRID_US) * _PLOT_HEIGHT

    title = f"Microseconds by query tokens, over 16,384 keys, on an {report['card']}"
    parts = [_text(12, 20, title, 'font-size="14" font-weight="bold"')]
    for us in range(0, lines * _GRID_US + 1, _GRID_US):
        parts.append(f'<path d="M{_PLOT_LEFT} {height_of(us):.0f}H{right}" stroke="#dddddd"/>')
        parts.append(_text(_PLOT_LEFT - 6, height_of(us) + 4, str(us), 'text-anchor="end"'))
    for Q in range(0, most + 1, _GRID_QUERIES):
        parts.append(_text(_PLOT_LEFT + Q, _PLOT_BOTTOM + 16, str(Q), 'text-anchor="middle"'))
    for i, (name, colour) in enumerate(_SWEPT.items()):
        points = " ".join(f"{_PLOT_LEFT + Q},{height_of(us[name]):.1f}" for Q, us in times.items())
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}"/>')
        parts.append(_text(_PLOT_LEFT + 70 * i, 40, name, f'fill="{colour}"'))
    return _svg(right + 40, _PLOT_BOTTOM + 26, parts)


CHARTS = {"speed.svg": draw_speed, "sweep.svg": draw_sweep}

if __name__ == "__main__":
    record = Path(sys.argv[1])
    for file_name, draw in CHARTS.items():
        record.with_name(file_name).write_text(draw(json.loads(record.read_bytes())))

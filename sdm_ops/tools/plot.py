"""Draws plain charts as SVG."""

import html
from collections.abc import Iterable, Sequence

BLUE, RED = "#2166ac", "#d6401f"
SHARES = {i / 4: f"{i / 4:.0%}" for i in range(5)}  # the labels of an axis from 0 to 1
_PLOT_LEFT, _PLOT_BOTTOM, _PLOT_WIDTH, _PLOT_HEIGHT = 50, 290, 512, 240  # pixels
_WIDTH, _HEIGHT = _PLOT_LEFT + _PLOT_WIDTH + 60, _PLOT_BOTTOM + 26
_CURVES = BLUE, RED, "#777777", "#1b7837"


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{html.escape(words)}</text>'


def svg(width: int, height: int, parts: Iterable[str]) -> str:
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" font-size="11" '
            f'viewBox="0 0 {width} {height}">',
            '<rect width="100%" height="100%" fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def plot(
    title: str,
    curves: dict[str, dict[float, float]],
    across: dict[float, str],
    up: dict[float, str],
    dots: bool = False,
) -> str:
    """Curves from x to y. `across` and `up` label the axes, and their extremes bound them."""

    def x_of(x: float) -> float:
        return _PLOT_LEFT + (x - min(across)) / (max(across) - min(across) or 1) * _PLOT_WIDTH

    def y_of(y: float) -> float:
        return _PLOT_BOTTOM - y / max(up) * _PLOT_HEIGHT

    parts = [text(12, 20, title, 'font-size="14" font-weight="bold"')]
    for y, label in up.items():
        parts.append(f'<path d="M{_PLOT_LEFT} {y_of(y):.0f}h{_PLOT_WIDTH}" stroke="#dddddd"/>')
        parts.append(text(_PLOT_LEFT - 6, y_of(y) + 4, label, 'text-anchor="end"'))
    for x, label in across.items():
        parts.append(text(x_of(x), _PLOT_BOTTOM + 16, label, 'text-anchor="middle"'))
    for i, (name, curve) in enumerate(curves.items()):
        points = " ".join(f"{x_of(x):.1f},{y_of(y):.1f}" for x, y in curve.items())
        parts.append(f'<polyline points="{points}" fill="none" stroke="{_CURVES[i]}"/>')
        for x, y in curve.items() if dots else ():
            centre = f'cx="{x_of(x):.1f}" cy="{y_of(y):.1f}"'
            parts.append(f'<circle {centre} r="3" fill="{_CURVES[i]}"/>')
        parts.append(text(_PLOT_LEFT + 120 * i, 40, name, f'fill="{_CURVES[i]}"'))
    return svg(_WIDTH, _HEIGHT, parts)


def stacked(plots: Sequence[str]) -> str:
    """One above the other."""
    parts = [
        one.replace("<svg ", f'<svg y="{i * _HEIGHT}" width="{_WIDTH}" height="{_HEIGHT}" ', 1)
        for i, one in enumerate(plots)
    ]
    return svg(_WIDTH, len(plots) * _HEIGHT, parts)

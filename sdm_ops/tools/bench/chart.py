"""Draws the charts from the records beside them: `python -m sdm_ops.tools.bench.chart docs`."""

import collections
import itertools
import json
import math
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..plot import BLUE, RED, SHARES, plot, stacked, svg, text

_LINE, _LINES, _TOP = 14, 37, 58  # pixels for a line, lines in a column, pixels above them
_COLUMN, _LEVEL, _DOUBLING = 330, 196, 26  # pixels: a column, where 1x lies in it, twice as fast


def _family(rows: list[dict[str, Any]], x: int, y: int) -> Iterator[str]:
    yield text(x + 12, y, f"{rows[0]['family']}, against {rows[0]['peer']}", 'font-weight="bold"')
    for i, row in enumerate(rows, 1):
        gain, line = row["peer_us"] / row["us"], y + i * _LINE
        length = _DOUBLING * math.log2(gain)
        fill = f'fill="{BLUE if round(gain, 2) >= 1 else RED}"'
        yield text(x + _LEVEL - 14, line, row["case"], 'text-anchor="end"')
        yield (
            f'<rect x="{x + _LEVEL + min(length, 0):.1f}" y="{line - 9}" '
            f'width="{max(abs(length), 1):.1f}" height="10" {fill}/>'
        )
        yield text(x + _LEVEL + max(length, 0) + 5, line, f"{gain:.2f}", fill)


def draw_speed(report: dict[str, Any]) -> str:
    """A bar for every case that has a peer's time, on a logarithmic scale."""
    title = f"Speed-up over each family's peer, as recorded, on an {report['card']}"
    key = "The peer's time over ours, on a logarithmic scale. Red is slower."
    parts = [text(12, 20, title, 'font-size="14" font-weight="bold"'), text(12, 36, key)]
    column = line = 0
    compared = (row for row in report["cases"] if row.get("peer_us"))
    for _, group in itertools.groupby(compared, lambda row: row["family"]):
        rows = list(group)
        if line and line + len(rows) >= _LINES:
            column, line = column + 1, 0
        parts += _family(rows, column * _COLUMN, _TOP + line * _LINE)
        line += len(rows) + 2
    return svg((column + 1) * _COLUMN, _TOP + (_LINES - 2) * _LINE, parts)


def draw_sweep(report: dict[str, Any]) -> str:
    """Attention's time against the number of query tokens, beside each baseline's."""
    curves: dict[str, dict[float, float]] = collections.defaultdict(dict)
    for row in report["cases"]:
        if row["family"] == "sweep":
            for name, us in {"sdm_ops": row["us"], **row["baselines_us"]}.items():
                curves[name][int(row["case"].removeprefix("Q"))] = us
    slowest = math.ceil(max(max(curve.values()) for curve in curves.values()))
    return plot(
        f"Microseconds by query tokens, over 16,384 keys, on an {report['card']}",
        curves,
        across={Q: str(Q) for Q in range(0, 513, 64)},
        up={us: str(us) for us in range(0, slowest + 100, 100)},
    )


def draw_comparison(record: dict[str, Any]) -> str:
    """The median recall over the seeds of each model, on logarithmic scales."""
    titles = {
        "by_facts": "Recall by the number of facts",
        "by_distance": "Recall by the tokens of text between the facts and the questions",
    }
    plots = []
    for varied, title in titles.items():
        curves = {}
        for name in ("memory", "gated delta", "window", "full attention"):
            runs = [run[varied] for run in record["models"][name]]
            curves[name] = {
                math.log2(int(case)): statistics.median(run[case] for run in runs)
                for case in runs[0]
            }
        across = {x: f"{2**x:,.0f}" for x in curves["memory"]}
        plots.append(plot(title, curves, across, SHARES, dots=True))
    return stacked(plots)


def draw_state(record: dict[str, Any]) -> str:
    """One request's state against its length, on a logarithmic scale, with float32 banks."""
    sizes = record["sizes"]
    fixed, of_token = sizes["maps"] + sizes["windows"], sizes["a transformer's token"]
    curves = {
        name: {
            math.log2(int(length)): (fixed + share * sizes["full banks"]) / 1e9
            for length, share in record[name]["written"].items()
        }
        for name in ("trained", "random")
    }
    curves["transformer"] = {x: 2**x * of_token / 1e9 for x in curves["trained"]}
    return plot(
        "Gigabytes of one request's state, by its tokens",
        curves,
        across={x: f"{2**x:,.0f}" for x in curves["trained"]},
        up={gb: str(gb) for gb in range(math.ceil(max(curves["transformer"].values())) + 1)},
    )


# Each chart, and the record that it is drawn from.
CHARTS = {
    "speed.svg": ("h100.json", draw_speed),
    "sweep.svg": ("h100.json", draw_sweep),
    "state.svg": ("capacity.json", draw_state),
    "comparison.svg": ("comparison.json", draw_comparison),
}

if __name__ == "__main__":
    for chart, (record, draw) in CHARTS.items():
        Path(sys.argv[1], chart).write_text(
            draw(json.loads(Path(sys.argv[1], record).read_bytes()))
        )

"""The table and the chart of `sdm-ops recall`."""

import math
from typing import Any

from ..plot import SHARES, plot, stacked

_TITLES = {
    "distance": "Recall by the tokens of filler between the facts and the questions",
    "facts": "Recall by the number of facts, with no filler",
}


def table(record: dict[str, Any]) -> str:
    lines = []
    for varied, title in _TITLES.items():
        cases = record[f"by_{varied}"]
        banks = list(max((case["written"] for case in cases), key=len))
        rows = [[varied, "tokens", "questions", "recall", *(f"{bank} written" for bank in banks)]]
        for case in cases:
            recall = "too long" if case["recall"] is None else f"{case['recall']:.0%}"
            counts = (f"{case[name]:,}" for name in (varied, "tokens", "questions"))
            rows.append([*counts, recall, *(f"{x:.1%}" for x in case["written"].values())])
        widths = [max(len(heading), 9) for heading in rows[0]]
        lines += [title, *("  ".join(map(str.rjust, row, widths)) for row in rows), ""]
    return "\n".join(lines)


def chart(record: dict[str, Any]) -> str:
    plots = []
    for varied, title in _TITLES.items():
        cases = {math.log2(case[varied]): case for case in record[f"by_{varied}"]}
        curve = {x: case["recall"] for x, case in cases.items() if case["recall"] is not None}
        across = {x: f"{case[varied]:,}" for x, case in cases.items()}
        plots.append(plot(title, {record["model"]: curve}, across, SHARES, dots=True))
    return stacked(plots)

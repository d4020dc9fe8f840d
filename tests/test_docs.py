"""The examples in the docs run, and check their own results. The chart is the bench's."""

import json
import re
from pathlib import Path

import pytest
import torch

from sdm_ops import bench
from sdm_ops.bench.chart import draw

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["attention", "blocksparse", "demo", "gemm", "memory"])
def test_example(page):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    assert "assert" in code
    torch.manual_seed(0)
    exec(code, {})


def test_the_chart_shows_every_recorded_case_that_has_a_peer():
    report = json.loads((DOCS / "h100.json").read_text())
    chart = (DOCS / "speed.svg").read_text()
    assert chart == draw(report)
    recorded = {(row["family"], row["case"]): row for row in report["cases"]}
    for family, name in bench.select(None, ""):
        if peer_us := bench.FAMILIES[family].CASES[name].peer_us:
            gain = peer_us / recorded[family, name]["us"]
            assert re.search(rf">{name}</text>\n<rect .*\n<text .*>{gain:.2f}<", chart)

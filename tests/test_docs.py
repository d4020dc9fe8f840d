"""The examples in the docs run, and check their own results. The chart is the bench's."""

import doctest
import json
import re
from pathlib import Path

import pytest
import torch

import sdm_ops
from sdm_ops.tools import bench
from sdm_ops.tools.bench.chart import CHARTS

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize(
    "page",
    [
        "attention",
        "blocksparse",
        "delta",
        "experts",
        "gemm",
        "guarantees",
        "memory",
        "model",
        "new-layer",
        "varlen",
    ],
)
def test_example(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    assert "assert" in code
    torch.manual_seed(0)
    exec(code, {})


@pytest.mark.parametrize("name", CHARTS)
def test_the_charts_are_those_of_the_record(name):
    record, draw = CHARTS[name]
    assert (DOCS / name).read_text() == draw(json.loads((DOCS / record).read_text()))


def test_the_chart_shows_every_recorded_case_that_has_a_peer():
    report = json.loads((DOCS / "h100.json").read_text())
    chart = (DOCS / "speed.svg").read_text()
    recorded = {(row["family"], row["case"]): row for row in report["cases"]}
    for family, name in bench.select(None, ""):
        if peer_us := bench.FAMILIES[family].CASES[name].peer_us:
            gain = peer_us / recorded[family, name]["us"]
            assert re.search(rf">{name}</text>\n<rect .*\n<text .*>{gain:.2f}<", chart)


@pytest.mark.parametrize("name", sdm_ops.__all__)
def test_a_public_name_has_a_docstring_with_an_example_that_runs(name):
    public, runner = getattr(sdm_ops, name), doctest.DocTestRunner()
    assert re.search("Args:|Attributes:", public.__doc__) and "Example:" in public.__doc__
    classes = [c for c in getattr(public, "__mro__", ()) if c.__module__.startswith("sdm_ops")]
    members = [x for c in classes for key, x in vars(c).items() if not key.startswith("_")]
    methods = [x for x in members if callable(x) or isinstance(x, classmethod)]
    assert all(x.__doc__ for x in methods)
    for text in (x.__doc__ or "" for x in (public, *methods)):
        names = vars(sdm_ops) | {"torch": torch}
        runner.run(doctest.DocTestParser().get_doctest(text, names, name, None, 0))
    assert runner.tries and not runner.failures


def test_the_index_lists_every_public_name():
    index = (DOCS / "ops.md").read_text()
    assert [name for name in sdm_ops.__all__ if f"`{name}`" not in index] == []

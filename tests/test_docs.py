"""The examples in the docs run, and check their own results."""

import re
from pathlib import Path

import pytest
import torch

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["attention", "blocksparse", "gemm", "memory"])
def test_example(page):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    assert "assert" in code
    torch.manual_seed(0)
    exec(code, {})

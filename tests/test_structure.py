"""The shape of the package: which way imports run, and where private names of PyTorch may stand."""

import ast
import re

from .processes import ROOT

FILES = sorted((ROOT / "sdm_ops").rglob("*.py"))
FAMILIES = ["attention", "blocksparse", "gemm", "memory"]
MAY_IMPORT = {
    "runtime": [],
    "common": ["runtime"],
    **{family: ["runtime", "common"] for family in FAMILIES},
    "hybrid": ["runtime", "common", *FAMILIES],
    "models": ["runtime", *FAMILIES, "hybrid"],
    "integrations": ["runtime", *FAMILIES, "hybrid"],
    "tools": ["runtime", *FAMILIES, "hybrid", "models"],
}


def imported_modules(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = (*base, *(node.module.split(".") if node.module else ()))
            yield from ((*module, alias.name) for alias in node.names)


def rank(module):
    """Within a family: layers, then ops, then planners and references."""
    if module in ("layer", "state", "projections", "functions", "matmul", "fusion", "layout"):
        return 2
    return 1 if module.endswith("ops") else 0


def test_imports_run_one_way():
    for path in FILES:
        part, *within = path.relative_to(ROOT / "sdm_ops").with_suffix("").parts
        for top, other, *rest in imported_modules(path):
            if top != "sdm_ops" or part not in MAY_IMPORT or other not in MAY_IMPORT:
                continue
            assert other in (part, *MAY_IMPORT[part]), path
            if other == part and part in FAMILIES:
                assert rank(rest[0]) <= rank(within[0]), path


def test_private_names_of_pytorch_stand_in_one_file():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]")
    private_attribute = re.compile(r"\._(base|schema|version|forward_\w*hooks|op_dispatcher)\b")
    texts = {path: re.sub(r"sdm\._", "", path.read_text()) for path in FILES}
    found = {
        path.name
        for path, text in texts.items()
        if private.search(text) or private_attribute.search(text)
    }
    assert found == {"torch_internals.py"}

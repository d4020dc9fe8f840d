"""The shape of the package: which way imports run, and where private names of PyTorch may stand."""

import ast
import graphlib
import re

from sdm_ops.runtime.sources import SOURCES

from .processes import ROOT, python

FILES = sorted((ROOT / "sdm_ops").rglob("*.py"))
FAMILIES = ["attention", "blocksparse", "delta", "gemm", "memory"]
MAY_IMPORT = {
    "runtime": [],
    "common": ["runtime"],
    **{family: ["runtime", "common"] for family in FAMILIES},
    "hybrid": ["runtime", "common", *FAMILIES],
    "models": ["runtime", "common", *FAMILIES, "hybrid"],
    "transformers": ["runtime", "common", *FAMILIES],
    "distributed": ["runtime", *FAMILIES],
    "vllm": ["runtime", "common", *FAMILIES, "hybrid"],
    "tools": ["runtime", *FAMILIES, "hybrid", "models"],
}


def imported_modules(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            module = (*base, *(node.module.split(".") if node.module else ()))
            yield from ((*module, alias.name) for alias in node.names)


def name_of(path):
    return tuple(
        part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"
    )


def test_imports_run_one_way():
    for path in FILES:
        part = path.relative_to(ROOT / "sdm_ops").parts[0]
        for top, other, *_ in imported_modules(path):
            if top == "sdm_ops" and part in MAY_IMPORT and other in MAY_IMPORT:
                assert other in (part, *MAY_IMPORT[part]), path


def test_no_imports_form_a_circle():
    """Imports inside functions, and those made only for type checking, count too."""
    modules, graph = set(map(name_of, FILES)), {}
    for path in FILES:
        found = {name if name in modules else name[:-1] for name in imported_modules(path)}
        graph[name_of(path)] = found & modules
    assert sum(map(len, graph.values())) > len(FILES)
    graphlib.TopologicalSorter(graph).prepare()


def test_no_family_of_kernels_includes_another():
    for path, text in SOURCES.items():
        folders = {name.split("/")[0] for name in re.findall(r'#include "(.*)"', text)}
        assert folders <= {path.split("/")[0], "common"}, path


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


def test_a_missing_private_name_breaks_only_what_needs_it():
    code = """if True:
        import torch, transformers, pytest
        from transformers.integrations import moe
        del torch._scaled_mm, torch._C._current_graph_task_id, moe._default_apply_gate
        import sdm_ops, sdm_ops.transformers
        config = sdm_ops.MemoryConfig(16, 1, 16, 2, 2, query_batchnorm=True)
        layer = sdm_ops.SparseDeltaMemory(config)
        x = torch.randn(1, 3, 16)
        assert layer.eval()(x).shape == x.shape and sdm_ops.transformers.PagedCache() is not None
        with pytest.raises(RuntimeError) as of_torch:
            layer.train()(x)
        with pytest.raises(RuntimeError) as of_transformers:
            moe.ALL_EXPERTS_FUNCTIONS["sdm_ops"]()
        for caught, library in ((of_torch, torch), (of_transformers, transformers)):
            assert library.__version__ in str(caught.value) and "tested with" in str(caught.value)
        print("done")
    """
    assert "done" in python("-c", code)

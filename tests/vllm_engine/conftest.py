import importlib.util
import os

import pytest

from ..processes import ROOT
from . import on_cpu

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*"]


@pytest.fixture(scope="session")
def variables(tmp_path_factory):
    """The environment of a process that runs vLLM, on the CPU."""
    on_cpu.install(folder := tmp_path_factory.mktemp("plugins"))
    paths = [str(ROOT), str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    given = on_cpu.LOCAL | on_cpu.ON_CPU | dict(VLLM_CACHE_ROOT=folder / "cache")
    return {name: str(x) for name, x in given.items()} | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """The folder of the demo's model, briefly trained."""
    from sdm_ops.tools import demo

    demo.run(demo.read_text(None), 60, folder := tmp_path_factory.mktemp("hybrid"))
    return folder

import importlib.util
import os

import pytest

from ..processes import ROOT, python
from . import on_cpu

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*"]


@pytest.fixture(scope="session")
def variables(tmp_path_factory):
    """The environment of a process that runs vLLM, on the CPU."""
    on_cpu.install(folder := tmp_path_factory.mktemp("plugins"))
    paths = [str(ROOT), str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
    given = on_cpu.LOCAL | on_cpu.ON_CPU | dict(VLLM_CACHE_ROOT=folder / "cache")
    given |= dict(VLLM_LOGGING_LEVEL="INFO")  # importing TRL silences it
    return {name: str(x) for name, x in given.items()} | {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    """The folder of the demo's model, briefly trained."""
    folder, on_one_core = (
        tmp_path_factory.mktemp("hybrid"),
        dict(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS=1),
    )
    python("-m", "sdm_ops", "demo", "--steps", 60, "--out", folder, **on_one_core)
    return folder

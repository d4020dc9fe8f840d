"""Importing, and the compile cache."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from sdm_ops.runtime import nvrtc

from .compare import assert_close

ROOT = Path(__file__).parents[1]
SOURCE = '#define Work f16\n#include "memory/invert.cu"\n'


def python(*arguments):
    environment = {name: v for name, v in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, env=environment, check=True, text=True, stdout=subprocess.PIPE
    ).stdout


def test_import_compiles_nothing_and_leaves_the_gpu_alone(tmp_path, monkeypatch):
    for name in ("SDM_OPS_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    code = "import torch, sdm_ops; print(torch.cuda.is_initialized(), torch.ops.sdm.memory_scan)"
    assert python("-c", code) == "False sdm.memory_scan\n"
    assert not list(tmp_path.iterdir())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SDM_OPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_many_processes_share_a_cold_cache(cache):
    # Loaded by path, which spares each process the import of torch.
    code = f"""import runpy, sys
sys.stdout.buffer.write(runpy.run_path({nvrtc.__file__!r})["cached_cubin"]({SOURCE!r}, "sm_90"))"""
    processes = [
        subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) for _ in range(8)
    ]
    (cubin,) = {process.communicate()[0] for process in processes}
    assert cubin.startswith(b"\x7fELF") and len(list(cache.iterdir())) == 1
    with mock.patch.object(nvrtc, "compile_source", side_effect=AssertionError):
        assert nvrtc.cached_cubin(SOURCE, "sm_90") == cubin


@pytest.mark.parametrize("kept", [0, 10, 1000])
def test_a_cut_off_file_is_rebuilt(cache, kept):
    cubin = nvrtc.cached_cubin(SOURCE, "sm_90")
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:kept])
    assert nvrtc.cached_cubin(SOURCE, "sm_90") == cubin and path.read_bytes() == whole


def test_an_unwritable_cache_only_costs_time(cache):
    cache.write_text("a file in the directory's place stops root too")
    assert nvrtc.cached_cubin(SOURCE, "sm_90").startswith(b"\x7fELF")


def test_a_compile_error_shows_the_log():
    with pytest.raises(RuntimeError, match='"nothing" is undefined'):
        nvrtc.compile_source("__global__ void f() { nothing(); }", "sm_90")


def test_the_comparison_sees_one_dead_tile():
    expected = torch.randn(4096, 4096)
    got = expected.bfloat16()
    assert_close(got, expected)
    got[128:256, :128] = 0
    with pytest.raises(AssertionError):
        assert_close(got, expected)

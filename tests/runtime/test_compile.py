"""Compiling, and the cache of compiled kernels."""

import multiprocessing
import re
import shutil
from unittest import mock

import pytest
import torch

from sdm_ops.runtime import compile as compiler
from sdm_ops.runtime.cuda_kernel import cuda_kernel
from sdm_ops.runtime.device import KNOWN_CARDS
from sdm_ops.runtime.driver import cuda_core

from ..processes import ROOT, python

KERNEL = cuda_kernel(
    "memory/long_chunks/prepare/invert_diagonal.cu", "invert_diagonal", Operand=torch.float16
)
CARD = KNOWN_CARDS["sm_90"]
INSPECT = ("-m", "sdm_ops", "inspect")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SDM_OPS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files_in(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def test_import_compiles_nothing_and_leaves_the_gpu_alone(cache):
    code = "import torch, sdm_ops; print(torch.cuda.is_initialized(), torch.ops.sdm.memory_scan)"
    assert python("-c", code, TRITON_CACHE_DIR=cache) == "False sdm.memory_scan\n"
    assert not cache.exists()


def test_threads_may_make_the_first_compile_together(cache):
    code = """if True:
        import concurrent.futures
        from sdm_ops.runtime.compile import run_nvrtc
        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            print(len(list(threads.map(run_nvrtc, [""] * 8, ["sm_80"] * 8))))
    """
    assert python("-c", code) == "8\n"


def compiled(_):
    return KERNEL.compile(CARD)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_many_processes_share_a_cold_cache(cache, monkeypatch):
    compiler.nvrtc_version()
    with multiprocessing.get_context("fork").Pool(8) as pool:
        (cubin,) = {binary.cubin for binary in pool.map(compiled, range(8), 1)}
    assert cubin.startswith(b"\x7fELF") and len(files_in(cache)) == 1
    monkeypatch.setattr(compiler, "run_nvrtc", pytest.fail)
    assert KERNEL.compile(CARD).cubin == cubin


@pytest.mark.parametrize("kept", [0, 10, 1000])
def test_a_cut_off_file_is_rebuilt(cache, kept):
    cubin = KERNEL.compile(CARD).cubin
    (path,) = files_in(cache)
    path.write_bytes(path.read_bytes()[:kept])
    assert KERNEL.compile(CARD).cubin == cubin and path.stat().st_size > len(cubin)


def test_an_unwritable_cache_only_costs_time(cache):
    cache.write_text("a file in the directory's place stops root too")
    assert KERNEL.compile(CARD).cubin.startswith(b"\x7fELF")


def test_a_binary_gives_the_size_of_its_shared_struct():
    assert KERNEL.compile(CARD).shared_bytes == 128 * 128 * 2


def test_a_compile_error_names_the_file_and_line():
    with pytest.raises(Exception, match=r'invert_diagonal\.cu\(\d+\): .* "nothing" is undefined'):
        cuda_kernel(KERNEL.path, KERNEL.name, Operand="nothing").compile(CARD)


def test_another_patch_release_of_nvrtc_compiles_again(cache, monkeypatch):
    version = compiler.nvrtc_version()
    assert re.fullmatch(r"\d+\.\d+\.\d+", version)
    KERNEL.compile(CARD)
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: version + "1")
    KERNEL.compile(CARD)
    assert len(files_in(cache)) == 2


def test_a_kernel_that_the_driver_has_cached_is_still_inspected(cache):
    """Only a machine with a GPU has that cache."""
    for _ in range(2):
        assert " registers" in KERNEL.compile(CARD, for_inspection=True).listings["log"]
        shutil.rmtree(cache)


@pytest.mark.parametrize(
    ("version", "bypasses"), [("12.8.93", False), ("12.9.41", True), ("13.0.88", True)]
)
def test_inspecting_bypasses_that_cache_where_nvrtc_knows_it(cache, monkeypatch, version, bypasses):
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: version)
    monkeypatch.setattr(cuda_core(), "Program", program := mock.Mock(side_effect=RuntimeError))
    with pytest.raises(RuntimeError):  # this machine's NVRTC may be of another version
        KERNEL.compile(CARD, for_inspection=True)
    options = program.call_args.args[2]
    assert (b"--no-cache" in options.as_bytes("nvrtc")) == bypasses


def test_a_file_in_the_working_directory_is_not_compiled(cache, tmp_path, monkeypatch):
    for name in (KERNEL.path, "common/numeric.cuh"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("#error stray")
    monkeypatch.chdir(tmp_path)
    assert KERNEL.compile(CARD).cubin.startswith(b"\x7fELF")


def test_an_upgrade_under_a_running_process_changes_nothing(cache, tmp_path):
    shutil.copytree(ROOT / "sdm_ops", tmp_path / "sdm_ops")
    code = """if True:
        from sdm_ops.tools.cli import main
        from sdm_ops.runtime.sources import CSRC
        assert CSRC.is_relative_to(__import__("pathlib").Path.cwd())
        for path in CSRC.rglob("*.cu*"):
            path.write_text("#error upgraded")
        main(["inspect", "append_kv"])
    """
    assert "append_kv (CUDA, 1 launch)" in python("-c", code, cwd=tmp_path)


def test_triton_needs_no_home_and_no_c_compiler_and_shares_our_cache(cache):
    def log():
        call = ("fp8_gemm", "--arch", "sm_89", "--M", 1)
        return python(*INSPECT, *call, HOME="/dev/null", CC="/dev/null", SDM_OPS_LOG=1)

    assert re.search(r"sdm_ops: compiled in [\d.]+ s: fp8_gemm_portable \(.*\) for sm_89", log())
    assert len(files_in(cache)) == 1
    assert "sdm_ops: read from the cache: fp8_gemm_portable" in log()


@pytest.mark.gpu
def test_first_calls_need_no_home_no_c_compiler_and_no_main_thread():
    code = """if True:
        import threading, torch, sdm_ops
        layer = sdm_ops.SparseDeltaMemory(sdm_ops.MemoryConfig(128, 2, 256, 8, 8)).cuda().bfloat16()
        x = torch.randn(1, 40, 128).cuda().bfloat16()
        def serve():
            threading.main_thread().join()
            print("finite", layer(x).isfinite().all().item())
        threading.Thread(target=serve).start()
    """
    homeless = dict(HOME="/dev/null", XDG_CACHE_HOME="", SDM_OPS_CACHE_DIR="", CC="/dev/null")
    assert python("-c", code, **homeless).strip() == "finite True"

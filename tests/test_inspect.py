"""`sdm-ops inspect`, and through it, that every kernel builds and fits on each architecture."""

import json
import re

import pytest
from hypothesis import settings

from sdm_ops.runtime.device import KNOWN_CARDS
from sdm_ops.runtime.sources import SOURCES

from .processes import python
from .test_cli import main, refusal

# The matrix instruction that Triton's products and the FP8 products should take.
INSTRUCTIONS = {"sm_90": "wgmma", "sm_100": "tcgen05", "sm_103": "tcgen05"}

ONLY_ON_HOPPER = {
    "fp8_gemm", "paged_prefill", "blocksparse_attention", "blocksparse_attention_backward",
    "varlen_attention_backward", "gated_delta_prepare", "gated_delta_sweep", "gated_delta_trails",
    "gated_delta_gradients", "widen_cache", "varlen_attention_one_pass",
}  # fmt: skip

# Hopper has paths of its own, and no card has less shared memory than sm_89. Those that build few
# forms differ little from the architecture before them.
BUILT_IN_FULL = "sm_89", "sm_90"
BUILT_IN_FEW_FORMS = "sm_86", "sm_103", "sm_121"


def kernels_in(folder):
    sources = "".join(text for path, text in SOURCES.items() if path.startswith(folder))
    return set(re.findall(r"\nKERNEL\(.*\)\n(\w+)", sources))


@pytest.mark.parametrize(
    "arch",
    [x if x in BUILT_IN_FULL else pytest.param(x, marks=pytest.mark.slow) for x in KNOWN_CARDS],
)
def test_every_kernel_builds_and_fits(arch):
    thorough = settings.default == settings.get_profile("thorough")
    flags = ["--quick", "--few"] if arch in BUILT_IN_FEW_FORMS else ["--quick"]
    flags = [] if thorough or arch in BUILT_IN_FULL else flags
    records = python("-m", "tests.compile_all", arch, *flags)
    kernels = [json.loads(line) for line in records.splitlines()]
    absent = {"empty"} | (set() if arch == "sm_90" else ONLY_ON_HOPPER)
    absent |= set() if KNOWN_CARDS[arch].has_fp8 else kernels_in("gemm/")
    names = kernels_in("")
    assert {k["name"] for k in kernels if k["language"] == "CUDA"} == names - absent
    limit = KNOWN_CARDS[arch].shared_bytes
    assert [k for k in kernels if k["shared_bytes"] > limit or k["warnings"]] == []
    assert all(0 < k["registers"] * k["threads"] <= 65536 for k in kernels)

    instruction = [INSTRUCTIONS.get(arch, "mma.sync")]
    assert instruction in [k["matrix"] for k in kernels if k["name"] == "triangular_matmul"]
    for name in ("paged_prefill_portable", "varlen_backward_portable"):
        usual = [
            k["matrix"]
            for k in kernels
            if k["name"] == name and max(k["config"]["D"], k["config"]["DV"]) <= 256
        ]
        assert arch == "sm_90" or (usual and all(used == instruction for used in usual))
    if KNOWN_CARDS[arch].has_fp8:
        _, many_rows = (k for k in kernels if k["op"] == "fp8_gemm")
        assert many_rows["matrix"] == instruction


@pytest.fixture
def inspect(capsys):
    """In this process, which suits only the CUDA kernels if Triton's are being interpreted."""

    def run(*arguments, status=0):
        assert main(["inspect", *map(str, arguments)]) == status
        return " ".join(capsys.readouterr().out.split())

    return run


def test_it_shows_how_the_probabilities_reach_the_second_product(inspect):
    shown = inspect("paged_attention", "--D", 512)
    first, second = (part.split("merge")[0] for part in shown.split(" product wgmma ")[1:])
    assert "B the queries" in first and "A shared memory B shared memory result registers" in first
    assert "B the probabilities" in second and "A shared memory, transposed B shared" in second
    assert re.search(r"V_BLOCKS=8 .* threads 256 registers \d+, .* of 232,448 bytes", shown)

    second = inspect("paged_attention", "--D", 512, "--arch", "sm_120").split("product mma.sync")[2]
    assert "B the probabilities" in second and "A registers B registers" in second
    assert "loaded by LDSM" in second


def test_it_prints_a_plan_without_compiling(inspect):
    shown = inspect("fp8_linear", "--plan", "--M", 64)
    assert re.search(r"quantize_both<<<\d+, 256>>>\(x=%0:bfloat16\[64, 4096\].* fp8_gemm<<<", shown)
    assert "_fp8_linear_backward" in shown and "registers" not in shown


def test_it_shows_the_layouts_of_a_triton_kernel():
    shown = " ".join(python("-m", "sdm_ops", "inspect", "fp8_gemm", "--arch", "sm_100").split())
    assert "BLOCK_M=128" in shown and "product tcgen05" in shown
    assert "A shared memory, 128x128xf8E4M3FN, nvmma_shared<" in shown
    assert "result tensor memory, 128x128xf32" in shown


def test_it_shows_the_tensor_cores_of_a_prefill(inspect):
    prompt = "paged_attention", "--B", "1", "--queries", "512"
    short, first, second = inspect(*prompt).split(" product wgmma ")[1:]
    assert "A is the queries" in short and "A is the queries" in first
    assert "A is the probabilities" in second
    assert "A registers B shared memory, transposed" in second
    shown = " ".join(python("-m", "sdm_ops", "inspect", *prompt, "--arch", "sm_100").split())
    assert shown.count("product tcgen05") == 2


def test_a_kernel_that_does_not_fit_fails_the_command(inspect, monkeypatch):
    small = KNOWN_CARDS["sm_90"]._replace(shared_bytes=64)
    monkeypatch.setitem(KNOWN_CARDS, "sm_90", small)
    assert "of 64 bytes: TOO MUCH" in inspect("memory_step", status=1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("softmax", "invalid choice"),
        ("fp8_gemm --arch sm_75", "invalid choice"),
        ("fp8_gemm --arch sm_80", "from sm_89 on"),
        ("fp8_gemm --K 100", "K a multiple of 16"),
        ("fp8_gemm --M 0", "positive integer"),
        ("fp8_gemm --M 2000000", "at most 1048576"),
        ("paged_attention --D 1024", "up to 576"),
        ("paged_attention --dtype float32", "expected q"),
        ("blocksparse_sdd --M 1048576 --N 1048576", "4,194,304 whole blocks"),
        ("memory_step --B 1048576 --T 65536", "at most 20,000 launches"),
        ("blocksparse_sdd --M 100", "whole blocks of 64"),
    ],
)
def test_it_names_what_is_wrong_with_a_call(inspect, capsys, arguments, cause):
    assert cause in refusal(capsys, "inspect", *arguments.split())

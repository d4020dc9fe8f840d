"""The FP8 products against float64, on the CPU and on both GPU paths."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops.gemm import tiles
from sdm_ops.gemm.inputs import Mode
from sdm_ops.runtime.device import KNOWN_CARDS
from sdm_ops.runtime.op import OPS

from ..compare import LAYOUTS, assert_close, assert_same_bits, relayout
from ..conftest import kernels_for
from .oracle import assert_product, dequantize, make_exact_operand, make_operand

WIDTHS, DEPTHS = st.sampled_from([16, 48, 144, 272, 576]), st.sampled_from([16, 128, 144, 528])
INDICES = st.sampled_from([torch.int32, torch.int64])


def placed(device, layout, *tensors):
    return [relayout(t.to(device), layout) for t in tensors]


@contextlib.contextmanager
def forced(backend, tile):
    """Makes the Hopper kernel use one tile wherever it can."""

    def choose(card, work, itemsize, original=tiles.choose_tile):
        return tile if tile and tile.suits(work.mode, itemsize) else original(card, work, itemsize)

    if backend.kernels:
        backend.executor.plans.clear()
    with mock.patch.object(tiles, "choose_tile", choose):
        yield


SHAPES = st.none() | st.sampled_from(tiles.TILES)


def check_dense(device, M, N, K, dtype=torch.bfloat16, bias_dtype=None, layout="contiguous"):
    a, b = (
        make_operand(M, K, device=device),
        make_operand(N, K, block_rows=128, seed=1, device=device),
    )
    bias = [] if bias_dtype is None else [torch.randn(N, device=device).to(bias_dtype)]
    got = sdm_ops.fp8_gemm(*placed(device, layout, *a, *b, *bias), out_dtype=dtype)
    assert got.dtype == dtype
    assert_product(got, dequantize(*a), dequantize(*b, 128), *(t.double() for t in bias))
    return got


@given(
    st.sampled_from([1, 5, 16, 33, 128, 130, 300]),
    WIDTHS,
    DEPTHS,
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.sampled_from([None, torch.bfloat16, torch.float32]),
    st.sampled_from(LAYOUTS),
    SHAPES,
)
def test_any_dense_product(path, M, N, K, dtype, bias_dtype, layout, shape):
    with forced(path, shape):
        check_dense(path.device, M, N, K, dtype, bias_dtype, layout)


@pytest.mark.parametrize("sizes", [(0, 16, 16), (3, 0, 16), (3, 16, 0)])
def test_empty_products(path, sizes):
    check_dense(path.device, *sizes, bias_dtype=torch.bfloat16)


def test_float64_on_the_cpu(plain):
    check_dense("cpu", 5, 144, 144, torch.float64)


def test_broadcast_rows_and_scales(path):
    a, b = make_operand(1, 256), make_operand(32, 256, block_rows=128)
    rows = [t.to(path.device).expand(7, -1) for t in a]
    got = sdm_ops.fp8_gemm(*rows, *(t.to(path.device) for t in b))
    assert_product(got, dequantize(*a).expand(7, -1), dequantize(*b, 128))


def check_grouped(device, sizes, N, K, by_row, padding=0, index=torch.int32, layout="contiguous"):
    groups = torch.cat(
        [
            *(torch.tensor([g] * n + [-1] * (-n % 128 * by_row)) for g, n in enumerate(sizes)),
            torch.full((padding,), -1),
        ]
    ).long()
    a, b = make_operand(len(groups), K), make_operand(len(sizes), N, K, block_rows=128, seed=1)
    a[0].view(torch.uint8)[groups < 0], a[1][groups < 0] = 0x7F, torch.nan
    layout_of = dict(row_groups=groups) if by_row else dict(offsets=torch.tensor(sizes).cumsum(0))
    layout_of = {name: relayout(t.to(device, index), layout) for name, t in layout_of.items()}
    got = sdm_ops.fp8_gemm_grouped(*placed(device, layout, *a, *b), **layout_of).cpu()
    assert (got[groups < 0] == 0).all()
    for g, weights in enumerate(dequantize(*b, 128)):
        assert_product(got[groups == g], dequantize(a[0][groups == g], a[1][groups == g]), weights)
    return got


@pytest.mark.parametrize("by_row", [False, True])
@given(
    st.lists(st.sampled_from([0, 1, 9, 83, 128, 162, 260]), min_size=1, max_size=3),
    st.sampled_from([16, 144, 272]),
    st.sampled_from([16, 144]),
    st.sampled_from([0, 3, 270]),
    INDICES,
    st.sampled_from(LAYOUTS),
    SHAPES,
)
def test_any_grouped_product(path, by_row, sizes, N, K, padding, index, layout, shape):
    with forced(path, shape):
        check_grouped(path.device, sizes, N, K, by_row, padding, index, layout)


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("sizes", [[128, 130, 65], [162, 0, 83]])
def test_each_row_gets_its_own_weights(path, sizes, by_row):
    with forced(path, tiles.Tile(128, 256, multicast=2)):
        check_grouped(path.device, sizes, 144, 128, by_row)


def test_more_groups_than_are_counted_at_once(path):
    check_grouped(path.device, [2, *[0] * 31, 1, *[0] * 250, 3], 16, 16, by_row=False, padding=1)


def check_masked(device, M, counts, N, K, expected_rows=0, index=torch.int32, layout="contiguous"):
    a, b = make_operand(len(counts), M, K), make_operand(len(counts), N, K, block_rows=128, seed=1)
    counts = torch.tensor(counts, dtype=index).clamp(max=M)
    dead = torch.arange(M) >= counts[:, None]
    a[0].view(torch.uint8)[dead], a[1][dead] = 0x7F, torch.nan
    got = sdm_ops.fp8_gemm_masked(*placed(device, layout, *a, *b, counts), expected_rows).cpu()
    for out, rows, weights, n in zip(got, dequantize(*a), dequantize(*b, 128), counts, strict=True):
        assert_product(out[:n], rows[:n], weights)
    return got[~dead]


@given(
    st.sampled_from([8, 70, 300]),
    st.lists(st.sampled_from([0, 1, 8, 33, 129, 300]), min_size=1, max_size=3),
    st.sampled_from([16, 144, 272]),
    st.sampled_from([16, 272]),
    st.sampled_from([0, 1, 40, 5000]),
    INDICES,
    st.sampled_from(LAYOUTS),
    SHAPES,
)
def test_any_masked_product(path, M, counts, N, K, expected_rows, index, layout, shape):
    with forced(path, shape):
        check_masked(path.device, M, counts, N, K, expected_rows, index, layout)


def check_wgrad(device, M, N, K, ends=None, layout="contiguous"):
    a, b = make_operand(M, K), make_operand(N, K, seed=1)
    ends = ends and sorted(min(end, K) for end in ends)
    if ends:
        a[0].view(torch.uint8)[:, ends[-1] :], b[1][:, -(-ends[-1] // 128) :] = 0x7F, torch.nan
    before = torch.randn(len(ends or [K]), M, N + 8, generator=torch.Generator().manual_seed(0))
    buffer = before.to(device, copy=True)
    out, offsets = buffer[..., 4:-4], [torch.tensor(ends)] if ends else []
    sdm_ops.fp8_wgrad(out if ends else out[0], *placed(device, layout, *a, *b, *offsets))
    a, b = dequantize(*a), dequantize(*b)
    for g, (begin, end) in enumerate(itertools.pairwise([0, *(ends or [K])])):
        assert_product(out[g], a[:, begin:end], b[:, begin:end], before[g, :, 4:-4].double())
    for edge in (slice(4), slice(-4, None)):
        assert_same_bits(buffer[..., edge], before[..., edge])
    return out


@given(
    st.sampled_from([1, 40, 130, 272]),
    st.sampled_from([16, 144, 272]),
    DEPTHS,
    st.none() | st.lists(st.sampled_from([0, 128, 384, 1024]), min_size=1, max_size=3),
    st.sampled_from(LAYOUTS),
    SHAPES,
)
def test_any_weight_gradient(path, M, N, K, ends, layout, shape):
    with forced(path, shape):
        check_wgrad(path.device, M, N, K, ends, layout)


WIDE_WGRADS = [
    pytest.param(tile, dtype, id=f"{tile}-{dtype}")
    for dtype in (torch.bfloat16, torch.float32)
    for tile in tiles.candidates(Mode.WGRAD, 128, dtype.itemsize)
    if tile.block_n >= 128
]


@pytest.mark.parametrize(("tile", "dtype"), WIDE_WGRADS)
def test_consumers_that_split_a_weight_gradient_by_columns(kernels, tile, dtype):
    """On a GPU, with several tiles for each SM and more k-blocks than stages."""
    M, N, K = (2064, 7184, 1040) if kernels.device == "cuda" else (272, 400, 144)
    a, b = make_exact_operand(M, K), make_exact_operand(N, K, seed=1)
    groups = torch.zeros(2, M, N, device=kernels.device)
    dy, x = (dequantize(*t).T.to(kernels.device, dtype) for t in (a, b))
    weight = torch.zeros(M, N, dtype=dtype, device=kernels.device)
    _, kept, scale = torch.ops.sdm._fp8_linear_forward(x, weight[:16], None)
    with forced(kernels, tile):
        sdm_ops.fp8_wgrad(groups, *(t.to(kernels.device) for t in (*a, *b, torch.tensor([128, K]))))
        backward = torch.ops.sdm._fp8_linear_backward
        results = [backward(dy, kept, weight, False, scale)[1] for _ in range(2)]
    for got, span in zip(groups, (slice(128), slice(128, K)), strict=True):
        assert_close(got, dequantize(*a)[:, span] @ dequantize(*b)[:, span].T)
    assert_product(results[0], dy.T.double(), x.T.double())
    assert_same_bits(*results)


@pytest.mark.parametrize("tile", [tiles.Tile(128, 128), tiles.Tile(128, 192)], ids=str)
def test_those_consumers_add_to_each_group_and_to_nothing_beside_it(kernels, tile):
    with forced(kernels, tile):
        check_wgrad(kernels.device, 272, 400, 144, ends=[0, 128, 144])


def test_sm_80_is_told_that_it_has_no_fp8(kernels):
    x = torch.ones(16, 16, device=kernels.device)
    operand = sdm_ops.fp8_quantize(x)
    with kernels_for("sm_80"):
        for call in (
            lambda: sdm_ops.fp8_linear(x, x),
            lambda: sdm_ops.fp8_wgrad(x, *operand, *operand),
        ):
            with pytest.raises(NotImplementedError, match="from sm_89 on, got sm_80"):
                call()


@pytest.mark.parametrize("N", [16, 576, 2112, 4096, 7168, 32768])
@pytest.mark.parametrize("steps", [1, 4, 16, 56, 128])
def test_a_sweep_of_m_builds_at_most_a_dozen_kernels(N, steps):
    card, sweep = KNOWN_CARDS["sm_90"], [*range(1, 260), *range(260, 8193, 28)]
    assert (
        len({tiles.choose_tile(card, tiles.Workload(Mode.DENSE, 1, M, N, steps), 2) for M in sweep})
        <= 12
    )


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [t for t in tiles.TILES if t.suits(Mode.DENSE, 2)], ids=str)
def test_every_tile_is_right_and_repeats(kernels, shape):
    """With more tiles than SMs."""
    with forced(kernels, shape):
        check_dense("cuda", 1300, 7184, 1040, bias_dtype=torch.bfloat16)
        a, b = (
            make_operand(1300, 1040, device="cuda"),
            make_operand(7184, 1040, block_rows=128, device="cuda"),
        )
        first = sdm_ops.fp8_gemm(*a, *b)
        assert all(torch.equal(sdm_ops.fp8_gemm(*a, *b), first) for _ in range(25))


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(1, 576, 7168), (64, 2112, 16384), (1000, 1024, 16384)])
def test_long_sums(gpu_path, sizes):
    check_dense("cuda", *sizes, torch.float32)


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements(gpu_path):
    x, b = (
        torch.randn(5, 2048, device="cuda"),
        make_operand(2048, 2048, block_rows=128, device="cuda"),
    )
    big = torch.zeros(2**20 + 200, 2048, device="cuda", dtype=torch.bfloat16)
    big[:5] = big[-5:] = x
    out = sdm_ops.fp8_gemm(*sdm_ops.fp8_quantize(big), *b)
    assert_same_bits(out[-5:], out[:5])
    assert out[:5].all() and not out[5:-5].any()


def test_a_product_writes_only_its_part_of_the_callers_buffer(path):
    a, b = make_operand(2, 20, 144), make_operand(2, 48, 144, block_rows=128, seed=1)
    a, b = ([t.to(path.device) for t in operand] for operand in (a, b))
    buffer = torch.full((2, 20, 64), 7.0, device=path.device)
    counts = torch.tensor([3, 20], device=path.device)
    sdm_ops.fp8_gemm_masked_out(buffer[..., 8:56], *a, *b, counts)
    for group, count in enumerate(counts.tolist()):
        live = buffer[group, :count, 8:56]
        assert_product(live, dequantize(*a)[group, :count], dequantize(*b, 128)[group])
        live.fill_(7)
    assert (buffer == 7).all()


@pytest.mark.parametrize("max_sms", [1, 3])
def test_a_cap_on_the_sms_bounds_the_blocks(gpu_path, max_sms):
    a, b = make_operand(40, 272), make_operand(400, 272, block_rows=128, seed=1)
    given = [t.to(gpu_path.device) for t in (*a, *b)]
    assert_product(sdm_ops.fp8_gemm(*given, max_sms=max_sms), dequantize(*a), dequantize(*b, 128))
    plan = OPS["fp8_gemm"].make_plan(gpu_path.executor.card, [*given, None, torch.half, max_sms])
    (launch,) = plan.launches()
    assert launch.blocks <= max_sms and not launch.kernel.pdl

"""fp8_moe and fp8_grouped_linear against float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops.gemm import moe, tiles

from ..compare import LAYOUTS, assert_same_bits, relayout
from .oracle import assert_product, dequantize, make_operand, quantize

DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])
INDICES = st.sampled_from([torch.int32, torch.int64])


def rounded(x, block_rows=1):
    return dequantize(*quantize(x, block_rows, min_amax=0), block_rows)


def make_experts(E, K, width):
    w13 = make_operand(E, 2 * width, K, block_rows=128)
    return *w13, *make_operand(E, K, width, block_rows=128, seed=1)


def check_moe(device, ids, K=32, width=128, E=3, dtype=torch.bfloat16, layout="contiguous", **more):
    """A hidden value may round either way, so the bound is e4m3's, on each term of its sum."""
    x, weights = (torch.randn(len(ids), K) * K**-0.5).to(dtype), torch.rand(ids.shape)
    weights[ids < 0] = torch.nan
    experts = make_experts(E, K, width)
    given = [relayout(t.to(device), layout) for t in (x, ids, weights, *experts)]
    y = sdm_ops.fp8_moe(*given, **more)

    rows, (expected, squares) = rounded(x), torch.zeros(2, *x.shape, dtype=torch.float64)
    for expert in ids[ids >= 0].unique():
        w13, w2 = (
            dequantize(*(t[expert] for t in pair), 128) for pair in (experts[:2], experts[2:])
        )
        token, choice = (ids == expert).nonzero(as_tuple=True)
        gate, up = (rows[token] @ w13.T).chunk(2, -1)
        hidden = weights[token, choice, None] * rounded(F.silu(gate) * up)
        expected.index_add_(0, token, hidden @ w2.T)
        squares.index_add_(0, token, (hidden.square() @ w2.square().T).sqrt())
    assert y.dtype == dtype
    assert ((y.cpu() - expected).abs() <= 2**-3 * squares).all()
    assert (y.cpu() - expected).norm() <= 0.02 * expected.norm()
    return y


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 10)),
    st.sampled_from([(16, 128), (144, 256), (48, 80)]),
    st.integers(1, 4),
    DTYPES,
    INDICES,
    st.sampled_from(LAYOUTS),
)
def test_any_layer_of_experts(path, shape, sizes, E, dtype, index, layout):
    check_moe(path.device, torch.randint(-1, E, shape).to(index), *sizes, E, dtype, layout)


@pytest.mark.parametrize(
    "ids",
    [[[2, 2]] * 70, [[0, 2], [2, 0]], [[-1, -5]] * 3],
    ids=["all on one, twice", "one is empty", "all on other ranks"],
)
def test_uneven_routing(path, ids):
    check_moe(path.device, torch.tensor(ids))


def test_the_sort_changes_no_bit(kernels, monkeypatch):
    def run():
        torch.manual_seed(0)
        ids = torch.tensor([-1, 0, 31, 32, 300, 511])[torch.randint(6, (9, 3))]
        return check_moe(kernels.device, ids, 16, E=512)

    unsorted = run()
    monkeypatch.setattr(moe, "_MAX_UNSORTED_PAIRS", 0)
    monkeypatch.setattr(moe, "_SEGMENT_PAIRS", 7)
    kernels.executor.plans.clear()
    assert_same_bits(run(), unsorted)


def test_experts_whose_weights_two_blocks_share(kernels, monkeypatch):
    monkeypatch.setattr(tiles, "_LEAST_MULTICAST_ROWS", 64)
    check_moe(kernels.device, torch.tensor([[0]] * 140 + [[1]] * 30), width=256, E=2)


def test_nan_stays_in_its_token(path):
    x, ids = torch.randn(5, 32), torch.tensor([[0, 1]] * 5)
    x[3, 7] = torch.nan
    given = (t.to(path.device) for t in (x, ids, torch.ones(5, 2), *make_experts(2, 32, 128)))
    assert sdm_ops.fp8_moe(*given).isnan().sum(1).tolist() == [0, 0, 0, 32, 0]


@pytest.mark.gpu
@pytest.mark.parametrize(("T", "E", "k"), [(1, 64, 8), (100, 512, 10), (3000, 8, 2), (9000, 4, 2)])
def test_experts_at_size(kernels, T, E, k):
    ids = torch.randint(-1, E, (T, k))
    y = check_moe("cuda", ids, 2304 if E < 100 else 256, 384, E)
    torch.manual_seed(0)
    ids = torch.randint(-1, E, (T, k))
    assert_same_bits(check_moe("cuda", ids, 2304 if E < 100 else 256, 384, E, max_sms=24), y)


@given(
    st.lists(st.sampled_from([0, 1, 17, 128, 130]), min_size=1, max_size=4),
    st.integers(0, 20),
    st.sampled_from([(16, 16), (48, 144), (144, 32)]),
    DTYPES,
    INDICES,
    st.sampled_from(LAYOUTS),
)
def test_any_grouped_linear(path, counts, padding, sizes, dtype, index, layout):
    (N, K), ends = sizes, list(itertools.accumulate(counts))
    x, dy = (torch.randn(ends[-1] + padding, width).to(dtype) for width in (K, N))
    x[ends[-1] :] = dy[ends[-1] :] = torch.nan
    weight = torch.randn(len(counts), N, K).to(dtype)
    *leaves, offsets, given_dy = (
        relayout(t.to(path.device, copy=True), layout)
        for t in (x, weight, torch.tensor(ends, dtype=index), dy)
    )
    y = sdm_ops.fp8_grouped_linear(*(t.requires_grad_() for t in leaves), offsets)
    dx, d_weight = torch.autograd.grad(y, leaves, given_dy)

    assert not y[ends[-1] :].any() and not dx[ends[-1] :].any()
    for group, rows in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))):
        if not counts[group]:
            assert not d_weight[group].any()
            continue
        assert_product(y[rows], rounded(x[rows]), rounded(weight[group], 128))
        assert_product(dx[rows], rounded(dy[rows]), rounded(weight[group].T, 128))
        assert_product(d_weight[group], rounded(dy[rows].T), rounded(x[rows].T))


def test_each_gradient_of_a_grouped_linear_alone(backend):
    x, weight = (torch.randn(s, device=backend.device) for s in ((40, 32), (35, 16, 32)))
    offsets = torch.arange(35, device=backend.device).clamp(min=33)

    def gradients(*wanted):
        given = [t.detach().requires_grad_(any(t is w for w in wanted)) for t in (x, weight)]
        y = sdm_ops.fp8_grouped_linear(*given, offsets)
        return torch.autograd.grad(y.square().sum(), [t for t in given if t.requires_grad])

    for alone, together in zip(gradients(x) + gradients(weight), gradients(x, weight), strict=True):
        assert_same_bits(alone, together)


def test_bad_offsets_spoil_both_gradients(gpu_path):
    leaves = [
        torch.randn(s, device=gpu_path.device).requires_grad_() for s in ((9, 16), (2, 16, 16))
    ]
    y = sdm_ops.fp8_grouped_linear(*leaves, torch.tensor([5, 3], device=gpu_path.device))
    assert all(t.isnan().all() for t in torch.autograd.grad(y, leaves, torch.ones_like(y)))

"""Nothing that one request or document holds changes another that shares its chunk."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops.memory.planners import tiles

from ..compare import assert_close, assert_same_bits
from . import oracle
from .oracle import FLOATS, make_tokens
from .test_scan import make_bank

BF16, F32 = torch.bfloat16, torch.float32
OFFSETS = [0, 70, 200, 300]  # with chunks of 128 or 256, the middle one shares at both ends
MIDDLE, OTHERS = slice(70, 200), [*range(70), *range(200, 300)]

# (tensor, which of the middle's tokens, factor)
HARMS = [
    ("v", -1, 1e10),
    ("v", slice(None), 1e-20),
    ("v", 3, 3e37),
    ("v", 3, math.inf),
    ("k", slice(None), 10),
    ("k", slice(None), 1e4),
    ("k", 5, 1e30),
    ("beta", slice(None), 1e3),
    ("g", slice(None), -1e3),
    ("q", 0, 1e12),
    ("q", slice(None), 1e37),
    ("k", 9, math.nan),
]


def tokens(dtype, device):
    x = make_tokens(1, OFFSETS[-1], 1, 40, 8, 4, 4, dtype)
    return {name: t.to(device) for name, t in x.items()}


def harmed(x, name, where, factor):
    x = {name: t.clone() for name, t in x.items()}
    x[name][0, MIDDLE][where] *= factor
    return x


@pytest.fixture(params=["short", 128, 256])
def chunk(request, monkeypatch):
    if request.param != "short":
        request.getfixturevalue("only_long_chunks")
        monkeypatch.setattr(tiles, "chunk_size", lambda *_: request.param)
    return request.param


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_prefill_keeps_each_request_to_itself(kernels, chunk, dtype):
    def step(x, pool_factor=1.0):
        pool = make_bank(3, 1, 40, 8, dtype=dtype).to(kernels.device)
        pool[1] *= pool_factor
        rows, offsets = (x["k_idx"].new_tensor(t) for t in ([0, 1, 2], OFFSETS))
        return sdm_ops.memory_step(pool, rows, **x, cu_seqlens=offsets)[:, OTHERS], pool[::2]

    x = tokens(dtype, kernels.device)
    expected = step(x)
    for got in (step(x, 1e20), *(step(harmed(x, *harm)) for harm in HARMS)):
        for a, b in zip(got, expected, strict=True):
            assert_same_bits(a, b)


def test_training_keeps_each_document_to_itself(kernels, chunk):
    def train(x):
        dy = x.pop("dy")
        leaves = [x[name].requires_grad_() for name in FLOATS]
        bank = make_bank(1, 40, 8, dtype=BF16).to(kernels.device)
        y, _ = sdm_ops.memory_scan(bank, **x, cu_seqlens=x["k_idx"].new_tensor(OFFSETS))
        return [t[:, OTHERS] for t in (y, *torch.autograd.grad(y, leaves, dy))]

    x = tokens(BF16, kernels.device)
    x["dy"] = x["v"].flip(1)
    expected = train(harmed(x, "v", 0, 1))
    for harm in (*HARMS[::2], ("dy", 4, 1e12), ("dy", -1, math.nan), ("dy", 0, math.inf)):
        for a, b in zip(train(harmed(x, *harm)), expected, strict=True):
            assert_same_bits(a, b)


@given(st.lists(st.tuples(st.integers(1, 90), st.integers(-20, 20)), min_size=2, max_size=5))
def test_requests_of_any_sizes_are_each_accurate(backend, requests):
    offsets = torch.tensor([0, *(length for length, _ in requests)]).cumsum(0).tolist()
    x, rows = make_tokens(1, offsets[-1], 1, 40, 8, 4, 4, BF16), list(range(len(requests)))
    pool = make_bank(len(rows), 1, 40, 8, dtype=BF16)
    for row, (_, exponent) in enumerate(requests):
        x["v"][0, offsets[row] : offsets[row + 1]] *= 10.0**exponent
        pool[row] *= 10.0**exponent
    expected, expected_pool = oracle.step(pool, rows, x, offsets)

    pool, x = pool.to(backend.device), {name: t.to(backend.device) for name, t in x.items()}
    indices = x["k_idx"].new_tensor
    y = sdm_ops.memory_step(pool, indices(rows), **x, cu_seqlens=indices(offsets))
    for row in rows:
        own = slice(offsets[row], offsets[row + 1])
        assert_close(y[:, own], expected[:, own])
        assert_close(pool[row], expected_pool[row])


@pytest.mark.parametrize("factor", [2.125, 2.25, 2.375, 2.5, 10])
@pytest.mark.parametrize("chunk", [128, 256], indirect=True)
def test_a_request_that_outgrows_float16_gives_nan_and_no_wrong_number(kernels, chunk, factor):
    """Each write multiplies its slot by `1 - beta * k^2`, so from `k = 2` on it grows."""
    bank, x = oracle.toy(300, "cpu", dtype=BF16)
    x["k"][:, 120:136] = factor
    expected, _ = oracle.scan(oracle.exact(bank), {n: oracle.exact(t) for n, t in x.items()})
    y, _ = sdm_ops.memory_scan(
        bank.to(kernels.device), **{name: t.to(kernels.device) for name, t in x.items()}
    )
    error = (y.cpu().double() - expected).abs() / expected.abs().max()
    assert (error[y.isfinite().cpu()] < 0.02).all()
    assert y.isfinite().all() >= (factor == 2.125)

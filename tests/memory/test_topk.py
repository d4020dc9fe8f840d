"""product_key_topk against recorded selections, and against its rule spelled out in Python."""

import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops

from ..compare import LAYOUTS, assert_close, assert_same_bits, relayout

VECTORS = torch.load(Path(__file__).parent / "data/topk_vectors.pt")


@pytest.mark.parametrize("name", VECTORS)
def test_selects_as_the_published_layer(backend, name):
    case = VECTORS[name]
    got = sdm_ops.product_key_topk(case["scores"].to(backend.device), case["factors"], case["k"])
    assert_same_bits(got[1], case["slots"])
    assert_same_bits(got[0], case["values"])


def select(row, factors, k):
    def order(x):
        return (-math.inf, -1.0) if math.isnan(x) else (x, math.copysign(1, x))

    def rounded(values, dtype):
        return torch.tensor(values, dtype=torch.float64).to(dtype).tolist()

    best = None
    for factor in row.split(factors):
        ranked = sorted(((order(x), c) for c, x in enumerate(factor.tolist())), reverse=True)
        ranked = [(key[0], column) for key, column in ranked[:k]]
        if best is not None:
            pairs = [
                (i, j) for i in range(len(best)) for j in range(min(k // (i + 1), len(ranked)))
            ]
            sums = rounded([best[i][0] + ranked[j][0] for i, j in pairs], torch.float32)
            keys = [(order(x), i + j, i, j) for x, (i, j) in zip(sums, pairs, strict=True)]
            keys = sorted(keys, reverse=True)[:k]
            values = rounded([key[0][0] for key in keys], row.dtype)
            slots = [best[i][1] * len(factor) + ranked[j][1] for *_, i, j in keys]
            ranked = list(zip(values, slots, strict=True))
        best = ranked
    return sorted(best, key=lambda pair: pair[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@given(
    st.lists(st.sampled_from([1, 2, 5, 16, 33, 100, 256, 700]), min_size=1, max_size=3),
    st.sampled_from([1, 3, 32, 33, 64, 100, 256]),
    st.sampled_from([(), (5,), (2, 3), (0,)]),
    st.sampled_from(["normal", "ties", "special"]),
    st.sampled_from(LAYOUTS),
)
def test_any_factors(backend, dtype, factors, k, leading, kind, layout):
    k, generator = min(k, math.prod(factors)), torch.Generator().manual_seed(k)
    scores = torch.randn(*leading, sum(factors), generator=generator)
    if kind == "ties":
        scores = scores.round()
    if kind == "special":
        special = torch.tensor([0.0, -0.0, math.nan, -math.inf, math.inf, -1.0, -0.0, math.nan])
        scores = special[torch.randint(8, scores.shape, generator=generator)]
    scores = scores.to(dtype)
    given = relayout(scores.to(backend.device, copy=True), layout).requires_grad_()
    values, slots = sdm_ops.product_key_topk(given, factors, k)

    expected = [select(row, factors, k) for row in scores.reshape(-1, sum(factors))]
    expected = torch.tensor(expected, dtype=torch.float64).reshape(*leading, k, 2)
    assert_same_bits(slots, expected[..., 1].int())
    assert_same_bits(values, expected[..., 0].to(dtype))

    d_values = torch.randn(values.shape, generator=generator).to(dtype)
    (got,) = torch.autograd.grad(values, given, relayout(d_values.to(backend.device), layout))
    columns = torch.unravel_index(slots.cpu().long(), factors)
    d_scores = [
        torch.zeros(*leading, size, dtype=torch.float64).scatter_add(-1, at, d_values.double())
        for size, at in zip(factors, columns, strict=True)
    ]
    assert_close(got, torch.cat(d_scores, -1))


def test_is_the_exact_best_of_all_slots(plain):
    scores = torch.randn(20, 15, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    a, b, c = scores.split([4, 5, 6], -1)
    every = (a[:, :, None, None] + b[:, None, :, None] + c[:, None, None, :]).flatten(1)
    values, slots = sdm_ops.product_key_topk(scores, (4, 5, 6), 30)
    assert torch.equal(slots.long(), every.topk(30).indices.sort().values)
    assert torch.equal(values, every.gather(1, slots.long()))

"""Tensors past 2^31 elements, and more requests than a grid's second dimension could count."""

import pytest
import torch

import sdm_ops

from ..compare import assert_same_bits
from .oracle import make_tokens

pytestmark = pytest.mark.gpu
FAR = 2**31 + 64


def far_apart(x, dim):
    """The same values, with the last index along `dim` past 2^31 elements."""
    strides, row = list(x.movedim(dim, 0).contiguous().movedim(0, dim).stride()), x.numel()
    strides[dim] = (FAR // (x.shape[dim] - 1) // 64 + 1) * 64
    storage = x.new_empty(strides[dim] * (x.shape[dim] - 1) + row)
    return storage.as_strided(x.shape, strides).copy_(x)


@pytest.mark.parametrize("dim", [0, 1], ids=["rows", "tokens"])
def test_tokens_that_lie_far_apart(gpu_path, dim):
    def results(place):
        torch.manual_seed(0)
        x = {name: t.cuda() for name, t in make_tokens(2, 150, 1, 1, 64, 64).items()}
        keys = place(x["k"]).requires_grad_()
        y, _ = sdm_ops.gated_delta_scan(keys, keys, keys, x["g"], x["beta"])
        y = y[:, :, 0] + sdm_ops.causal_conv1d(keys[:, :, 0], x["v"][0, :4, 0].T)
        return y, *torch.autograd.grad(y, keys, y)

    for got, expected in zip(
        results(lambda x: far_apart(x, dim)), results(torch.clone), strict=True
    ):
        assert_same_bits(got, expected)


@pytest.mark.parametrize("T", [1, 70])
def test_the_last_row_of_a_huge_pool(gpu_path, T):
    x = {name: t.cuda() for name, t in make_tokens(1, T, 1, 1, 64, 64).items()}
    near, rows = torch.randn(2, 1, 64, 64, device="cuda").half(), torch.tensor([1], device="cuda")
    found = [
        (
            sdm_ops.gated_delta_step(pool, rows, **x),
            sdm_ops.causal_conv1d_step(
                pool[:, 0, :3], rows, x["v"][:, :, 0], x["k"].new_ones(64, 4)
            ),
            pool,
        )
        for pool in (far_apart(near, 0), near)
    ]
    for got, expected in zip(*found, strict=True):
        assert_same_bits(got, expected)


def test_seventy_thousand_requests_give_what_their_halves_do(kernels):
    count = 70_000
    x = {name: t.cuda() for name, t in make_tokens(count, 2, 1, 1, 16, 16).items()}
    pool, rows = torch.randn(count, 1, 16, 16, device="cuda"), torch.arange(count, device="cuda")
    packed = {name: t.flatten(0, 1)[None] for name, t in x.items()}
    offsets = 2 * torch.arange(count + 1, device="cuda")
    scanned, _ = sdm_ops.gated_delta_scan(**packed, state=pool, cu_seqlens=offsets)
    stepped = sdm_ops.gated_delta_step(
        pool.clone(), rows, **packed, cu_seqlens=offsets, max_seqlen=2
    )
    for half in rows.chunk(2):
        part = {name: t[half] for name, t in x.items()}
        expected, _ = sdm_ops.gated_delta_scan(**part, state=pool[half])
        assert_same_bits(scanned.view_as(x["v"])[half], expected)
        assert_same_bits(
            stepped.view_as(x["v"])[half], sdm_ops.gated_delta_step(pool, half, **part)
        )

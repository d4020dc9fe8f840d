"""causal_conv1d and its step against sums in float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops

from ..compare import LAYOUTS, assert_close, assert_same_bits, relayout
from . import oracle
from .oracle import BF16, F16, F32

TYPES = st.sampled_from([(BF16, BF16), (F32, F32), (F16, F32)])  # of x, and of the parameters
SIZES = st.tuples(st.sampled_from([8, 1, 35, 260]), st.sampled_from([4, 2, 3]))


def make_filter(C, width, dtype, has_bias):
    bias = dict(bias=torch.randn(C).to(dtype)) if has_bias else {}
    return dict(weight=torch.randn(C, width).to(dtype), **bias)


@given(
    oracle.requests((40, 0, 1, 2, 3, 300)), SIZES, TYPES, st.booleans(), st.booleans(),
    st.sampled_from(LAYOUTS),
)  # fmt: skip
def test_any_batch_with_its_gradients(backend, batch, sizes, types, has_bias, silu, layout):
    (shape, requests), (C, width), device = batch, sizes, backend.device
    x, dy = torch.randn(2, *shape, C).to(types[0])
    inputs = dict(x=x, **make_filter(C, width, types[1], has_bias))
    live = oracle.spans(x, offsets := requests["cu_seqlens"])
    exact = {name: t.double().requires_grad_() for name, t in inputs.items()}
    expected, zeros = torch.zeros_like(x).double(), torch.zeros(width - 1, C).double()
    for span in live:
        parameters = exact["weight"], exact.get("bias")
        expected[span], _ = oracle.conv(zeros, exact["x"][span], *parameters, silu)
    wanted = torch.autograd.grad(expected, [*exact.values()], dy.double())

    leaves = {name: relayout(t.to(device), layout) for name, t in inputs.items()}
    leaves["x"] = oracle.poisoned(x, live, device, layout)
    leaves = {name: t.requires_grad_() for name, t in leaves.items()}
    y = sdm_ops.causal_conv1d(**leaves, cu_seqlens=oracle.indices(offsets, device), silu=silu)
    assert_close(y, expected)
    found = torch.autograd.grad(y, [*leaves.values()], oracle.poisoned(dy, live, device, layout))
    for name, got, gradient in zip(leaves, found, wanted, strict=True):
        assert_close(got, gradient, name=name, floor=1.0)


@pytest.mark.parametrize("lengths", [(1, 0, 2, 5), (40, 0, 1, 2)], ids=["decode", "mixed"])
@given(SIZES, TYPES, st.booleans(), st.booleans(), st.sampled_from(LAYOUTS), st.data())
def test_any_step(backend, lengths, sizes, types, has_bias, silu, layout, data):
    (shape, requests), (C, width) = data.draw(oracle.requests(lengths)), sizes
    x, pool = torch.randn(*shape, C).to(types[0]), torch.randn(4, width - 1, C).to(types[1])
    parameters, device = make_filter(C, width, types[1], has_bias), backend.device
    live = list(oracle.live_requests(x, **requests))
    expected, expected_pool = torch.zeros_like(x).double(), pool.clone()
    for row, span, committed in live:
        given = pool[row].double(), x[span].double(), parameters["weight"], parameters.get("bias")
        expected[span], inputs = oracle.conv(*given, silu)
        expected_pool[row] = inputs[committed : committed + width - 1]

    pool = relayout(pool.to(device), layout)
    y = sdm_ops.causal_conv1d_step(
        pool, x=oracle.poisoned(x, [each[1] for each in live], device, layout), silu=silu,
        **oracle.on_device(requests, device), **{n: t.to(device) for n, t in parameters.items()},
    )  # fmt: skip
    assert_close(y, expected)
    assert_same_bits(pool, expected_pool)


def test_a_prompt_shorter_than_the_width_and_then_decoding_gives_the_bits_of_one_pass(backend):
    with torch.device(backend.device):
        x, weight, pool = torch.randn(1, 50, 12), torch.randn(12, 4), torch.zeros(1, 12, 3).mT
        rows = torch.tensor([0])
    parts = x.split([2, 1, 1, 40, 6], 1)
    steps = [sdm_ops.causal_conv1d_step(pool, rows, part, weight, silu=True) for part in parts]
    assert_same_bits(torch.cat(steps, 1), sdm_ops.causal_conv1d(x, weight, silu=True))


def test_nan_stays_in_its_document(backend):
    with torch.device(backend.device):
        x, weight, offsets = torch.randn(1, 12, 4), torch.randn(4, 4), torch.tensor([0, 4, 7, 12])
    x[:, 4:7] = torch.nan
    y = sdm_ops.causal_conv1d(x.requires_grad_(), weight, cu_seqlens=offsets, silu=True)
    for result in (y, *torch.autograd.grad(y, x, y)):
        assert torch.equal(result.isnan(), x.isnan())

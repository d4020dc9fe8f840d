"""fp8_quantize, fp8_linear and FP8Linear."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops import FP8Linear

from ..compare import LAYOUTS, assert_close, assert_same_bits, relative_error, relayout
from .oracle import assert_product, dequantize, make_operand, quantize

DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("block_rows", [1, 128])
@given(
    st.sampled_from([(), (0,), (2,), (2, 3)]),
    st.sampled_from([1, 5, 8, 128, 136]),
    st.sampled_from([16, 128, 272]),
    DTYPES,
    st.booleans(),
    st.sampled_from(LAYOUTS),
    st.sampled_from([(), (0.0,), (0.5,)]),
)
def test_any_quantize(backend, transposed, block_rows, lead, rows, K, dtype, pow2, layout, floor):
    x = (torch.randn(*lead, rows, K) * torch.logspace(-7, 3, K)).to(dtype)
    given = x.to(backend.device)
    given = relayout(given.mT.contiguous(), layout).mT if transposed else relayout(given, layout)
    got = sdm_ops.fp8_quantize(given, block_rows, pow2, *floor)
    for a, b in zip(got, quantize(x, block_rows, pow2, *floor), strict=True):
        assert_same_bits(a, b)
    assert got[0].is_contiguous() and (block_rows == 128 or rows == 1 or got[1].stride(-2) == 1)


@pytest.mark.parametrize("min_amax", [1e-4, 0.0])
@pytest.mark.parametrize("pow2", [False, True])
def test_zeros_and_values_that_are_not_finite(backend, pow2, min_amax):
    x = torch.zeros(4, 256, device=backend.device)
    x[0, 3], x[1, 200], x[2, 5] = 1, torch.inf, torch.nan
    data, scale = sdm_ops.fp8_quantize(x, pow2=pow2, min_amax=min_amax)
    expected = x.clone()
    expected[1, 128:] = expected[2, :128] = torch.nan
    torch.testing.assert_close(dequantize(data, scale).float(), expected, equal_nan=True)


@given(st.sampled_from([1, 7, 128, 150]), st.sampled_from([16, 272]), DTYPES, st.integers(0, 2**16))
def test_the_kept_transpose_is_quantised_as_any_operand(backend, M, K, dtype, seed):
    torch.manual_seed(seed)
    x = (torch.randn(M, K) * torch.logspace(-7, 3, K)).to(dtype)
    bad_row, bad_columns = seed % M, torch.randperm(K)[:2]
    x[bad_row, bad_columns] = torch.tensor([torch.nan, -torch.inf], dtype=dtype)
    weight = torch.ones(16, K, device=backend.device)
    y, data, scale = torch.ops.sdm._fp8_linear_forward(x.to(backend.device), weight, None)
    data, scale = data.cpu()[:, :M], scale.cpu().view(-1, K).T
    assert y.isnan().any(1).nonzero().tolist() == [[bad_row]]
    is_bad = scale.isnan().any(1)
    assert set(is_bad.nonzero()[:, 0].tolist()) == set(bad_columns.tolist())
    expected, expected_scale = quantize(x.T[~is_bad], min_amax=0)
    assert_same_bits(data[~is_bad], expected.view(torch.uint8))
    assert_same_bits(scale[~is_bad], expected_scale)


def rounded(x, block_rows=1):
    return dequantize(*quantize(x, block_rows, min_amax=0), block_rows)


@given(
    st.sampled_from([(), (0,), (5,), (2, 67)]),
    st.sampled_from([16, 144]),
    st.sampled_from([48, 272]),
    st.sampled_from([(torch.bfloat16,) * 2, (torch.float16, torch.float32), (torch.float32,) * 2]),
    st.sampled_from(LAYOUTS),
)
def test_any_linear(path, lead, N, K, types, layout):
    x, dy = (torch.randn(*lead, n).to(types[0]) for n in (K, N))
    weight, bias = torch.randn(N, K).to(types[1]), torch.randn(N).to(types[1])
    leaves = [
        relayout(t.to(path.device), layout).detach().requires_grad_() for t in (x, weight, bias)
    ]
    y = sdm_ops.fp8_linear(*leaves)
    dx, d_weight, d_bias = torch.autograd.grad(y, leaves, relayout(dy.to(path.device), layout))
    assert y.shape == dy.shape and y.dtype == x.dtype
    x, dy = x.view(-1, K), dy.view(-1, N)
    assert_product(y.view(-1, N), rounded(x), rounded(weight, 128), bias.double())
    assert_product(dx.view(-1, K), rounded(dy), rounded(weight.T, 128))
    assert_product(d_weight, rounded(dy.T), rounded(x.T))
    assert_close(d_bias, dy.double().sum(0))


@pytest.mark.parametrize("size", [1e-30, 1e-10, 1e20])
@pytest.mark.parametrize("which", ["x", "weight", "dy"])
def test_operands_of_any_size_keep_their_digits(path, which, size):
    torch.manual_seed(0)
    given = dict(x=torch.randn(64, 128), weight=torch.randn(48, 128), dy=torch.randn(64, 48))
    given[which] *= size
    x, weight, dy = (t.to(path.device, torch.bfloat16).requires_grad_() for t in given.values())
    y = sdm_ops.fp8_linear(x, weight)
    dx, d_weight = torch.autograd.grad(y, (x, weight), dy)
    frozen = FP8Linear.from_quantized(*sdm_ops.fp8_quantize(weight.detach(), 128, min_amax=0.0))
    frozen_y = frozen(x)
    (frozen_dx,) = torch.autograd.grad(frozen_y, x, dy)
    x, weight, dy = x.double(), weight.double(), dy.double()
    for got, exact in ((y, x @ weight.T), (dx, dy @ weight), (d_weight, dy.T @ x)):
        assert relative_error(got, exact) < 0.045
    assert_same_bits(frozen_y, y)
    assert_same_bits(frozen_dx, dx)


def test_the_layer_stands_in_for_a_linear(device):
    torch.manual_seed(0)
    exact, layer = torch.nn.Linear(256, 144, device=device), FP8Linear(256, 144, device=device)
    layer.load_state_dict(exact.state_dict())
    assert layer.state_dict().keys() == exact.state_dict().keys()
    x, results = torch.randn(3, 50, 256, device=device, requires_grad=True), []
    for module in (exact, layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device, torch.bfloat16):
            y = module(x)
        results.append([y, *torch.autograd.grad(y, [x, *module.parameters()], y.detach())])
    for expected, got, compiled in zip(*results, strict=True):
        assert got.dtype == expected.dtype and relative_error(got, expected) < 0.06
        assert_same_bits(compiled, got)


def test_either_gradient_can_be_had_alone(backend):
    x, weight = (torch.randn(n, 32, device=backend.device, requires_grad=True) for n in (5, 48))
    both = torch.autograd.grad(sdm_ops.fp8_linear(x, weight).sum(), [x, weight])
    frozen = sdm_ops.fp8_linear(x, weight.detach())
    assert frozen.grad_fn.saved_tensors[0] is None
    assert_same_bits(torch.autograd.grad(frozen.sum(), x)[0], both[0])
    alone = torch.autograd.grad(sdm_ops.fp8_linear(x.detach(), weight).sum(), weight)
    assert_same_bits(alone[0], both[1])


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_a_checkpoint_is_served_as_it_is_stored(device, scale_dtype):
    weight, scale = make_operand(576, 272, block_rows=128, device=device)
    scale, bias = scale.to(scale_dtype), torch.randn(576, device=device).bfloat16()
    layer, x = FP8Linear.from_quantized(weight, scale, bias), torch.randn(2, 3, 272).bfloat16()
    y = layer(x.to(device))
    assert layer.weight.data_ptr() == weight.data_ptr()
    exact = dequantize(weight, scale.float(), 128).cpu()
    assert_product(y.view(6, 576), rounded(x.view(6, 272)), exact, bias.double().cpu())

    torch.save(layer.state_dict(), file := io.BytesIO())
    other = FP8Linear.from_quantized(
        *make_operand(576, 272, block_rows=128, seed=1), torch.ones(576)
    )
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for same in (other.to(device, torch.bfloat16), copy.deepcopy(layer).float(), compiled):
        assert_same_bits(same(x.to(device)), y)


def test_the_layer_refuses_what_it_cannot_multiply():
    with pytest.raises(ValueError, match="out_features to be a multiple of 16, got 50"):
        FP8Linear(32, 50)
    weight, scale = make_operand(144, 272, block_rows=128)
    with pytest.raises(ValueError, match=r"weight_scale_inv of shape .*=2, .*=3\], got \[3, 2\]"):
        FP8Linear.from_quantized(weight, scale.T)
    with pytest.raises(TypeError, match=r"weight on cpu to be torch\.float8_e4m3fn"):
        FP8Linear.from_quantized(weight.float(), scale)


def test_a_tiny_tensor_keeps_its_digits_by_default(backend):
    x = torch.randn(4, 256, device=backend.device) * 1e-11
    assert relative_error(dequantize(*sdm_ops.fp8_quantize(x)), x) < 0.04

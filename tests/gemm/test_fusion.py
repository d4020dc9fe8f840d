"""fused_linear, and what torch.compile makes of the ops around an FP8 layer."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sdm_ops
from sdm_ops.gemm import linear, reference
from sdm_ops.gemm.inputs import Activation
from sdm_ops.runtime.device import KNOWN_CARDS
from sdm_ops.runtime.op import OPS
from sdm_ops.tools.inspect.plans import plans_of

from ..compare import LAYOUTS, assert_close, assert_same_bits, relative_error, relayout
from .oracle import dequantize, make_operand

BF16 = torch.bfloat16


@given(
    st.sampled_from([(), (1,), (8,), (3, 3), (2, 8), (17,), (2, 5, 7)]),
    st.sampled_from([(16, 16), (48, 144), (32, 4240)]),
    st.sampled_from([None, "norm_weight", "up"]),
    st.tuples(*[st.booleans()] * 4),
    st.sampled_from([BF16, torch.float16, torch.float32]),
    st.sampled_from(LAYOUTS),
)
def test_any_fused_linear(path, leading, sizes, before, options, dtype, layout):
    (N, K), (fp8, has_bias, has_residual, constant) = sizes, options
    given = dict(x=torch.randn(*leading, K), weight=torch.randn(N, K) * K**-0.5)
    given |= dict(bias=torch.randn(N)) if has_bias else {}
    given |= dict(residual=torch.randn(*leading, N)) if has_residual else {}
    given |= (
        {before: torch.randn(K if before == "norm_weight" else (*leading, K))} if before else {}
    )
    given = {name: t.to(dtype) for name, t in given.items()}
    wide = {name: t.double() for name, t in given.items()}
    if fp8:
        given["weight"], given["weight_scale_inv"] = make_operand(N, K, block_rows=128)
        wide["weight"] = dequantize(given["weight"], given["weight_scale_inv"], 128)
    given = {name: relayout(t.to(path.device), layout) for name, t in given.items()}
    y = sdm_ops.fused_linear(**given, constant_weights=constant)

    h = F.silu(wide["x"]) * wide["up"] if before == "up" else wide["x"]
    h = F.rms_norm(h, (K,), wide["norm_weight"], 1e-6) if before == "norm_weight" else h
    expected = F.linear(h, wide["weight"], wide.get("bias")) + wide.get("residual", 0)
    assert y.dtype == dtype
    assert_close(y, expected, torch.float8_e4m3fn if fp8 else None)


@pytest.mark.parametrize(("tokens", "fp8"), [(1, False), (11, False), (3, True)])
def test_constant_weights_change_no_bit(kernels, tokens, fp8):
    """There are more tiles than SMs, and more steps than stages."""
    N, K = kernels.executor.card.sms * (144 if fp8 else 36), 4240
    x, weight = torch.randn(tokens, K).to(BF16), (torch.randn(N, K).to(BF16),)
    weight = make_operand(N, K, block_rows=128) if fp8 else weight
    expected = x.double() @ (dequantize(*weight, 128) if fp8 else weight[0].double()).T
    operands = [t.to(kernels.device) for t in (x, *weight)]
    y = sdm_ops.fused_linear(*operands, constant_weights=True)
    assert_close(y, expected, torch.float8_e4m3fn if fp8 else None)
    assert_same_bits(y, sdm_ops.fused_linear(*operands))


@pytest.mark.parametrize("dtype", [BF16, torch.float8_e4m3fn])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_weight_that_the_op_copies_is_not_read_early(dtype, transposed):
    x, weight = torch.empty(1, 128, dtype=BF16, device="meta"), torch.empty(128, 128, device="meta")
    scale = None if dtype == BF16 else weight[:1, :1]
    weight = weight.to(dtype).T if transposed else weight.to(dtype)
    ((_, plan),) = plans_of(
        lambda: sdm_ops.fused_linear(x, weight, scale, constant_weights=True), KNOWN_CARDS["sm_90"]
    )
    assert plan.launches()[-1].kernel.config["CONSTANT_WEIGHTS"] == (not transposed)


def test_a_16_bit_layer_of_any_size(kernels):
    x, weight = torch.randn(3, 24).to(BF16), torch.randn(150, 24).to(BF16)
    y = sdm_ops.fused_linear(x.to(kernels.device), weight.to(kernels.device))
    assert_close(y, x.double() @ weight.double().T)


@pytest.mark.parametrize("M", [5, 17, 70])
@pytest.mark.parametrize("K", [72, 144, 200])
def test_nan_stays_in_its_token(backend, M, K):
    """PyTorch's own bfloat16 product fails this on a CPU with AMX."""
    x, weight, bias = (torch.randn(shape).to(BF16) for shape in [(M, K), (48, K), (48,)])
    x[1::2] = torch.nan
    expected = F.linear(x.double(), weight.double(), bias.double())
    x, weight, bias = (t.to(backend.device) for t in (x, weight, bias))
    assert_close(sdm_ops.fused_linear(x, weight, bias=bias)[::2], expected[::2])
    assert_close(torch.ops.sdm._memory_project(x, [weight], [bias])[::2, :48], expected[::2])


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", [Activation.SCALED, Activation.SWIGLU, Activation.SWIGLU_BACKWARD])
def test_the_training_quantiser_computes_its_input(kernels, kind, dtype):
    x, second, third = torch.randn(3, 150, 256).to(kernels.device, dtype)
    if kind is Activation.SCALED:
        second, third = second[0].float(), third[:, :1].float()
    source = linear.Source(x, kind, second, None if kind is Activation.SWIGLU else third)
    stored = reference.activated(source)
    weight = torch.randn(stored.shape[1], 32, device=kernels.device)
    inputs = torch.randn(150, 32, device=kernels.device).to(dtype)
    backward = torch.ops.sdm._fp8_linear_backward
    _, kept, scale = torch.ops.sdm._fp8_linear_forward(inputs, weight, None)
    got = backward(x, kept, weight, True, scale, *source[1:4])
    for a, b in zip(got, backward(stored, kept, weight, True, scale), strict=True):
        assert relative_error(a, b) < 2e-3


def hugging_face_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


NORMS = {"torch": lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), "by hand": hugging_face_norm}
GATES = {"torch": lambda g, u: F.silu(g) * u, "by hand": lambda g, u: u * (g * g.sigmoid())}


class Block(nn.Module):
    def __init__(self, norm=NORMS["torch"], gate=GATES["torch"], frozen=False):
        super().__init__()
        self.norm, self.gate, self.weight = norm, gate, nn.Parameter(torch.rand(64) + 0.5)
        layers = sdm_ops.FP8Linear(64, 256, bias=False), sdm_ops.FP8Linear(128, 64)
        if frozen:
            layers = [
                x.from_quantized(*sdm_ops.fp8_quantize(x.weight, 128), x.bias) for x in layers
            ]
        self.up, self.down = layers

    def forward(self, x):
        return x + self.down(self.gate(*self.up(self.norm(x, self.weight)).chunk(2, -1)))


@contextlib.contextmanager
def calls_of(monkeypatch):
    """Lists the ops that run, each with the names of the options that it is given."""
    calls = []
    monkeypatch.setenv("SDM_OPS_CHECK", "1")  # so that a body runs for each call on a GPU too
    for op in OPS.values():

        def spy(call, *arguments, op=op, body=op.body):
            if type(arguments[0]) in (torch.Tensor, nn.Parameter):
                given = dict(zip(op.names, arguments, strict=False))
                options = [n for n in ("norm_weight", "up", "residual") if given.get(n) is not None]
                options += [Activation(given["activation"]).name] if given.get("activation") else []
                calls.append(" ".join([op.name, *options]))
            return body(call, *arguments)

        monkeypatch.setattr(op, "body", spy)
    torch._dynamo.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield calls


@pytest.mark.parametrize(("style", "frozen"), [("torch", True), ("by hand", False)])
def test_a_compiled_block_serves_in_two_ops(device, monkeypatch, style, frozen):
    block = Block(NORMS[style], GATES[style], frozen).to(device, BF16)
    with torch.no_grad(), calls_of(monkeypatch) as calls:
        compiled = torch.compile(block, fullgraph=True, dynamic=True)
        for T in (5, 300):
            x = torch.randn(2, T, 64).to(device, BF16)
            expected = block(x)
            calls.clear()
            assert relative_error(compiled(x).float() - x, expected.float() - x) < 0.05
            of_weights = [] if frozen else ["fp8_quantize"] * 2
            assert sorted(calls) == [
                *of_weights,
                "fused_linear norm_weight",
                "fused_linear up residual",
            ]


@torch.no_grad()
def test_the_pass_can_be_turned_off_even_with_a_warm_cache(device, monkeypatch):
    block, x = Block(frozen=True).to(device, BF16), torch.randn(5, 64).to(device, BF16)
    for switch, op in (("1", "fused_linear"), ("0", "_quantize_fp8_gemm")):
        monkeypatch.setenv("SDM_OPS_FUSE", switch)
        torch._dynamo.reset()
        compiled = torch.compile(block, fullgraph=True)
        compiled(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(x)
        assert {e.name for e in profile.events() if e.name.startswith("sdm::")} == {f"sdm::{op}"}


@torch.no_grad()
def test_a_compiled_sum_keeps_the_strides_of_eager_code(device):
    layer, x = sdm_ops.FP8Linear(128, 64, device=device), torch.randn(8, 128, device=device)
    residual = torch.randn(64, 8, device=device).T

    def in_memory_order(x, residual):
        return (residual + layer(x)).as_strided((512,), (1,))

    got = torch.compile(in_memory_order, fullgraph=True)(x, residual)
    assert relative_error(got, in_memory_order(x, residual)) < 1e-2


def test_a_compiled_block_trains_with_no_pass_that_only_quantises(device, monkeypatch):
    block, x = Block().to(device, BF16), torch.randn(3, 50, 64).to(device, BF16)

    def gradients(function):
        leaves = [x.detach().requires_grad_(), *block.parameters()]
        return torch.autograd.grad(function(leaves[0]).square().sum(), leaves)

    expected = gradients(block)
    with calls_of(monkeypatch) as calls:
        got = gradients(torch.compile(block, fullgraph=True))
    assert max(map(relative_error, got, expected)) < 0.04
    assert [call for call in calls if "bias" not in call] == [
        "_fp8_linear_forward SCALED",
        "_fp8_linear_forward SWIGLU",
        "_fp8_linear_backward",
        "_fp8_linear_backward SWIGLU_BACKWARD",
    ]


@pytest.mark.parametrize(
    "gate",
    [lambda g, u: F.gelu(g) * u, lambda g, u: F.silu(g) * u * 2, lambda g, u: g * u.sigmoid() * 2],
    ids=["GELU", "scaled", "GLU"],
)
def test_inductor_quantises_after_any_other_activation(device, monkeypatch, gate):
    block = Block(gate=gate, frozen=True).to(device, BF16)
    x = torch.randn(300, 64).to(device, BF16)
    with torch.no_grad():
        expected = block(x)
        with calls_of(monkeypatch) as calls:
            got = torch.compile(block, fullgraph=True)(x)
    assert relative_error(got.float() - x, expected.float() - x) < 0.05
    assert calls == ["fused_linear norm_weight", "_fp8_gemm_in_package"]


@pytest.mark.parametrize("options", [dict(pow2=True), dict(min_amax=1e-4)], ids=str)
def test_inductor_sees_through_fp8_quantize(device, monkeypatch, options):
    x = torch.randn(2, 5, 256, device=device)
    x[0, 1, 3], x[1, 2] = torch.inf, 0

    def function(x):
        return sdm_ops.fp8_quantize(x * 2, **options)

    expected = function(x)
    with calls_of(monkeypatch) as calls:
        got = torch.compile(function, fullgraph=True)(x)
    assert not calls and [t.stride() for t in got] == [t.stride() for t in expected]
    assert_close(got[0].float(), expected[0].float(), torch.float8_e4m3fn)
    assert_close(got[1], expected[1])


def test_a_result_that_is_used_again_keeps_its_residual_apart(device):
    layer = sdm_ops.FP8Linear.from_quantized(*make_operand(64, 64, block_rows=128)).to(device)

    def function(x):
        y, z = layer(x), layer(x.flip(0))
        return y + x, y, z + x[:1]

    x = torch.randn(4, 64, device=device)
    for got, expected in zip(torch.compile(function)(x), function(x), strict=True):
        assert_same_bits(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("trains", [False, True])
def test_what_only_resembles_a_pattern_keeps_its_meaning(device, trains):
    narrow, wide = sdm_ops.FP8Linear(128, 128).to(device), sdm_ops.FP8Linear(128, 256).to(device)
    weight = torch.rand(128, device=device) + 0.5

    def function(x):
        (up, gate), joined = wide(x).chunk(2, -1), wide(x.flip(0))
        of_another = torch.rsqrt((x + 1).pow(2).mean(-1, keepdim=True) + 1e-5)
        return [
            narrow(F.silu(gate) * up),  # with its halves exchanged
            narrow(F.silu(joined[..., ::2]) * joined[..., 1::2]),
            narrow(x * of_another * weight),
            narrow(F.rms_norm(x, x.shape[1:]) * weight),
            narrow(F.rms_norm(x.unflatten(-1, (2, 64)), (64,), weight[:64]).flatten(-2)),
            torch.add(x, narrow(x.flip(1)), alpha=2),
            x - narrow(x.flip(2)),
        ]

    def results(function):
        with torch.set_grad_enabled(trains):
            outputs = function(x)
        losses = [y.square().sum() for y in outputs]
        return [*outputs, *(torch.autograd.grad(sum(losses), (x, wide.weight)) if trains else ())]

    x = torch.randn(2, 5, 128, device=device, requires_grad=True)
    got = results(torch.compile(function, fullgraph=True))
    assert max(map(relative_error, got, results(function))) < 0.01

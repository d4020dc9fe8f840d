"""varlen_attention and its gradients against float64, on the CPU and on both GPU paths."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops.attention.varlen import backward
from sdm_ops.common import accumulation

from ..compare import LAYOUTS, assert_close, assert_same_bits, relative_error, relayout
from .test_prefill import launches

NAMES = "out", "lse", "dq", "dk", "dv", "d_sinks"


def oracle(q, k, v, sinks=None, offsets=None, scale=None, causal=True, window_left=-1, softcap=0.0):
    """With one mask over all the tokens."""
    T, group = q.shape[1], q.shape[2] // k.shape[2]
    tokens = torch.arange(T, device=q.device)
    documents = torch.bucketize(tokens, tokens.new_tensor(offsets or [0, T]), right=True)
    distances = tokens[:, None] - tokens
    seen = (documents[:, None] == documents) & ((distances >= 0) | (not causal))
    seen &= (distances <= window_left) | (window_left < 0)
    k, v = (x.repeat_interleave(group, 2) for x in (k, v))
    scores = torch.einsum("bthd,bshd->bths", q, k) * (scale or q.shape[3] ** -0.5)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores.masked_fill(~seen[:, None], -torch.inf)
    lse = scores.logsumexp(3) if sinks is None else scores.logsumexp(3).logaddexp(sinks)
    return torch.einsum("bths,bshd->bthd", (scores - lse[..., None]).exp(), v), lse


def make(B, T, heads=(4, 2), sizes=(64, 64), dtype=torch.bfloat16, sinks=False):
    """The inputs, and then the gradients of the results."""
    (Hq, Hkv), (D, Dv), generator = heads, sizes, torch.Generator().manual_seed(0)
    shapes = (Hq, D), (Hkv, D), (Hkv, Dv), (Hq, Dv), (Hq,)
    q, k, v, d_out, d_lse = (torch.randn(B, T, *shape, generator=generator) for shape in shapes)
    inputs = [x.to(dtype) for x in (q, k, v)] + [torch.linspace(-2, 4, Hq)] * sinks
    return inputs, [d_out.to(dtype), d_lse]


def differentiate(attend, inputs, cotangents, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = attend(*leaves[:3], sinks=(*leaves, None)[3], **options)
    return [*results, *torch.autograd.grad(results, leaves, cotangents)]


def ours(device, inputs, cotangents, offsets=None, layout="contiguous", **options):
    """Padding is given NaN."""

    def sent(x):
        x = x.to(device, copy=True)
        if offsets and x.dim() > 1:
            x[:, offsets[-1] :] = torch.nan
        return relayout(x, layout)

    options["cu_seqlens"] = offsets and relayout(torch.tensor(offsets, device=device), layout)
    tensors = ([*map(sent, part)] for part in (inputs, cotangents))
    return differentiate(sdm_ops.varlen_attention, *tensors, **options)


def check(device, inputs, cotangents, offsets=None, layout="contiguous", **options):
    got = ours(device, inputs, cotangents, offsets, layout, **options)
    live, dtype = offsets[-1] if offsets else inputs[0].shape[1], inputs[0].dtype
    exact = (
        [x.double()[:, :live] if x.dim() > 1 else x.double() for x in part]
        for part in (inputs, cotangents)
    )
    wanted = differentiate(oracle, *exact, offsets=offsets, **options)
    for name, a, b in zip(NAMES, got, wanted, strict=False):
        if name == "d_sinks":  # a sum over the tokens, of terms with either sign
            assert_close(a, b, dtype, name, floor=(live * inputs[2].shape[3]) ** 0.5 / 4)
            continue
        assert (a[:, live:] == (-torch.inf if name == "lse" else 0)).all(), name
        # The rows differ much in size, as the first ones see few keys.
        floor = float(b.square().mean(-1).max().sqrt()) / 2 if live else 0.0
        assert_close(a[:, :live], b, torch.float32 if name == "lse" else dtype, name, floor)
    return got, wanted


@st.composite
def packings(draw):
    T = draw(st.sampled_from([1, 17, 64, 129, 200, 300]))
    if draw(st.booleans()):
        return draw(st.integers(1, 2)), T, None
    ends = st.integers(0, T) | st.sampled_from([T, T // 64 * 64])
    return 1, T, [0, *sorted(draw(st.lists(ends, min_size=1, max_size=5)))]


OPTIONS = st.builds(
    lambda reach, others: reach | others,
    st.sampled_from([{}, dict(causal=False), *(dict(window_left=n) for n in (0, 3, 64, 127))]),
    st.fixed_dictionaries({}, optional=dict(scale=st.just(0.05), softcap=st.just(1.5))),
)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@given(
    packings(),
    st.sampled_from([(1, 1), (2, 2), (3, 1), (4, 2)]),
    st.sampled_from([(8, 8), (64, 40), (72, 128), (128, 128), (192, 128), (24, 200)]),
    st.booleans(),
    OPTIONS,
    st.sampled_from(LAYOUTS),
)
def test_any_packing(path, dtype, packing, heads, sizes, sinks, options, layout):
    B, T, offsets = packing
    check(path.device, *make(B, T, heads, sizes, dtype, sinks), offsets, layout, **options)


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((256, 256), torch.bfloat16), ((512, 512), torch.float16), ((264, 512), torch.float32)],
    ids=str,
)
def test_the_widest_heads(path, sizes, dtype):
    check(path.device, *make(1, 100, (2, 1), sizes, dtype, True), [0, 70, 99], softcap=9.0)


@pytest.mark.parametrize("options", [{}, dict(causal=False), dict(window_left=127)], ids=str)
def test_the_usual_heads_with_and_without_shares_of_a_group(gpu_path, monkeypatch, options):
    monkeypatch.setattr(backward, "_WANTED_ITEMS_PER_SM", 100 * ("causal" in options))
    check(gpu_path.device, *make(1, 400, (2, 1), (128, 128)), [0, 290, 400], **options)


@pytest.mark.parametrize(
    ("B", "offsets", "sizes", "options"),
    [
        (2, None, (128, 128), {}),
        (1, [0, 0, 261, 270, 330], (72, 104), dict(softcap=2.0)),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_shared", [False, True])
def test_long_causal_documents_take_one_pass(
    kernels, monkeypatch, B, offsets, sizes, options, is_shared
):
    monkeypatch.setattr(backward, "_MIN_ONE_PASS_LENGTH", 1)
    monkeypatch.setattr(backward, "_WANTED_ITEMS_PER_SM", 100 * is_shared)
    monkeypatch.setattr(accumulation, "MAX_STRETCH_BITS", 16 if is_shared else 8)
    seen = launches(kernels, monkeypatch)
    check(kernels.device, *make(B, 400 - 100 * (B - 1), (2, 1), sizes), offsets, **options)
    assert "varlen_attention_one_pass" in seen or not kernels.executor.card.is_hopper


def test_gradcheck(plain):
    inputs, _ = make(1, 7, (2, 1), (8, 8), torch.float64, True)
    options = dict(cu_seqlens=torch.tensor([0, 3, 7]), window_left=2, softcap=2.0)

    def attend(q, k, v, sinks):
        return sdm_ops.varlen_attention(q, k, v, sinks=sinks, **options)

    assert torch.autograd.gradcheck(attend, [x.double().requires_grad_() for x in inputs])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize(("causal", "size"), [(True, 16), (False, 16), (True, 72)])
def test_nothing_in_one_document_reaches_another(path, monkeypatch, poison, causal, size):
    monkeypatch.setattr(backward, "_MIN_ONE_PASS_LENGTH", 1)  # which the wider heads then take
    offsets, tensors = [0, 70, 75, 150], make(1, 150, (2, 1), (size, size))
    clean = ours(path.device, *tensors, offsets, causal=causal)
    for x in itertools.chain(*tensors):
        x[:, 70:75] = poison
    others = [*range(70), *range(75, 150)]
    for a, b in zip(ours(path.device, *tensors, offsets, causal=causal), clean, strict=True):
        assert_same_bits(a[:, others], b[:, others])


def test_very_many_documents_most_of_them_empty(kernels):
    offsets = [0, *range(1, 40), *[40] * 1100, 45, *[110] * 1200]
    check(kernels.device, *make(1, 120, (1, 1), (8, 8)), offsets)


def test_one_tensor_as_queries_keys_and_values(path):
    (x, _, _), _ = make(1, 40, (1, 1), (328, 328))
    got, _ = sdm_ops.varlen_attention(*[x.to(path.device)] * 3, scale=0.01)
    assert_close(got, oracle(*[x.double()] * 3, scale=0.01)[0])


@pytest.mark.parametrize("sizes", [(16, 16), (136, 16)])
def test_long_sums_are_taken_a_stretch_at_a_time(gpu_path, monkeypatch, sizes):
    monkeypatch.setattr(accumulation, "MAX_STRETCH_BITS", 7)
    monkeypatch.setattr(backward, "_WANTED_ITEMS_PER_SM", 0)
    check(gpu_path.device, *make(1, 400, (2, 1), sizes))


@pytest.mark.parametrize(("B", "T"), [(0, 5), (2, 0)])
def test_empty_batches(backend, B, T):
    *_, d_sinks = ours(backend.device, *make(B, T, sinks=True))
    assert d_sinks.tolist() == [0] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(64, 64), (128, 128), (256, 256)])
@pytest.mark.parametrize("options", [{}, dict(window_left=1000)], ids=str)
def test_long_documents_are_right_and_their_bits_repeat(gpu_path, monkeypatch, sizes, options):
    monkeypatch.setattr(backward, "_MIN_ONE_PASS_LENGTH", 1024)
    offsets, tensors = [0, 2500, 2629, 4096], make(1, 4096, (8, 2), sizes)
    got = ours("cuda", *tensors, offsets, **options)
    exact = ([x.cuda().double() for x in part] for part in tensors)
    wanted = differentiate(oracle, *exact, offsets=offsets, **options)
    for a, again, b in zip(got, ours("cuda", *tensors, offsets, **options), wanted, strict=True):
        assert_same_bits(a, again)
        assert relative_error(a, b) < 4e-3


@pytest.mark.gpu
def test_a_key_that_half_a_million_queries_see_gets_all_its_gradient(gpu_path, monkeypatch):
    """The scores are equal, so each query gives each value the same share."""
    monkeypatch.setattr(backward, "_WANTED_ITEMS_PER_SM", 0)
    T, group = 2**14, 32
    q, k, v = (torch.zeros(1, T, n, 64, dtype=torch.float16, device="cuda") for n in (group, 1, 1))
    out, _ = sdm_ops.varlen_attention(q, k, v.requires_grad_(), causal=False)
    out.backward(torch.full_like(out, 0.7))
    assert_close(v.grad, torch.full(v.shape, 0.7 * group))

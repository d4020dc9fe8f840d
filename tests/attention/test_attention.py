"""paged_attention against float64, on the CPU and on both GPU paths."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops

from ..compare import LAYOUTS, assert_close, assert_same_bits, relative_error, relayout
from . import oracle
from .oracle import CACHES, make_batch


def check(arguments, requests):
    out, lse = sdm_ops.paged_attention(**arguments)
    expected, expected_lse = oracle.attention(requests, **arguments)
    assert out.dtype == arguments["q"].dtype and lse.dtype == torch.float32
    for got, wanted in zip(out.cpu(), expected, strict=True):  # tokens differ much in size
        assert_close(got, wanted)
    torch.testing.assert_close(lse.double().cpu(), expected_lse, rtol=1e-5, atol=1e-4)
    return out, expected


@st.composite
def batches(draw):
    lengths = st.sampled_from([0, 1, 13, 63, 64, 65, 130, 200, 450])
    lengths = draw(st.lists(lengths, min_size=1, max_size=4))
    counts = st.lists(st.sampled_from([0, 1, 2, 4, 17]), min_size=4, max_size=4)
    queries = draw(st.none() | counts.map(lambda counts: counts[: len(lengths)]))
    return dict(
        lengths=lengths,
        queries=queries,
        padding=draw(st.integers(0, 3)) if queries else 0,
        page_size=draw(st.sampled_from([1, 3, 16, 64, 480])),
        flat=draw(st.booleans()),
        window_left=draw(st.sampled_from([-1, -1, 0, 3, 64, 150])),
        layout=draw(st.sampled_from(CACHES)),
        seed=draw(st.integers(0, 1000)),
    )


def draw_options(data, arguments):
    B, Hq, Hkv = len(arguments["seq_lens"]), arguments["q"].shape[1], arguments["k_cache"].shape[2]
    device, shapes = arguments["q"].device, st.sampled_from([(), (Hkv,), (B, 1), (B, Hkv)])
    generator = torch.Generator().manual_seed(0)
    scales = shapes.map(lambda shape: (torch.rand(shape, generator=generator) + 0.5).to(device))
    optional = dict(
        scale=st.sampled_from([0.02, 0.5]),
        causal=st.just(arguments["window_left"] >= 0),
        softcap=st.sampled_from([1.5, 30.0]),
        sinks=st.just(torch.linspace(-3, 6, Hq, device=device)),
        k_scale=scales,
        v_scale=scales,
    )
    return data.draw(st.fixed_dictionaries({}, optional=optional))


@pytest.mark.parametrize(
    ("dtype", "fp8", "index"),
    [
        (torch.bfloat16, False, torch.int32),
        (torch.float16, False, torch.int64),
        (torch.bfloat16, True, torch.int64),
        (torch.float16, True, torch.int32),
    ],
    ids=str,
)
@given(
    batches(),
    st.sampled_from([(2, 2), (6, 2), (7, 1), (10, 1), (32, 1), (128, 1)]),
    st.sampled_from([(8, 8), (64, 40), (72, 128), (128, 128), (192, 128), (24, 264)]),
    st.sampled_from(LAYOUTS),
    st.data(),
)
def test_any_batch(path, dtype, fp8, index, batch, heads, sizes, layout, data):
    types = dict(dtype=dtype, fp8=fp8, index=index, device=path.device)
    arguments, requests = make_batch(**batch, heads=heads, sizes=sizes, **types)
    arguments |= draw_options(data, arguments)
    for name, t in arguments.items():
        if torch.is_tensor(t) and "cache" not in name:
            arguments[name] = relayout(t, layout)
    check(arguments, requests)


@pytest.mark.parametrize(
    ("heads", "layout", "fp8"),
    [(16, "latent", False), (128, "latent", False), (16, "latent", True), (3, "stacked", False)],
)
def test_the_widest_heads(path, heads, layout, fp8):
    shape = dict(heads=(heads, 1), sizes=(576, 512), layout=layout, fp8=fp8, page_size=64)
    check(*make_batch([150, 3], **shape, device=path.device))


@pytest.mark.parametrize("window_left", [-1, 70])
def test_a_whole_prompt_among_decodes(path, window_left):
    options = dict(window_left=window_left, padding=70, device=path.device)
    check(*make_batch([90, 260, 40, 5], [1, 230, 1, 9], **options))


@pytest.mark.parametrize("queries", [None, [2, 0, 1] * 25])
def test_more_requests_than_a_warp_has_lanes(path, queries):
    check(*make_batch([0, 5, 1, 70, 0] * 15, queries, device=path.device))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_types_on_the_cpu(plain, dtype):
    check(*make_batch([100, 7], [3, 1], dtype=dtype))


def test_an_e4m3_cache_keeps_16_bit_accuracy(path):
    batch = make_batch([700, 300], heads=(8, 2), fp8=True, device=path.device)
    assert relative_error(*check(*batch)) <= 2e-3


@pytest.mark.parametrize("fp8", [False, True])
def test_every_option_reaches_a_request_that_is_split(path, fp8):
    arguments, requests = make_batch([600], [2], fp8=fp8, window_left=500, device=path.device)
    half, sinks = torch.tensor(0.5, device=path.device), arguments["q"].new_tensor([0, 9, -9, 5])
    options = dict(k_scale=(3 * half).expand(1, 2), v_scale=half, softcap=2.0, sinks=sinks)
    check(arguments | options, requests)


def test_scores_that_keep_rising(path):
    arguments, requests = make_batch([500], page_size=500, device=path.device)
    requests[0][0].copy_(torch.linspace(-9, 9, 500)[:, None, None])
    arguments["k_cache"][arguments["page_table"][0, 0]] = requests[0][0].to(path.device)
    arguments["q"].copy_(torch.tensor([1, 0.1, -1, 0.3])[:, None])
    check(arguments, requests)


def test_very_low_scores_are_not_taken_for_masked_ones(path):
    arguments, _ = make_batch([13, 200], page_size=4, device=path.device)
    arguments["q"].fill_(1), arguments["k_cache"].fill_(-(2.0**40))
    arguments["v_cache"].mul_(0).add_(1)
    assert (sdm_ops.paged_attention(**arguments)[0] == 1).all()


def test_a_window_of_three_sees_four_keys(path):
    arguments, _ = make_batch([5], window_left=3, device=path.device)
    arguments["q"].zero_()
    arguments["v_cache"][:] = torch.arange(16, device=path.device)[:, None, None]
    assert (sdm_ops.paged_attention(**arguments)[0] == 2.5).all()


def test_a_window_of_zero_gives_exactly_the_one_value(path):
    arguments, requests = make_batch([200, 70], [17, 1], window_left=0, device=path.device)
    values = torch.cat([requests[0][1][-17:], requests[1][1][-1:]])
    assert_same_bits(sdm_ops.paged_attention(**arguments)[0], values.repeat_interleave(2, 1))


def test_padding_requests_as_servers_pass_them(path):
    arguments, requests = make_batch([5, 9, 3, 0], layout="interleaved", device=path.device)
    arguments["page_table"][3], arguments["q"][3] = -1, torch.nan
    scale = torch.tensor([1, 1, 1, torch.nan], device=path.device)[:, None].expand(4, 2)
    out, _ = check(arguments | dict(k_scale=scale, v_scale=scale), requests)
    assert not out[3].any()


@pytest.mark.parametrize(("lengths", "queries"), [([], None), ([4], [0])])
def test_empty_batches(backend, lengths, queries):
    out, _ = check(*make_batch(lengths, queries, device=backend.device))
    assert out.shape == (0, 4, 64)


def test_a_broadcast_query_and_a_shared_table(path):
    arguments, requests = make_batch([100], device=path.device)
    for name in ("q", "page_table", "seq_lens"):
        arguments[name] = arguments[name].expand(3, *arguments[name].shape[1:])
    check(arguments, requests * 3)


@pytest.mark.parametrize("layout", LAYOUTS[:3])
def test_out_fills_the_callers_buffers_alone(path, layout):
    arguments, _ = make_batch([300, 0, 20], [2, 1, 1], padding=2, device=path.device)
    expected = sdm_ops.paged_attention(**arguments)
    out, lse = (relayout(torch.full_like(t, torch.nan), layout) for t in expected)
    sdm_ops.paged_attention_out(out, lse, **arguments)
    for got, wanted in zip((out, lse), expected, strict=True):
        assert_same_bits(got, wanted)
        assert (~(got if got._base is None else got._base).isnan()).sum() == got.numel()


@pytest.mark.parametrize("window_left", [-1, 100])
def test_batch_invariant_bits_depend_on_the_request_alone(gpu_path, window_left):
    lengths, queries = [400, 130, 70, 333], [1, 17, 2, 1]
    options = dict(window_left=window_left, device=gpu_path.device)
    arguments, requests = make_batch(lengths, queries, **options)
    arguments["batch_invariant"] = True
    check(arguments, requests)
    together = sdm_ops.paged_attention(**arguments)
    # Each request's last token, decoded alone.
    for b, token in enumerate(arguments["cu_seqlens_q"][1:].tolist()):
        own = {name: arguments[name][b : b + 1] for name in ("page_table", "seq_lens")}
        own |= dict(q=arguments["q"][token - 1 : token], cu_seqlens_q=None)
        for got, wanted in zip(sdm_ops.paged_attention(**arguments | own), together, strict=True):
            assert_same_bits(got[0], wanted[token - 1])


@pytest.mark.parametrize("scratch_bytes", [2**27, 2**16, 0])
def test_batch_invariant_bits_do_not_depend_on_where_keys_are_split(
    gpu_path, monkeypatch, scratch_bytes
):
    """The scratch has room to split every request, some, or none."""
    options = dict(heads=(2, 1), window_left=1300, device=gpu_path.device)
    arguments, requests = make_batch([1500, 20, 700, 257], [3, 1, 1, 2], **options)
    scale, sinks = torch.tensor(0.3, device=gpu_path.device), arguments["q"].new_tensor([5, -1])
    arguments |= dict(batch_invariant=True, sinks=sinks, v_scale=scale)
    with monkeypatch.context() as patch:
        patch.setattr("sdm_ops.attention.decode._MAX_STRETCH_BYTES", scratch_bytes)
        check(arguments, requests)
        together = sdm_ops.paged_attention(**arguments)
    # The first request's first token, decoded alone.
    own = dict(page_table=arguments["page_table"][:1], seq_lens=arguments["seq_lens"][:1] - 2)
    own |= dict(q=arguments["q"][:1], cu_seqlens_q=None)
    for got, wanted in zip(sdm_ops.paged_attention(**arguments | own), together, strict=True):
        assert_same_bits(got[0], wanted[0])


def test_a_bad_page_spoils_only_the_queries_that_see_it(gpu_path):
    arguments, _ = make_batch([66, 30], [4, 1], device=gpu_path.device)
    arguments["page_table"][0, 4] = -5
    out, lse = sdm_ops.paged_attention(**arguments)
    for result in (out, lse):
        assert result[2:4].isnan().all() and result[[0, 1, 4]].isfinite().all()


def test_there_is_no_gradient(plain):
    arguments, _ = make_batch([5])
    arguments["q"].requires_grad_()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        sdm_ops.paged_attention(**arguments)[0].sum().backward()


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_split_requests_with_an_odd_number_of_rows(gpu_path, batch_invariant):
    for lengths in ([700], [700, 1]):
        shape = dict(heads=(1, 1), sizes=(8, 8), device=gpu_path.device)
        arguments, requests = make_batch(lengths, **shape)
        check(arguments | dict(batch_invariant=batch_invariant), requests)

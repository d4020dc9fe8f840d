"""append_kv and merge_attention."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops

from ..compare import LAYOUTS, assert_close, assert_same_bits, relayout
from . import oracle
from .oracle import CACHES, E4M3, make_batch, make_caches


@pytest.mark.parametrize("fp8", [False, True])
@given(
    st.sampled_from([(torch.bfloat16, torch.int32), (torch.float16, torch.int64)]),
    st.sampled_from([1, 3, 16]),
    st.sampled_from([(1, 8, 8), (3, 72, 40), (2, 576, 512)]),
    st.sampled_from([*CACHES, "latent"]),
    st.sampled_from(LAYOUTS),
    st.data(),
)
def test_any_append(backend, fp8, types, page_size, shape, cache_layout, layout, data):
    (dtype, index), (Hkv, D, Dv), device = types, shape, backend.device
    slots = data.draw(st.permutations([-1, -7, *range(5 * page_size)]))
    slots = slots[: data.draw(st.integers(0, 9))]
    sizes = (5, page_size, *shape, E4M3 if fp8 else dtype, cache_layout)
    caches, expected = make_caches(*sizes, device), make_caches(*sizes)
    k, v = ((torch.randn(len(slots), Hkv, d) * 200).to(dtype) for d in (D, Dv))
    scale = data.draw(st.none() | st.sampled_from([(), (Hkv,), (len(slots), Hkv)]).map(torch.rand))
    scales = [None, None] if scale is None else [scale + 0.5, scale + 2]
    # In a latent cache, V is whatever K stores.
    for cache, rows, scale in zip(expected[::-1], (v, k), scales[::-1], strict=True):
        rows = rows.float() if scale is None else rows.float() / scale[..., None]
        for row, slot in zip(rows.clamp(-448, 448) if fp8 else rows, slots, strict=True):
            if slot >= 0:
                cache[divmod(slot, page_size)] = row.to(cache.dtype)
    given = (k, v, torch.tensor(slots, dtype=index), *scales)
    given = (None if t is None else relayout(t.to(device), layout) for t in given)
    sdm_ops.append_kv(*caches, *given)
    for got, wanted in zip(caches, expected, strict=True):
        torch.testing.assert_close(
            got.cpu().float(), wanted.float(), rtol=0, atol=0, equal_nan=True
        )


def test_every_float16_is_rounded_to_e4m3_and_every_e4m3_read_back(backend):
    every = torch.arange(2**16, device=backend.device).short().view(torch.float16).view(-1, 1, 64)
    k_cache, v_cache = make_caches(1024, 1, 1, 64, 64, E4M3, "token-major", backend.device)
    slots = torch.arange(1024, device=backend.device, dtype=torch.int32)
    sdm_ops.append_kv(k_cache, v_cache, torch.zeros_like(every), every, slots)
    expected = every.cpu().float().clamp(-448, 448).to(E4M3).half()
    torch.testing.assert_close(v_cache[:, 0].cpu().half(), expected, rtol=0, atol=0, equal_nan=True)

    v_cache[:4].view(torch.uint8).view(-1).copy_(torch.arange(256))
    q, ones = torch.zeros_like(every[:4]), torch.ones_like(slots[:4])
    out, _ = sdm_ops.paged_attention(q, k_cache, v_cache, slots[:4, None], ones)
    torch.testing.assert_close(out, v_cache[:4, 0].half(), rtol=0, atol=0, equal_nan=True)


@given(
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.sampled_from([0, 1, 2, 9]),
    st.sampled_from([(0, 2, 8), (3, 2, 5), (2, 3, 128), (1, 1, 512)]),
    st.sampled_from(LAYOUTS),
)
def test_any_merge(backend, dtype, parts, shape, layout):
    outs, lses = torch.randn(parts, *shape).to(dtype), torch.randn(parts, *shape[:2]) * 3 - 900
    lses[torch.rand(lses.shape) < 0.4] = -torch.inf
    weights = lses.double().softmax(0).nan_to_num()
    expected = (weights[..., None] * outs).sum(0)
    outs[lses.isinf()] = torch.nan
    out, lse = sdm_ops.merge_attention(
        *(relayout(t.to(backend.device), layout) for t in (outs, lses))
    )
    assert out.dtype == dtype
    assert_close(out, expected)
    torch.testing.assert_close(lse.cpu(), lses.logsumexp(0))


def test_a_warp_may_merge_a_whole_row(kernels, monkeypatch):
    outs, lses = (torch.randn(3, 2, 2, *size, device=kernels.device) for size in ([300], []))
    expected = sdm_ops.merge_attention(outs, lses)
    monkeypatch.setattr("sdm_ops.attention.merge._MAX_WARPS", 1)
    kernels.executor.plans.clear()
    for got, wanted in zip(sdm_ops.merge_attention(outs, lses), expected, strict=True):
        assert_same_bits(got, wanted)


def test_a_shared_prefix_merges_with_what_follows(backend):
    arguments, requests = make_batch([100], device=backend.device)
    table, lengths = arguments["page_table"], arguments["seq_lens"]
    halves = [
        sdm_ops.paged_attention(**arguments | dict(page_table=pages, seq_lens=length))
        for pages, length in ((table, lengths - 52), (table[:, 3:], lengths - 48))
    ]
    out, lse = sdm_ops.merge_attention(*map(torch.stack, zip(*halves, strict=True)))
    expected, expected_lse = oracle.attention(requests, **arguments)
    assert_close(out, expected)
    assert_close(lse, expected_lse)


def test_a_slot_past_the_cache_writes_nothing(kernels):
    caches = make_caches(3, 4, 1, 8, 8, torch.bfloat16, "stacked", kernels.device)
    before, rows = caches[0]._base.clone(), caches[0].new_ones(2, 1, 8)
    slots = torch.tensor([8, 2**31 - 1], device=kernels.device, dtype=torch.int32)
    sdm_ops.append_kv(caches[0][:2], caches[1][:2], rows, rows, slots)
    assert_same_bits(caches[0]._base, before)


@given(
    st.integers(1, 9),
    st.sampled_from([(16, 8), (64, 32), (72, 16)]),
    st.sampled_from([torch.bfloat16, torch.float16]),
    st.booleans(),
    st.sampled_from(LAYOUTS),
)
def test_any_append_with_rotary_embedding(backend, tokens, sizes, dtype, fp8, layout):
    (D, half), slots = sizes, torch.randperm(13)[:tokens] - 1
    q, k, v = (torch.randn(tokens, heads, D).to(dtype) for heads in (3, 2, 2))
    angles, scale = torch.randn(tokens, half), torch.tensor([0.5, 2.0])
    caches = torch.zeros(2, 3, 4, 2, D).to(backend.device, torch.float8_e4m3fn if fp8 else dtype)
    given = (
        relayout(t.to(backend.device), layout)
        for t in (q, k, v, slots, angles.cos(), angles.sin(), scale)
    )
    rotated = sdm_ops.append_kv_rotary(*caches, *given)

    def turn(x):
        pairs = (
            torch.complex(*x.double()[..., : 2 * half].chunk(2, -1)) * (1j * angles[:, None]).exp()
        )
        return torch.cat([pairs.real, pairs.imag, x[..., 2 * half :]], -1)

    expected, live = torch.zeros(2, 12, 2, D, dtype=torch.float64), slots >= 0
    expected[:, slots[live]] = torch.stack([turn(k) / scale[:, None], v.double()])[:, live]
    assert_close(rotated, turn(q))
    assert_close(caches.float().flatten(1, 2), expected, caches.dtype)

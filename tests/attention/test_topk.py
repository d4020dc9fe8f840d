"""topk_attention against float64, on the CPU and on both GPU paths."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops

from ..compare import LAYOUTS, assert_close, relayout
from . import oracle


def check(
    device,
    n,
    heads,
    sizes,
    layout,
    dtype=torch.bfloat16,
    page_size=4,
    strides="contiguous",
    **options,
):
    """Three queries, of which the second has no key. Keys that none lists are NaN."""
    generator, (Hq, Hkv), pages = torch.Generator().manual_seed(n), heads, 2 * n // page_size + 2
    slots = torch.randint(pages * page_size, (3, n), generator=generator)
    slots = slots.where(torch.rand(3, n, generator=generator) < 0.7, -1 - slots)
    slots[1] = -1
    caches = oracle.make_caches(pages, page_size, Hkv, *sizes, dtype, layout, device)
    used = slots[slots >= 0].unique()
    for cache in caches:
        rows = torch.randn(len(used), Hkv, cache.shape[3], generator=generator)
        cache[used // page_size, used % page_size] = rows.to(device).to(dtype)
    q = torch.randn(3, Hq, sizes[0], generator=generator).bfloat16()
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    given = (relayout(x.to(device), strides) for x in (q, slots))
    out, lse = sdm_ops.topk_attention(next(given), *caches, next(given), **options)

    flat = [cache.cpu().double().flatten(0, 1) for cache in caches]
    requests = [[rows[own[own >= 0]] for rows in flat] for own in slots]
    wanted = oracle.attention(requests, q, v_cache=caches[1], window_left=-1, **options)
    for got, expected in zip(out, wanted[0], strict=True):
        assert_close(got, expected)
    torch.testing.assert_close(lse.double().cpu(), wanted[1], rtol=1e-5, atol=1e-4)


OPTIONS = dict(
    scale=st.just(0.05),
    sinks=st.just(torch.linspace(-3, 6, 4)),
    k_scale=st.just(torch.tensor([[0.5], [1.0], [1.5]])),
    v_scale=st.just(torch.tensor(2.0)),
)


@given(
    st.sampled_from([0, 1, 31, 200]),
    st.sampled_from([(4, 1), (4, 2), (4, 4)]),
    st.sampled_from([(8, 8), (64, 40), (192, 128)]),
    st.sampled_from([*oracle.CACHES, "latent"]),
    st.sampled_from([torch.bfloat16, oracle.E4M3]),
    st.sampled_from([1, 3, 16]),
    st.sampled_from(LAYOUTS),
    st.fixed_dictionaries({}, optional=OPTIONS),
)
def test_any_keys(path, n, heads, sizes, layout, dtype, page_size, strides, options):
    check(path.device, n, heads, sizes, layout, dtype, page_size, strides, **options)


def test_deepseeks_heads(path):
    check(path.device, 100, (128, 1), (576, 512), "latent")


def test_more_keys_than_are_listed_at_once(kernels):
    check(kernels.device, 2100, (1, 1), (8, 8), "interleaved")


def test_caches_whose_pages_lie_differently_are_refused(kernels):
    k, v = torch.zeros(2, 3, 4, 1, 8, dtype=torch.bfloat16, device=kernels.device)
    slots = torch.zeros(1, 1, dtype=torch.int32, device=kernels.device)
    with pytest.raises(ValueError, match="k_cache and v_cache to lay out their pages alike"):
        sdm_ops.topk_attention(k[0, :1], k, v.transpose(0, 1).contiguous().transpose(0, 1), slots)

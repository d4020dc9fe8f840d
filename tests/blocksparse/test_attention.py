"""blocksparse_attention and its gradients against masked dense float64."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops import BlockLayout
from sdm_ops.blocksparse import index, items
from sdm_ops.common import accumulation
from sdm_ops.tools.bench.timing import memory_bytes

from ..compare import LAYOUTS, assert_close, assert_same_bits, relayout
from .test_blocksparse import DTYPES, random_mask, spread

BF16 = torch.bfloat16


def dense_attention(q, k, v, seen, scale):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    sees_any = seen.any(-1, keepdim=True)
    scores = (q @ k.mT * scale).masked_fill(~seen & sees_any, -torch.inf)
    return (scores.softmax(-1) * sees_any) @ v, scores.logsumexp(-1).where(
        sees_any[..., 0], -torch.inf
    )


def check(
    device, mask, block, heads=(1, 1), D=64, short=(0, 0), causal=False, dtype=BF16, Z=1,
    layout="contiguous", scale=None, capacity=None,
):  # fmt: skip
    """Keys that no query sees are given NaN, a whole block at a time."""
    (Hq, Hkv), (M, N) = (
        heads,
        (n * block - cut for n, cut in zip(mask.shape[1:], short, strict=True)),
    )
    seen = spread(mask, block)[:, :M, :N].to(device)
    seen = seen.tril() if causal else seen
    shapes = (Hq, M), (Hkv, N), (Hkv, N), (Hq, M)
    *inputs, d_out = (torch.randn(Z, *shape, D).to(device, dtype) for shape in shapes)
    d_lse, factor = torch.randn(Z, Hq, M).to(device), D**-0.5 if scale is None else scale

    def results(function, leaves, cotangents):
        outputs = function(*(x.requires_grad_() for x in leaves))
        return *outputs, *torch.autograd.grad(outputs, leaves, cotangents)

    expected = results(
        lambda *x: dense_attention(*x, seen, factor),
        [x.double() for x in inputs],
        (d_out.double(), d_lse.double()),
    )
    scores = inputs[0].double() @ inputs[1].double().repeat_interleave(Hq // Hkv, 1).mT * factor
    squares = (scores - expected[1].detach()[..., None]).exp().where(seen, 0).square()
    unseen = ~(mask.tril() if causal else mask).any(0).any(0).repeat_interleave(block)[:N]
    inputs[1][:, :, unseen] = inputs[2][:, :, unseen] = torch.nan
    blocks = BlockLayout(mask.to(device), block, capacity)
    got = results(
        lambda *x: sdm_ops.blocksparse_attention(*x, blocks, scale, causal),
        [relayout(x, layout) for x in inputs],
        (relayout(d_out, layout), relayout(d_lse, layout)),
    )
    assert got[1].dtype == torch.float32
    assert_close(got[1], expected[1], dtype, "lse", floor=1.0)
    # A line's rounding error goes with the size of its terms, which is greater where they are few.
    by_query, by_key = (squares.sum(dim).sqrt().clamp(min=1e-6)[..., None] for dim in (3, 2))
    by_key = by_key.unflatten(1, (Hkv, -1)).norm(dim=2)
    for i, name, size in (
        (0, "out", by_query),
        (2, "dq", by_query),
        (3, "dk", by_key),
        (4, "dv", by_key),
    ):
        assert_close(got[i] / size, expected[i] / size, dtype, name, floor=1.0)
    return got


@pytest.mark.parametrize("blocks", [(16, 32), (64, 128)], ids=["small", "large"])
@given(
    st.data(),
    st.sampled_from([8, 64, 72, 128, 256]),
    st.booleans(),
    DTYPES,
    st.sampled_from(LAYOUTS),
)
def test_any_attention(path, blocks, data, D, causal, dtype, layout):
    block = data.draw(st.sampled_from(blocks))
    heads = data.draw(st.sampled_from([(1, 1), (2, 1), (2, 2)]))
    sides = [data.draw(st.integers(1, max(2, 192 // block if block > 16 else 9))) for _ in "MN"]
    shape = data.draw(st.sampled_from([1, heads[0]])), *sides
    mask = random_mask(*shape, seed=data.draw(st.integers(0, 99)))
    short = [data.draw(st.sampled_from([0, 1, block - 1])) for _ in "MN"]
    check(path.device, mask, block, heads, D, short, causal, dtype, layout=layout)


@pytest.mark.parametrize(("block", "side"), [(64, 5), (128, 2)])
@pytest.mark.parametrize(("causal", "D", "scale"), [(True, 128, None), (False, 40, -0.2)])
def test_the_fast_path(gpu_path, block, side, causal, D, scale):
    mask = random_mask(2, side, side, density=0.6, seed=block)
    check(
        gpu_path.device,
        mask,
        block,
        (2, 1),
        D,
        (70 % block, 3),
        causal,
        Z=1 + (D < 64),
        scale=scale,
    )


@pytest.mark.parametrize("block", [32, 64])
def test_a_row_that_sees_all_and_a_column_that_all_see(gpu_path, block, monkeypatch):
    """Both are cut into shares."""
    monkeypatch.setattr(items, "_LEAST_SHARE", block)
    mask = torch.zeros(1, 7, 7, dtype=torch.bool)
    mask[:, 0] = mask[:, :, 0] = True
    check(gpu_path.device, mask, block, (2, 1), D=16, short=(5, 9), layout="permuted")


@pytest.mark.parametrize("block", [16, 64])
def test_nan_reaches_only_the_blocks_that_see_it(path, block):
    layout = BlockLayout(torch.eye(2, dtype=torch.bool, device=path.device)[None], block)
    leaves = [torch.randn(1, 1, 2 * block, 16).to(path.device, BF16) for _ in "qkv"]
    for x in leaves:
        x[:, :, block:] = torch.nan
    out, _ = sdm_ops.blocksparse_attention(*(x.requires_grad_() for x in leaves), layout)
    for result in (out, *torch.autograd.grad(out, leaves, out)):
        assert result[:, :, :block].isfinite().all() and result[:, :, block:].isnan().all()


@pytest.mark.parametrize("block", [16, 64])
@pytest.mark.parametrize("column", [-1, 1])
def test_a_damaged_index_gives_nan_in_its_own_head(gpu_path, block, column):
    layout = BlockLayout(torch.ones(2, 1, 1, dtype=torch.bool, device=gpu_path.device), block)
    leaves = [torch.randn(1, 2, block, 16).to(gpu_path.device, BF16) for _ in "qkv"]

    def results():
        out, _ = sdm_ops.blocksparse_attention(*(x.requires_grad_() for x in leaves), layout)
        return out, *torch.autograd.grad(out, leaves, torch.ones_like(out))

    good = results()
    tables = index.tables(layout.index, index.Sizes(*layout.sizes))
    tables["row_entries"][0, 0] = tables["column_entries"][0, 0] = column
    for got, expected in zip(results(), good, strict=True):
        assert got[:, 0].isnan().all()
        assert_same_bits(got[:, 1], expected[:, 1])


def test_keys_that_are_broadcast(path):
    layout = BlockLayout(torch.ones(1, 1, 1, dtype=torch.bool, device=path.device), 64)
    q, k, v = torch.randn(3, 2, 2, 64, 16).to(path.device, BF16)
    k, v = k[:1, :1].expand_as(k), v[:, :, :1].expand_as(v)
    got = sdm_ops.blocksparse_attention(q, k, v, layout)
    assert_close(got[0], v.double())
    assert_same_bits(got[1], sdm_ops.blocksparse_attention(q, k.contiguous(), v, layout)[1])


@pytest.mark.parametrize(("Z", "M", "N"), [(0, 64, 64), (1, 0, 64), (1, 64, 0)])
def test_empty_sizes(path, Z, M, N):
    layout = BlockLayout(torch.ones(1, M // 64, N // 64, dtype=torch.bool, device=path.device), 64)
    leaves = [torch.randn(Z, 1, n, 8).to(path.device, BF16).requires_grad_() for n in (M, N, N)]
    out, lse = sdm_ops.blocksparse_attention(*leaves, layout)
    assert lse.isneginf().all()
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), leaves)))


def test_a_long_row_is_summed_in_stretches(kernels, monkeypatch):
    monkeypatch.setattr(accumulation, "MAX_STRETCH_BITS", 8)
    monkeypatch.setattr(items, "_LEAST_SHARE", 2**20)
    check(kernels.device, torch.ones(1, 1, 11, dtype=torch.bool), 64, D=16)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [32, 64])
def test_a_global_tokens_gradient_does_not_come_out_small(block):
    """With more heads than SMs, no strip is cut only to share out the work."""
    T, heads = 2**20, 140
    layout = BlockLayout(torch.ones(1, T // block, 1, dtype=torch.bool), block).to("cuda")
    q = torch.zeros(1, 1, T, 16, device="cuda").half().expand(1, heads, T, 16)
    k, v = (torch.randn(1, heads, block, 16, device="cuda").half().requires_grad_() for _ in "kv")
    d_out = torch.rand(1, 1, T, 16, device="cuda").half()
    out, _ = sdm_ops.blocksparse_attention(q, k, v, layout)
    (dv,) = torch.autograd.grad(out, v, d_out.expand_as(out))
    assert (dv / (d_out.double().sum(2, keepdim=True) / block) - 1).abs().max() < 3e-3


@pytest.mark.gpu
@pytest.mark.parametrize("block", [32, 64, 128])
@pytest.mark.parametrize(("Z", "heads", "D"), [(2, (8, 8), 128), (1, (4, 1), 64)])
def test_long_sequences_repeat_their_bits(kernels, block, Z, heads, D):
    mask = random_mask(heads[0], 3072 // block, 3072 // block, density=0.2)
    mask[:, -1] = mask[:, :, 0] = True
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(check("cuda", mask, block, heads, D, (9, 9), True, Z=Z))
    for first, second in zip(*runs, strict=True):
        assert_same_bits(first, second)


@pytest.mark.gpu
def test_training_takes_little_memory_besides_its_results():
    blocks = torch.arange(128, device="cuda")
    layout = BlockLayout(((blocks[:, None] == blocks) | (blocks < 3))[None].expand(32, -1, -1), 64)
    leaves = [
        torch.randn(2, 32, 8192, 128, device="cuda", dtype=BF16, requires_grad=True) for _ in "qkv"
    ]

    def step():
        return torch.autograd.grad(
            sdm_ops.blocksparse_attention(*leaves, layout)[0], leaves, leaves[0]
        )

    assert memory_bytes(step)[0] <= 4.02 * leaves[0].nbytes

"""The block-sparse ops against masked dense float64, with their gradients."""

import io
import itertools
import time
import timeit
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops import BlockLayout, BlockSparseMatmul
from sdm_ops.blocksparse import index
from sdm_ops.common import accumulation

from ..compare import LAYOUTS, assert_close, assert_same_bits, relayout

DTYPES = st.sampled_from([torch.bfloat16, torch.float16, torch.float32])


def random_mask(*shape, density=0.5, seed=0):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed)) < density


def spread(mask, block):
    return mask.repeat_interleave(block, 1).repeat_interleave(block, 2)


def pack(dense, mask, block):
    tiles = dense.unflatten(3, (mask.shape[2], block)).unflatten(2, (mask.shape[1], block))
    return tiles.transpose(3, 4)[:, mask]


@st.composite
def masks(draw):
    block = draw(st.sampled_from([16, 32, 64, 128]))
    sides = st.sampled_from([1, 2, 3, 320 // block])
    shape = (draw(st.integers(1, 2)), draw(sides), draw(sides))
    density = draw(st.sampled_from([0.5, 0.2, 1, 0]))
    return random_mask(*shape, density=density, seed=draw(st.integers(0, 99))), block


def check(
    device,
    mode,
    mask,
    block,
    free,
    flags=(False,) * 3,
    dtype=torch.bfloat16,
    Z=1,
    layout="contiguous",
):
    """Runs the drop-in, which reaches every op in every orientation, forward and backward."""
    sides, sparse = [n * block for n in mask.shape[1:]], mode.index("s")
    m, n = sides[:: -1 if flags[sparse - 1] else 1]
    M, K, N = [(m, free, n), (m, n, free), (free, m, n)][sparse]
    shapes = [
        s[:: -1 if flag else 1] for s, flag in zip([(M, K), (K, N), (M, N)], flags, strict=True)
    ]
    a, b, dy = (torch.randn(Z, len(mask), *shape).to(dtype) for shape in shapes)

    def stored(i, x):
        return pack(x, mask, block) if mode[(i + 1) % 3] == "s" else x

    def masked(i, x):
        return x.double() * (spread(mask, block) if mode[(i + 1) % 3] == "s" else 1)

    def turned(i, x):
        return x.mT if flags[i] else x

    exact = [masked(i, x).requires_grad_() for i, x in enumerate((a, b))]
    expected = turned(2, turned(0, exact[0]) @ turned(1, exact[1]))
    expected = *torch.autograd.grad(expected, exact, masked(2, dy)), expected
    *leaves, dy = (relayout(stored(i, x).to(device), layout) for i, x in enumerate((a, b, dy)))
    op = BlockSparseMatmul(mask.long(), block, mode, device, *flags)
    y = op(*(x.requires_grad_() for x in leaves))
    for i, got in enumerate((*torch.autograd.grad(y, leaves, dy), y)):
        assert got.dtype == dtype
        assert_close(got, stored(i, expected[i]), dtype, name="abc"[i])
    return op, leaves, y


@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
@given(
    masks(),
    st.sampled_from([48, 1, 7, 64, 136, 300]),
    st.tuples(*[st.booleans()] * 3),
    DTYPES,
    st.integers(1, 2),
    st.sampled_from(LAYOUTS),
)
def test_any_product(path, mode, blocks, free, flags, dtype, Z, layout):
    check(path.device, mode, *blocks, free, flags, dtype, Z, layout)


@pytest.mark.parametrize("block", [64, 128])
def test_tma_gives_the_bits_of_cp_async(kernels, block):
    """TMA takes only operands whose batch and heads have one stride between them."""
    if not kernels.executor.card.is_hopper:
        pytest.skip("needs Hopper")
    mask = random_mask(2, 3, 640 // block, density=0.4)
    layout = BlockLayout(mask, block).to(kernels.device)
    a, b = (torch.randn(2, 2, n, 72).bfloat16() for n in (3 * block, 640))
    results = {}
    for order in ("contiguous", "permuted"):
        left, right = (relayout(x.to(kernels.device), order) for x in (a, b))
        with mock.patch.object(kernels.executor, "launch", wraps=kernels.executor.launch) as launch:
            scores = sdm_ops.blocksparse_sdd(left, right.mT, layout)
            out = sdm_ops.blocksparse_dsd(scores, right, layout)
        configs = [call.args[0].kernel.config for call in launch.call_args_list]
        (by_tma,) = {config["TMA"] for config in configs if "TMA" in config}
        results[by_tma] = scores, out
    assert_close(scores, pack(a.double() @ b.double().mT, mask, block))
    for by_tma, by_cp_async in zip(results[True], results[False], strict=True):
        assert_same_bits(by_tma, by_cp_async)


@pytest.mark.parametrize("mode", ["sdd", "dsd", "dds"])
def test_every_combination_of_transposes(device, mode):
    for flags in itertools.product([False, True], repeat=3):
        op, leaves, y = check(device, mode, random_mask(2, 3, 5), 32, 40, flags)
        out = torch.full_like(y, torch.nan)
        assert op(*leaves, out=out) is out
        assert_same_bits(out, y)


@pytest.mark.parametrize(
    ("shape", "free", "Z"), [((1, 0, 2), 8, 1), ((2, 2, 2), 0, 1), ((1, 2, 2), 8, 0)]
)
def test_empty_operands(backend, shape, free, Z):
    check(backend.device, "sdd", random_mask(*shape), 16, free, Z=Z)


def test_an_empty_row_and_column_get_zero_gradients(path):
    mask = random_mask(1, 4, 3, density=0.8)
    mask[:, 1], mask[:, :, 2] = False, False
    check(path.device, "sdd", mask, 128, 48)


@pytest.mark.parametrize("mode", ["dsd", "dds"])
def test_a_full_row_and_column_are_cut_into_parts(path, mode):
    mask = torch.eye(64, dtype=torch.bool)[None].clone()
    mask[:, 9], mask[:, :, 60] = True, True
    with mock.patch.object(index, "_LEAST_SPLIT_K", 128):
        op, *_ = check(path.device, mode, mask, 16, 12)
    tables = index.tables(op._blocks.index, index.Sizes(*op._blocks.sizes))
    for side in ("row", "column"):
        tasks = tables[f"{side}_tasks"]
        assert len(tables[f"{side}_splits"]) == 1 and (tasks[:, 3] - tasks[:, 2]).max() <= 32


@pytest.mark.parametrize(
    ("mode", "block", "dtype"),
    [("sdd", 64, torch.bfloat16), ("dsd", 32, torch.float32), ("dds", 128, torch.float16)],
    ids=str,
)
def test_long_sums_are_taken_in_stretches(path, monkeypatch, mode, block, dtype):
    monkeypatch.setattr(accumulation, "MAX_STRETCH_BITS", 7)
    check(
        path.device,
        mode,
        random_mask(1, 384 // block, 384 // block, density=0.9),
        block,
        300,
        dtype=dtype,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("block", [32, 128])
def test_a_million_terms_do_not_come_out_small(block, dtype):
    layout = BlockLayout(torch.ones(1, 1, 2**20 // block, dtype=torch.bool), block).to("cuda")
    a, b = (
        torch.rand(1, 1, *x, device="cuda").to(dtype) / 8 for x in ((block, 2**20), (2**20, block))
    )
    one_block = BlockLayout(torch.ones(1, 1, 1, dtype=torch.bool), block).to("cuda")
    for got in (
        sdm_ops.blocksparse_dsd(layout.pack(a), b, layout),
        sdm_ops.blocksparse_sdd(a, b, one_block),
    ):
        assert (got / (a.double() @ b.double()) - 1).abs().max() < 3e-3


def test_what_a_row_does_not_store_cannot_reach_it(path):
    layout = BlockLayout(torch.eye(3, dtype=torch.bool)[None], 16).to(path.device)
    values, b = (torch.ones(1, *s, device=path.device).half() for s in ((3, 16, 16), (1, 48, 8)))
    b[:, :, 16:32] = torch.nan
    torch.testing.assert_close(sdm_ops.blocksparse_dsd(values, b, layout), b * 16, equal_nan=True)


@given(
    masks(), DTYPES, st.sampled_from([1.0, 0.1, -300.0]), st.booleans(), st.sampled_from(LAYOUTS)
)
def test_any_softmax(backend, blocks, dtype, scale, causal, layout):
    mask, block = blocks
    seen = spread(mask, block).tril() if causal else spread(mask, block)
    x, dy = (torch.randn(2, 2, *seen.shape) / max(1, abs(scale) / 4)).to(dtype)
    expected = (x.double() * scale).masked_fill(~seen, -torch.inf).softmax(-1).nan_to_num()
    given = (pack(t.masked_fill(~seen, torch.nan), mask, block).to(backend.device) for t in (x, dy))
    x, d_stored = (relayout(t, layout) for t in given)
    blocks = BlockLayout(mask.to(backend.device), block)
    y = sdm_ops.blocksparse_softmax(x.requires_grad_(), blocks, scale, causal)
    assert_close(y, pack(expected, mask, block))
    p = blocks.unpack(y.detach()).double().cpu()
    d_expected = scale * p * (dy - (p * dy).sum(-1, keepdim=True))
    assert_close(torch.autograd.grad(y, x, d_stored)[0], pack(d_expected, mask, block))


def attention(q, k, v, layout):
    scores = sdm_ops.blocksparse_sdd(q, k.mT, layout)
    return sdm_ops.blocksparse_dsd(
        sdm_ops.blocksparse_softmax(scores, layout, 0.2, True), v, layout
    )


def test_compiled_attention_matches_masked_dense_attention(device):
    compiled = torch.compile(attention, fullgraph=True)
    for seed in range(3):
        mask = random_mask(2, 5 + seed, 5 + seed, seed=seed) | torch.eye(5 + seed, dtype=torch.bool)
        seen = spread(mask, 32).tril()
        *exact, dy = torch.randn(4, 2, *seen.shape[:2], 24).double()
        leaves = [t.requires_grad_().detach().float().to(device).requires_grad_() for t in exact]
        expected = torch.nn.functional.scaled_dot_product_attention(*exact, seen, scale=0.2)
        y = compiled(*leaves, BlockLayout(mask, 32).to(device))
        got = y, *torch.autograd.grad(y, leaves, dy.to(y))
        for a, b in zip(got, (expected, *torch.autograd.grad(expected, exact, dy)), strict=True):
            assert_close(a, b)


def test_a_layout_can_be_an_input_of_an_exported_program(device):
    class Attention(torch.nn.Module):
        def forward(self, x, layout):
            return attention(x, x, x, layout)

    given = (
        torch.randn(1, 2, 48, 8, device=device),
        BlockLayout(random_mask(2, 3, 3), 16).to(device),
    )
    torch.export.save(torch.export.export(Attention(), given), file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_same_bits(loaded(*given), Attention()(*given))


def test_pack_and_unpack():
    mask, dense = random_mask(2, 3, 4), torch.randn(2, 2, 64, 48).mT.requires_grad_()
    layout = BlockLayout(mask, 16)
    assert (layout.shape, layout.block, layout.nnz) == (mask.shape, 16, mask.sum())
    assert_same_bits(layout.pack(dense), pack(dense, mask, 16))
    again = layout.unpack(layout.pack(dense))
    assert torch.equal(again, dense * spread(mask, 16))
    assert (torch.autograd.grad(again.sum(), dense)[0] == spread(mask, 16)).all()


def test_a_million_blocks_are_indexed_within_a_second():
    mask = random_mask(16, 512, 512, density=0.25)
    assert mask.sum() > 10**6
    assert min(timeit.repeat(lambda: BlockLayout(mask, 64), timer=time.thread_time, number=1)) < 1


def test_wrong_forms_are_refused():
    mask, dense = random_mask(1, 2, 2, density=1), torch.zeros(1, 1, 32, 32)
    layout, op = BlockLayout(mask, 16), BlockSparseMatmul(mask, 16, "sdd", "cpu")
    for message, call in {
        r"values of shape \[Z=?1?, nnz=4, block=16, block=16\]": lambda: layout.unpack(dense),
        r"dsd: expected values of shape": lambda: sdm_ops.blocksparse_dsd(dense, dense, layout),
        "a BlockLayout, got Tensor": lambda: sdm_ops.blocksparse_sdd(dense, dense, mask),
        "torch.bool, got torch.int64": lambda: BlockLayout(mask.long(), 16),
        "16, 32, 64 or 128, got 8": lambda: BlockLayout(mask, 8),
        "capacity to be an integer, got Tensor": lambda: BlockLayout(mask, 16, mask.sum()),
        "capacity to be an integer, got float": lambda: BlockLayout(mask, 16, 0.5 * mask.numel()),
        "longer side of mask": lambda: BlockLayout(mask[:, :1, :1].expand(1, 2**23, 2**23), 16),
        "to be 0 or 1, got 2": lambda: BlockSparseMatmul(mask * 2, 16, "sdd", "cpu"),
        "mode to be": lambda: BlockSparseMatmul(mask, 16, "ssd", "cpu"),
        r"out of shape \[1, 4, 16, 16\]": lambda: op(dense, dense, out=dense),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("block", [16, 32, 64, 128])
@pytest.mark.parametrize("turned", [False, True])
def test_more_tiles_than_sms_are_right_and_repeat(gpu_path, block, turned):
    mask = random_mask(2, 1024 // block, 1280 // block, density=0.4)
    op, leaves, y = check("cuda", "dsd", mask, block, 520, (turned, turned, False), Z=3)
    for _ in range(25):
        assert torch.equal(op(*leaves), y)


@pytest.mark.gpu
def test_blocks_past_two_to_the_31_elements():
    layout = BlockLayout(torch.ones(1, 370, 360, dtype=torch.bool, device="cuda"), 128)
    line = torch.randn(1, 1, 128, 16, device="cuda").half()
    a, b = line.repeat(1, 1, 370, 1), line.repeat(1, 1, 360, 1)
    values = sdm_ops.blocksparse_softmax(sdm_ops.blocksparse_sdd(a, b.mT, layout), layout, 0.1)
    assert_same_bits(values[0, -1], values[0, 0])
    out = sdm_ops.blocksparse_dsd(values, b, layout)
    assert_same_bits(out[0, 0, -128:], out[0, 0, :128])

"""Layouts that are built on the device, with a capacity."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops import BlockLayout
from sdm_ops.runtime.backend import reference_ops

from ..compare import LAYOUTS, assert_close, assert_same_bits, relayout
from .test_attention import check
from .test_blocksparse import random_mask

BF16 = torch.bfloat16


@given(
    st.tuples(
        st.integers(0, 3), st.sampled_from([0, 1, 5, 33, 400]), st.sampled_from([0, 1, 7, 70])
    ),
    st.sampled_from([16, 32, 64, 128]),
    st.sampled_from([0, 0.1, 0.5, 1]),
    st.integers(0, 9),
    st.sampled_from(LAYOUTS),
)
def test_the_kernels_build_the_references_index(kernels, shape, block, density, spare, layout):
    mask = random_mask(*shape, density=density)
    capacity = int(mask.sum()) + spare
    got = BlockLayout(relayout(mask.to(kernels.device), layout, True), block, capacity)
    with reference_ops():
        expected = BlockLayout(mask, block, capacity)
    assert got.sizes == expected.sizes and torch.equal(got.index.cpu(), expected.index)


def every_op(layout, q, k, v):
    scores = sdm_ops.blocksparse_sdd(q, k.mT, layout)
    weights = sdm_ops.blocksparse_softmax(scores, layout, 0.3, causal=True)
    return (
        scores,
        weights,
        layout.pack(q @ k.mT),
        layout.unpack(weights),
        sdm_ops.blocksparse_dsd(weights, v, layout),
        sdm_ops.blocksparse_dds(q.mT, weights, layout),
        sdm_ops.blocksparse_attention(q, k, v, layout)[0],
    )


def operands(device, block):
    return [torch.randn(2, 2, n * block, 16).to(device, BF16).requires_grad_() for n in (3, 2, 2)]


@pytest.mark.parametrize("block", [16, 64])
def test_every_op_gives_what_it_does_without_a_capacity(backend, block):
    mask, leaves = random_mask(2, 3, 2).to(backend.device), operands(backend.device, block)
    count = int(mask.sum())

    def results(layout):
        outputs = every_op(layout, *leaves)
        return *outputs, *torch.autograd.grad(sum(x.float().sin().sum() for x in outputs), leaves)

    got, expected = results(BlockLayout(mask, block, count + 3)), results(BlockLayout(mask, block))
    for a, b in zip(got[:3], expected, strict=False):
        assert_same_bits(a[:, :count], b)
        assert a.shape[1] == count + 3 and not a[:, count:].any()
    for a, b in zip(got[3:], expected[3:], strict=True):
        assert_close(a, b.double())


def test_attention_over_one(path):
    check(path.device, random_mask(2, 3, 3), 64, (2, 1), D=16, causal=True, capacity=18)


@pytest.mark.parametrize("block", [16, 64])
def test_a_mask_past_its_capacity_gives_nan(kernels, block):
    layout = BlockLayout(torch.ones(2, 3, 2, dtype=torch.bool, device=kernels.device), block, 11)
    leaves = operands(kernels.device, block)
    outputs = every_op(layout, *leaves)
    gradients = torch.autograd.grad(outputs[-1], leaves, torch.ones_like(outputs[-1]))
    assert all(x.isnan().all() for x in (*outputs, *gradients))


def test_a_mask_past_its_capacity_raises_on_the_cpu():
    with pytest.raises(ValueError, match="BlockLayout: expected mask with at most 3 blocks, got 4"):
        BlockLayout(torch.ones(1, 2, 2, dtype=torch.bool), 16, 3)


def chosen_from_the_data(q, k, v):
    pooled_q, pooled_k = (x[0].unflatten(1, (-1, 16)).float().mean(2) for x in (q, k))
    scores = pooled_q @ pooled_k.mT
    layout = BlockLayout(scores == scores.amax(-1, keepdim=True), 16, 2 * scores.shape[1])
    three_ops = sdm_ops.blocksparse_dsd(sdm_ops.blocksparse_sdd(q, k.mT, layout), v, layout)
    return sdm_ops.blocksparse_attention(q, k, v, layout)[0], three_ops


def test_one_is_built_inside_compiled_code(device):
    compiled = torch.compile(chosen_from_the_data, fullgraph=True)
    for blocks in (3, 5, 7):
        inputs = torch.randn(3, 1, 2, 16 * blocks, 16, device=device).half().unbind()
        with torch._dynamo.config.patch(error_on_recompile=blocks == 7):
            got = compiled(*inputs)
        for a, b in zip(got, chosen_from_the_data(*inputs), strict=True):
            assert_same_bits(a, b)


@pytest.mark.gpu
def test_a_graph_follows_a_mask_that_changes():
    inputs = torch.randn(3, 1, 2, 160, 16, device="cuda").half()
    chosen_from_the_data(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = chosen_from_the_data(*inputs)
    for _ in range(3):
        inputs.normal_()
        graph.replay()
        for a, b in zip(got, chosen_from_the_data(*inputs), strict=True):
            assert_same_bits(a, b)

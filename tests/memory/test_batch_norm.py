"""When `query_batchnorm` moves its running statistics, and when it must not."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sdm_ops import MemoryConfig, SparseDeltaMemory

from ..compare import assert_close

pytestmark = pytest.mark.parametrize("packed", [False, True])


def layer_and_inputs(packed):
    layer = SparseDeltaMemory(MemoryConfig(32, 1, 64, 4, 4, query_batchnorm=True))
    x = torch.randn(1, 12, 32, requires_grad=True)
    return layer, x, torch.tensor([0, 5, 12]) if packed else None


def statistics(layer):
    return [x.clone() for x in layer.buffers()]


@pytest.mark.parametrize(
    ("reentrant", "compiled"), [(None, False), (False, False), (True, False), (False, True)]
)
def test_a_batch_moves_them_once_as_pytorch_does(device, packed, reentrant, compiled):
    layer, x, offsets = (x if x is None else x.to(device) for x in layer_and_inputs(packed))
    (stock := torch.nn.BatchNorm1d(16, device=device))(layer.Wq_read(x)[0])
    if compiled:
        layer.compile(fullgraph=True, backend="aot_eager")
    if reentrant is None:
        layer(x, offsets).sum().backward()
    else:
        checkpoint(layer, x, offsets, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(statistics(layer.query_bn), statistics(stock))


def test_a_frozen_layer_uses_them_and_leaves_them(packed):
    layer, x, offsets = layer_and_inputs(packed)
    before, expected = statistics(layer), copy.deepcopy(layer).eval()(x, offsets)
    assert_close(layer.requires_grad_(False)(x, offsets), expected)
    assert all(map(torch.equal, statistics(layer), before))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_batch_that_is_not_finite_leaves_them(packed, bad):
    layer, x, offsets = layer_and_inputs(packed)
    before = statistics(layer)
    layer(x.index_fill(1, torch.tensor([3]), bad), offsets)
    assert all(map(torch.equal, statistics(layer), before))

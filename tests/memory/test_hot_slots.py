"""Slots that take most of a long chunk's entries, whose runs the kernels treat apart."""

import math

import pytest
import torch

import sdm_ops
from sdm_ops.memory.planners import tiles
from sdm_ops.memory.planners.long_chunks import records

from ..compare import assert_close, assert_same_bits
from . import oracle
from .oracle import FLOATS, make_tokens
from .test_scan import check_scan, make_bank
from .test_write import on, writes_of

BF16 = torch.bfloat16
OFFSETS = [0, 150, 310, 700]  # three sequences in the first chunk, each with hot runs


@pytest.fixture(autouse=True)
def chunks_of_512(only_long_chunks, monkeypatch):
    """The shortest that have room for hot runs, to spare the emulator."""
    monkeypatch.setattr(tiles, "chunk_size", lambda *_: 512)
    monkeypatch.setattr(records, "_MIN_HOT_CHUNK", 512)


def hot_tokens(dtype, D=8, **options):
    """Slot 0 takes a write and a read of every token. The others are used unevenly."""
    x = make_tokens(1, OFFSETS[-1], 1, 59, D, 4, 4, dtype, skew=2, **options)
    for name in ("k_idx", "q_idx"):
        x[name] += 1
        x[name][..., 0] = 0
    return x


@pytest.mark.parametrize(
    ("offsets", "decay", "dtype"),
    [(None, 0.5, torch.float32), (None, 0.02, BF16), (OFFSETS, 0.001, torch.float32)],
    ids=["pairs cut short", "bfloat16", "packed"],
)
def test_training(kernels, offsets, decay, dtype):
    x, bank = hot_tokens(dtype, decay=decay), make_bank(1, 60, 8, dtype=dtype)
    check_scan(kernels.device, bank, x, offsets, return_bank=dtype is BF16)


@pytest.mark.real_tiles
def test_more_long_runs_than_there_are_dense_rows(kernels):
    x = make_tokens(1, 512, 1, 400, 8, 32, 1, skew=0.5, per_write=True)
    writes = x["k_idx"].flatten().bincount()
    assert (writes > 24).sum() > 128 and writes.max() > 128
    pool = make_bank(1, 1, 400, 8)
    _, expected = oracle.step(pool, [0], x)
    pool = pool.to(kernels.device)
    sdm_ops.memory_write(pool, on(kernels.device, [0]), **writes_of(x, kernels.device))
    assert_close(pool, expected)


def prefill(device, pool, x):
    pool, x = pool.to(device, copy=True), {name: t.to(device) for name, t in x.items()}
    y = sdm_ops.memory_step(pool, on(device, [2, 0, 1]), **x, cu_seqlens=on(device, OFFSETS))
    return y, pool


@pytest.mark.parametrize(("D", "scale"), [(136, 1.0), (8, 1e-12), (8, 1e12)])
def test_requests_that_share_a_chunk(kernels, D, scale):
    x, pool = hot_tokens(BF16, D), make_bank(3, 1, 60, D) * scale
    x["v"] *= scale
    expected = oracle.step(pool, [2, 0, 1], x, OFFSETS)
    for a, b in zip(prefill(kernels.device, pool, x), expected, strict=True):
        assert_close(a, b, BF16)


@pytest.mark.parametrize(("name", "factor"), [("v", 1e10), ("v", math.inf), ("k", 1e4)])
def test_a_request_does_not_reach_its_neighbours(kernels, name, factor):
    x, pool = hot_tokens(BF16), make_bank(3, 1, 60, 8, dtype=BF16)
    others = [*range(OFFSETS[1]), *range(*OFFSETS[2:])]
    y, after = prefill(kernels.device, pool, x)
    x[name][0, OFFSETS[1] : OFFSETS[2]] *= factor
    harmed_y, harmed_after = prefill(kernels.device, pool, x)
    assert_same_bits(harmed_y[:, others], y[:, others])
    assert_same_bits(harmed_after[1:], after[1:])


def test_a_write_that_overflows_is_not_dropped_from_its_hot_slot(kernels):
    x, device = make_tokens(1, 512, 1, 1, 8, 1, 1, BF16), kernels.device
    x["k"][0, :, 0, 0] = 0.5
    x["k"][0, -1, 0, 0] = 2e4
    pool = torch.zeros(1, 1, 1, 8, device=device)
    sdm_ops.memory_write(pool, on(device, [0]), **writes_of(x, device))
    assert pool.isnan().all()


@pytest.mark.gpu
def test_the_order_of_the_dense_rows_changes_no_bit():
    x = make_tokens(2, 4096, 2, 4096, 64, 32, 32, BF16, skew=2)
    x, bank = {name: t.cuda() for name, t in x.items()}, make_bank(2, 4096, 64, dtype=BF16).cuda()
    leaves = [t.requires_grad_() for t in (bank, *map(x.get, FLOATS))]

    def train():
        y, _ = sdm_ops.memory_scan(bank, **x)
        return y, *torch.autograd.grad(y, leaves, x["v"].detach())

    first = train()
    for _ in range(5):
        for a, b in zip(train(), first, strict=True):
            assert_same_bits(a, b)

"""Runs of one token, with keys of unit length and slow decay: the terms of a chunk cancel."""

import pytest
import torch

import sdm_ops
from sdm_ops.memory.inputs import Tokens
from sdm_ops.memory.planners import regimes, tiles
from sdm_ops.runtime.backend import reference_ops

from ..compare import assert_same_bits, relative_error
from ..conftest import HAS_GPU
from . import oracle

NAMES = ("y", "d_bank", "dk", "dv", "d_beta", "dg", "dq")
T = 8192 if HAS_GPU else 512


@pytest.fixture(params=["short", "long"])
def chunks(request, monkeypatch):
    monkeypatch.setattr(regimes, "prefers_short_chunks", lambda *_: request.param == "short")
    monkeypatch.setattr(tiles, "chunk_size", lambda *_: min(T, 2048))


def repeated_tokens(B, period, norm):
    W, turn = 8, torch.arange(T) % period
    slots = (turn[:, None] * W + torch.arange(W))[None, :, None].repeat(B, 1, 1, 1)
    k = torch.nn.functional.normalize(torch.rand(period, W), norm, -1)
    k = k[turn][None, :, None].repeat(B, 1, 1, 1).bfloat16()
    beta, g = torch.full((B, T, 1), 0.9), torch.full((B, T, 1), -1e-4)
    return Tokens(slots, k, torch.randn(B, T, 1, 32).bfloat16(), beta, g, slots, k.clone())


def train_step(bank, x, dy, offsets):
    bank, x = bank.detach(), Tokens(*(t.detach() for t in x))
    leaves = [t.requires_grad_() for t in (bank, *x.floats())]
    cu_seqlens = offsets and x.k_idx.new_tensor(offsets)
    y, _ = sdm_ops.memory_scan(bank, *x, cu_seqlens)
    return dict(zip(NAMES, (y, *torch.autograd.grad(y, leaves, dy)), strict=True))


@pytest.mark.parametrize(
    ("B", "period", "offsets"),
    [(2, 1, None), (1, 3, None), (1, 1, [0, T // 3, T - 5])],
    ids=["one token", "three tokens", "packed"],
)
def test_every_gradient_is_within_one_percent(kernels, chunks, B, period, offsets):
    x, bank = repeated_tokens(B, period, 2), torch.randn(1, 64, 32).bfloat16()
    dy = torch.randn_like(x.v)
    with reference_ops():
        expected = train_step(oracle.exact(bank), map(oracle.exact, x), oracle.exact(dy), offsets)
    device = kernels.device
    got = train_step(bank.to(device), [t.to(device) for t in x], dy.to(device), offsets)
    errors = {name: relative_error(got[name], expected[name]) for name in NAMES}
    print("relative errors", {name: f"{error:.1e}" for name, error in errors.items()})
    assert max(errors.values()) <= 1e-2


@pytest.mark.parametrize("chunks", ["long"], indirect=True)
def test_a_backward_is_not_repeated_where_no_terms_cancel(kernels, chunks, monkeypatch):
    x = [t.to(kernels.device) for t in repeated_tokens(1, 1, 1)]
    bank, dy = torch.randn(1, 64, 32).bfloat16().to(kernels.device), x[2].flip(1)
    got = train_step(bank, x, dy, None)
    monkeypatch.setattr(regimes, "can_take_short_chunks", lambda *_: False)
    kernels.executor.plans.clear()
    for name, expected in train_step(bank, x, dy, None).items():
        assert_same_bits(got[name], expected)

"""The kernels for many narrow heads, against the token loop."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops.memory.planners import regimes
from sdm_ops.memory.planners.short_chunks import forward, sweeps

from ..compare import LAYOUTS, assert_close
from . import oracle
from .oracle import make_tokens
from .test_scan import OPTIONS, TYPES, check_scan, make_bank
from .test_step import check_step

BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def only_short_chunks(monkeypatch):
    def takes_them(*arguments):
        assert regimes.can_take_short_chunks(*arguments)
        return True

    monkeypatch.setattr(regimes, "takes_short_chunks", takes_them)


@pytest.fixture(params=[4, 8], ids=["narrow slabs", "wide slabs"])
def either_slab(request, monkeypatch):
    monkeypatch.setattr(sweeps, "piece_columns", lambda *_: request.param)


@st.composite
def shapes(draw):
    S = draw(st.sampled_from([1, 7, 50, 1001]))
    W, R = (min(S, draw(st.sampled_from([1, 8, 32]))) for _ in range(2))
    T, D = draw(st.sampled_from([1, 17, 63, 64, 65, 130])), draw(st.sampled_from([8, 32, 72, 120]))
    return draw(st.integers(1, 3)), T, draw(st.integers(1, 2)), S, D, W, R


@given(shapes(), OPTIONS, st.booleans(), st.booleans(), st.sampled_from(LAYOUTS))
def test_any_training_step(kernels, either_slab, shape, options, shared, return_bank, layout):
    B, _, H, S, D, _, _ = shape
    bank = make_bank(*[B][shared:], H, S, D, dtype=BF16)
    x = make_tokens(*shape, BF16, **options)
    check_scan(kernels.device, bank, x, return_bank=return_bank, layout=layout)


@pytest.mark.parametrize("types", TYPES[1:], ids=str)
def test_each_dtype(gpu_path, types):
    x = make_tokens(2, 100, 1, 90, 40, 8, 8, types[0], types[2], skew=2, per_write=True)
    check_scan(gpu_path.device, make_bank(1, 90, 40, dtype=types[1]), x, return_bank=True)
    check_step(gpu_path.device, make_bank(3, 1, 90, 40, dtype=types[1]), [2, 0], x)


@pytest.mark.parametrize(
    ("gpu_path", "W", "R"),
    [("kernels", 64, 64), ("kernels", 33, 130), ("kernels", 256, 256), ("portable", 64, 64)],
    indirect=["gpu_path"],
)
def test_more_entries_make_shorter_chunks(gpu_path, W, R):
    x = make_tokens(1, 70, 1, 700, 8, W, R, BF16, skew=1)
    check_scan(gpu_path.device, make_bank(1, 700, 8, dtype=BF16), x)


@pytest.mark.parametrize(
    "offsets", [[0, 0, 5, 5, 64, 70, 71, 190], [0, 200], [0, 1, 2, 3, 4, 128], [0]], ids=str
)
def test_packed_documents_are_shared_among_the_workers(kernels, either_slab, offsets):
    x = make_tokens(1, 200, 1, 50, 16, 8, 8, BF16, skew=2)
    check_scan(kernels.device, make_bank(1, 50, 16, dtype=BF16), x, offsets)


def test_more_rows_than_workers(kernels):
    B = kernels.executor.card.sms + 3
    x = make_tokens(B, 3, 1, 20, 8, 4, 4, BF16)
    check_scan(kernels.device, make_bank(1, 20, 8, dtype=BF16), x)
    check_scan(kernels.device, make_bank(1, 20, 8, dtype=BF16), x, return_bank=True)


def test_a_read_slot_may_repeat(kernels):
    x = make_tokens(1, 100, 1, 40, 8, 4, 32, BF16)
    x["q_idx"][..., 1:20] = 3
    check_scan(kernels.device, make_bank(1, 40, 8, dtype=BF16), x)


def test_prefill_in_windows(kernels, either_slab, monkeypatch):
    monkeypatch.setattr(forward, "_WINDOW", 128)
    pool = make_bank(4, 1, 50, 16, dtype=BF16)
    x, offsets = make_tokens(1, 400, 1, 50, 16, 4, 4, BF16), [0, 100, 100, 129, 300, 390]
    check_step(kernels.device, pool.clone(), [2, 3, 0, -1, 1], x, offsets)
    check_step(kernels.device, pool.clone(), [2, 3, 0, -1, 1], x, offsets, [100, 0, 7, 0, 70])
    check_step(kernels.device, pool, [2, 0, 1], make_tokens(3, 150, 1, 50, 16, 4, 4, BF16))


@pytest.mark.parametrize(
    ("name", "place", "slot"),
    [("k_idx", 3, 100), ("k_idx", 35, -1), ("k_idx", 5, None), ("q_idx", 2, 100)],
    ids=["write past the end", "negative write", "repeated write", "bad read"],
)
def test_a_bad_slot_spoils_only_its_token(kernels, name, place, slot):
    x, bank = make_tokens(1, 20, 1, 100, 8, 40, 4, BF16), make_bank(1, 100, 8, dtype=BF16)
    skipped = {key: oracle.exact(t) for key, t in x.items()}
    if name == "k_idx":
        skipped["beta"][0, 7] = skipped["g"][0, 7] = 0
    expected, _ = oracle.scan(oracle.exact(bank), skipped)
    expected[0, 7] = torch.nan

    x[name][0, 7, 0, place] = x[name][0, 7, 0, 39] if slot is None else slot
    given = {key: t.to(kernels.device) for key, t in x.items()}
    assert_close(sdm_ops.memory_scan(bank.to(kernels.device), **given)[0], expected)


def test_a_growing_slot_gives_nan_and_no_wrong_number(kernels):
    """A positive `g` is not allowed. It takes the pairs' sums out of their fixed-point range."""
    x = make_tokens(1, 64, 1, 4, 8, 4, 4, BF16)
    x["g"].fill_(0.3)
    bank = make_bank(1, 4, 8, dtype=BF16)
    expected, _ = oracle.scan(oracle.exact(bank), {key: oracle.exact(t) for key, t in x.items()})
    given = {key: t.to(kernels.device) for key, t in x.items()}
    y = sdm_ops.memory_scan(bank.to(kernels.device), **given)[0].cpu()
    finite = y.isfinite()
    assert finite[0, :2].all() and not finite[0, -1].any()
    assert_close(y[finite], expected[finite])

"""memory_step against the token loop."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops.memory.planners.long_chunks import prefill, prepare

from ..compare import LAYOUTS, assert_close, assert_same_bits, relayout
from . import oracle
from .oracle import make_tokens, toy
from .test_scan import OPTIONS, TYPES, make_bank, shapes


def check_step(device, pool, rows, x, offsets=None, commit=None, pad_row=-1, layout="contiguous"):
    """Padding is given NaN and wild slots, and so are the pool's rows that nobody owns."""
    live = [row >= 0 and row != pad_row for row in rows]
    idle = [row for row in range(len(pool)) if row not in rows or row == pad_row]
    pool[idle] = torch.nan
    expected_y, expected_pool = oracle.step(pool, rows, x, offsets, commit, pad_row)

    padding = torch.ones(x["v"].shape[:2], dtype=torch.bool)
    for i in filter(live.__getitem__, range(len(rows))):
        padding[i if offsets is None else (0, slice(*offsets[i : i + 2]))] = False
    x = {name: t.clone() for name, t in x.items()}
    for t in x.values():
        t[padding] = torch.nan if t.is_floating_point() else 2**30
    x = {name: relayout(t.to(device), layout) for name, t in x.items()}
    given = relayout(pool.to(device, copy=True), "offset" if layout == "spaced" else layout)
    rows, offsets, commit = (
        None if t is None else relayout(x["k_idx"].new_tensor(t), layout)
        for t in (rows, offsets, commit)
    )
    y = sdm_ops.memory_step(given, rows, **x, cu_seqlens=offsets, commit=commit, pad_row=pad_row)

    assert y.dtype == x["v"].dtype and not y.cpu()[padding].any()
    assert_close(y, expected_y, name="y")
    assert_close(given, expected_pool, y.dtype, "pool")
    untouched = expected_pool == pool
    assert_same_bits(given.cpu()[untouched], pool[untouched])


@pytest.mark.parametrize("types", [*TYPES, (torch.bfloat16, torch.float16, torch.int32)], ids=str)
@given(shapes(lengths=(1, 3, 16, 17, 200)), OPTIONS, st.sampled_from(LAYOUTS), st.data())
def test_any_batch(backend, types, shape, options, layout, data):
    B, (_, T, H, S, D, W, R) = data.draw(st.integers(1, 3)), shape
    rows = data.draw(st.permutations([-1, 0, 1, 2, 3]))[:B]
    commit = data.draw(st.none() | st.lists(st.integers(0, T), min_size=B, max_size=B))
    x = make_tokens(B, T, H, S, D, W, R, types[0], types[2], **options)
    pool, pad_row = make_bank(4, H, S, D, dtype=types[1]), data.draw(st.sampled_from([-1, 0]))
    check_step(backend.device, pool, rows, x, None, commit, pad_row, layout)


@pytest.mark.parametrize("types", TYPES[:2], ids=str)
@pytest.mark.parametrize("sizes", [(0, 1, 1, 4), (0, 1, 5, 128, 150)], ids=["decode", "mixed"])
@given(shapes(), OPTIONS, st.data())
def test_any_ragged_batch(backend, types, sizes, shape, options, data):
    lengths = data.draw(st.lists(st.sampled_from(sizes), min_size=1, max_size=4))
    offsets = torch.tensor([0, *lengths]).cumsum(0).tolist()
    rows = data.draw(st.permutations([-1, 0, 1, 2, 3]))[: len(lengths)]
    commit = data.draw(st.none() | st.tuples(*(st.integers(0, n) for n in lengths)))
    T = offsets[-1] + data.draw(st.integers(0, 3))
    x = make_tokens(1, T, *shape[2:], types[0], types[2], **options)
    check_step(backend.device, make_bank(4, *shape[2:5], dtype=types[1]), rows, x, offsets, commit)


def test_most_entries(backend):
    x = make_tokens(2, 2, 1, 300, 8, 256, 256)
    check_step(backend.device, make_bank(2, 1, 300, 8), [1, 0], x)


def test_prefill_in_windows(kernels, monkeypatch):
    monkeypatch.setattr(prefill, "_WINDOW", 256)
    x = make_tokens(1, 700, 1, 50, 8, 4, 4)
    check_step(kernels.device, make_bank(3, 1, 50, 8), [2, 0, 1], x, [0, 100, 600, 690])
    check_step(
        kernels.device, make_bank(3, 1, 50, 8), [2, 0, 1], make_tokens(3, 150, 1, 50, 8, 4, 4)
    )


def toy_step(pool, rows, T, **options):
    _, x = toy(T, pool.device, B=len(rows))
    options = {name: x["k_idx"].new_tensor(value) for name, value in options.items()}
    return sdm_ops.memory_step(pool, x["k_idx"].new_tensor(rows), **x, **options).flatten().tolist()


def test_a_strided_view_is_updated_in_place(backend):
    base = torch.zeros(4, 3, 2, 5, device=backend.device)
    view = base[::2, 1:2, :, 2:3]
    assert toy_step(view, [1], 1) + toy_step(view, [1], 1) == [1, 1.5]
    assert base[2, 1, 1, 2] == 1.5 and base.count_nonzero() == 1


def test_a_padding_row_is_not_followed(backend):
    pool = torch.zeros(2, 1, 2, 1, device=backend.device)
    assert toy_step(pool, [0, -1], 1) == [1, 0]
    assert pool.flatten().tolist() == [0, 1, 0, 0]


def test_rejected_drafts_do_not_stay(backend):
    pool = torch.zeros(1, 1, 2, 1, device=backend.device)
    for accepted in (0, 2):
        assert toy_step(pool, [0], 4, commit=[accepted]) == [1, 1.5, 1.75, 1.875]
    assert toy_step(pool, [0], 1) == [1.75]


@pytest.mark.parametrize("name", ["k", "v", "beta", "g", "q", "pool"])
def test_nan_stays_in_its_own_request(backend, name):
    x, pool = make_tokens(1, 60, 1, 20, 8, 4, 4), make_bank(3, 1, 20, 8)
    expected, expected_pool = oracle.step(pool, [0, 1, 2], x, [0, 20, 40, 60])
    (pool[1] if name == "pool" else x[name][0, 30]).fill_(torch.nan)
    pool, x = pool.to(backend.device), {n: t.to(backend.device) for n, t in x.items()}
    rows, offsets = x["k_idx"].new_tensor([0, 1, 2]), x["k_idx"].new_tensor([0, 20, 40, 60])
    y = sdm_ops.memory_step(pool, rows, **x, cu_seqlens=offsets)
    others = [*range(20), *range(40, 60)]
    assert y[0, 30].isnan().all()
    assert_close(y[:, others], expected[:, others])
    assert_close(pool[::2], expected_pool[::2])


@pytest.mark.parametrize(("B", "T"), [(0, 1), (2, 0)])
def test_empty_batches(backend, B, T):
    check_step(backend.device, make_bank(2, 2, 9, 4), [0, 1][:B], make_tokens(B, T, 2, 9, 4, 3, 3))


@given(shapes(), OPTIONS, st.booleans(), st.data())
def test_any_split_into_prefill_decode_and_drafts_follows_the_token_loop(
    backend, shape, options, ragged, data
):
    """Each call brings the next tokens, and then drafts that it does not commit."""
    calls = st.tuples(st.sampled_from([0, 1, 1, 2, 5, 40, 150]), st.sampled_from([0, 0, 1, 3, 20]))
    calls = data.draw(st.lists(calls, min_size=2, max_size=5))
    x = make_tokens(1, sum(kept for kept, _ in calls), *shape[2:], torch.float32, **options)
    wrong = make_tokens(1, 20, *shape[2:], torch.float32, **options | dict(seed=1234))
    pool = make_bank(1, *shape[2:5], dtype=torch.float32)
    expected, expected_pool = oracle.step(pool, [0], x)
    pool, done, ys = pool.to(backend.device), 0, []
    for kept, drafts in calls:
        given = {n: torch.cat([x[n][:, done : done + kept], wrong[n][:, :drafts]], 1) for n in x}
        given |= dict(commit=torch.tensor([kept])) if drafts else {}
        given |= dict(cu_seqlens=torch.tensor([0, kept + drafts])) if ragged else {}
        given = {name: t.to(backend.device) for name, t in given.items()}
        ys.append(sdm_ops.memory_step(pool, given["k_idx"].new_zeros(1), **given)[:, :kept])
        done += kept
    assert_close(torch.cat(ys, 1), expected, name="y")
    assert_close(pool, expected_pool, name="pool")


def test_drafts_give_the_bits_that_committing_them_would(kernels):
    x = make_tokens(2, 6, 2, 12, 24, 5, 7, torch.bfloat16)
    x["k_idx"][0, 2, 1, 0] = 12  # a token that must be skipped
    x = {name: t.to(kernels.device) for name, t in x.items()}
    before, rows = make_bank(2, 2, 12, 24, dtype=torch.bfloat16), x["k_idx"].new_tensor([1, 0])
    pool = before.to(kernels.device, copy=True)
    verified = sdm_ops.memory_step(pool, rows, **x, commit=torch.zeros_like(rows))
    assert_same_bits(pool, before)
    assert_same_bits(verified, sdm_ops.memory_step(pool, rows, **x))


def test_a_few_tokens_past_a_chunk_get_a_window_of_their_own(kernels):
    x = make_tokens(1, 1030, 1, 512, 4, 1, 1)
    check_step(kernels.device, make_bank(3, 1, 512, 4), [2, 0, 1], x, [0, 1, 1029, 1030])


def test_more_entries_than_the_sort_can_stage(kernels, monkeypatch):
    monkeypatch.setattr(prepare, "_SORT_WORDS", 512 + 300)
    check_step(kernels.device, make_bank(1, 1, 50, 8), [0], make_tokens(1, 200, 1, 50, 8, 4, 4))


@pytest.mark.parametrize("commit", [0, 2, 5])
def test_slots_that_share_their_low_bits_are_told_apart(kernels, commit):
    x = make_tokens(1, 5, 1, 8, 8, 4, 4)
    for name in ("k_idx", "q_idx"):
        x[name] = x[name] // 2 * 2**16 + x[name] % 2
    check_step(kernels.device, make_bank(1, 1, 2**18, 8), [0], x, commit=[commit])


@pytest.mark.parametrize("requests", [8, 70])
def test_with_max_seqlen_commit_changes_no_bit_of_short_ragged_requests(backend, requests):
    lengths = torch.arange(requests) % 3 * 6 + 4
    offsets = torch.cat([lengths[:1] * 0, lengths.cumsum(0)]).to(backend.device)
    x = make_tokens(1, int(offsets[-1]), 1, 20, 8, 4, 4, torch.bfloat16)
    x = {name: t.to(backend.device) for name, t in x.items()}
    pool = make_bank(requests, 1, 20, 8, dtype=torch.bfloat16).to(backend.device)
    rows = torch.arange(requests, device=backend.device)
    options = dict(cu_seqlens=offsets, max_seqlen=16)
    verified = sdm_ops.memory_step(pool, rows, **x, commit=rows * 0, **options)
    assert_same_bits(sdm_ops.memory_step(pool, rows, **x, **options), verified)


def test_a_request_longer_than_max_seqlen_is_refused_or_right(backend):
    pool, (_, x) = torch.zeros(2, 1, 2, 1, device=backend.device), toy(40, backend.device)
    rows, offsets = x["k_idx"].new_tensor([0, 1]), x["k_idx"].new_tensor([0, 2, 40])
    if backend.kernels:
        y = sdm_ops.memory_step(pool, rows, **x, cu_seqlens=offsets, max_seqlen=2)
        assert_close(y.flatten(), 2 - 0.5 ** torch.tensor([0, 1, *range(38)]))
    else:
        with pytest.raises(ValueError, match=r"cu_seqlens\[2\] to rise by at most max_seqlen=2"):
            sdm_ops.memory_step(pool, rows, **x, cu_seqlens=offsets, max_seqlen=2)


@pytest.mark.parametrize(
    ("dtype", "g", "kept"),
    [
        (torch.bfloat16, -1e-3, False),
        (torch.bfloat16, -2e-2, True),
        (torch.float16, -2e-4, False),
        (torch.float16, -2e-3, True),
        (torch.float32, -1e-5, True),
    ],
    ids=str,
)
def test_the_decay_that_each_pool_dtype_keeps_while_decoding(backend, dtype, g, kept):
    pool = torch.ones(1, 1, 2, 1, dtype=dtype, device=backend.device)
    _, x = toy(1, backend.device, dtype=torch.bfloat16)
    x |= dict(beta=0 * x["beta"], g=torch.full_like(x["g"], g, dtype=torch.float32))
    for _ in range(100):
        sdm_ops.memory_step(pool, x["k_idx"].new_zeros(1), **x)
    assert math.log(pool[0, 0, 1].item()) == pytest.approx(100 * g * kept, rel=0.05)

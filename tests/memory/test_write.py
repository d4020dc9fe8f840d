"""memory_write against the token loop, and requests that share a row."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops

from ..compare import LAYOUTS, assert_close, assert_same_bits, relayout
from . import oracle
from .oracle import make_tokens
from .test_scan import OPTIONS, TYPES, make_bank, shapes


def writes_of(x, device, layout="contiguous"):
    return {n: relayout(x[n].to(device), layout) for n in oracle.NAMES[:5]}


def on(device, values):
    return None if values is None else torch.tensor(values, device=device)


@pytest.mark.parametrize("types", TYPES[:3], ids=str)
@given(shapes(lengths=(1, 3, 17, 200)), OPTIONS, st.booleans(), st.sampled_from(LAYOUTS), st.data())
def test_any_write(backend, types, shape, options, ragged, layout, data):
    _, T, H, S, D, W, _ = shape
    rows = data.draw(st.permutations([-1, 0, 1, 2, 3]))[:3]
    lengths = [data.draw(st.sampled_from([0, 1, T])) if ragged else T for _ in rows]
    offsets = torch.tensor([0, *lengths]).cumsum(0).tolist() if ragged else None
    commit = data.draw(st.none() | st.tuples(*(st.integers(0, n) for n in lengths)))
    lead = (1, sum(lengths) + 2) if ragged else (3, T)
    x = make_tokens(*lead, H, S, D, W, 1, types[0], types[2], **options)
    before = make_bank(4, H, S, D, dtype=types[1])
    _, expected = oracle.step(before, rows, x, offsets, commit)

    for i, row in enumerate(rows):  # what is not written may hold anything
        b, begin = (0, offsets[i]) if ragged else (i, 0)
        kept = 0 if row < 0 else lengths[i] if commit is None else commit[i]
        for name in oracle.FLOATS:
            x[name][b, begin + kept : begin + lengths[i]] = torch.nan
    device = backend.device
    pool, writes = before.to(device, copy=True), writes_of(x, device, layout)
    given = dict(cu_seqlens=on(device, offsets), commit=on(device, commit))
    assert sdm_ops.memory_write(pool, on(device, rows), **writes, **given) is None
    assert_close(pool, expected, types[0])
    assert_same_bits(pool.cpu()[expected == before], before[expected == before])


@pytest.mark.parametrize("T", [2, 40])
@pytest.mark.parametrize("name", ["k", "v", "beta", "g"])
def test_nan_shows_in_its_own_row_alone(backend, name, T):
    x, pool = make_tokens(1, 3 * T, 1, 20, 8, 4, 4, torch.bfloat16), make_bank(3, 1, 20, 8)
    offsets, device = [0, T, 2 * T, 3 * T], backend.device
    _, expected = oracle.step(pool, [0, 1, 2], x, offsets)
    x[name][0, T + 1] = torch.nan
    pool, requests = pool.to(device), dict(cu_seqlens=on(device, offsets), max_seqlen=T)
    sdm_ops.memory_write(pool, on(device, [0, 1, 2]), **writes_of(x, device), **requests)
    assert pool[1, 0, x["k_idx"][0, T + 1, 0]].isnan().all()
    assert_close(pool[::2], expected[::2], torch.bfloat16)


@pytest.mark.parametrize("T", [3, 40])
def test_bad_index_values_are_refused_or_skipped_as_in_a_step(backend, T):
    x, device = make_tokens(3, T, 1, 20, 8, 4, 4), backend.device
    x["k_idx"][0, 1, 0, 2] = 20
    pool, rows = make_bank(3, 1, 20, 8).to(device), on(device, [0, 3, 1])
    if not backend.kernels:
        with pytest.raises(ValueError, match=r"memory_write: expected rows\[1\]"):
            sdm_ops.memory_write(pool, rows, **writes_of(x, device))
        return
    sdm_ops.memory_step(stepped := pool.clone(), rows, **{n: t.to(device) for n, t in x.items()})
    sdm_ops.memory_write(pool, rows, **writes_of(x, device))
    assert_close(pool, stepped)
    assert_same_bits(pool[2], make_bank(3, 1, 20, 8)[2])


@pytest.mark.parametrize("T", [4, 150])
@pytest.mark.parametrize("ragged", [False, True])
def test_the_branches_of_a_draft_tree_share_a_row(backend, T, ragged):
    x, before = make_tokens(4, T, 1, 20, 8, 4, 4), make_bank(2, 1, 20, 8)
    rows, commit, device = [1, 1, 0, 1], [0, 0, 2, 0], backend.device
    expected, expected_pool = oracle.step(before, rows, x, None, commit)
    x = {name: t.to(device) for name, t in x.items()}
    if ragged:
        x = {name: t.flatten(0, 1)[None] for name, t in x.items()}
        x |= dict(cu_seqlens=T * torch.arange(5, device=device), max_seqlen=T)
    pool = before.to(device, copy=True)
    y = sdm_ops.memory_step(pool, on(device, rows), **x, commit=on(device, commit))
    assert_close(y.view(expected.shape), expected)
    assert_close(pool, expected_pool)
    assert_same_bits(pool[1], before[1])


@pytest.mark.parametrize("commit", [[0, 1], [1, 0], None])
def test_a_row_that_is_written_is_not_shared(plain, commit):
    pool, x = make_bank(1, 1, 20, 8), make_tokens(2, 3, 1, 20, 8, 4, 4)
    with pytest.raises(ValueError, match=r"rows\[1\] to be its request's own"):
        sdm_ops.memory_step(pool, on("cpu", [0, 0]), **x, commit=on("cpu", commit))

"""gated_delta_step against the token loop."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops

from ..compare import LAYOUTS, assert_close, assert_same_bits, relayout
from . import oracle
from .oracle import BF16, F16, F32, HEADS, make_tokens


def check_step(device, pool, x, requests, layout="contiguous", transposed=False, **options):
    """Padding is given NaN, and so are the pool's rows that nobody owns."""
    live = list(oracle.live_requests(x["v"], **requests))
    pool[[row for row in range(len(pool)) if row not in [each[0] for each in live]]] = torch.nan
    expected_y, expected_pool = torch.zeros_like(x["v"]).double(), pool.double()
    for row, span, committed in live:
        tokens = {name: t[span].double() for name, t in x.items()}
        expected_y[span], states = oracle.rule(pool[row].double(), **tokens, **options)
        expected_pool[row] = states[committed]

    x = {name: oracle.poisoned(t, [r[1] for r in live], device, layout) for name, t in x.items()}
    stored = (pool.mT if transposed else pool).clone(memory_format=torch.contiguous_format)
    stored = relayout(stored.to(device), "offset" if layout == "spaced" else layout)
    given = stored.mT if transposed else stored
    y = sdm_ops.gated_delta_step(given, **oracle.on_device(requests, device), **x, **options)
    assert y.dtype == x["v"].dtype and not y.cpu()[expected_y == 0].any()
    assert_close(y, expected_y, name="y")
    assert_close(given, expected_pool, y.dtype, "pool")
    unwritten = [row for row in range(len(pool)) if row not in [r[0] for r in live if r[2]]]
    assert_same_bits(given[unwritten], pool[unwritten])


@pytest.mark.parametrize("types", [(BF16, F32), (F16, F16), (F32, F32)], ids=str)
@pytest.mark.parametrize("lengths", [(1, 0, 4, 16), (17, 0, 1, 64, 150)], ids=["decode", "mixed"])
@given(HEADS, st.sampled_from(LAYOUTS), st.booleans(), st.booleans(), st.data())
def test_any_batch(backend, types, lengths, heads, layout, transposed, normalize, data):
    shape, requests = data.draw(oracle.requests(lengths))
    x = make_tokens(*shape, *heads, types[0], unit_keys=not normalize)
    pool = torch.randn(4, *heads[1:]).to(types[1])
    check_step(backend.device, pool, x, requests, layout, transposed, normalize_qk=normalize)


@pytest.mark.parametrize("transposed", [False, True])
def test_prompts_drafts_and_decodes_on_square_states(path, transposed):
    requests = dict(rows=[2, 0, -1, 3, 1], cu_seqlens=[0, 1, 101, 131, 135, 205])
    requests["commit"] = [1, 70, 0, 2, 70]
    x, pool = make_tokens(1, 230, 1, 2, 32, 32), torch.randn(5, 2, 32, 32)
    check_step(path.device, pool, x, requests, transposed=transposed, scale=0.5)


def test_requests_that_commit_nothing_may_share_a_row(backend):
    requests = dict(rows=[1, 1, 1], cu_seqlens=[0, 40, 43, 90], commit=[0, 0, 0])
    check_step(
        backend.device, torch.randn(2, 1, 16, 16), make_tokens(1, 90, 1, 1, 16, 16), requests
    )


def test_the_state_after_each_draft_goes_to_its_own_row(backend):
    x, pool = make_tokens(1, 6, 1, 2, 16, 32, F32), torch.randn(7, 2, 16, 32)
    rows, targets, offsets = [2, 0, 6], [[1, 2, 3], [0, 0, 0], [6, 4, 5]], [0, 3, 4, 6]
    expected_y, expected_pool = torch.zeros_like(x["v"]).double(), pool.double()
    for i in (0, 2):
        span = 0, slice(*offsets[i : i + 2])
        tokens = {name: t[span].double() for name, t in x.items()}
        expected_y[span], (_, *states) = oracle.rule(pool[rows[i]].double(), **tokens)
        expected_pool[targets[i][: len(states)]] = torch.stack(states)
    pool, *tokens = (t.to(backend.device) for t in (pool, *x.values()))
    rows, targets, offsets = (oracle.indices(t, backend.device) for t in (rows, targets, offsets))
    y = torch.ops.sdm._gated_delta_drafts(pool, rows, targets, *tokens, offsets, 0, False)
    assert_close(y, expected_y)
    assert_close(pool, expected_pool)


def test_batch_invariance_holds_in_any_company_layout_and_division(backend):
    device = backend.device
    x = {name: t.to(device) for name, t in make_tokens(1, 100, 1, 2, 48, 32).items()}
    start = torch.randn(3, 2, 48, 32, device=device)

    def step(pool, rows, tokens, offsets=None):
        return sdm_ops.gated_delta_step(
            pool, oracle.indices(rows, device), **{name: t[:, tokens] for name, t in x.items()},
            cu_seqlens=oracle.indices(offsets, device), normalize_qk=True, batch_invariant=True,
        )  # fmt: skip

    alone, batched, divided = start.clone(), start.clone(), start.mT.contiguous().mT
    expected = step(alone, [1], slice(1, 71))
    assert_same_bits(step(batched, [0, 1, 2], slice(100), [0, 1, 71, 99])[:, 1:71], expected)
    parts = [step(divided, [1], slice(*ends)) for ends in ((1, 40), (40, 41), (41, 71))]
    assert_same_bits(torch.cat(parts, 1), expected)
    assert_same_bits(batched[1], alone[1])
    assert_same_bits(divided[1], alone[1])

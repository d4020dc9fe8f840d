"""gated_delta_scan and its gradients against the token loop."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops

from ..compare import LAYOUTS, TOLERANCE, assert_close, assert_same_bits, relative_error, relayout
from . import oracle
from .oracle import BF16, F16, F32, HEADS, make_tokens


def gradients(results, cotangents, leaves):
    loss = sum((a * b.to(a)).sum() for a, b in zip(results, cotangents, strict=True))
    return torch.autograd.grad(loss + 0 * leaves[0].sum(), leaves, materialize_grads=True)


def check_scan(device, x, offsets=None, states=(True, True), layout="contiguous", **options):
    """`states` says whether there is an initial one, and whether the final one is asked for."""
    (has_state, returns), dtype, live = states, x["v"].dtype, oracle.spans(x["v"], offsets)
    state = torch.randn(len(live), x["v"].shape[2], x["k"].shape[3], x["v"].shape[3]) * has_state
    # About as much as the readings give the state, so that all tokens' gradients are of one size.
    dy, d_final = torch.randn_like(x["v"]), torch.randn_like(state) * returns * 4 / state.shape[2]
    exact = {name: t.double().requires_grad_() for name, t in (x | dict(state=state)).items()}
    expected = oracle.scan({name: exact[name] for name in x}, exact["state"], offsets, **options)
    wanted = dict(zip(exact, gradients(expected, (dy, d_final), [*exact.values()]), strict=True))

    leaves = {name: oracle.poisoned(t, live, device, layout) for name, t in x.items()}
    leaves |= dict(state=relayout(state.to(device), layout)) if has_state else {}
    leaves = {name: t.requires_grad_() for name, t in leaves.items()}
    y, final = sdm_ops.gated_delta_scan(
        **leaves, cu_seqlens=oracle.indices(offsets, device), return_state=returns, **options
    )
    assert y.dtype == dtype and final.dtype == F32 and (returns or not final.numel())
    assert_close(y, expected[0], name="y")
    if returns:
        assert_close(final, expected[1], dtype, "final state")
    cotangents = [oracle.poisoned(dy, live, device, layout), d_final.to(device)][: 1 + returns]
    found = torch.autograd.grad([y, final][: 1 + returns], [*leaves.values()], cotangents)
    for name, gradient in zip(leaves, found, strict=True):
        assert_close(gradient, wanted[name], dtype, f"the gradient of {name}")
    return final, leaves


STATES = st.tuples(st.booleans(), st.booleans())


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@given(
    st.integers(1, 2), st.sampled_from([1, 17, 63, 64, 130, 0]), HEADS, STATES,
    st.sampled_from(LAYOUTS), st.booleans(), st.sampled_from([None, 0.3]),
)  # fmt: skip
def test_any_batch(backend, dtype, B, T, heads, states, layout, normalize, scale):
    x = make_tokens(B, T, *heads, dtype, unit_keys=not normalize)
    check_scan(backend.device, x, None, states, layout, normalize_qk=normalize, scale=scale)


@given(
    st.lists(st.sampled_from([70, 0, 1, 2, 64, 129]), min_size=1, max_size=4),
    st.sampled_from([0, 3, 70]), HEADS, STATES, st.sampled_from([F16, BF16]),
)  # fmt: skip
def test_any_documents(path, lengths, padding, heads, states, dtype):
    offsets = [0, *itertools.accumulate(lengths)]
    x = make_tokens(1, offsets[-1] + padding, *heads, dtype, unit_keys=False)
    check_scan(path.device, x, offsets, states, normalize_qk=True)


@pytest.mark.parametrize("heads", [(1, 2, 64, 64), (1, 4, 128, 128), (1, 1, 256, 256)], ids=str)
def test_usual_heads(gpu_path, heads):
    x = make_tokens(1, 140, *heads, unit_keys=False)
    check_scan(gpu_path.device, x, normalize_qk=True)


def test_an_empty_document_keeps_its_state(path):
    offsets = [0, *itertools.accumulate([0, 300, 0, 1, 1, 2])]
    final, given = check_scan(path.device, make_tokens(1, 310, 1, 1, 16, 16), offsets)
    assert_same_bits(final[[0, 2]], given["state"][[0, 2]])


def test_more_documents_than_one_block_lists_at_once(kernels):
    offsets = [0, *[1] * 1100, 70, 71]
    check_scan(kernels.device, make_tokens(1, 72, 1, 1, 16, 16), offsets, (False, False))


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("g", [0.0, -1e-4, -30.0, "mixed"])
def test_any_decay(backend, dtype, g):
    x = make_tokens(1, 200, 1, 1, 64, 64, dtype)
    if g == "mixed":
        x["g"][:, 3::50], x["g"][:, 40::31] = -torch.inf, -30
    else:
        x["g"].fill_(g)
    check_scan(backend.device, x)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(("beta", "repeats"), [(None, False), (None, True), (1, True), (2, True)])
def test_errors_are_about_those_of_rounding_the_inputs(kernels, dtype, beta, repeats):
    """One key for a long time, and a `beta` up to 2 with no decay, amplify every rounding."""
    T = 4096 if kernels.device == "cuda" else 1024
    x = make_tokens(1, T, 1, 1, 16, 16, dtype, unit_keys=False)
    x["g"].fill_(-1e-4 * (beta == 1))
    x["beta"][:] = beta or 2 * torch.rand(1, T, 1)
    x["k"] = x["k"][:, :1].repeat(1, T, 1, 1) if repeats else x["k"]
    cotangents = torch.randn_like(x["v"]), torch.randn(1, 1, 16, 16)

    def results(scan, convert):
        leaves = {name: convert(t).detach().requires_grad_() for name, t in x.items()}
        found = scan(leaves)
        return *found, *gradients(found, cotangents, [*leaves.values()])

    def exactly(x):
        return oracle.scan(x, torch.zeros(1, 1, 16, 16).double(), None, normalize_qk=True)

    def ours(x):
        return sdm_ops.gated_delta_scan(**x, return_state=True, normalize_qk=True)

    rounding = 2**-8 if dtype == BF16 else TOLERANCE[F32]
    exact = results(exactly, torch.Tensor.double)
    nearby = results(exactly, lambda t: t * (1 + rounding * (2 * torch.rand(t.shape).double() - 1)))
    got = results(ours, lambda t: t.to(kernels.device))
    for name, *found, expected in zip(["y", "final", *x], got, nearby, exact, strict=True):
        error, of_rounding = (relative_error(each, expected) for each in found)
        assert error < 2 * of_rounding, name


def test_a_memory_that_selects_every_slot_is_this_rule(backend):
    x = {name: t.to(backend.device) for name, t in make_tokens(1, 70, 2, 2, 16, 16, F32).items()}
    state = torch.randn(1, 2, 16, 16, device=backend.device)
    slots = torch.arange(16, device=backend.device).expand(x["k"].shape)
    sparse = sdm_ops.memory_scan(state, k_idx=slots, q_idx=slots, return_bank=True, **x)
    dense = sdm_ops.gated_delta_scan(**x, state=state, return_state=True, scale=1.0)
    for got, expected in zip(dense, sparse, strict=True):
        assert_close(got, expected)


def test_nan_stays_in_its_document(gpu_path):
    def results(value):
        torch.manual_seed(0)
        x = {name: t.to(gpu_path.device) for name, t in make_tokens(1, 100, 1, 1, 16, 16).items()}
        for t in x.values():
            t[:, 30:40] = value
            t.requires_grad_()
        offsets = oracle.indices([0, 30, 40, 100], gpu_path.device)
        y, _ = sdm_ops.gated_delta_scan(**x, cu_seqlens=offsets)
        found = y, *torch.autograd.grad(y, [*x.values()], y)
        return [torch.cat([t[:, :30], t[:, 40:]], 1) for t in found]

    for got, expected in zip(results(torch.nan), results(0.0), strict=True):
        assert_same_bits(got, expected)


@pytest.mark.gpu
def test_many_blocks_agree_with_few_and_repeat_beside_a_busy_stream(gpu_path):
    """Every block takes several jobs here, and each stage of a pipeline is used many times."""
    x = make_tokens(1, 40_000, 4, 8, 128, 128, unit_keys=False)
    offsets = [0, *itertools.accumulate([20_000, *[1, 63, 200, 0, 129] * 50])]
    x = {name: t.cuda().requires_grad_() for name, t in x.items()}
    dy, busy = torch.randn_like(x["v"]), torch.cuda.Stream()

    def results(tokens, offsets=None):
        given = {name: t[:, tokens] for name, t in x.items()}
        y, _ = sdm_ops.gated_delta_scan(**given, cu_seqlens=offsets, normalize_qk=True)
        return y, *torch.autograd.grad(y, [*given.values()], dy[:, tokens])

    first = results(slice(None), packed := oracle.indices(offsets, "cuda"))
    for _ in range(20):
        with torch.cuda.stream(busy):
            torch.ones(2**26, device="cuda").cumsum(0)
        assert all(map(torch.equal, results(slice(None), packed), first))
    for i in (0, 3, 120, 250):
        document = slice(*offsets[i : i + 2])
        for got, expected in zip(first, results(document), strict=True):
            assert_close(got[:, document], expected, F16)

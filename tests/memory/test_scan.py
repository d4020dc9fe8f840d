"""memory_scan and its gradients against the token loop."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sdm_ops
from sdm_ops.memory.planners import tiles

from ..compare import LAYOUTS, assert_close, assert_same_bits, relayout
from . import oracle
from .oracle import FLOATS, make_tokens, toy

# (values, bank, indices)
TYPES = [
    (torch.float32, torch.float32, torch.int32),
    (torch.bfloat16, torch.bfloat16, torch.int32),
    (torch.bfloat16, torch.float32, torch.int64),
    (torch.float16, torch.float16, torch.int64),
]


def check_scan(device, bank, x, offsets=None, return_bank=False, layout="contiguous", dy_scale=1.0):
    """Compares the outputs and all six gradients. Padding is given NaN and wild slots."""
    generator = torch.Generator().manual_seed(1)
    dtype, live = x["v"].dtype, x["v"].shape[1] if offsets is None else offsets[-1]
    dy = (dy_scale * torch.randn(x["v"].shape, generator=generator)).to(dtype)
    d_final = torch.randn(len(dy), *bank.shape[-3:], generator=generator).to(bank.dtype)

    def run(scan, tensors, cotangents):
        leaves = [tensors[name].requires_grad_() for name in ("bank", *FLOATS)]
        outputs = scan(tensors.pop("bank"), tensors)[: 1 + return_bank]
        anchored = [out + 0 * leaves[0].sum() for out in outputs] if scan is expected else outputs
        grads = torch.autograd.grad(
            anchored, leaves, cotangents[: len(outputs)], allow_unused=True, materialize_grads=True
        )
        return [*grads, *outputs]

    def expected(bank, x):
        return oracle.scan(bank, x, offsets)

    def ours(bank, x):
        cu_seqlens = None if offsets is None else x["k_idx"].new_tensor(offsets)
        return sdm_ops.memory_scan(bank, **x, cu_seqlens=cu_seqlens, return_bank=return_bank)

    def sent(t, padded=True):
        t = t.to(device, copy=True)
        if padded:
            t[:, live:] = torch.nan if t.is_floating_point() else 2**30
        return relayout(t, layout)

    wanted = {name: oracle.exact(t) for name, t in {"bank": bank, **x}.items()}
    wanted = run(expected, wanted, [dy.double(), d_final.double()])
    given = {name: sent(t) for name, t in x.items()} | {"bank": sent(bank, padded=False)}
    got = run(ours, dict(given), [sent(dy), sent(d_final, padded=False)])
    assert_same_bits(given["bank"], bank)
    names = ["d_bank", "dk", "dv", "d_beta", "dg", "dq", "y", "final"]
    for name, a, b, like in zip(
        names, got, wanted, [bank, *map(x.get, FLOATS), dy, bank], strict=False
    ):
        assert a.dtype == like.dtype and a.shape == b.shape
        # dg is a sum of terms the size of k * dk, which cancel where decay is strong.
        floor = (
            float((x["k"] * wanted[1]).square().mean().sqrt().nan_to_num()) if name == "dg" else 0.0
        )
        assert_close(a, b, dtype, name, floor)
        if name not in ("d_bank", "final"):
            assert not a[:, live:].any()


def make_bank(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(2)).mul(0.3).to(dtype)


@st.composite
def shapes(draw, lengths=(1, 2, 17, 127, 128, 129, 300)):
    S = draw(st.sampled_from([1, 7, 50, 200, 1000]))
    W, R = (min(S, draw(st.sampled_from([1, 3, 8, 32, 33]))) for _ in range(2))
    D = draw(st.sampled_from([1, 6, 16, 35, 72, 264]))
    return (
        draw(st.integers(1, 2)),
        draw(st.sampled_from(lengths)),
        draw(st.integers(1, 2)),
        S,
        D,
        W,
        R,
    )


OPTIONS = st.fixed_dictionaries(
    {
        "skew": st.sampled_from([0, 2]),
        "decay": st.sampled_from([0.1, 0.0, 3.0]),
        "per_write": st.booleans(),
        "seed": st.integers(0, 1000),
    }
)


@pytest.mark.parametrize("types", TYPES, ids=str)
@given(shapes(), OPTIONS, st.booleans(), st.booleans(), st.sampled_from(LAYOUTS))
def test_any_shape(backend, types, shape, options, shared, return_bank, layout):
    B, _, H, S, D, _, _ = shape
    bank = make_bank(*[B][shared:], H, S, D, dtype=types[1])
    x = make_tokens(*shape, types[0], types[2], **options)
    check_scan(backend.device, bank, x, return_bank=return_bank, layout=layout)


@pytest.mark.parametrize("types", TYPES[:2], ids=str)
@given(shapes(lengths=(5, 130, 400)), OPTIONS, st.data())
def test_packed_documents(backend, types, shape, options, data):
    _, T, H, S, D, _, _ = shape
    ends = st.one_of(st.integers(0, T), st.sampled_from([T, T // 128 * 128]))
    offsets = [0, *sorted(data.draw(st.lists(ends, min_size=1, max_size=6)))]
    x = make_tokens(1, *shape[1:], types[0], types[2], **options)
    check_scan(backend.device, make_bank(H, S, D, dtype=types[1]), x, offsets)


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param((1, 1100, 1, 2000, 8, 8, 8), id="chunks of 512"),
        pytest.param((1, 140, 1, 300, 8, 256, 256), id="most entries"),
        pytest.param((1, 200, 1, 40000, 8, 4, 4), id="slots sorted in ranges"),
        pytest.param((1, 140, 1, 64, 600, 8, 8), id="several slabs"),
    ],
)
@pytest.mark.real_tiles
def test_larger_shapes(backend, shape):
    check_scan(backend.device, make_bank(*shape[2:5]), make_tokens(*shape, skew=2))


@pytest.mark.parametrize("offsets", [None, [0, 20, 300, 390]])
def test_bank_far_larger_than_a_chunk(kernels, monkeypatch, offsets):
    monkeypatch.setattr(tiles, "chunk_size", lambda *_: 128)
    shape = (1, 400, 2, 9000, 8, 8, 8)
    check_scan(kernels.device, make_bank(*shape[2:5]), make_tokens(*shape, skew=3), offsets)


def test_float64(plain):
    x = make_tokens(2, 40, 2, 30, 5, 4, 6, torch.float64, per_write=True)
    check_scan("cpu", make_bank(2, 30, 5, dtype=torch.float64), x, return_bank=True)


def test_dense_limit_is_gated_deltanet(backend):
    x = make_tokens(1, 300, 1, 32, 16, 32, 32)
    x["k"], x["q"] = (torch.nn.functional.normalize(torch.randn_like(x["k"]), dim=-1) for _ in "kq")
    check_scan(backend.device, make_bank(1, 32, 16), x, return_bank=True)


@pytest.mark.parametrize("at", [5, 32])
def test_a_repeated_write_slot_spoils_only_its_token(kernels, at):
    x = make_tokens(1, 20, 1, 100, 8, 40, 4)
    x["k_idx"] = x["k_idx"].sort().values
    x["k_idx"][0, 7, 0, at] = x["k_idx"][0, 7, 0, at - 1]
    given = {name: t.to(kernels.device) for name, t in x.items()}
    y, _ = sdm_ops.memory_scan(make_bank(1, 100, 8).to(kernels.device), **given)
    assert y.isnan().all(-1).flatten().tolist() == [t == 7 for t in range(20)]


def test_a_read_slot_may_repeat(backend):
    x = make_tokens(1, 200, 1, 20, 8, 4, 6)
    x["q_idx"][..., 1:4] = x["q_idx"][..., :1]
    check_scan(backend.device, make_bank(1, 20, 8), x)


def test_slow_decay_after_strong_decay_keeps_its_digits(backend):
    x = make_tokens(1, 500, 1, 1024, 8, 4, 4, skew=30, decay=0.01)
    x["g"][:, :200], x["g"][:, 300] = -100.0, -torch.inf
    check_scan(backend.device, make_bank(1, 1024, 8), x)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.real_tiles
def test_values_far_outside_the_range_of_float16(backend, scale):
    x = make_tokens(1, 200, 1, 50, 16, 8, 8, torch.bfloat16)
    x["v"], x["q"] = x["v"] * scale, x["q"] / scale
    bank = make_bank(1, 50, 16, dtype=torch.bfloat16) * scale
    check_scan(backend.device, bank, x, dy_scale=1e-9)


def test_strong_decay_does_not_overflow(backend):
    bank, x = toy(64, backend.device, g=-30.0)
    leaves = [t.requires_grad_() for t in (bank, *map(x.get, FLOATS))]
    y, _ = sdm_ops.memory_scan(bank, **x)
    assert_close(y, torch.ones_like(y))
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(y.sum(), leaves))


def test_state_does_not_cross_documents(backend):
    bank, x = toy(4, backend.device)
    y, _ = sdm_ops.memory_scan(bank, **x, cu_seqlens=x["k_idx"].new_tensor([0, 2, 2, 3]))
    assert y.flatten().tolist() == [1, 1.5, 1, 0]


def test_broadcast_inputs(backend):
    x = make_tokens(1, 150, 1, 20, 8, 4, 4)
    x = {name: t.to(backend.device).expand(2, -1, 3, *t.shape[3:]) for name, t in x.items()}
    bank = make_bank(8).to(backend.device).expand(3, 20, 8)
    y, _ = sdm_ops.memory_scan(bank, **x)
    expected, _ = oracle.scan(oracle.exact(bank), {n: oracle.exact(t) for n, t in x.items()})
    assert_close(y, expected)


@pytest.mark.parametrize(("B", "T"), [(0, 5), (2, 0)])
def test_empty_batches(backend, B, T):
    x = make_tokens(B, T, 2, 9, 4, 3, 3)
    check_scan(backend.device, make_bank(2, 9, 4), x, return_bank=True)


def test_backward_runs_twice_and_through_the_final_bank_alone(backend):
    bank, x = toy(3, backend.device)
    _, final = sdm_ops.memory_scan(bank.requires_grad_(), **x, return_bank=True)
    for _ in range(2):
        (d_bank,) = torch.autograd.grad(final.sum(), bank, retain_graph=True)
        assert d_bank.flatten().tolist() == [1, 0.125]

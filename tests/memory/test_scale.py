"""Precision, memory and addressing at full size, on a GPU."""

import pytest
import torch

import sdm_ops
from sdm_ops.memory.inputs import Tokens
from sdm_ops.runtime.backend import reference_ops
from sdm_ops.tools.bench import memory as bench
from sdm_ops.tools.bench.timing import memory_bytes

from ..compare import assert_close, assert_same_bits, relative_error
from . import oracle

pytestmark = pytest.mark.gpu


def train_step(bank, x, dy):
    bank, x = bank.detach(), Tokens(*(t.detach() for t in x))
    leaves = [t.requires_grad_() for t in (bank, *x.floats())]
    y, _ = sdm_ops.memory_scan(bank, *x)
    names = ("y", "d_bank", "dk", "dv", "d_beta", "dg", "dq")
    return dict(zip(names, (y, *torch.autograd.grad(y, leaves, dy)), strict=True))


def errors_in_bfloat16(sizes, x):
    bank, dy = bench.make_banks(sizes), torch.randn_like(x.v)
    with reference_ops():
        wide = [t.double() if t.is_floating_point() else t for t in (bank, *x, dy)]
        expected = train_step(wide[0], wide[1:-1], wide[-1])
    got = train_step(bank, x, dy)
    errors = {name: relative_error(got[name], expected[name]) for name in got}
    # dg is a sum of terms the size of k * dk, which cancel where decay is strong.
    floor = 0.02 * (x.k * expected["dk"]).norm() / expected["dg"].norm()
    errors["dg"] /= max(1.0, float(floor))
    print("relative errors", sizes.slots, {name: f"{e:.1e}" for name, e in errors.items()})
    return errors


@pytest.mark.parametrize("slots", ["uniform", "skewed", "text"])
def test_precision_over_a_whole_flagship_sequence(slots):
    torch.manual_seed(0)
    sizes = bench.Sizes(H=1, D=32, slots=slots)
    assert max(errors_in_bfloat16(sizes, bench.make_tokens(sizes)).values()) <= 7e-3


@pytest.mark.parametrize("g", [-1e-4, -1e-2, -0.3, -2.0, -30.0])
def test_precision_on_the_subword_slots(g):
    torch.manual_seed(0)
    sizes = bench.SIZES["heads16"]._replace(B=1, H=8, D=40)
    x = bench.make_tokens(sizes)
    x = x._replace(g=g * torch.empty_like(x.g).uniform_(0.5, 1.5))
    assert max(errors_in_bfloat16(sizes, x).values()) <= 7e-3


@pytest.mark.parametrize(
    ("case", "peak_gib", "kept_gib"), [("heads16", 5, 1), ("flagship", 3.8, 1)]
)
def test_training_memory(case, peak_gib, kept_gib):
    work = bench.CASES[f"train {case}"].build()
    assert memory_bytes(work.calls[0])[0] <= peak_gib * 2**30
    assert memory_bytes(work.forward)[1] <= kept_gib * 2**30


@pytest.mark.parametrize("shape", [{}, dict(H=16, D=120)], ids=["long chunks", "short chunks"])
def test_the_working_memory_of_prefill_stops_growing(shape):
    def working_bytes(T):
        sizes = bench.Sizes(T=T, **shape)
        pool, x = bench.make_banks(sizes), bench.make_tokens(sizes)
        peak, y = memory_bytes(lambda: sdm_ops.memory_step(pool, x.k_idx.new_zeros(1), *x))
        return peak - y

    short, long = working_bytes(65536), working_bytes(262144)
    print("working memory of prefill, MiB", short / 2**20, long / 2**20)
    assert long <= 1.01 * short


@pytest.mark.parametrize(("T", "H"), [(1, 2), (200, 2), (200, 16)])
def test_a_pool_row_past_two_to_the_31_elements(T, H):
    sizes = bench.Sizes(T=T, H=H, D=2048 // H)
    x = bench.make_tokens(sizes)
    pool = torch.empty(18, H, 65536, sizes.D, dtype=torch.bfloat16, device="cuda")
    pool[0] = pool[17] = bench.make_banks(sizes)[0]
    first, last = (sdm_ops.memory_step(pool, x.k_idx.new_tensor([row]), *x) for row in (0, 17))
    assert_same_bits(last, first)
    assert torch.equal(pool[17], pool[0])


def test_tokens_past_two_to_the_31_elements():
    sizes = bench.Sizes(H=1, T=300, D=64, S=256, W=8)
    bank, x = bench.make_banks(sizes), bench.make_tokens(sizes)
    far = x.v.new_empty(1, 300, 1, 2**23)[..., :64].copy_(x.v)
    got, expected = train_step(bank, x._replace(v=far), far), train_step(bank, x, x.v)
    for name in got:
        assert_same_bits(got[name], expected[name])
    scores = far[0, :, 0]
    assert_same_bits(
        *(sdm_ops.product_key_topk(s, [32, 32], 8)[1] for s in (scores, scores.contiguous()))
    )


@pytest.mark.parametrize("T", [1, 17])
def test_more_requests_than_a_grid_has_rows(T):
    bank, x = oracle.toy(T, "cuda", B=66000)
    pool = bank.repeat(66000, 1, 1, 1)
    y = sdm_ops.memory_step(pool, torch.arange(66000, device="cuda"), **x)
    assert_close(y[:, :, 0, 0], (2 - 0.5 ** torch.arange(T)).expand(66000, T))


def test_more_documents_than_a_grid_has_rows():
    bank, x = oracle.toy(2 * 66000, "cuda")
    offsets = torch.arange(66001, device="cuda") * 2
    y, _ = sdm_ops.memory_scan(bank.requires_grad_(), **x, cu_seqlens=offsets)
    assert torch.equal(y.view(-1, 2).unique(dim=0).cpu(), torch.tensor([[1, 1.5]]))
    assert torch.autograd.grad(y.sum(), bank)[0].flatten().tolist() == [0, 66000 * 0.75]


def test_short_chunks_give_the_same_bits_every_time():
    """Atomics order the runs differently from call to call."""
    sizes = bench.SIZES["heads16"]._replace(T=1024)
    bank, x = bench.make_banks(sizes)[0], bench.make_tokens(sizes)
    first = train_step(bank, x, x.v)
    for _ in range(10):
        again = train_step(bank, x, x.v)
        assert all(torch.equal(again[name], first[name]) for name in first)

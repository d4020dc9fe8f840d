"""Precision, memory and addressing at full size, on a GPU."""

import pytest
import torch

import sdm_ops
from sdm_ops.memory.inputs import Tokens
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
    expected = train_step(oracle.exact(bank), map(oracle.exact, x), oracle.exact(dy))
    errors = {n: relative_error(t, expected[n]) for n, t in train_step(bank, x, dy).items()}
    print("relative errors", sizes.slots, {name: f"{e:.1e}" for name, e in errors.items()})
    return errors


@pytest.mark.parametrize("slots", ["uniform", "skewed", "text"])
def test_precision_over_a_whole_flagship_sequence(slots):
    torch.manual_seed(0)
    sizes = bench.Sizes(H=1, D=32, slots=slots)
    assert max(errors_in_bfloat16(sizes, bench.make_tokens(sizes)).values()) <= 7e-3


@pytest.mark.parametrize("norm", [1, 2], ids=["softmax", "unit length"])
def test_precision_on_one_repeated_token_with_slow_decay(norm):
    torch.manual_seed(0)
    sizes = bench.Sizes(H=1, T=8192, D=32, slots="repeated")
    x = bench.make_tokens(sizes)
    k = torch.nn.functional.normalize(x.k[:, :1].float(), norm, -1).bfloat16().expand_as(x.k)
    x = x._replace(k=k, q=k, beta=torch.full_like(x.beta, 0.9), g=torch.full_like(x.g, -1e-4))
    errors = errors_in_bfloat16(sizes, x)
    assert errors["y"] <= 1e-2 and errors["d_bank"] <= 2e-2


def test_flagship_training_memory():
    work = bench.CASES["train flagship"].build()
    assert memory_bytes(work.calls[0])[0] <= 3.8 * 2**30
    assert memory_bytes(work.forward)[1] <= 1.5 * 2**30


def test_the_working_memory_of_prefill_stops_growing():
    def working_bytes(T):
        sizes = bench.Sizes(T=T)
        pool, x = bench.make_banks(sizes), bench.make_tokens(sizes)
        peak, y = memory_bytes(lambda: sdm_ops.memory_step(pool, x.k_idx.new_zeros(1), *x))
        return peak - y

    short, long = working_bytes(65536), working_bytes(262144)
    print("working memory of prefill, MiB", short / 2**20, long / 2**20)
    assert long <= 1.01 * short


@pytest.mark.parametrize("T", [1, 200])
def test_a_pool_row_past_two_to_the_31_elements(T):
    x = bench.make_tokens(bench.Sizes(T=T))
    pool = torch.empty(18, 2, 65536, 1024, dtype=torch.bfloat16, device="cuda")
    pool[0] = pool[17] = bench.make_banks(bench.Sizes())[0]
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

"""Full sizes, far addresses and many blocks, on a GPU."""

import pytest
import torch

import sdm_ops

from ..compare import assert_same_bits
from .oracle import make_batch
from .test_attention import check

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "shape",
    [
        dict(heads=(32, 8), sizes=(128, 128)),
        dict(heads=(8, 1), sizes=(128, 128), fp8=True, page_size=1, flat=True),
        dict(heads=(8, 2), sizes=(128, 128), queries=[4, 1, 3, 2]),
        dict(heads=(8, 2), sizes=(128, 128), queries=[8, 1, 3, 2]),
        dict(heads=(8, 2), sizes=(256, 256), queries=[16, 1, 3, 2]),
        dict(heads=(8, 2), sizes=(128, 128), queries=[17, 1, 17, 2]),
        dict(heads=(16, 1), sizes=(576, 512), layout="latent"),
        dict(heads=(128, 1), sizes=(576, 512), layout="latent"),
    ],
    ids=str,
)
def test_long_requests_are_right_and_repeat(gpu_path, shape):
    arguments, requests = make_batch([20000, 1, 700, 3001], **shape, device="cuda")
    first, _ = check(arguments, requests)
    for _ in range(25):
        assert_same_bits(sdm_ops.paged_attention(**arguments)[0], first)
    # A request's bits are the same on a kernel that takes more rows at once.
    arguments["batch_invariant"] = True
    offsets = arguments.get("cu_seqlens_q", torch.arange(5, device="cuda", dtype=torch.int32))
    wider = arguments | dict(cu_seqlens_q=offsets, max_seqlen_q=100)
    assert_same_bits(*(sdm_ops.paged_attention(**call)[0] for call in (arguments, wider)))


@pytest.mark.parametrize(
    "shape",
    [
        dict(heads=(32, 8), sizes=(128, 128)),
        dict(heads=(8, 2), sizes=(128, 128), fp8=True, page_size=1, flat=True),
        dict(heads=(14, 2), sizes=(64, 64), window_left=700),
        dict(heads=(8, 8), sizes=(192, 128), dtype=torch.float16),
        dict(heads=(4, 2), sizes=(256, 256)),
        dict(heads=(16, 1), sizes=(576, 512), layout="latent"),
    ],
    ids=str,
)
def test_long_prompts_are_right_and_repeat(gpu_path, shape):
    lengths, queries = [9000, 700, 1, 3001] + [90] * 40, [40, 700, 1, 1] + [3, 30] * 20
    arguments, requests = make_batch(lengths, queries, **shape, device="cuda")
    first, _ = check(arguments, requests)
    for _ in range(25):
        assert_same_bits(sdm_ops.paged_attention(**arguments)[0], first)


@pytest.mark.parametrize(
    ("B", "queries", "batch_invariant"),
    [(1, 1, False), (1, 1, True), (66, 1, False), (1, 32, True), (1, 1056, False)],
)
def test_the_mean_of_a_million_ones(gpu_path, B, queries, batch_invariant):
    """The tensor cores truncate, so one accumulator for all would give 0.98."""
    floats = dict(device="cuda", dtype=torch.float16)
    k, q = torch.randn(256, 256, 4, 64, **floats), torch.randn(B * queries, 16, 64, **floats)
    table = torch.randint(256, (B, 4096), device="cuda")
    offsets = torch.arange(B + 1, device="cuda") * queries
    options = dict(cu_seqlens_q=offsets, max_seqlen_q=queries, batch_invariant=batch_invariant)
    lengths = table.new_full((B,), 2**20)
    out, _ = sdm_ops.paged_attention(q, k, torch.ones_like(k), table, lengths, **options)
    assert (out.float() - 1).abs().max() <= 2e-3


def test_a_page_past_two_to_the_31_elements():
    cache = torch.empty(2**17 + 2, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    rows, q = (torch.randn(n, 8, 128, device="cuda").bfloat16() for n in (16, 1))
    results = []
    for page in (0, len(cache) - 1):
        slots = torch.arange(16, device="cuda", dtype=torch.int32) + page * 16
        sdm_ops.append_kv(cache, cache, rows, rows, slots)
        table, lengths = slots.new_tensor([[page]]), slots.new_tensor([16])
        results.append(sdm_ops.paged_attention(q, cache, cache, table, lengths)[0])
    assert_same_bits(cache[-1], rows)
    assert_same_bits(*results)


def test_more_requests_than_a_grid_has_rows():
    values = torch.randn(70000, 1, 1, 8, device="cuda").half()
    cache, pages = torch.empty_like(values), torch.randperm(70000, device="cuda")
    sdm_ops.append_kv(cache, cache, values[:, 0], values[:, 0], pages)
    lengths = torch.ones_like(pages)
    out, _ = sdm_ops.paged_attention(values[:, 0], cache, cache, pages[:, None], lengths)
    assert_same_bits(out, values[:, 0])


def test_a_graph_captured_at_length_one_serves_long_requests():
    arguments, _ = make_batch([4000, 900, 77], [1, 4, 2], padding=3, device="cuda")
    live = {name: arguments[name].clone() for name in ("seq_lens", "cu_seqlens_q", "page_table")}
    live["seq_lens"].fill_(1), live["cu_seqlens_q"].copy_(torch.arange(4))
    live["page_table"].zero_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = sdm_ops.paged_attention(**arguments | live)
    for name, t in live.items():
        t.copy_(arguments[name])
    graph.replay()
    for a, b in zip(got, sdm_ops.paged_attention(**arguments), strict=True):
        assert_same_bits(a, b)

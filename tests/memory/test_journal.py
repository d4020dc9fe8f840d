"""The layer's journal, and copying rows."""

import struct

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sdm_ops import MemoryConfig, SparseDeltaMemory
from sdm_ops.memory.inputs import Tokens
from sdm_ops.memory.pools import restore
from sdm_ops.memory.pools.journal import PAGE_DTYPES

from ..compare import LAYOUTS, assert_close, assert_same_bits, relayout
from .test_scan import make_bank

BF16, F32 = torch.bfloat16, torch.float32


def new_layer(device, dtype=F32, slots=49, **options):
    torch.manual_seed(0)
    config = MemoryConfig(12, 2, slots, 5, 3, A_init_range=(0.1, 1.0), **options)
    return SparseDeltaMemory(config).to(device, dtype)


class Served:
    """Two requests of T tokens, which have gone through `step` into shuffled pages."""

    def __init__(self, layer, T, page_size=4, page_dtype=torch.uint8, prefilled=0):
        device, width = layer.Wo.bias.device, -(-T // page_size)
        self.x = torch.randn(2, T, 12).to(layer.Wo.bias)
        self.table = torch.randperm(2 * width).view(2, width).to(device)
        self.journal = layer.new_journal(2 * width, page_size, page_dtype)
        self.journal.view(torch.uint8).fill_(255)  # NaN, and slots of -1
        positions = torch.arange(T, device=device)
        slots = self.table[:, positions // page_size] * page_size + positions % page_size
        self.pool, self.rows = layer.new_pool(2), torch.arange(2, device=device)
        for part in (slice(prefilled), slice(prefilled, T)):
            journal = dict(journal=self.journal, slots=slots[:, part])
            layer.step(self.x[:, part], self.pool, self.rows, **journal)


@given(
    st.sampled_from([F32, BF16]),
    st.booleans(),
    st.sampled_from([1, 4, 16]),
    st.sampled_from(PAGE_DTYPES),
    st.lists(st.integers(0, 39), min_size=2, max_size=2),
    st.booleans(),
)
def test_restoring_at_any_cut_and_decoding_matches_the_uninterrupted_request(
    backend, dtype, key_weighted_decay, page_size, page_dtype, cuts, tight
):
    layer = new_layer(backend.device, dtype, key_weighted_decay=key_weighted_decay)
    served = Served(layer, 40, page_size, page_dtype, prefilled=37)
    pool, rows = layer.new_pool(3).fill_(torch.nan), served.rows.new_tensor([2, 0])
    for i, cut in enumerate(cuts):
        served.table[i, -(-cut // page_size) :] = 2**30
    layer.restore_rows(pool, rows, served.journal, served.table, cuts, sum(cuts) if tight else None)
    assert pool[1].isnan().all()
    for i, cut in enumerate(cuts):
        uninterrupted, x = layer.new_pool(1), served.x[i : i + 1]
        layer.step(x[:, :cut], uninterrupted, served.rows[:1])
        assert_close(pool[rows[i]], uninterrupted[0], dtype)
        expected = layer.step(x[:, cut : cut + 1], uninterrupted, served.rows[:1])
        assert_close(layer.step(x[:, cut : cut + 1], pool, rows[i : i + 1]), expected)


def test_a_long_prefix_is_restored_in_windows(kernels, monkeypatch):
    monkeypatch.setattr(restore, "_WINDOW", 50)
    served = Served(layer := new_layer(kernels.device), 70)
    layer.restore_rows(pool := layer.new_pool(2), [0, 1], served.journal, served.table, [70, 70])
    assert_close(pool, served.pool)


def test_a_journal_that_was_kept_under_autocast_restores_a_narrow_pool(backend):
    layer, device = new_layer(backend.device), backend.device
    x, journal = torch.randn(1, 20, 12, device=device), layer.new_journal(1, 20)
    pool, rows = layer.new_pool(2, BF16), torch.arange(2, device=device)
    with torch.autocast(device, BF16):
        layer.step(x, pool, rows[:1], journal=journal, slots=torch.arange(20, device=device))
    layer.restore_rows(pool, rows[1:], journal, rows[None, :1], [20])
    assert_close(pool[1], pool[0])


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float8_e4m3fn], ids=str)
def test_the_record_is_as_documented_in_a_page_of_any_dtype(backend, dtype):
    """These slots are NaN as floats of each width."""
    slots, device = [0x7F7F, 0x7F81, 0xFFFF, 0x7C01FF, 0x3FFF7FC1], backend.device
    layer = new_layer(device, BF16)
    base = layer.new_journal(3, 6, dtype)
    journal = base.transpose(0, 1)[::2]  # any leading strides will do

    def per_head(*values, dtype=F32):
        return torch.tensor(values, dtype=dtype, device=device).expand(1, 2, 2, -1)

    k_idx, k = per_head(*slots, dtype=torch.int64), per_head(1, 2, 3, 4, 5, dtype=BF16)
    v, beta, g = per_head(*[1] * 6, dtype=BF16), per_head(0.5)[..., 0], per_head(-1)[..., 0]
    places = torch.tensor([-1, 5], device=device)
    layer.append_journal(journal, places, Tokens(k_idx, k, v, beta, g, k_idx, k))
    fields = *slots * 2, *[1, 2, 3, 4, 5] * 2, *[0x3F80] * 12, 0.5, 0.5, -1, -1
    raw = base.view(torch.uint8).cpu()
    assert bytes(raw[2, 2].tolist()) == struct.pack("<10i8x10f8x12H8x2f8x2f8x", *fields)
    assert raw.count_nonzero() == raw[2, 2].count_nonzero() and layer.journal_bytes == 160


def test_a_flagship_token_takes_about_five_kilobytes():
    with torch.device("meta"):
        assert SparseDeltaMemory(MemoryConfig(2048, 2, 65536)).bfloat16().journal_bytes == 5152


@pytest.mark.parametrize(
    ("name", "entry", "value"),
    [
        ("page_table", (1, 2), 6),
        ("page_table", (1, 0), -1),
        ("seq_lens", (1,), 13),
        ("seq_lens", (1,), -1),
        ("seq_lens", (1,), 11),
    ],
)
def test_a_bad_prefix_is_refused_or_fills_its_row_with_nan(backend, name, entry, value):
    served = Served(layer := new_layer(backend.device), 10)
    given = dict(page_table=served.table, seq_lens=served.rows * 0 + 10, max_tokens=20)
    given[name][entry] = value
    pool = torch.zeros_like(served.pool)
    if backend.kernels:
        layer.restore_rows(pool, served.rows, served.journal, **given)
        assert_close(pool[0], served.pool[0])
        assert pool[1].isnan().all()
    else:
        with pytest.raises(ValueError, match=rf"restore_rows: expected {name}\[1"):
            layer.restore_rows(pool, served.rows, served.journal, **given)
        assert not pool.any()


def test_a_bad_journal_is_refused_before_the_pool_changes(backend):
    layer, device = new_layer(backend.device), backend.device
    x, rows = torch.randn(1, 2, 12, device=device), torch.tensor([0], device=device)
    pool, journal, slots = layer.new_pool(1), layer.new_journal(1, 2), rows.new_tensor([-1, 2])
    with pytest.raises(ValueError, match="journal and slots together"):
        layer.step(x, pool, rows, journal=journal)
    with pytest.raises(ValueError, match="journal with 176 bytes for each token, got 160"):
        layer.step(x, pool, rows, journal=journal[..., :160], slots=slots)
    if backend.kernels:
        layer.append_journal(journal, slots, layer.project_in(x)[0])
    else:
        with pytest.raises(ValueError, match=r"slots\[1\] below 2"):
            layer.step(x, pool, rows, journal=journal, slots=slots)
    assert torch.equal(pool, layer.new_pool(1)) and not journal.any()


def test_nothing_to_restore(backend):
    layer = new_layer(backend.device)
    pool, table = layer.new_pool(2).zero_(), torch.zeros(2, 0, dtype=torch.int32)
    layer.restore_rows(pool, [1, -1], layer.new_journal(0, 4), table.to(backend.device), [0, 99])
    assert torch.equal(pool[1], layer.new_pool(1)[0]) and not pool[0].any()
    layer.restore_rows(pool, [], layer.new_journal(1, 4), table[:0].to(backend.device), [])


def test_stepping_with_a_journal_and_restoring_are_traced_and_captured(device):
    layer = new_layer(device)
    pool, journal = layer.new_pool(2), layer.new_journal(1, 8)
    x, rows = torch.zeros(1, 1, 12, device=device), torch.arange(2, device=device)
    slots = torch.full((1,), -1, device=device)

    def step(x, pool, journal, slots, first, second):
        layer.step(x, pool, first, journal=journal, slots=slots)
        layer.restore_rows(pool, second, journal, first[None], slots + 1)

    traced = torch.compile(step, fullgraph=True, backend="aot_eager")
    arguments = x, pool, journal, slots, rows[:1].clone(), rows[1:].clone()
    traced(*arguments)
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step(*arguments)
    layer.reset_rows(pool, rows)
    for position in range(8):
        x.normal_(), slots.fill_(position)
        graph.replay() if device == "cuda" and position % 2 else traced(*arguments)
        assert_close(pool[1], pool[0])
    assert not torch.equal(pool[0], layer.new_pool(1)[0])


@given(
    st.sampled_from([F32, BF16]),
    st.sampled_from([(1, 1, 1), (2, 7, 35), (2, 90, 64)]),
    st.sampled_from(LAYOUTS[:3]),
    st.lists(st.integers(-1, 4), max_size=6),
    st.permutations([-1, 0, 1, 2, 3, 4]),
)
def test_any_copy_reads_every_source_first(backend, dtype, shape, layout, sources, targets):
    before, targets = make_bank(5, *shape, dtype=dtype), targets[: len(sources)]
    expected = before.clone()
    for source, target in zip(sources, targets, strict=True):
        if min(source, target) >= 0:
            expected[target] = before[source]
    pool = relayout(before.to(backend.device), layout)
    new_layer("cpu").copy_rows(pool, sources, targets)
    assert_same_bits(pool, expected)


def test_a_copy_past_the_pool_is_refused_or_skipped(backend):
    pool, layer = make_bank(2, 1, 3, 4).to(backend.device), new_layer("cpu")
    if backend.kernels:
        layer.copy_rows(pool, [2, 0], [0, 2])
    else:
        with pytest.raises(ValueError, match=r"sources\[0\] below 2"):
            layer.copy_rows(pool, [2], [0])
        with pytest.raises(ValueError, match=r"targets\[1\] to differ"):
            layer.copy_rows(pool, [0, 0], [1, 1])
    assert_same_bits(pool, make_bank(2, 1, 3, 4))

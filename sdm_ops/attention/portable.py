"""The prefill kernel in Triton, for the cards that are not Hopper."""

import torch
import triton
import triton.language as tl

from ..common import accumulation
from ..runtime.plan import Launch
from ..runtime.spec import TensorSpec
from ..runtime.triton_kernel import triton_kernel
from . import records
from .inputs import Attention
from .portable_parts import (
    BAD,
    FIRST_PART,
    KEY_BEGIN,
    KEY_END,
    LOG2_E,
    POSITION,
    REQUEST,
    SPLIT,
    SPLITS,
    TABLE_START,
    TOKEN,
    TOKENS,
    dot,
    load_rows,
    place_of,
    store_rows,
    tanh,
)
from .records import Batch, Heads
from .schedule import Schedule
from .tiles import PortableConfig

_PAGES_AT_ONCE = tl.constexpr(1024)
_LOWEST_SCORE = tl.constexpr(-3.4e38)  # as in csrc/common/online_softmax.cuh


@triton.jit
def _look_up(table, keys, key_end):  # type: ignore[no-untyped-def]
    """The keys' pages, and whether each exists. Past `key_end` none does."""
    pages, stride, page_count, page_size = table
    entries = (keys.to(tl.uint32) // page_size).to(tl.int64)
    found = tl.load(pages + entries * stride, keys < key_end, -1)
    return found.to(tl.int32), (found >= 0) & (found < page_count)


@triton.jit
def _sees(  # type: ignore[no-untyped-def]
    first_key, positions, key_end, window, KEYS: tl.constexpr
):
    """`[rows, KEYS]`. `positions` has the last key that each row would see, but for `key_end`."""
    in_tile = tl.arange(0, KEYS)[None, :]
    seen = in_tile <= (tl.minimum(positions, key_end - 1) - first_key)[:, None]
    if window is not None:
        seen &= in_tile >= (positions - window - first_key)[:, None]
    return seen


@triton.jit
def _sum_over_keys(  # type: ignore[no-untyped-def]
    maximum, total, queries, positions, key_begin, key_end, window, scale, softcap, table, k_cache,
    v_cache, k_strides, v_strides,
    D: tl.constexpr, DV: tl.constexpr, BLOCK_DV: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """The main loop, by online softmax.

    It masks every tile. A branch around the mask is compiled to selects, and a second loop for the
    edges spends more on filling its pipeline than it saves.
    """
    # An e4m3 is exact in float16, which keeps three more bits of a probability than bfloat16 does.
    is_fp8: tl.constexpr = v_cache.dtype.element_ty == tl.float8e4nv
    value_dtype: tl.constexpr = tl.float16 if is_fp8 else queries.dtype
    page_size = table[3]
    acc = tl.full((positions.shape[0], BLOCK_DV), 0, tl.float32)
    for first_key in range(key_begin, key_end, TILE_KEYS):
        pages, exists = _look_up(table, first_key + tl.arange(0, TILE_KEYS), key_end)
        # Where tiles hold whole pages, the offsets do not change from one to the next.
        in_phase = tl.where(TILE_KEYS % page_size == 0, key_begin, first_key)
        offsets = ((in_phase + tl.arange(0, TILE_KEYS)).to(tl.uint32) % page_size).to(tl.int64)
        key_rows = k_cache + offsets * k_strides[1] + pages.to(tl.int64) * k_strides[0]
        k = load_rows(key_rows, exists, D, queries.shape[1]).to(queries.dtype)
        value_rows = v_cache + offsets * v_strides[1] + pages.to(tl.int64) * v_strides[0]
        v = load_rows(value_rows, exists, DV, BLOCK_DV).to(value_dtype)

        scores = dot(queries, tl.trans(k))
        if softcap is None:
            scores *= scale * LOG2_E
        else:
            scores = tanh(scores * (scale / softcap)) * (softcap * LOG2_E)
        seen = _sees(first_key, positions, key_end, window, TILE_KEYS)
        scores = tl.where(seen, scores, -float("inf"))

        highest = tl.maximum(maximum, tl.max(scores, 1))
        factor = tl.exp2(maximum - highest)
        weights = tl.exp2(scores - highest[:, None])
        maximum = highest
        total = total * factor + tl.sum(weights, 1)
        acc = dot(weights, v, acc * factor[:, None])
    return acc, maximum, total


@triton.jit
def _sees_bad_page(table, positions, key_begin, key_end, window):  # type: ignore[no-untyped-def]
    """For each row. The main loop takes such a page as zeros."""
    page_size = table[3].to(tl.int32)
    bad = tl.full((_PAGES_AT_ONCE,), 0, tl.int32)
    end_page = tl.cdiv(key_end, page_size)
    for first_page in range(key_begin // page_size, end_page, _PAGES_AT_ONCE):
        starts = tl.minimum(first_page + tl.arange(0, _PAGES_AT_ONCE), end_page - 1) * page_size
        bad = tl.where(_look_up(table, starts, key_end)[1], bad, 1)
    sees = tl.full(positions.shape, 0, tl.int32)
    for first_key in range(key_begin, key_end * tl.max(bad, 0), 16):
        exists = _look_up(table, first_key + tl.arange(0, 16), key_end)[1]
        seen = _sees(first_key, positions, key_end, window, 16).to(tl.int32)
        sees |= tl.max(tl.where(exists[None, :], 0, seen), 1)
    return sees > 0


@triton.jit
def _finish_rows(  # type: ignore[no-untyped-def]
    acc, maximum, total, scale, work, in_tile, tokens, heads, live, out, lse, parts, part_lses,
    sinks, out_strides, lse_strides, sink_stride, Hq, DV: tl.constexpr,
):  # fmt: skip
    """The epilogue. The first of a tile's splits takes the sink."""
    splits = tl.load(work + SPLITS)
    split = tl.load(work + SPLIT)
    if sinks is not None:
        sink = tl.load(sinks + heads * sink_stride, live).to(tl.float32) * LOG2_E
        sink = tl.where(split == 0, sink, -float("inf"))
        highest = tl.maximum(maximum, sink)
        factor = tl.exp2(maximum - highest)
        total = total * factor + tl.exp2(sink - highest)
        maximum = highest
        scale = scale * factor
    acc *= tl.where(total == 0, 0.0, scale / total)[:, None]
    log_sum = (maximum + tl.log2(total)) / LOG2_E
    if splits == 1:
        store_rows(out + tokens * out_strides[0] + heads * out_strides[1], acc, live, DV)
        tl.store(lse + tokens * lse_strides[0] + heads * lse_strides[1], log_sum, live)
    elif parts is not None:
        rows = (tl.load(work + FIRST_PART) + in_tile * splits + split) * Hq + heads
        store_rows(parts + rows * DV, acc, live, DV)
        tl.store(part_lses + rows, log_sum, live)


@triton.jit
def _scale_of(scales, strides, request, kv_head, has_keys):  # type: ignore[no-untyped-def]
    """A padding request has no keys, and its scales are not read."""
    scale = 1.0
    if scales is not None:
        scale = tl.load(scales + request * strides[0] + kv_head * strides[1], has_keys, 1.0)
    return scale


_UNSPECIALISED = (
    "table_row_stride", "lse_strides", "sink_stride", "k_scale_strides", "v_scale_strides", "Hkv",
    "page_count", "page_size", "window",
)  # fmt: skip


# Fused, `score * scale - maximum` would not be 0 at the maximum, and a huge score would overflow.
# Without `maxnreg`, ptxas may meet a spill by falling back to as few as 32 registers.
@triton_kernel(varying=_UNSPECIALISED, enable_fp_fusion=False, maxnreg=255)
def paged_prefill_portable(  # type: ignore[no-untyped-def]
    out, lse, parts, part_lses, stretch_sums, q, k_cache, v_cache, page_table, sinks, k_scale,
    v_scale, queue, works, out_strides, lse_strides, q_strides, k_strides, v_strides,
    table_row_stride, table_stride, sink_stride, k_scale_strides, v_scale_strides,
    Hkv, page_count, page_size, window, scale, softcap,
    GROUP: tl.constexpr, PER_BLOCK: tl.constexpr, PAGE_SIZE: tl.constexpr, D: tl.constexpr,
    DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr, STRETCH: tl.constexpr,
):  # fmt: skip
    """Programs are persistent, and take the items of schedule.cu. Bound by the softmax."""
    BLOCKS: tl.constexpr = (GROUP + PER_BLOCK - 1) // PER_BLOCK  # of heads, for each KV head
    tiles = tl.load(queue)
    item = tl.program_id(0)
    while item < tiles * Hkv * BLOCKS:
        # The item's query tile, and its rows.
        work, head_block = place_of(item, works, tiles, Hkv * BLOCKS)
        kv_head = (head_block // BLOCKS).to(tl.int64)
        in_tile = tl.arange(0, ROWS) // PER_BLOCK
        in_group = head_block % BLOCKS * PER_BLOCK + tl.arange(0, ROWS) % PER_BLOCK
        token_count = tl.load(work + TOKENS)
        live = (in_tile < token_count) & (in_group < GROUP)
        tokens = (tl.load(work + TOKEN) + in_tile).to(tl.int64)
        heads = kv_head * GROUP + in_group
        queries = load_rows(q + tokens * q_strides[0] + heads * q_strides[1], live, D, BLOCK_D)

        # Its keys.
        request = tl.load(work + REQUEST).to(tl.int64)
        position = tl.load(work + POSITION)
        key_begin = tl.load(work + KEY_BEGIN)
        key_end = tl.load(work + KEY_END)
        has_keys = key_begin < key_end
        table_start = tl.load(work + TABLE_START).to(tl.int64) * table_stride
        pages = page_table + request * table_row_stride + table_start
        table = (pages, table_stride, page_count, tl.cast(PAGE_SIZE or page_size, tl.uint32))
        score_scale = scale * _scale_of(k_scale, k_scale_strides, request, kv_head, has_keys)
        bad = _sees_bad_page(table, position + in_tile, key_begin, key_end, window)

        # A stretch at a time, for the reason in csrc/common/attention/accumulation.cuh.
        maximum = tl.full((ROWS,), _LOWEST_SCORE, tl.float32)
        total = tl.where(bad | (tl.load(work + BAD) != 0), float("nan"), 0.0)
        for begin in range(key_begin, tl.maximum(key_end, key_begin + 1), STRETCH):
            earlier_maximum = maximum
            end = tl.minimum(begin + STRETCH, key_end)
            acc, maximum, total = _sum_over_keys(
                maximum, total, queries, position + in_tile, begin, end, window, score_scale,
                softcap, table, k_cache + kv_head * k_strides[2], v_cache + kv_head * v_strides[2],
                k_strides, v_strides, D, DV, BLOCK_DV, TILE_KEYS,
            )  # fmt: skip
            own_sums = stretch_sums + (tl.program_id(0) * ROWS + tl.arange(0, ROWS)) * BLOCK_DV
            if begin > key_begin:
                earlier = load_rows(own_sums, live, DV, BLOCK_DV)
                acc += tl.exp2(earlier_maximum - maximum)[:, None] * earlier
            if end < key_end:
                store_rows(own_sums, acc, live, DV)
                tl.debug_barrier()
            else:
                value_scale = _scale_of(v_scale, v_scale_strides, request, kv_head, has_keys)
                _finish_rows(
                    acc, maximum, total, value_scale, work, in_tile, tokens, heads, live, out, lse,
                    parts, part_lses, sinks, out_strides, lse_strides, sink_stride, Hkv * GROUP, DV,
                )  # fmt: skip
        item = tl.atomic_add(queue + 1, 1, sem="relaxed")


def portable_launch(
    out: TensorSpec,
    lse: TensorSpec,
    x: Attention[TensorSpec],
    config: PortableConfig,
    batch: Batch,
    heads: Heads,
    schedule: Schedule,
    stretch_sums: TensorSpec | None,
) -> Launch:
    table = records.table_by_request(x)
    scales = records.scales_by_head(x)
    return paged_prefill_portable(
        batch.workers,
        warps=config.warps,
        stages=config.stages,
        out=out,
        lse=lse,
        parts=schedule.partial and schedule.partial.parts,
        part_lses=schedule.partial and schedule.partial.lses,
        stretch_sums=stretch_sums or schedule.works.bitcast(torch.float32),  # which is then unused
        q=x.q,
        k_cache=x.k_cache,
        v_cache=x.v_cache,
        page_table=table,
        sinks=x.sinks,
        **scales,
        queue=schedule.queue,
        works=schedule.works,
        out_strides=out.strides[:2],
        lse_strides=lse.strides,
        q_strides=x.q.strides[:2],
        k_strides=x.k_cache.strides[:3],
        v_strides=x.v_cache.strides[:3],
        table_row_stride=table.strides[0],
        table_stride=table.strides[1],
        sink_stride=x.sinks.strides[0] if x.sinks else 0,
        **{f"{name}_strides": t.strides if t else (0, 0) for name, t in scales.items()},
        Hkv=heads.kv,
        page_count=x.k_cache.shape[0],
        page_size=batch.page_size,
        window=batch.window if batch.window >= 0 else None,
        softcap=float(x.softcap) or None,
        scale=float(x.score_scale()),
        GROUP=heads.group,
        PER_BLOCK=heads.per_block,
        STRETCH=2**accumulation.MAX_STRETCH_BITS,
        PAGE_SIZE=batch.fixed_page_size(),
        D=heads.key_size,
        DV=heads.value_size,
        BLOCK_D=config.BLOCK_D,
        BLOCK_DV=config.BLOCK_DV,
        ROWS=config.ROWS,
        TILE_KEYS=config.TILE_KEYS,
    )

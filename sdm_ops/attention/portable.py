"""The prefill kernel in Triton, for the cards that are not Hopper."""

import math

import torch
import triton
import triton.language as tl

from ..runtime.device import Card
from ..runtime.dtypes import E4M3
from ..runtime.plan import Launch
from ..runtime.sizes import next_power_of_two
from ..runtime.spec import TensorSpec
from ..runtime.triton_kernel import triton_kernel
from . import records
from .inputs import Attention
from .records import Batch, Heads
from .schedule import WORK_WORDS, Schedule
from .tiles import PortableConfig

# The words of a Work, as in csrc/attention/prefill/work.cuh.
_WORK_WORDS = tl.constexpr(WORK_WORDS)
_REQUEST, _TABLE_START, _KV_HEAD, _FIRST_HEAD = map(tl.constexpr, range(4))
_TOKEN, _TOKENS, _POSITION, _BAD = map(tl.constexpr, range(4, 8))
_KEY_BEGIN, _KEY_END, _SPLITS, _SPLIT = map(tl.constexpr, range(8, 12))
_FIRST_PART, _SCORE_SCALE, _VALUE_SCALE = map(tl.constexpr, range(12, 15))

_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST_SCORE = tl.constexpr(-3.4e38)  # as in csrc/common/online_softmax.cuh


@triton.jit
def _widen(stored, dtype: tl.constexpr, HAS_FP8: tl.constexpr):  # type: ignore[no-untyped-def]
    """An e4m3 cache comes as bytes, since Triton has no such type for sm_80."""
    if stored.dtype != tl.uint8:
        wide = stored
    elif HAS_FP8:
        wide = stored.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        # With its exponent under float16's, an e4m3 reads as a 256th of itself.
        magnitude = (stored & 0x7F).to(tl.int16)
        bits = (stored.to(tl.int16) >> 7 << 15) | (magnitude << 7)
        bits = tl.where(magnitude == 0x7F, 0x7FFF, bits).to(tl.int16)
        wide = (bits.to(tl.float16, bitcast=True) * 256).to(dtype)
    return wide


@triton.jit
def _load_rows(  # type: ignore[no-untyped-def]
    rows, wanted, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    """Zeros for the rows that are not wanted, and past the head's size."""
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(rows[:, None] + columns, wanted[:, None] & (columns < SIZE), 0)


@triton.jit
def _tanh(x):  # type: ignore[no-untyped-def]
    """Near 0 by its series, where the quotient would cancel."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.04, series, 1 - 2 / (tl.exp2(x * (2 * _LOG2_E)) + 1))


@triton.jit
def _sum_over_keys(  # type: ignore[no-untyped-def]
    work, queries, positions, k_cache, v_cache, page_table, k_strides, v_strides, table_strides,
    page_count, page_size, window, softcap,
    D: tl.constexpr, DV: tl.constexpr, BLOCK_DV: tl.constexpr, TILE_KEYS: tl.constexpr,
    HAS_FP8: tl.constexpr,
):  # fmt: skip
    """The main loop, by online softmax. `positions` has the last key that each row sees."""
    kv_head = tl.load(work + _KV_HEAD).to(tl.int64)
    k_cache += kv_head * k_strides[2]
    v_cache += kv_head * v_strides[2]
    page_table += tl.load(work + _REQUEST).to(tl.int64) * table_strides[0]
    page_table += tl.load(work + _TABLE_START).to(tl.int64) * table_strides[1]
    key_end = tl.load(work + _KEY_END)
    first_position = tl.load(work + _POSITION)
    last_position = first_position + tl.load(work + _TOKENS) - 1
    scale = tl.load(work + _SCORE_SCALE).to(tl.float32, bitcast=True)
    # An e4m3 is exact in float16, which keeps three more bits of a probability than bfloat16 does.
    value_dtype: tl.constexpr = tl.float16 if v_cache.dtype.element_ty == tl.uint8 else queries.dtype

    maximum = tl.full(positions.shape, _LOWEST_SCORE, tl.float32)
    total = tl.full(positions.shape, 0, tl.float32)
    acc = tl.full((positions.shape[0], BLOCK_DV), 0, tl.float32)
    for first_key in range(tl.load(work + _KEY_BEGIN), key_end, TILE_KEYS):
        keys = first_key + tl.arange(0, TILE_KEYS)
        in_table = (keys.to(tl.uint32) // page_size).to(tl.int64)
        offsets = (keys.to(tl.uint32) % page_size).to(tl.int64)
        pages = tl.load(page_table + in_table * table_strides[1], keys < key_end, 0).to(tl.int64)
        exists = (pages >= 0) & (pages < page_count)
        wanted = exists & (keys < key_end)
        key_rows = k_cache + pages * k_strides[0] + offsets * k_strides[1]
        k = _widen(_load_rows(key_rows, wanted, D, queries.shape[1]), queries.dtype, HAS_FP8)

        scores = tl.dot(queries, tl.trans(k))
        spoiled = tl.where(exists, 0.0, float("nan"))[None, :]
        if softcap is None:
            scores = scores * (scale * _LOG2_E) + spoiled
        else:
            scores = _tanh(scores * (scale / softcap)) * (softcap * _LOG2_E) + spoiled
        is_edge = first_key + TILE_KEYS > tl.minimum(first_position + 1, key_end)
        if is_edge | (first_key < last_position - window):
            seen = keys[None, :] <= tl.minimum(positions, key_end - 1)[:, None]
            seen &= keys[None, :] >= (positions - window)[:, None]
            scores = tl.where(seen, scores, -float("inf"))

        highest = tl.maximum(maximum, tl.max(scores, 1))
        factor = tl.exp2(maximum - highest)
        weights = tl.exp2(scores - highest[:, None])
        maximum = highest
        total = total * factor + tl.sum(weights, 1)
        value_rows = v_cache + pages * v_strides[0] + offsets * v_strides[1]
        v = _widen(_load_rows(value_rows, wanted, DV, BLOCK_DV), value_dtype, HAS_FP8)
        # Outside the tensor cores, for the reason in csrc/attention/accumulation.cuh.
        acc = tl.fma(acc, factor[:, None], tl.dot(weights.to(value_dtype), v))
    return acc, maximum, total


@triton.jit
def _store_rows(rows, x, live, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, x.shape[1])[None, :]
    tl.store(rows[:, None] + columns, x.to(rows.dtype.element_ty), live[:, None] & (columns < SIZE))


@triton_kernel(varying=["table_strides", "lse_strides", "sink_stride", "page_count", "window"])
def paged_prefill_portable(  # type: ignore[no-untyped-def]
    out, lse, parts, part_lses, q, k_cache, v_cache, page_table, sinks, queue, works,
    out_strides, lse_strides, q_strides, k_strides, v_strides, table_strides, sink_stride,
    Hq, group, per_block, page_count, window, softcap,
    PAGE_SIZE: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr, ROWS: tl.constexpr, TILE_KEYS: tl.constexpr, HAS_FP8: tl.constexpr,
):  # fmt: skip
    """Programs are persistent, and take the items of schedule.cu. Bound by the tensor cores."""
    index = tl.program_id(0)
    count = tl.load(queue)
    while index < count:
        work = works + index.to(tl.int64) * _WORK_WORDS
        in_tile = tl.arange(0, ROWS) // per_block
        in_group = tl.load(work + _FIRST_HEAD) + tl.arange(0, ROWS) % per_block
        live = (in_tile < tl.load(work + _TOKENS)) & (in_group < group)
        tokens = (tl.load(work + _TOKEN) + in_tile).to(tl.int64)
        heads = (tl.load(work + _KV_HEAD) * group + in_group).to(tl.int64)
        queries = _load_rows(q + tokens * q_strides[0] + heads * q_strides[1], live, D, BLOCK_D)

        acc, maximum, total = _sum_over_keys(
            work, queries, tl.load(work + _POSITION) + in_tile, k_cache, v_cache, page_table,
            k_strides, v_strides, table_strides, page_count, PAGE_SIZE, window, softcap,
            D, DV, BLOCK_DV, TILE_KEYS, HAS_FP8,
        )  # fmt: skip

        # Epilogue. The first of an item's splits takes the sink.
        splits = tl.load(work + _SPLITS)
        split = tl.load(work + _SPLIT)
        scale = tl.load(work + _VALUE_SCALE).to(tl.float32, bitcast=True)
        if sinks is not None:
            sink = tl.load(sinks + heads * sink_stride, live).to(tl.float32) * _LOG2_E
            sink = tl.where(split == 0, sink, -float("inf"))
            highest = tl.maximum(maximum, sink)
            factor = tl.exp2(maximum - highest)
            total = total * factor + tl.exp2(sink - highest)
            maximum = highest
            scale = scale * factor
        total = tl.where(tl.load(work + _BAD) != 0, float("nan"), total)
        acc *= tl.where(total == 0, 0.0, scale / total)[:, None]
        log_sum = (maximum + tl.log2(total)) / _LOG2_E
        if splits == 1:
            _store_rows(out + tokens * out_strides[0] + heads * out_strides[1], acc, live, DV)
            tl.store(lse + tokens * lse_strides[0] + heads * lse_strides[1], log_sum, live)
        elif parts is not None:
            rows = (tl.load(work + _FIRST_PART) + in_tile * splits + split) * Hq + heads
            _store_rows(parts + rows * DV, acc, live, DV)
            tl.store(part_lses + rows, log_sum, live)
        index = tl.atomic_add(queue + 1, 1, sem="relaxed")


def portable_launch(
    card: Card,
    out: TensorSpec,
    lse: TensorSpec,
    x: Attention[TensorSpec],
    config: PortableConfig,
    batch: Batch,
    heads: Heads,
    schedule: Schedule,
) -> Launch:
    table = records.table_by_request(x)
    stored = torch.uint8 if x.k_cache.dtype == E4M3 else x.k_cache.dtype
    return paged_prefill_portable(
        batch.workers,
        warps=config.warps,
        stages=config.stages,
        out=out,
        lse=lse,
        parts=schedule.partial and schedule.partial.parts,
        part_lses=schedule.partial and schedule.partial.lses,
        q=x.q,
        k_cache=x.k_cache.bitcast(stored),
        v_cache=x.v_cache.bitcast(stored),
        page_table=table,
        sinks=x.sinks,
        queue=schedule.queue,
        works=schedule.works,
        out_strides=out.strides[:2],
        lse_strides=lse.strides,
        q_strides=x.q.strides[:2],
        k_strides=x.k_cache.strides[:3],
        v_strides=x.v_cache.strides[:3],
        table_strides=table.strides,
        sink_stride=x.sinks.strides[0] if x.sinks else 0,
        Hq=heads.kv * heads.group,
        group=heads.group,
        per_block=heads.per_block,
        page_count=x.k_cache.shape[0],
        window=batch.window_or_all(),
        softcap=float(x.softcap) or None,
        PAGE_SIZE=batch.page_size,
        D=heads.key_size,
        DV=heads.value_size,
        BLOCK_D=max(16, next_power_of_two(heads.key_size)),
        BLOCK_DV=max(16, next_power_of_two(heads.value_size)),
        ROWS=config.rows(),
        TILE_KEYS=config.TILE_KEYS,
        HAS_FP8=card.has_fp8,
    )

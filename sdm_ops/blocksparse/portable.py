"""Block-sparse attention in Triton: for other cards, small blocks, large heads and float32.

A program owns some lines of one item's strip, all in one row of blocks. The passes and their
formulas are those of csrc/blocksparse/attention/backward.cu.
"""

import math
from typing import Any

import triton
import triton.language as tl

from ..runtime.builder import PlanBuilder
from ..runtime.plan import Launch
from ..runtime.sizes import next_power_of_two
from ..runtime.spec import TensorSpec
from ..runtime.triton_kernel import triton_kernel
from .index import STRIP
from .inputs import Attention
from .items import ITEM_WORDS, Schedule

# As in csrc/blocksparse/attention/items.cuh: the words of an Item, and the fields of a Pass.
_ITEM_WORDS = tl.constexpr(ITEM_WORDS)
_Z, _HEAD, _STRIP_NUMBER, _SLOT, _PART, _PARTS = map(tl.constexpr, range(6))
_HEADS, _STREAMED_HEADS, _LAYOUT_HEADS, _STRIPS, _, _STREAMED_BLOCKS = map(
    tl.constexpr, range(1, 7)
)

_STRIP = tl.constexpr(STRIP)
_LOG2_E = tl.constexpr(math.log2(math.e))
_LOWEST_SCORE = tl.constexpr(-3.4e38)  # as in csrc/common/online_softmax.cuh
_TILE_BYTES = 16384  # of one operand, at most
_VARYING = "sizes", "own_length", "streamed_length", "group"


@triton.jit
def _entry_range(item, ranges, sizes, streamed):  # type: ignore[no-untyped-def]
    """`Item.range`."""
    head = tl.load(item + _HEAD) * sizes[_STREAMED_HEADS] + streamed
    ranges += 2 * (tl.where(sizes[_LAYOUT_HEADS] == 1, 0, head) * sizes[_STRIPS])
    ranges += 2 * tl.load(item + _STRIP_NUMBER)
    begin, end = tl.load(ranges), tl.load(ranges + 1)
    part, share = tl.load(item + _PART), tl.cdiv(end - begin, tl.load(item + _PARTS))
    return tl.minimum(begin + part * share, end), tl.minimum(begin + (part + 1) * share, end)


@triton.jit
def _streamed_tile(  # type: ignore[no-untyped-def]
    entries, step, first_own, blocks, BLOCK: tl.constexpr, OWN: tl.constexpr,
    STREAMED: tl.constexpr, CAUSAL: tl.constexpr, OWNS_KEYS: tl.constexpr,
):  # fmt: skip
    """Its first line, whether these own lines see any of it, and whether the index is damaged."""
    entry = entries + (step // (BLOCK // STREAMED)).to(tl.int64) * (1 + _STRIP // BLOCK)
    column = tl.load(entry)
    is_bad = (column < 0) | (column >= blocks)
    first = column * BLOCK + (step % (BLOCK // STREAMED)).to(tl.int32) * STREAMED
    is_seen = (tl.load(entry + 1 + first_own % _STRIP // BLOCK) >= 0) & ~is_bad
    if CAUSAL:
        is_seen &= first_own < first + STREAMED if OWNS_KEYS else first < first_own + OWN
    return first, is_seen, is_bad


@triton.jit
def _matrix(x, strides, z, head):  # type: ignore[no-untyped-def]
    return x + z.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1], strides[2]


@triton.jit
def _load_lines(matrix, lines, wanted, D: tl.constexpr, BLOCK_D: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = tl.arange(0, BLOCK_D)[None, :]
    pointers = matrix[0] + lines.to(tl.int64)[:, None] * matrix[1] + columns
    return tl.load(pointers, wanted[:, None] & (columns < D), 0.0)


@triton.jit
def _store_lines(out, strides, shares, item, lines, length, x, D: tl.constexpr):  # type: ignore[no-untyped-def]
    """To the result, or to this share's slot."""
    columns = tl.arange(0, x.shape[1])[None, :]
    inside = (lines[:, None] < length) & (columns < D)
    slot = tl.load(item + _SLOT).to(tl.int64)
    if slot < 0:
        matrix, stride = _matrix(out, strides, tl.load(item + _Z), tl.load(item + _HEAD))
        to = matrix + lines.to(tl.int64)[:, None] * stride + columns
        tl.store(to, x.to(out.dtype.element_ty), inside)
    elif shares is not None:
        tl.store(shares + (slot * _STRIP + lines[:, None] % _STRIP) * D + columns, x, inside)


@triton.jit
def _dot(a, b, acc=None):  # type: ignore[no-untyped-def]
    return tl.dot(a.to(b.dtype), b, acc, input_precision="tf32x3")


@triton_kernel(varying=[*_VARYING, "lse_strides"])
def blocksparse_attention_portable(  # type: ignore[no-untyped-def]
    q, k, v, q_strides, k_strides, v_strides, out, lse, out_strides, lse_strides,
    shares, share_lses, queue, items, ranges, entries, sizes, own_length, streamed_length, group,
    scale, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr, OWN: tl.constexpr,
    STREAMED: tl.constexpr, CAUSAL: tl.constexpr, SKIPS: tl.constexpr,
):  # fmt: skip
    """Without SKIPS an unseen tile is loaded as zeros, since a branch would stop the pipelining."""
    number = tl.program_id(0) // (_STRIP // OWN)
    if number >= tl.load(queue):
        return
    item = items + number.to(tl.int64) * _ITEM_WORDS
    z, head = tl.load(item + _Z), tl.load(item + _HEAD)
    first_row = tl.load(item + _STRIP_NUMBER) * _STRIP + tl.program_id(0) % (_STRIP // OWN) * OWN
    rows = first_row + tl.arange(0, OWN)
    queries = _load_lines(_matrix(q, q_strides, z, head), rows, rows < own_length, D, BLOCK_D)
    keys, values = _matrix(k, k_strides, z, head // group), _matrix(v, v_strides, z, head // group)

    maximum = tl.full((OWN,), _LOWEST_SCORE, tl.float32)
    total = tl.full((OWN,), 0, tl.float32)
    acc = tl.full((OWN, BLOCK_D), 0, tl.float32)
    begin, end = _entry_range(item, ranges, sizes, 0)
    any_bad = begin < 0
    for step in range(begin * (BLOCK // STREAMED), end * (BLOCK // STREAMED)):
        first, is_seen, is_bad = _streamed_tile(
            entries, tl.cast(step, tl.int32), first_row, sizes[_STREAMED_BLOCKS],
            BLOCK, OWN, STREAMED, CAUSAL, False,
        )  # fmt: skip
        any_bad |= is_bad
        if is_seen if SKIPS else True:
            lines = first + tl.arange(0, STREAMED)
            exists = is_seen & (lines < streamed_length)
            scores = _dot(queries, tl.trans(_load_lines(keys, lines, exists, D, BLOCK_D)))
            seen = exists[None, :] & (lines[None, :] <= rows[:, None] if CAUSAL else True)
            scores = tl.where(seen, scores * (scale * _LOG2_E), -float("inf"))
            highest = tl.maximum(maximum, tl.max(scores, 1))
            factor, weights = tl.exp2(maximum - highest), tl.exp2(scores - highest[:, None])
            maximum, total = highest, total * factor + tl.sum(weights, 1)
            acc = _dot(
                weights, _load_lines(values, lines, exists, D, BLOCK_D), acc * factor[:, None]
            )

    total = tl.where(any_bad, float("nan"), total)
    acc *= tl.where(total == 0, 0.0, 1 / total)[:, None]
    _store_lines(out, out_strides, shares, item, rows, own_length, acc, D)
    log_sum, slot = (maximum + tl.log2(total)) / _LOG2_E, tl.load(item + _SLOT)
    if slot < 0:
        tl.store(_matrix(lse, lse_strides, z, head)[0] + rows, log_sum, rows < own_length)
    elif share_lses is not None:
        tl.store(share_lses + slot.to(tl.int64) * _STRIP + rows % _STRIP, log_sum)


@triton_kernel(varying=_VARYING)
def blocksparse_attention_backward_portable(  # type: ignore[no-untyped-def]
    own_pair, streamed_pair, own_strides, streamed_strides, statistics, statistics_strides,
    first_gradient, second_gradient, first_strides, second_strides, first_shares, second_shares,
    queue, items, ranges, entries, sizes, own_length, streamed_length, group, scale,
    D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK: tl.constexpr, OWN: tl.constexpr,
    STREAMED: tl.constexpr, CAUSAL: tl.constexpr, SKIPS: tl.constexpr, OWNS_KEYS: tl.constexpr,
):  # fmt: skip
    """A pair is Q and dO, or K and V."""
    number = tl.program_id(0) // (_STRIP // OWN)
    if number >= tl.load(queue):
        return
    item = items + number.to(tl.int64) * _ITEM_WORDS
    z, head = tl.load(item + _Z), tl.load(item + _HEAD)
    first_own = tl.load(item + _STRIP_NUMBER) * _STRIP + tl.program_id(0) % (_STRIP // OWN) * OWN
    own = first_own + tl.arange(0, OWN)
    is_live = own < own_length
    own_first = _load_lines(_matrix(own_pair[0], own_strides[0], z, head), own, is_live, D, BLOCK_D)
    own_second = _load_lines(
        _matrix(own_pair[1], own_strides[1], z, head), own, is_live, D, BLOCK_D
    )

    first_sum = tl.full((OWN, BLOCK_D), 0, tl.float32)
    second_sum = tl.full((OWN, BLOCK_D), 0, tl.float32)
    any_bad = z < 0
    for i in range(sizes[_STREAMED_HEADS]):
        other_head = head * group + i if OWNS_KEYS else head // group
        firsts = _matrix(streamed_pair[0], streamed_strides[0], z, other_head)
        seconds = _matrix(streamed_pair[1], streamed_strides[1], z, other_head)
        of_queries, row_stride = _matrix(
            statistics, statistics_strides, z, other_head if OWNS_KEYS else head
        )
        begin, end = _entry_range(item, ranges, sizes, i)
        any_bad |= begin < 0
        for step in range(begin * (BLOCK // STREAMED), end * (BLOCK // STREAMED)):
            first, is_seen, is_bad = _streamed_tile(
                entries, tl.cast(step, tl.int32), first_own, sizes[_STREAMED_BLOCKS],
                BLOCK, OWN, STREAMED, CAUSAL, OWNS_KEYS,
            )  # fmt: skip
            any_bad |= is_bad
            if is_seen if SKIPS else True:
                lines = first + tl.arange(0, STREAMED)
                exists = is_seen & (lines < streamed_length)
                streamed_first = _load_lines(firsts, lines, exists, D, BLOCK_D)
                streamed_second = _load_lines(seconds, lines, exists, D, BLOCK_D)
                if OWNS_KEYS:
                    keys, queries, has_query = own[:, None], lines[None, :], exists[None, :]
                else:
                    keys, queries, has_query = lines[None, :], own[:, None], is_live[:, None]
                seen = is_live[:, None] & exists[None, :] & (keys <= queries if CAUSAL else True)
                scores = _dot(own_first, tl.trans(streamed_first)) * (scale * _LOG2_E)
                lses = of_queries + queries.to(tl.int64) * row_stride
                p = tl.where(seen, tl.exp2(scores - tl.load(lses, has_query, 0.0)), 0.0)
                delta = tl.load(lses + 1, has_query, 0.0)
                ds = tl.where(seen, p * (_dot(own_second, tl.trans(streamed_second)) - delta), 0.0)
                first_sum = _dot(ds, streamed_first, first_sum)
                if OWNS_KEYS:
                    second_sum = _dot(p, streamed_second, second_sum)

    tl.debug_barrier()  # dQ takes the place of the statistics
    factor = tl.where(any_bad, float("nan"), 1.0)
    first_sum *= factor * scale
    _store_lines(first_gradient, first_strides, first_shares, item, own, own_length, first_sum, D)
    if OWNS_KEYS:
        second_sum *= factor
        _store_lines(
            second_gradient, second_strides, second_shares, item, own, own_length, second_sum, D
        )


def _shared_arguments(
    x: Attention[TensorSpec], schedule: Schedule, operands: int
) -> dict[str, Any]:
    """A program keeps tiles of `operands` own operands, and streams two."""
    D, block = x.q.shape[3], x.layout.sizes.block
    block_d = max(16, next_power_of_two(D))
    lines = max(16, min(block, 64, _TILE_BYTES // (block_d * x.q.itemsize)))
    streamed = (
        lines if operands == 1 else max(16, min(lines, _TILE_BYTES // (2 * block_d * x.q.itemsize)))
    )
    return {
        "warps": 4 if lines * block_d >= 2048 else 2,
        "stages": 3 if x.q.itemsize == 2 else 1,
        "queue": schedule.queue,
        "items": schedule.items,
        "ranges": schedule.ranges,
        "entries": schedule.entries,
        "sizes": tuple(schedule.sizes),
        "own_length": schedule.lengths.own,
        "streamed_length": schedule.lengths.streamed,
        "group": x.q.shape[1] // x.k.shape[1],
        "scale": x.score_scale(),
        "D": D,
        "BLOCK_D": block_d,
        "BLOCK": block,
        "OWN": lines,
        "STREAMED": streamed,
        "CAUSAL": x.causal,
        "SKIPS": block < 64,
    }


def forward_launch(
    plan: PlanBuilder, x: Attention[TensorSpec], schedule: Schedule, **results: Any
) -> Launch:
    shared = _shared_arguments(x, schedule, 1)
    tensors = {"q": x.q, "k": x.k, "v": x.v, "out": results["out"], "lse": results["lse"]}
    return blocksparse_attention_portable(
        schedule.items.shape[0] * STRIP // shared["OWN"],
        **shared,
        **(tensors | results),
        **{f"{name}_strides": tensor.strides[:3] for name, tensor in tensors.items()},
    )


def backward_launch(
    plan: PlanBuilder,
    x: Attention[TensorSpec],
    schedule: Schedule,
    d_out: TensorSpec,
    **tensors: Any,
) -> Launch:
    first, second = tensors["first_gradient"], tensors["second_gradient"]
    own, streamed = ((x.k, x.v), (x.q, d_out)) if second else ((x.q, d_out), (x.k, x.v))
    shared = _shared_arguments(x, schedule, 2)
    return blocksparse_attention_backward_portable(
        schedule.items.shape[0] * STRIP // shared["OWN"],
        **shared,
        **tensors,
        own_pair=own,
        streamed_pair=streamed,
        own_strides=tuple(tensor.strides[:3] for tensor in own),
        streamed_strides=tuple(tensor.strides[:3] for tensor in streamed),
        statistics_strides=tensors["statistics"].strides[:3],
        first_strides=first.strides[:3],
        second_strides=(second or first).strides[:3],
        OWNS_KEYS=second is not None,
    )

"""The backward in Triton: for float32, for heads over 256, and for the cards that are not Hopper.

It has the two passes of csrc/common/attention/gradients.cuh. A tensor comes with its two leading
strides. A pair is Q and dO, or K and V.
"""

import triton
import triton.language as tl

from ...runtime.triton_kernel import triton_kernel
from ..portable_parts import (
    BAD,
    KEY_BEGIN,
    KEY_END,
    LOG2_E,
    TOKEN,
    TOKENS,
    dot,
    load_rows,
    place_of,
    store_rows,
    tanh,
)  # fmt: skip

_OWN_HEADS, _STREAMED_HEADS, _PER_KEY_HEAD = map(tl.constexpr, range(3))  # of `OwnHeads`


@triton.jit
def _rows(x, lines, head):  # type: ignore[no-untyped-def]
    return x[0] + lines.to(tl.int64) * x[1][0] + head.to(tl.int64) * x[1][1]


@triton.jit
def _products(  # type: ignore[no-untyped-def]
    own_tile, own_rows, is_live, streamed_tile, streamed_rows, exists, SIZE: tl.constexpr,
):  # fmt: skip
    """Of every own row with every streamed one. A head wider than the tiles is loaded anew."""
    BLOCK: tl.constexpr = own_tile.shape[1]
    if SIZE <= BLOCK:
        sums = dot(own_tile, tl.trans(streamed_tile))
    else:
        sums = tl.full((is_live.shape[0], exists.shape[0]), 0, tl.float32)
        for first in tl.range(0, SIZE, BLOCK, num_stages=1):
            own = load_rows(own_rows + first, is_live, SIZE - first, BLOCK)
            streamed = load_rows(streamed_rows + first, exists, SIZE - first, BLOCK)
            sums = dot(own, tl.trans(streamed), sums)
    return sums


@triton.jit
def _load_slice(rows, wanted, column, SIZE: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    """A head that fits in one tile is loaded whole, whatever the column."""
    if SIZE <= BLOCK:
        tile = load_rows(rows, wanted, SIZE, BLOCK)
    else:
        tile = load_rows(rows + column, wanted, SIZE - column, BLOCK)
    return tile


@triton.jit
def _sum_over_steps(  # type: ignore[no-untyped-def]
    first_step, end_step, work, head, column, own_pair, streamed_pair, statistics, heads, reach,
    scale, softcap, D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr, OWN: tl.constexpr, STREAMED: tl.constexpr, OWNS_KEYS: tl.constexpr,
):  # fmt: skip
    """A step is one tile of one streamed head."""
    own, is_live = (
        tl.load(work + TOKEN) + tl.arange(0, OWN),
        tl.arange(0, OWN) < tl.load(work + TOKENS),
    )
    key_head = head // heads[_PER_KEY_HEAD]
    own_firsts = _rows(own_pair[0], own, key_head if OWNS_KEYS else head)
    own_seconds = _rows(own_pair[1], own, key_head if OWNS_KEYS else head)
    own_first = load_rows(own_firsts, is_live, D, BLOCK_D)
    own_second = load_rows(own_seconds, is_live, DV, BLOCK_DV)
    begin, end = tl.load(work + KEY_BEGIN), tl.load(work + KEY_END)

    first_sum = tl.full((OWN, BLOCK_D), 0, tl.float32)
    second_sum = tl.full((OWN, BLOCK_DV), 0, tl.float32)
    for step in range(first_step, end_step):
        lines = begin + step // heads[_STREAMED_HEADS] * STREAMED + tl.arange(0, STREAMED)
        exists = lines < end
        if OWNS_KEYS:
            other_head = head * heads[_STREAMED_HEADS] + step % heads[_STREAMED_HEADS]
            of_queries, has_query = _rows(statistics, lines, other_head)[None, :], exists[None, :]
            distances = lines[None, :] - own[:, None]
        else:
            other_head = key_head
            of_queries, has_query = _rows(statistics, own, head)[:, None], is_live[:, None]
            distances = own[:, None] - lines[None, :]
        firsts = _rows(streamed_pair[0], lines, other_head)
        seconds = _rows(streamed_pair[1], lines, other_head)
        streamed_first = _load_slice(firsts, exists, column, D, BLOCK_D)
        streamed_second = _load_slice(seconds, exists, column, DV, BLOCK_DV)

        scores = _products(own_first, own_firsts, is_live, streamed_first, firsts, exists, D)
        slopes = _products(own_second, own_seconds, is_live, streamed_second, seconds, exists, DV)
        slopes -= tl.load(of_queries + 1, has_query, 0.0)
        if softcap is None:
            scores *= scale * LOG2_E
        else:
            capped = tanh(scores * (scale / softcap))
            scores, slopes = capped * (softcap * LOG2_E), slopes * (1 - capped * capped)
        is_seen = exists[None, :] & (distances >= reach[0]) & (distances <= reach[1])
        weights = tl.where(is_seen, tl.exp2(scores - tl.load(of_queries, has_query, 0.0)), 0.0)
        first_sum = dot(weights * slopes, streamed_first, first_sum)
        if OWNS_KEYS:
            second_sum = dot(weights, streamed_second, second_sum)
    return first_sum, second_sum


@triton_kernel(varying=["heads", "reach"], enable_fp_fusion=False, maxnreg=255)
def varlen_backward_portable(  # type: ignore[no-untyped-def]
    first_gradient, second_gradient, own_pair, streamed_pair, statistics, queue, works, heads,
    reach, scale, softcap, D: tl.constexpr, DV: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr, SLICES: tl.constexpr, OWN: tl.constexpr, STREAMED: tl.constexpr,
    STRETCH: tl.constexpr,
):  # fmt: skip
    """An item is one slice of the columns of one tile of one head. Bound by the softmax.

    A STRETCH of 0 says that no sum is long enough to need several.
    """
    OWNS_KEYS: tl.constexpr = second_gradient is not None
    tiles, items_per_tile = tl.load(queue), heads[_OWN_HEADS] * SLICES
    for item in range(tl.program_id(0), tiles * items_per_tile, tl.num_programs(0)):
        work, part = place_of(item, works, tiles, items_per_tile)
        head, column = part // SLICES, part % SLICES * max(BLOCK_D, BLOCK_DV)
        lines = tl.load(work + KEY_END) - tl.load(work + KEY_BEGIN)
        steps = tl.cdiv(lines, STREAMED) * heads[_STREAMED_HEADS]
        first_end = tl.minimum(steps, STRETCH // STREAMED) if STRETCH else steps
        first_sum, second_sum = _sum_over_steps(
            0, first_end, work, head, column, own_pair, streamed_pair, statistics, heads, reach,
            scale, softcap, D, DV, BLOCK_D, BLOCK_DV, OWN, STREAMED, OWNS_KEYS,
        )  # fmt: skip
        if STRETCH:
            for step in range(first_end, steps, STRETCH // STREAMED):
                first_more, second_more = _sum_over_steps(
                    step, tl.minimum(step + STRETCH // STREAMED, steps), work, head, column,
                    own_pair, streamed_pair, statistics, heads, reach, scale, softcap, D, DV,
                    BLOCK_D, BLOCK_DV, OWN, STREAMED, OWNS_KEYS,
                )  # fmt: skip
                first_sum, second_sum = first_sum + first_more, second_sum + second_more

        own = tl.load(work + TOKEN) + tl.arange(0, OWN)
        is_live = tl.arange(0, OWN) < tl.load(work + TOKENS)
        factor = tl.where(tl.load(work + BAD) != 0, float("nan"), 1.0)
        firsts = _rows(first_gradient, own, head) + column
        store_rows(firsts, first_sum * (factor * scale), is_live, D - column)
        if OWNS_KEYS:
            seconds = _rows(second_gradient, own, head) + column
            store_rows(seconds, second_sum * factor, is_live, DV - column)

"""The portable kernel that makes each chunk's weights and triangles."""

import triton
import triton.language as tl

from ....runtime.triton_kernel import triton_kernel
from ...inputs import NORM_EPS
from .chunk import (
    CARRY,
    CHUNK,
    CHUNK_TOKENS,
    INVERSE_HIGH,
    INVERSE_LOW,
    KEY_NORM,
    QUERY,
    QUERY_NORM,
    READ,
    READINGS,
    WRITE,
    chunk_at,
    dot,
    last_row,
    load_rows,
    load_scalars,
    of_tokens,
    pair_decays,
    record,
    store_triangle,
)

_EPS = tl.constexpr(NORM_EPS)
_DOUBLINGS = tl.constexpr(CHUNK_TOKENS.bit_length() - 1)


@triton.jit
def _invert(lower):  # type: ignore[no-untyped-def]
    """The inverse of I + `lower`, from that of its diagonal blocks, which double at each step."""
    t, s = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(t == s, 1.0, tl.where(t // 2 == s // 2, -lower, 0.0))
    for level in range(1, _DOUBLINGS):
        joining = tl.where((t ^ s) >> level == 1, lower, 0.0)
        inverse -= dot(dot(inverse, joining), inverse)
    return inverse


@triton_kernel(varying=["g", "beta", "weights", "heads", "group"], maxnreg=255)
def portable_delta_prepare(  # type: ignore[no-untyped-def]
    triangles, weights, q, k, g, beta, chunks, counts, scale, heads, group,
    K: tl.constexpr, BLOCK_K: tl.constexpr, NORMALIZE: tl.constexpr,
):  # fmt: skip
    """A program takes one value head of a chunk. Bound by the inverse's products."""
    t, s = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)
    jobs = tl.load(counts + 1).to(tl.int64) * heads
    for job in range(tl.program_id(0).to(tl.int64), jobs, tl.num_programs(0)):
        batch, begin, length, source, _, _ = record(chunks, job // heads)
        chunk, head = chunk_at(batch, begin, begin + length, source), job % heads
        keys, queries = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        key_squares, query_squares = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
        for first in range(0, K, BLOCK_K):
            columns = first + tl.arange(0, BLOCK_K)
            key = load_rows(k, chunk, head // group, columns, K)
            query = load_rows(q, chunk, head // group, columns, K)
            keys += dot(key, tl.trans(key))
            queries += dot(query, tl.trans(key))
            key_squares += tl.sum(key.to(tl.float32) * key.to(tl.float32), 1)
            query_squares += tl.sum(query.to(tl.float32) * query.to(tl.float32), 1)
        key_norms = tl.where(NORMALIZE, tl.rsqrt(key_squares + _EPS), 1.0)
        query_norms = tl.where(NORMALIZE, tl.rsqrt(query_squares + _EPS), 1.0)

        gates, rates = (
            load_scalars(g, chunk, head, 0),
            load_scalars(beta, chunk, head, 0) * key_norms,
        )
        decays, from_start = pair_decays(gates), tl.exp(tl.cumsum(gates, 0))
        of_pairs = decays * rates[None, :]
        overlaps = tl.where(s[None, :] < t, keys * of_pairs * key_norms[:, None], 0.0)
        inverse = _invert(overlaps)
        high = inverse.to(triangles[0].dtype.element_ty)
        store_triangle(triangles, chunk, head, INVERSE_HIGH, high)
        store_triangle(triangles, chunk, head, INVERSE_LOW, inverse - high.to(tl.float32))
        readings = queries * of_pairs * query_norms[:, None] * scale
        store_triangle(triangles, chunk, head, READINGS, readings)

        own = of_tokens(weights, chunk, head)
        tl.store(own + READ, from_start * key_norms, chunk[2])
        tl.store(own + QUERY, from_start * query_norms * scale, chunk[2])
        tl.store(own + WRITE, last_row(of_pairs), chunk[2])
        tl.store(own + CARRY, tl.where(s == 0, tl.exp(tl.sum(gates, 0)), 0.0), chunk[2])
        tl.store(own + KEY_NORM, key_norms, chunk[2])
        tl.store(own + QUERY_NORM, query_norms, chunk[2])

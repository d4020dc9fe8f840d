"""The portable kernel that carries states, or their gradients, through a sequence's chunks."""

import triton
import triton.language as tl

from ....runtime.triton_kernel import triton_kernel
from .chunk import (
    CARRY,
    CHUNK,
    INVERSE_HIGH,
    INVERSE_LOW,
    QUERY,
    READ,
    READINGS,
    WRITE,
    between_chunks,
    chunk_at,
    dot,
    load_rows,
    load_scalars,
    load_triangle,
    of_state,
    poison,
    record,
    store_rows,
)


@triton.jit
def _inverse(triangles, chunk, head):  # type: ignore[no-untyped-def]
    high = load_triangle(triangles, chunk, head, INVERSE_HIGH).to(tl.float32)
    return high + load_triangle(triangles, chunk, head, INVERSE_LOW).to(tl.float32)


@triton.jit
def _forward(  # type: ignore[no-untyped-def]
    state,
    values,
    q,
    k,
    triangles,
    weights,
    chunk,
    head,
    key_head,
    K: tl.constexpr,
    READS: tl.constexpr,
):
    """The chunk's readings if it `READS`, or else its misses, and what it adds to the state."""
    columns = tl.arange(0, state.shape[0])
    keys, rounded = load_rows(k, chunk, key_head, columns, K), state.to(values.dtype)
    first_misses = values - load_scalars(weights, chunk, head, READ)[:, None] * dot(keys, rounded)
    misses = dot(_inverse(triangles, chunk, head), first_misses)
    result = misses
    if READS:
        result = dot(load_rows(q, chunk, key_head, columns, K), rounded)
        result *= load_scalars(weights, chunk, head, QUERY)[:, None]
        result += dot(load_triangle(triangles, chunk, head, READINGS), misses.to(values.dtype))
    writes = misses * load_scalars(weights, chunk, head, WRITE)[:, None]
    return result, dot(tl.trans(keys), writes.to(values.dtype))


@triton.jit
def _backward(  # type: ignore[no-untyped-def]
    d_state, dy, q, k, triangles, weights, chunk, head, key_head, K: tl.constexpr
):
    """The gradient of the chunk's values, and what it adds to that of the state."""
    columns = tl.arange(0, d_state.shape[0])
    keys = load_rows(k, chunk, key_head, columns, K)
    d_misses = load_scalars(weights, chunk, head, WRITE)[:, None] * dot(keys, d_state.to(dy.dtype))
    d_misses += dot(tl.trans(load_triangle(triangles, chunk, head, READINGS)), dy)
    dv = dot(tl.trans(_inverse(triangles, chunk, head)), d_misses)
    by_keys = -dv * load_scalars(weights, chunk, head, READ)[:, None]
    added = dot(tl.trans(keys), by_keys.to(dy.dtype))
    by_queries = dy * load_scalars(weights, chunk, head, QUERY)[:, None]
    queries = load_rows(q, chunk, key_head, columns, K)
    return dv, added + dot(tl.trans(queries), by_queries.to(dy.dtype))


@triton_kernel(varying=["weights", "heads", "group"], maxnreg=255)
def portable_delta_sweep(  # type: ignore[no-untyped-def]
    out, between, target, source, values, q, k, triangles, weights, sequences, counts,
    heads, group, K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
    BACKWARD: tl.constexpr, READS: tl.constexpr,
):  # fmt: skip
    """A program keeps `BLOCK_V` columns of one state. Bound by the latency of its products.

    `values` is v, or dy when it goes `BACKWARD`. Each of the first four tensors may be None.
    """
    slabs: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    jobs = tl.load(counts).to(tl.int64) * heads * slabs
    for job in range(tl.program_id(0).to(tl.int64), jobs, tl.num_programs(0)):
        batch, begin, end, _, source_row, target_row = record(sequences, job // slabs // heads)
        head, rows = job // slabs % heads, tl.arange(0, BLOCK_K)
        columns = tl.cast(job % slabs, tl.int32) * BLOCK_V + tl.arange(0, BLOCK_V)
        inside = (rows < K)[:, None] & (columns < V)[None, :]
        state = tl.zeros((BLOCK_K, BLOCK_V), tl.float32) + poison(source_row)
        if source is not None:
            given = of_state(source, source_row, head, rows, columns)
            state += tl.load(given, inside & (source_row >= 0), 0.0).to(tl.float32)

        chunks = (end - begin + CHUNK - 1) // CHUNK
        for i in range(chunks):
            first = begin + (chunks - 1 - i if BACKWARD else i) * CHUNK
            chunk = chunk_at(batch, first, end, source_row)
            if between is not None:
                t = first + CHUNK if BACKWARD else first
                tl.store(
                    between_chunks(between, batch, t, head, rows, columns), state, inside & (i > 0)
                )
            own = load_rows(values, chunk, head, columns, V)
            if BACKWARD:
                result, added = _backward(
                    state, own, q, k, triangles, weights, chunk, head, head // group, K
                )
            else:
                result, added = _forward(
                    state, own, q, k, triangles, weights, chunk, head, head // group, K, READS
                )
            state = state * tl.sum(load_scalars(weights, chunk, head, CARRY), 0) + added
            if out is not None:
                store_rows(out, chunk, head, columns, V, result)

        if target is not None:
            tl.store(
                of_state(target, target_row, head, rows, columns), state, inside & (target_row >= 0)
            )

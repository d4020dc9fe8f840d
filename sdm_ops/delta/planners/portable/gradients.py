"""The portable kernel for each chunk's gradients of q, k, g and beta."""

import triton
import triton.language as tl

from ....runtime.triton_kernel import triton_kernel
from .chunk import (
    CARRY,
    CHUNK,
    KEY_NORM,
    QUERY,
    QUERY_NORM,
    READ,
    WRITE,
    between_chunks,
    chunk_at,
    dot,
    last_row,
    load_rows,
    load_scalars,
    of_state,
    of_tokens,
    pair_decays,
    poison,
    record,
    store_rows,
)


@triton.jit
def _load_state(trail, batch, t, source, is_outer, head, k, v, inside):  # type: ignore[no-untyped-def]
    """Part of the state just before token t. At an end of a sequence, that `is_outer`."""
    inside &= source >= 0
    state = tl.load(between_chunks(trail[1], batch, t, head, k, v), inside & (is_outer == 0), 0.0)
    if trail[2] is not None:
        given = tl.load(of_state(trail[2], source, head, k, v), inside & (is_outer != 0), 0.0)
        state = tl.where(is_outer != 0, given, state)
    return state


@triton_kernel(
    varying=["dg", "d_beta", "part_stride", "g", "beta", "weights", "key_heads", "group"],
    maxnreg=255,
)
def portable_delta_gradients(  # type: ignore[no-untyped-def]
    dq, dk, dg, d_beta, part_stride, q, k, g, beta, dy, forward, backward, weights, chunks, counts,
    scale, key_heads, group,
    K: tl.constexpr, V: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """A program takes a part of K for one key head of a chunk. Bound by memory bandwidth."""
    t, s = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    parts: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    jobs = tl.load(counts + 1).to(tl.int64) * key_heads * parts
    for job in range(tl.program_id(0).to(tl.int64), jobs, tl.num_programs(0)):
        batch, begin, length, source, is_first, is_last = record(chunks, job // parts // key_heads)
        chunk, key_head = chunk_at(batch, begin, begin + length, source), job // parts % key_heads
        columns = tl.cast(job % parts, tl.int32) * BLOCK_K + tl.arange(0, BLOCK_K)
        queries, keys = (
            load_rows(q, chunk, key_head, columns, K),
            load_rows(k, chunk, key_head, columns, K),
        )
        query_overlaps, key_overlaps = dot(queries, tl.trans(keys)), dot(keys, tl.trans(keys))
        by_key, by_token = (
            tl.zeros((CHUNK, BLOCK_K), tl.float32),
            tl.zeros((CHUNK, CHUNK), tl.float32),
        )
        d_queries, d_keys = by_key + poison(source), by_key + poison(source)

        for head in range(key_head * group, (key_head + 1) * group):
            # The sums over V, with the meanings of `Products` in csrc/delta/hopper/gradients.cu.
            queried, keyed, written = by_key, by_key, by_key
            query_pairs, key_pairs = by_token, by_token
            carried = tl.zeros((BLOCK_K,), tl.float32)
            for first in range(0, V, BLOCK_V):
                v = first + tl.arange(0, BLOCK_V)
                inside = (columns < K)[:, None] & (v < V)[None, :]
                state = _load_state(
                    forward, batch, begin, source, is_first, head, columns, v, inside
                )
                d_state = _load_state(
                    backward, batch, begin + CHUNK, source, is_last, head, columns, v, inside
                )
                misses = load_rows(forward[0], chunk, head, v, V)
                d_readings, dv = (
                    load_rows(dy, chunk, head, v, V),
                    load_rows(backward[0], chunk, head, v, V),
                )
                queried += dot(d_readings, tl.trans(state))
                keyed += dot(dv, tl.trans(state))
                written += dot(misses, tl.trans(d_state))
                query_pairs += dot(d_readings, tl.trans(misses))
                key_pairs += dot(dv, tl.trans(misses))
                carried += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)

            # What goes through the chunk's first and last states.
            rates, key_norms = (
                load_scalars(beta, chunk, head, 0),
                load_scalars(weights, chunk, head, KEY_NORM),
            )
            of_pairs = pair_decays(load_scalars(g, chunk, head, 0)) * key_norms[None, :]
            queried *= load_scalars(weights, chunk, head, QUERY)[:, None]
            keyed *= load_scalars(weights, chunk, head, READ)[:, None]
            d_queries += queried
            d_keys += written * load_scalars(weights, chunk, head, WRITE)[:, None] - keyed
            reads = tl.sum(queries * queried - keys * keyed, 1)
            writes = tl.sum(keys * written, 1) * last_row(of_pairs)

            # What goes from a token s to a token t within the chunk.
            query_pairs *= (
                of_pairs * load_scalars(weights, chunk, head, QUERY_NORM)[:, None] * scale
            )
            key_pairs = tl.where(s < t, -key_pairs * of_pairs * key_norms[:, None], 0.0)
            terms = query_pairs * query_overlaps + key_pairs * key_overlaps
            of_queries = (query_pairs * rates[None, :]).to(keys.dtype)
            of_keys = (key_pairs * rates[None, :]).to(keys.dtype)
            d_queries += dot(of_queries, keys)
            d_keys += dot(tl.trans(of_queries), queries)
            d_keys += dot(of_keys, keys) + dot(tl.trans(of_keys), keys)

            # A token's g scales whatever is written before it, and read from it on.
            passing = tl.where(s < t, terms * rates[None, :], 0.0)
            ending = reads + tl.sum(passing, 1) - tl.sum(passing, 0)
            d_gates = tl.sum(tl.where(s < t, (rates * writes)[None, :], ending[None, :]), 1)
            d_gates += tl.sum(carried, 0) * tl.sum(load_scalars(weights, chunk, head, CARRY), 0)
            part = job % parts * part_stride
            tl.store(of_tokens(dg, chunk, head) + part, d_gates + poison(source), chunk[2])
            d_rates = writes + tl.sum(terms, 0) + poison(source)
            tl.store(of_tokens(d_beta, chunk, head) + part, d_rates, chunk[2])

        store_rows(dq, chunk, key_head, columns, K, d_queries)
        store_rows(dk, chunk, key_head, columns, K, d_keys)

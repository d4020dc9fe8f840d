"""What the portable kernels share: a chunk's record, and how its tensors are read and written.

A tensor comes as a pair of its address and its strides. A chunk is a tuple of its batch, its
tokens, the mask of those that exist, and the mask of those that may be read.
"""

import triton
import triton.language as tl

from ..spans import RECORD_WORDS

CHUNK_TOKENS = 32
CHUNK = tl.constexpr(CHUNK_TOKENS)

# As in csrc/delta/span.cuh.
_WORDS, _INVALID = tl.constexpr(RECORD_WORDS), tl.constexpr(-2)

# A token's weights, with the meanings of csrc/delta/hopper/chunk.cuh.
READ, QUERY, WRITE, CARRY, KEY_NORM, QUERY_NORM = map(tl.constexpr, range(6))

# Where a token's row of each triangle starts, as there too.
INVERSE_HIGH, INVERSE_LOW, READINGS = (tl.constexpr(i * CHUNK_TOKENS) for i in range(3))


@triton.jit
def record(records, index):  # type: ignore[no-untyped-def]
    """The six fields of a Span or a Chunk."""
    at = records + index * _WORDS
    return (
        tl.load(at).to(tl.int64), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3),
        tl.load(at + 4), tl.load(at + 5),
    )  # fmt: skip


@triton.jit
def chunk_at(batch, begin, end, source):  # type: ignore[no-untyped-def]
    tokens = begin + tl.arange(0, CHUNK)
    return batch, tokens.to(tl.int64), tokens < end, (tokens < end) & (source >= 0)


@triton.jit
def poison(source):  # type: ignore[no-untyped-def]
    """NaN for an invalid sequence, and otherwise 0."""
    return tl.where(source == _INVALID, float("nan"), 0.0)


@triton.jit
def of_tokens(x, chunk, head):  # type: ignore[no-untyped-def]
    """The addresses of one head of a chunk's tokens, in a tensor `[B, T, H, ...]`."""
    return x[0] + chunk[0] * x[1][0] + chunk[1] * x[1][1] + tl.cast(head, tl.int64) * x[1][2]


@triton.jit
def load_scalars(x, chunk, head, offset):  # type: ignore[no-untyped-def]
    return tl.load(of_tokens(x, chunk, head) + offset, chunk[3], 0.0).to(tl.float32)


@triton.jit
def load_rows(x, chunk, head, columns, size):  # type: ignore[no-untyped-def]
    inside = chunk[3][:, None] & (columns < size)[None, :]
    return tl.load(of_tokens(x, chunk, head)[:, None] + columns[None, :], inside, 0.0)


@triton.jit
def store_rows(x, chunk, head, columns, size, rows):  # type: ignore[no-untyped-def]
    inside = chunk[2][:, None] & (columns < size)[None, :]
    tl.store(of_tokens(x, chunk, head)[:, None] + columns[None, :], rows, inside)


@triton.jit
def load_triangle(triangles, chunk, head, first):  # type: ignore[no-untyped-def]
    return load_rows(triangles, chunk, head, tl.arange(0, CHUNK) + first, first + CHUNK)


@triton.jit
def store_triangle(triangles, chunk, head, first, rows):  # type: ignore[no-untyped-def]
    store_rows(triangles, chunk, head, tl.arange(0, CHUNK) + first, first + CHUNK, rows)


@triton.jit
def of_state(x, row, head, k, v):  # type: ignore[no-untyped-def]
    """The addresses `[k, v]` of part of a state, in a tensor `[N, Hv, K, V]`."""
    start = x[0] + row.to(tl.int64) * x[1][0] + tl.cast(head, tl.int64) * x[1][1]
    return start + k[:, None].to(tl.int64) * x[1][2] + v[None, :].to(tl.int64) * x[1][3]


@triton.jit
def between_chunks(x, batch, t, head, k, v):  # type: ignore[no-untyped-def]
    """The same for the state just before token t, in a trail's `between`."""
    start = x[0] + batch * x[1][0] + tl.cast(t // CHUNK, tl.int64) * x[1][1] + head * x[1][2]
    return start + k[:, None] * x[1][3] + v[None, :] * x[1][4]


@triton.jit
def dot(a, b):  # type: ignore[no-untyped-def]
    """Operands in float32 keep nearly all their bits."""
    return tl.dot(a, b, input_precision="tf32x3")


@triton.jit
def pair_decays(g):  # type: ignore[no-untyped-def]
    """The decay from each token s to each t from s on. Each sums its own gates, so none cancels."""
    t, s = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return tl.where(s <= t, tl.exp(tl.cumsum(tl.where(s < t, g[:, None], 0.0), 0)), 0.0)


@triton.jit
def last_row(x):  # type: ignore[no-untyped-def]
    return tl.sum(tl.where(tl.arange(0, CHUNK)[:, None] == CHUNK - 1, x, 0.0), 0)

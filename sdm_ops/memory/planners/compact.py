"""Plans a compact pool's ops. A step first finds places, and then runs the dense pool's kernels."""

from typing import NamedTuple

import torch

from ...common.requests import Requests
from ...common.sequences import are_short, find_sequences
from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import cuda_kernel
from ...runtime.sizes import ceil_div
from ...runtime.spec import TensorSpec, dtype_or
from ..inputs import MAX_COPIED_ROWS, Tokens
from ..pools.layout import Layout, RowStatus
from .decode import plan_decode
from .slot_map import SlotMap, Sources
from .step import plan_chunked
from .tiles import padded_entries, vector_width

_THREADS = 256
_CLAIMS_PER_THREAD = 4
_RELEASES_PER_THREAD = 16
_MAX_HEADS_AT_ONCE = 16  # in a block that places a decode
_MOVED_BYTES = 2**15  # by one block at a time
_FILLING_BLOCKS_PER_SM = 8


class _Allocator(NamedTuple):
    """As in csrc/memory/compact/allocator.cuh."""

    places: TensorSpec
    free_places: TensorSpec
    free_count: TensorSpec
    used: TensorSpec
    status: TensorSpec
    P: int
    H: int
    S: int

    @classmethod
    def of(cls, pool: Layout[TensorSpec]) -> "_Allocator":
        return cls._make((*pool[1:], *pool.places.shape))


class _Entries(NamedTuple):
    """As in csrc/memory/compact/place_decodes.cu."""

    k_idx: TensorSpec
    q_idx: TensorSpec
    write_sources: TensorSpec
    read_sources: TensorSpec
    W: int
    R: int


def _heap_as_pool(pool: Layout[TensorSpec]) -> TensorSpec:
    """`[P, H, S, D]`, where a place takes the part of a slot."""
    D = pool.heap.shape[1]
    return pool.heap.as_strided((*pool.places.shape, D), (0, 0, D, 1))


def _rows_per_block(rows: TensorSpec) -> int:
    return max(1, min(_THREADS, _MOVED_BYTES // max(rows.shape[-1] * rows.itemsize, 1)))


def _common_vector(*tensors: TensorSpec) -> int:
    return min(vector_width(x, lanes=1) for x in tensors)


def _plan_decode(
    plan: PlanBuilder,
    y: TensorSpec | None,
    pool: Layout[TensorSpec],
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    requests: Requests[TensorSpec],
    refusal: RowStatus,
) -> None:
    offsets, commit, _, rows, _ = requests
    assert rows is not None
    (B, T, H, W), R = x.k.shape, x.q.shape[-1]
    sequences = offsets and find_sequences(plan, x.v, requests, pool.places.shape[0]).of_tokens
    of_writes, of_reads = (plan.empty(like.shape, torch.int32) for like in (x.k, x.q))
    writes, reads = padded_entries(x)
    threads = 32 * min(H, _MAX_HEADS_AT_ONCE)
    place = cuda_kernel(
        "memory/compact/place_decodes.cu",
        "place_decodes",
        threads=threads,
        pdl=True,
        WriteSlot=x.k_idx.dtype,
        ReadSlot=x.q_idx.dtype,
        Row=rows.dtype,
        Offset=dtype_or(offsets, rows.dtype),
        Count=dtype_or(commit, rows.dtype),
        WRITES=writes,
        READS=reads,
        THREADS=threads,
    )
    launch = place(
        rows.shape[0],
        pool=_Allocator.of(pool),
        x=_Entries(x.k_idx, x.q_idx, of_writes, of_reads, W, R),
        rows=rows,
        offsets=offsets,
        sequences=sequences,
        commit=commit,
        T=T,
        most_claims=B * T * H * W,
        refusal=refusal,
    )
    plan.launch(launch)
    sources = Sources(of_writes, of_reads, bank)
    plan_decode(plan, y, _heap_as_pool(pool), x, requests, sequences, sources)


def _place_writes(
    plan: PlanBuilder,
    pool: Layout[TensorSpec],
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    requests: Requests[TensorSpec],
    refusal: RowStatus,
) -> TensorSpec:
    """Gives a place to every slot that a prefill commits. Returns the rows that are served."""
    (B, T, H, W), (P, _, S), rows = x.k.shape, pool.places.shape, requests.rows
    assert rows is not None
    allocator, (N,) = _Allocator.of(pool), rows.shape
    sequences = find_sequences(plan, x.v, requests, P, drop_drafts=True)
    claims = plan.empty((min(B * T * H * W, min(N, P) * H * S),), torch.int64)
    counters = plan.zeros((1 + P,), torch.int64)
    counts = dict(claim_count=counters, wanted=counters[1:])
    served = plan.empty((N,), torch.int64)

    claim = cuda_kernel(
        "memory/compact/claim_slots.cu",
        "claim_slots",
        threads=_THREADS,
        WriteSlot=x.k_idx.dtype,
        THREADS=_THREADS,
        PER_THREAD=_CLAIMS_PER_THREAD,
    )
    blocks = B * T * ceil_div(H * W, _THREADS * _CLAIMS_PER_THREAD)
    writes = dict(sequences=sequences.of_tokens, k_idx=x.k_idx, T=T, W=W)
    plan.launch(claim(blocks, pool=allocator, **writes, claims=claims, **counts))

    admit = cuda_kernel("memory/compact/admit.cu", "admit", threads=512, Row=rows.dtype)
    outcome = dict(refusal=refusal, served_rows=served)
    plan.launch(admit(1, pool=allocator, rows=rows, requests=N, **counts, **outcome))

    fill = cuda_kernel(
        "memory/compact/fill_claims.cu",
        "fill_claims",
        threads=_THREADS,
        Bank=pool.heap.dtype,
        Initial=bank.dtype,
        VEC=_common_vector(pool.heap, bank),
    )
    batch = _rows_per_block(pool.heap)
    blocks = min(ceil_div(claims.shape[0], batch), _FILLING_BLOCKS_PER_SM * plan.card.sms)
    values = dict(heap=pool.heap, initial=bank, D=bank.shape[-1])
    plan.launch(fill(blocks, pool=allocator, **values, claims=claims, **counts, batch=batch))
    return served


def _like_heap(
    plan: PlanBuilder, heap: TensorSpec, bank: TensorSpec, read: list[TensorSpec]
) -> TensorSpec:
    """The bank as the sweeps can read it. Only the slots that `read` names need be right."""
    if bank.dtype == heap.dtype and bank.alignment() >= heap.alignment():
        return bank
    (H, S, D), converted = bank.shape, plan.empty(bank.shape, heap.dtype)
    if sum(slots.numel() for slots in read) >= H * S:
        return plan.copy(converted, bank)
    for slots in read:
        convert = cuda_kernel(
            "memory/compact/convert_initial.cu",
            "convert_initial",
            threads=_THREADS,
            Bank=heap.dtype,
            Initial=bank.dtype,
            Slot=slots.dtype,
            VEC=_common_vector(converted, bank),
        )
        (_, T, _, width), entries, batch = slots.shape, slots.numel(), _rows_per_block(heap)
        sizes = dict(T=T, H=H, width=width, S=S, D=D, entries=entries, batch=batch)
        blocks = ceil_div(entries, batch)
        plan.launch(convert(blocks, converted=converted, initial=bank, slots=slots, **sizes))
    return converted


def plan_step(
    plan: PlanBuilder,
    y: TensorSpec | None,
    pool: Layout[TensorSpec],
    bank: TensorSpec,
    x: Tokens[TensorSpec],
    requests: Requests[TensorSpec],
    refusal: RowStatus = RowStatus.NO_ROOM,
) -> None:
    """Without `y`, the tokens have no reads. A row whose writes do not fit gets `refusal`."""
    if 0 in x.v.shape:
        return
    bank = plan.unit_stride(bank)
    if are_short(x.v.shape[1], requests):
        _plan_decode(plan, y, pool, bank, x, requests, refusal)
        return
    served = requests._replace(rows=_place_writes(plan, pool, bank, x, requests, refusal))
    has_drafts = requests.commit is not None
    read = [] if y is None else [x.q_idx, x.k_idx] if has_drafts else [x.q_idx]
    banks = _heap_as_pool(pool)
    initial = _like_heap(plan, pool.heap, bank, read) if read else banks[0]
    plan_chunked(plan, y, banks, x, served, SlotMap(pool.places, initial))


def plan_reset(
    plan: PlanBuilder,
    pool: Layout[TensorSpec],
    rows: TensorSpec,
    status: RowStatus = RowStatus.READY,
) -> None:
    _, H, S = pool.places.shape
    release = cuda_kernel(
        "memory/compact/release_rows.cu",
        "release_rows",
        threads=_THREADS,
        Row=rows.dtype,
        THREADS=_THREADS,
        PER_THREAD=_RELEASES_PER_THREAD,
    )
    blocks = rows.shape[0] * ceil_div(H * S, _THREADS * _RELEASES_PER_THREAD)
    plan.launch(release(blocks, pool=_Allocator.of(pool), rows=rows, status=status))


def plan_copy(
    plan: PlanBuilder, pool: Layout[TensorSpec], sources: TensorSpec, targets: TensorSpec
) -> None:
    (P, H, S), (pairs,), allocator = pool.places.shape, sources.shape, _Allocator.of(pool)
    if not pairs:
        return
    forks = plan.empty((pairs, 5), torch.int32)  # as in csrc/memory/compact/fork.cuh
    released, growth, writers, readers = (
        plan.empty((size,), torch.int32) for size in (pairs, pairs, P, P)
    )
    decide = cuda_kernel(
        "memory/compact/decide_forks.cu",
        "decide_forks",
        threads=_THREADS,
        Source=sources.dtype,
        Target=targets.dtype,
    )
    given = dict(sources=sources, targets=targets, pairs=pairs)
    scratch = dict(writers=writers, readers=readers, growth=growth)
    plan.launch(decide(1, pool=allocator, **given, forks=forks, released=released, **scratch))
    plan_reset(plan, pool, released)

    fork = cuda_kernel(
        "memory/compact/fork_rows.cu",
        "fork_rows",
        threads=_THREADS,
        Bank=pool.heap.dtype,
        VEC=_common_vector(pool.heap),
        CAPACITY=MAX_COPIED_ROWS,
    )
    # Most slots of a trained model are unwritten, so a block takes more than it would move at once.
    slots_per_block = min(MAX_COPIED_ROWS // pairs, 8 * _rows_per_block(pool.heap))
    launch = fork(
        ceil_div(H * S, slots_per_block),
        pool=allocator,
        heap=pool.heap,
        D=pool.heap.shape[1],
        forks=forks,
        pairs=pairs,
        slots_per_block=slots_per_block,
    )
    plan.launch(launch)

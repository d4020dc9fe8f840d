"""Plans the delta rule token by token, for requests of a few tokens."""

import torch

from ...common.requests import Requests
from ...runtime.builder import PlanBuilder
from ...runtime.cuda_kernel import cuda_kernel
from ...runtime.sizes import ceil_div
from ...runtime.spec import TensorSpec, dtype_or
from ..inputs import Tokens
from .slot_map import Sources
from .tiles import input_types, padded_entries, vector_width


def plan_decode(
    plan: PlanBuilder,
    y: TensorSpec | None,
    pool: TensorSpec,
    x: Tokens[TensorSpec],
    requests: Requests[TensorSpec],
    sequences: TensorSpec | None,
    sources: Sources,
) -> None:
    """`sequences` is `Sequences.of_tokens`, if the batch is ragged."""
    P, H, S, D = pool.shape
    B, T = x.v.shape[:2]
    offsets, commit, pad_row, rows, _ = requests
    assert rows is not None
    lanes = 8 if T == 1 else 16  # for a row: one token needs more blocks to fill the card
    initial = sources.initial or pool
    vec = min(vector_width(pool, lanes), vector_width(initial, lanes))
    writes, reads = padded_entries(x)
    decode = cuda_kernel(
        "memory/decode.cu",
        "memory_decode",
        threads=256,
        pdl=True,
        WRITES=writes,
        READS=reads,
        **input_types(x),
        Value=x.v.dtype,
        Bank=pool.dtype,
        Row=rows.dtype,
        Count=dtype_or(commit, rows.dtype),
        VEC=vec,
        LANES=lanes,
        RAGGED=offsets is not None,
        ONE_TOKEN=T == 1,
        DRAFTS=commit is not None,
        COMPACT=sources.initial is not None,
        Initial=initial.dtype,
    )
    launch = decode(
        (B if offsets is None else T) * H * ceil_div(D, lanes * vec),
        pool=pool,
        rows=rows,
        sequences=sequences,
        k_idx=x.k_idx,
        k=x.k,
        v=x.v,
        beta=x.beta,
        g=x.g_per_write(),
        q_idx=x.q_idx,
        q=x.q,
        y=y,
        T=T,
        H=H,
        S=S,
        D=D,
        W=x.k.shape[-1],
        R=x.q.shape[-1],
        pool_rows=P,
        pad_row=pad_row,
        commit=commit,
        draft_deltas=y and commit and plan.empty(y.shape, torch.float32),
        sources=sources,
    )
    plan.launch(launch)

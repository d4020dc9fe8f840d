"""Plans the writing of new keys and values into the paged cache."""

from typing import NamedTuple

from ..runtime.builder import PlanBuilder
from ..runtime.cuda_kernel import cuda_kernel
from ..runtime.spec import TensorSpec
from .inputs import Append, Rotary, is_latent

_ELEMENTS_PER_THREAD = 8


class AppendShape(NamedTuple):
    """As in csrc/attention/append.cu."""

    heads: int
    key_size: int
    value_size: int
    query_heads: int
    rotary_half: int
    page_size: int


def plan_append(
    plan: PlanBuilder,
    k_cache: TensorSpec,
    v_cache: TensorSpec,
    x: Append[TensorSpec],
    rotary: Rotary[TensorSpec] | None = None,
    rotated_q: TensorSpec | None = None,
) -> None:
    tokens, heads, D = x.k.shape
    pages, page_size, _, Dv = v_cache.shape
    value_size = 0 if is_latent(k_cache, v_cache) else Dv
    query_heads, half = (rotary.q.shape[1], rotary.cos.shape[1]) if rotary else (0, 0)
    q, cos, sin = map(plan.aligned_rows, rotary) if rotary else (None, None, None)
    append = cuda_kernel(
        "attention/append.cu",
        "append_kv",
        threads=256,
        pdl=True,
        Value=x.k.dtype,
        Cache=k_cache.dtype,
        Slot=x.slots.dtype,
        ROTARY=rotary is not None,
    )
    launch = append.over_threads(
        tokens * (heads * (D + value_size) + query_heads * D) // _ELEMENTS_PER_THREAD,
        k_cache=k_cache,
        v_cache=v_cache,
        k=plan.aligned_rows(x.k),
        v=plan.aligned_rows(x.v),
        slots=x.slots,
        k_scale=x.k_scale and x.k_scale.expand(tokens, heads),
        v_scale=x.v_scale and x.v_scale.expand(tokens, heads),
        q=q,
        rotated_q=rotated_q,
        cos=cos,
        sin=sin,
        shape=AppendShape(heads, D, value_size, query_heads, half, page_size),
        tokens=tokens,
        capacity=pages * page_size,
    )
    plan.launch(launch)


def plan_append_joined(plan: PlanBuilder, kv_cache: TensorSpec, x: Append[TensorSpec]) -> None:
    plan_append(plan, kv_cache[:, :, 0], kv_cache[:, :, 1], x)

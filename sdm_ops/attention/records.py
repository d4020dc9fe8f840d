"""What the planners of decoding and of prefill both tell their kernels."""

from typing import NamedTuple

import torch

from ..runtime.cuda_kernel import Setting
from ..runtime.sizes import ceil_div
from ..runtime.spec import TensorSpec, dtype_or
from .inputs import MAX_COUNT, Attention


class Batch(NamedTuple):
    """As in csrc/attention/requests.cuh."""

    requests: int
    tokens: int
    max_queries: int
    tile_tokens: int
    workers: int
    page_size: int
    table_size: int
    causal: int
    window: int

    def most_keys(self) -> int:
        """That the page table has room for in one request."""
        return min(self.table_size * self.page_size, MAX_COUNT)

    def fixed_page_size(self) -> int:
        """Only a power of two is compiled in, since a contiguous cache is a page of any length."""
        return self.page_size if self.page_size.bit_count() == 1 else 0


class Heads(NamedTuple):
    """As in csrc/attention/heads.cuh."""

    kv: int
    group: int
    per_block: int
    key_size: int
    value_size: int

    def blocks(self) -> int:
        """How many query tiles it takes to cover all the heads of a token."""
        return self.kv * ceil_div(self.group, self.per_block)


def max_queries(x: Attention[TensorSpec]) -> int:
    return 1 if x.cu_seqlens_q is None else x.max_seqlen_q


def group_size(x: Attention[TensorSpec]) -> int:
    return x.q.shape[1] // x.k_cache.shape[2]


def heads_of(x: Attention[TensorSpec], per_block: int) -> Heads:
    return Heads(x.k_cache.shape[2], group_size(x), per_block, x.q.shape[2], x.v_cache.shape[3])


def batch_of(x: Attention[TensorSpec], tile_tokens: int, workers: int) -> Batch:
    return Batch(
        requests=x.seq_lens.shape[0],
        tokens=x.q.shape[0],
        max_queries=max_queries(x),
        tile_tokens=tile_tokens,
        workers=workers,
        page_size=x.k_cache.shape[1],
        table_size=x.page_table.shape[-1],
        causal=x.causal,
        window=x.window_left if x.window_left < MAX_COUNT else -1,  # past every length is none
    )


def table_by_request(x: Attention[TensorSpec]) -> TensorSpec:
    """A flat page table is every request's row."""
    table = x.page_table
    return table if x.page_indptr is None else table.expand(x.seq_lens.shape[0], *table.shape)


def request_types(x: Attention[TensorSpec]) -> dict[str, Setting]:
    """The fields of a Config that requests.cuh reads."""
    return {
        "Length": x.seq_lens.dtype,
        "PageOffset": dtype_or(x.page_indptr, torch.int32),
        "QueryOffset": dtype_or(x.cu_seqlens_q, torch.int32),
    }


def operand_types(x: Attention[TensorSpec]) -> dict[str, Setting]:
    return {
        "Query": x.q.dtype,
        "Cache": x.k_cache.dtype,
        "Page": x.page_table.dtype,
        "Sink": dtype_or(x.sinks, torch.float32),
    }


def request_arguments(x: Attention[TensorSpec]) -> dict[str, TensorSpec | None]:
    return {"lengths": x.seq_lens, "page_offsets": x.page_indptr, "query_offsets": x.cu_seqlens_q}


def scales_by_head(x: Attention[TensorSpec]) -> dict[str, TensorSpec | None]:
    shape = x.seq_lens.shape[0], x.k_cache.shape[2]
    return {
        "k_scale": x.k_scale and x.k_scale.expand(*shape),
        "v_scale": x.v_scale and x.v_scale.expand(*shape),
    }

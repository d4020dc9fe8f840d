"""A memory layer's state inside vLLM: its journal in vLLM's pages, and its banks in a pool.

vLLM shares and frees the journal's pages as it does keys. A request that joins with tokens already
computed, after a prefix hit or a pre-emption, gets its bank back from them.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.torch_utils import direct_register_custom_op
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec

from ...hybrid.batch import Batch
from ...hybrid.kinds.memory import Memory, for_pool
from ...memory.inputs import Tokens
from ...memory.ops import memory_step
from .attention import PagedBackend, PassThroughBuilder
from .limits import MEMORY_OP


class Restore(NamedTuple):
    """Some requests of this step whose banks are to be rebuilt."""

    requests: Tensor  # their places in the batch
    lengths: Tensor  # the tokens that are computed already
    total: int


@dataclasses.dataclass
class Step:
    """What all memory layers are told of the present step."""

    rows: Tensor  # [max_num_seqs], in the batch's order, then -1. Graphs read it where it lies.
    restores: list[Restore] = dataclasses.field(default_factory=list)
    commits: bool = True  # whether the new tokens reach the banks


class _JournalBuilder(PassThroughBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE


class _JournalBackend(PagedBackend):
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_builder_cls() -> type[PassThroughBuilder]:
        return _JournalBuilder


class JournalledBanks(nn.Module, AttentionLayerBase):
    memory: Memory
    kv_cache: Tensor  # [pages, 1, page_size, width], which vLLM binds

    def __init__(self, config: Any, memory: Memory, step: Step, name: str) -> None:
        super().__init__()
        self.step, self.name = step, name
        self.__dict__["memory"] = memory  # and no child, so that its weights have one name
        self.pool = memory.new_pool(len(step.rows), memory.pool_dtype)
        self.kv_cache = torch.tensor([])
        config.compilation_config.static_forward_context[name] = self

    def get_attn_backend(self) -> type[PagedBackend]:
        return _JournalBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        spec = AttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            head_size=self.memory.journal_bytes // vllm_config.model_config.dtype.itemsize,
            head_size_v=0,
            dtype=vllm_config.model_config.dtype,
        )
        return FullAttentionManager.layer_config(spec)

    def advance(self, layer: Memory, tokens: Tokens[Tensor], batch: Batch) -> Tensor:
        y = torch.empty_like(tokens.v, memory_format=torch.contiguous_format)
        getattr(torch.ops.vllm, MEMORY_OP)(y, *tokens, self.name)
        return y

    def run_step(self, tokens: Tokens[Tensor], batch: Any) -> Tensor:
        """It appends before it restores, since a prefix may be one that this very step computes."""
        journal, rows = self.kv_cache[:, 0], self.step.rows[: batch.num_reqs]
        self.memory.append_journal(journal, batch.slot_mapping[: tokens.v.shape[1]], tokens)
        for requests, lengths, total in self.step.restores:
            if not total:  # which spares the host the checks of a restore
                self.memory.reset_rows(self.pool, rows[requests])
                continue
            table = batch.block_table_tensor[requests]
            self.memory.restore_rows(self.pool, rows[requests], journal, table, lengths, total)
        commit = None if self.step.commits else torch.zeros_like(rows)
        offsets, longest = batch.query_start_loc, batch.max_query_len
        tokens = for_pool(tokens, self.pool)
        return memory_step(self.pool, rows, *tokens, offsets, commit, max_seqlen=longest)


@eager_break_during_capture
def _memory(
    y: Tensor,
    k_idx: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor,
    q_idx: Tensor,
    q: Tensor,
    name: str,
) -> None:
    """Opaque to torch.compile, as vLLM's attention is. Tokens past the batch's are padding."""
    context = get_forward_context()
    if context.attn_metadata is None:  # vLLM is measuring its use of memory
        y.zero_()
        return
    batch = context.attn_metadata[name]
    live = slice(None), slice(batch.num_actual_tokens)
    tokens: Tokens[Tensor] = Tokens._make(x[live] for x in (k_idx, k, v, beta, g, q_idx, q))
    y[live] = context.no_compile_layers[name].run_step(tokens, batch)


direct_register_custom_op(MEMORY_OP, _memory, ["y"], fake_impl=lambda *_: None)

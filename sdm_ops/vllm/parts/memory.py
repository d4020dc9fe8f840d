"""The memory layers' state inside vLLM: one compact pool, in which each layer has its own rows."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op

from ...hybrid.batch import Batch
from ...hybrid.kinds.memory import Memory, for_pool
from ...memory.inputs import MAX_COPIED_ROWS, Tokens, Writes
from ...memory.pools.compact import CompactPool
from ..ledger import Change, PoolSize
from .limits import MEMORY_OP
from .pieces import Piece, Prompt, cut_prompts, to_device


class SharedBanks:
    """What all the memory layers share: the heap, and the description of the present step."""

    pool: CompactPool

    def __init__(self, config: Any) -> None:
        self.layers: list[LayerBanks] = []
        self.decodes: Piece | None = None  # the requests with a token or a few drafts, which lead
        self.prompts: list[Piece] = []
        drafts, requests = config.num_speculative_tokens, config.scheduler_config.max_num_seqs
        # With drafts, a decode only reads. What was accepted is written after the sampling.
        self.draft_slots = torch.arange(requests * (1 + drafts)) if drafts else None
        self.no_commits = torch.zeros(requests, dtype=torch.int32)

    def allocate(self, size: PoolSize, device: torch.device) -> None:
        memory = self.layers[0].memory
        shape = len(self.layers) * size.rows, *memory._bank().shape
        self.pool = CompactPool.empty(shape, size.capacity, memory.dtype_of_pools, device)
        for number, layer in enumerate(self.layers):
            layer.pool = self.pool.some_rows(number * size.rows, size.rows)

    def _in_every_layer(self, rows: list[int]) -> list[int]:
        firsts = range(0, len(self.pool), len(self.layers[0].pool))
        return [first + row for first in firsts for row in rows]

    def apply(self, changes: list[Change]) -> None:
        memory, device = self.layers[0].memory, self.pool.device
        for is_reset, run in itertools.groupby(changes, lambda change: change.source is None):
            sources, rows = zip(*run, strict=True)
            if is_reset:
                memory.reset_rows(self.pool, *to_device([self._in_every_layer([*rows])], device))
                continue
            lists = [self._in_every_layer([*x]) for x in (sources, rows)]
            parts = (x.split(MAX_COPIED_ROWS) for x in to_device(lists, device))
            for pairs in zip(*parts, strict=True):
                memory.copy_rows(self.pool, *pairs)

    def used(self) -> Tensor:
        """`[rows]`, over all the layers."""
        return self.pool.used.view(len(self.layers), -1).sum(0)


class LayerBanks(nn.Module):
    memory: Memory
    pool: CompactPool

    def __init__(self, config: Any, memory: Memory, shared: SharedBanks, name: str) -> None:
        super().__init__()
        self.shared, self.name = shared, name
        self.__dict__["memory"] = memory  # and no child, so that its weights have one name
        if shared.draft_slots is not None:
            self.journal = memory.new_journal(1, len(shared.draft_slots))
            fields = memory._journal_record().fields
            self.drafts = [field.of_tensor(self.journal) for field in fields]
        shared.layers.append(self)
        config.compilation_config.static_forward_context[name] = self

    def advance(self, layer: Memory, tokens: Tokens[Tensor], batch: Batch) -> Tensor:
        y = torch.empty_like(tokens.v, memory_format=torch.contiguous_format)
        getattr(torch.ops.vllm, MEMORY_OP)(y, *tokens, self.name)
        return y

    def _decode(self, y: Tensor, tokens: Tokens[Tensor], piece: Piece) -> None:
        rows, slots, commit = piece.rows, self.shared.draft_slots, None
        tokens = Tokens._make(x[:, piece.tokens] for x in tokens)
        if slots is not None:
            self.memory.append_journal(self.journal, slots[piece.tokens], tokens)
            commit = self.shared.no_commits[: len(rows)]
        if piece.max_seqlen == 1 and tokens.v.shape[1] == len(rows):  # so it is not ragged
            tokens = Tokens._make(x.transpose(0, 1) for x in tokens)
            found = self.memory.step_rows(self.pool, rows, tokens, None, commit).transpose(0, 1)
        else:
            ragged = piece.cu_seqlens, commit, piece.max_seqlen
            found = self.memory.step_rows(self.pool, rows, tokens, *ragged)
        y[:, piece.tokens] = found

    def accept(self, piece: Piece, commit: Tensor) -> None:
        """Writes the first `commit[i]` tokens of each request that the last forward decoded."""
        writes: Writes[Tensor] = Writes._make(x[:, piece.tokens] for x in self.drafts)
        tokens, ragged = for_pool(writes.as_tokens(), self.pool), (piece.cu_seqlens, commit)
        self.memory.write_rows(self.pool, piece.rows, tokens, *ragged, piece.max_seqlen)

    def _prefill(self, y: Tensor, tokens: Tokens[Tensor], piece: Piece) -> None:
        tokens = Tokens._make(x[:, piece.tokens] for x in tokens)
        ragged = piece.cu_seqlens, None, piece.max_seqlen
        y[:, piece.tokens] = self.memory.step_rows(self.pool, piece.rows, tokens, *ragged).to(
            y.dtype
        )
        if piece.copies is not None:
            self.memory.copy_rows(self.pool, *piece.copies)

    def run(self, y: Tensor, tokens: Tokens[Tensor], is_profiling: bool) -> None:
        tokens, decodes, prompts = (
            for_pool(tokens, self.pool),
            self.shared.decodes,
            self.shared.prompts,
        )
        if is_profiling:  # as padding, so that vLLM measures the working memory
            count = y.shape[1]
            decodes, prompts = None, cut_prompts([Prompt(-1, 0, count)], count, y.device)
        if decodes is not None:
            self._decode(y, tokens, decodes)
        for piece in prompts:
            self._prefill(y, tokens, piece)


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
    context, tokens = get_forward_context(), Tokens(k_idx, k, v, beta, g, q_idx, q)
    context.no_compile_layers[name].run(y, tokens, is_profiling=context.attn_metadata is None)


direct_register_custom_op(MEMORY_OP, _memory, ["y"], fake_impl=lambda *_: None)

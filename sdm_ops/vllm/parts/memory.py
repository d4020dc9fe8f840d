"""The memory layers' state inside vLLM: one compact pool, in which each layer has its own rows."""

from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import direct_register_custom_op

from ...hybrid.batch import Batch
from ...hybrid.kinds.memory import Memory, for_pool
from ...memory.inputs import MAX_COPIED_ROWS, Tokens, Writes
from ...memory.pools.compact import CompactPool
from ..ledger import PoolSize
from .limits import MEMORY_OP
from .pieces import Piece, to_device
from .rows import RecurrentLayer, SharedRows


class _SharedHeap:
    def __init__(self, layers: list[Any], size: PoolSize, device: torch.device) -> None:
        self.memory, self.rows = layers[0].mixer, size.rows
        shape = len(layers) * size.rows, *self.memory._bank().shape
        self.pool = CompactPool.empty(shape, size.capacity, self.memory.dtype_of_pools, device)
        self.nbytes = self.pool.nbytes
        for number, layer in enumerate(layers):
            layer.pool = self.pool.some_rows(number * size.rows, size.rows)

    def _in_every_layer(self, *lists: list[int]) -> list[Tensor]:
        firsts = range(0, len(self.pool), self.rows)
        spread = [[first + row for first in firsts for row in rows] for rows in lists]
        return to_device(spread, self.pool.device)

    def clear(self) -> None:
        self.pool.clear()

    def reset(self, rows: list[int]) -> None:
        self.memory.reset_rows(self.pool, *self._in_every_layer(rows))

    def copy(self, sources: list[int], targets: list[int]) -> None:
        parts = (x.split(MAX_COPIED_ROWS) for x in self._in_every_layer(sources, targets))
        for pairs in zip(*parts, strict=True):
            self.memory.copy_rows(self.pool, *pairs)

    def used(self) -> Tensor:
        return self.pool.used.view(-1, self.rows).sum(0)


class LayerBanks(RecurrentLayer):
    pool_class = _SharedHeap

    def __init__(self, config: Any, memory: Memory, shared: SharedRows, name: str) -> None:
        super().__init__(config, memory, shared, name)
        if shared.draft_tokens:
            self.journal = memory.new_journal(1, shared.draft_tokens)
            fields = memory._journal_record().fields
            self.drafts = [field.of_tensor(self.journal) for field in fields]

    def advance(self, layer: Memory, tokens: Tokens[Tensor], batch: Batch) -> Tensor:
        y = torch.empty_like(tokens.v, memory_format=torch.contiguous_format)
        getattr(torch.ops.vllm, MEMORY_OP)(y, *tokens, self.name)
        return y

    def hold(self, tokens: Tokens[Tensor], piece: Piece) -> None:
        self.mixer.append_journal(self.journal, self.shared.draft_slots[piece.tokens], tokens)

    def accept(self, piece: Piece, commit: Tensor) -> None:
        writes: Writes[Tensor] = Writes._make(x[:, piece.tokens] for x in self.drafts)
        tokens, ragged = for_pool(writes.as_tokens(), self.pool), (piece.cu_seqlens, commit)
        self.mixer.write_rows(self.pool, piece.rows, tokens, *ragged, piece.max_seqlen)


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
    """Opaque to torch.compile, as vLLM's attention is."""
    layer = get_forward_context().no_compile_layers[name]
    layer.run(y, for_pool(Tokens(k_idx, k, v, beta, g, q_idx, q), layer.pool))


direct_register_custom_op(MEMORY_OP, _memory, ["y"], fake_impl=lambda *_: None)

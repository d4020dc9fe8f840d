"""A sparse delta memory in place of attention."""

from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from ...attention.growing import writable
from ...common.fusing import fusable
from ...memory import inputs
from ...memory.inputs import Tokens
from ...memory.layer import SparseDeltaMemory
from ...memory.ops import memory_step, memory_write
from ..architecture import POOL_DTYPES, Architecture
from ..batch import Batch, Requests
from .kind import Room


class MemoryState(Protocol):
    """The banks of the running requests. vLLM keeps them in a class of its own."""

    def advance(self, layer: "Memory", tokens: Tokens[Tensor], batch: Batch) -> Tensor:
        """Runs `memory_step` on the tokens."""


@fusable
class Memory(SparseDeltaMemory):
    attribute: ClassVar[str] = "memory"
    pool_dtype: torch.dtype | None

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture.memory_config())

    @staticmethod
    def claims(architecture: Architecture, index: int) -> bool:
        return index in architecture.memory_layers

    def follow(self, architecture: Architecture, index: int) -> None:
        self.pool_dtype = POOL_DTYPES[name] if (name := architecture.pool_dtype) else None

    def new_state(self) -> "Banks":
        return Banks()

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        *arguments: Any,
        batch: Batch | None = None,
        state: MemoryState | None = None,
        norm: nn.RMSNorm | None = None,
        residual: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Without a batch, it takes the arguments of `SparseDeltaMemory.forward`."""
        if batch is None:
            return super().forward(x, *arguments, **options)
        if batch.documents is None:
            assert state is not None
            return self._serve(x, batch, state, norm, residual)
        if not isinstance(state, Banks):
            return super().forward(x, batch.documents.cu_seqlens)

        def store(tokens: Any) -> None:
            state.store(self, Tokens._make(x.detach() for x in tokens), batch)

        return super().forward(x, batch.documents.cu_seqlens, on_tokens=store)

    def _serve(
        self, x: Tensor, batch: Batch, state: MemoryState, norm: Any, residual: Any
    ) -> Tensor:
        shape = x.shape
        if batch.requests is not None and batch.requests.cu_seqlens is None:
            # Each token is a request, so it takes a row of the batch.
            x, residual = x.transpose(0, 1), None if residual is None else residual.transpose(0, 1)
        tokens, gate = self.project_in(x, norm=norm)
        y = state.advance(self, tokens, batch)
        return self.project_out(y, gate, residual=residual).view(shape)


def for_pool(tokens: Tokens[Tensor], pool: Tensor) -> Tokens[Tensor]:
    """The ops take no pool that is narrower than the values, so those are rounded to it first."""
    if pool.dtype in inputs.POOL_DTYPES.get(tokens.v.dtype, ()):
        return tokens
    return tokens._replace(v=tokens.v.to(pool.dtype))


class Banks:
    """A pool with one bank for each request, `[rows, H, S, D]`."""

    def __init__(self) -> None:
        self.pool: Tensor | None = None

    def allocate(self, layer: Memory, room: Room) -> None:
        self.pool = layer.new_pool(room.rows, layer.pool_dtype)

    def reset_rows(self, layer: Memory, rows: list[int]) -> None:
        if self.pool is not None:
            layer.reset_rows(self.pool, rows)

    def select_rows(self, indices: Tensor) -> None:
        if self.pool is not None:
            self.pool = self.pool[indices.to(self.pool.device)]

    def _ready(self, layer: Memory, like: Tensor, batch: Batch) -> tuple[Tensor, Requests]:
        assert batch.requests is not None
        if self.pool is None:
            self.allocate(layer, Room(batch.requests.row_count, 0, 1, like))
        assert self.pool is not None
        if (pool := writable(self.pool)) is not self.pool:
            self.pool = pool
        return pool, batch.requests

    def store(self, layer: Memory, tokens: Tokens[Tensor], batch: Batch) -> None:
        """For the training path, which has read the memory already."""
        pool, requests = self._ready(layer, tokens.v, batch)
        k_idx, k, v, beta, g, *_ = (x.flatten(0, 1)[None] for x in for_pool(tokens, pool))
        offsets, longest = requests.cu_seqlens, requests.max_seqlen
        memory_write(pool, requests.rows, k_idx, k, v, beta, g, offsets, max_seqlen=longest)

    def advance(self, layer: Memory, tokens: Tokens[Tensor], batch: Batch) -> Tensor:
        pool, requests = self._ready(layer, tokens.v, batch)
        offsets, given = requests.cu_seqlens, for_pool(tokens, pool)
        y = memory_step(pool, requests.rows, *given, offsets, max_seqlen=requests.max_seqlen)
        return y if given is tokens else y.to(tokens.v.dtype)

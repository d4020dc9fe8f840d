"""A sparse delta memory in place of attention, or beside it."""

from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from ...attention.growing import writable
from ...common.fusing import fusable
from ...common.requests import Requests as OpRequests
from ...memory import inputs
from ...memory.inputs import Tokens
from ...memory.layer import SparseDeltaMemory
from ...memory.pools.compact import CompactPool
from ...memory.pools.growing import GrowingPool
from ...memory.pools.layout import Layout
from ..architecture import POOL_DTYPES, Architecture
from ..batch import Batch, Requests
from ..carry import Carry
from .kind import Room
from .recurrent import RecurrentState, by_request


class MemoryState(Protocol):
    """The banks of the running requests. vLLM keeps them in a class of its own."""

    def advance(self, layer: "Memory", tokens: Tokens[Tensor], batch: Batch) -> Tensor:
        """Runs `memory_step` on the tokens."""


@fusable
class Memory(SparseDeltaMemory):
    attribute: ClassVar[str] = "memory"
    takes_carry: ClassVar[bool] = True
    pool_dtype: torch.dtype | None

    def __init__(self, architecture: Architecture) -> None:
        super().__init__(architecture.memory_config())

    @staticmethod
    def claims(architecture: Architecture, index: int) -> bool:
        return index in architecture.memory_layers

    def follow(self, architecture: Architecture, index: int) -> None:
        self.pool_dtype = POOL_DTYPES[name] if (name := architecture.pool_dtype) else None

    @property
    def dtype_of_pools(self) -> torch.dtype:
        return self.pool_dtype or torch.promote_types(self._bank().dtype, torch.float32)

    def new_state(self) -> "Banks":
        return Banks()

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        *arguments: Any,
        batch: Batch | None = None,
        state: MemoryState | Carry | None = None,
        norm: nn.RMSNorm | None = None,
        residual: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Without a batch, it takes the arguments of `SparseDeltaMemory.forward`."""
        if batch is None:
            return super().forward(x, *arguments, **options)
        if isinstance(state, Carry):
            return self._go_on(x, state)
        if batch.documents is None:
            assert state is not None
            return self._serve(x, batch, state, norm, residual)
        if not isinstance(state, Banks):
            return super().forward(x, batch.documents.cu_seqlens)

        def store(tokens: Any) -> None:
            state.store(self, tokens, batch)

        return super().forward(x, batch.documents.cu_seqlens, on_tokens=store)

    def _go_on(self, x: Tensor, carry: Carry) -> Tensor:
        banks = None
        if carry.before:
            (earlier,) = carry.before
            banks = carry.continued(earlier, self._bank().to(earlier.dtype))
        y, banks = super().forward(x, bank=banks, return_bank=True)
        carry.keep(banks)
        return y

    def _serve(
        self, x: Tensor, batch: Batch, state: MemoryState, norm: Any, residual: Any
    ) -> Tensor:
        tokens, gate = self.project_in(by_request(batch, x), norm=norm)
        y = state.advance(self, tokens, batch)
        return self.project_out(y, gate, residual=by_request(batch, residual)).view(x.shape)


def for_pool(tokens: Tokens[Tensor], pool: CompactPool) -> Tokens[Tensor]:
    """The ops take no pool that is narrower than the values, so those are rounded to it first."""
    if pool.dtype in inputs.POOL_DTYPES.get(tokens.v.dtype, ()):
        return tokens
    return tokens._replace(v=tokens.v.to(pool.dtype))


class Banks(RecurrentState):
    """A compact pool with one row for each request, which grows as they write."""

    def __init__(self) -> None:
        self.growing: GrowingPool | None = None
        self.has_server = False  # which makes room itself, before each step

    @property
    def pool(self) -> CompactPool:
        assert self.growing is not None
        return self.growing.pool

    def _create(self, layer: Memory, rows: int) -> GrowingPool:
        return GrowingPool(layer._bank(), rows, layer.dtype_of_pools, layer.config.num_writes)

    def allocate(self, layer: Memory, room: Room) -> None:
        self.growing, self.has_server = self._create(layer, room.rows), True

    def make_room(self, counts: list[int]) -> bool:
        assert self.growing is not None
        (_, H, S, _), per_token = self.pool.shape, self.growing.slots_per_token
        return self.growing.make_room(sum(min(count * per_token, H * S) for count in counts))

    def reset_rows(self, layer: Memory, rows: list[int]) -> None:
        if self.growing is not None:
            layer.reset_rows(self.pool, rows)

    def select_rows(self, indices: Tensor) -> None:
        if self.growing is not None:
            self.growing.select_rows(indices)
        super().select_rows(indices)

    def _ready(self, layer: Memory, requests: Requests) -> None:
        if self.growing is None:
            self.growing = self._create(layer, requests.row_count)
        if not self.has_server:
            self.pool.tensors = Layout._make(map(writable, self.pool.tensors))

    def _make_room(self, tokens: Tokens[Tensor], rows: Tensor, offsets: Tensor | None) -> None:
        if self.growing is not None and not self.has_server:
            self.growing.make_room_for(tokens, OpRequests(offsets, rows=rows))

    def _write(
        self, layer: Memory, tokens: Tokens[Tensor], rows: Tensor, offsets: Any, longest: int
    ) -> None:
        tokens = for_pool(tokens, self.pool)
        self._make_room(tokens, rows, offsets)
        layer.write_rows(self.pool, rows, tokens, offsets, max_seqlen=longest)

    def _step(
        self, layer: Memory, tokens: Tokens[Tensor], rows: Tensor, offsets: Any, longest: int,
        writes: bool,
    ) -> Tensor:  # fmt: skip
        given = for_pool(tokens, self.pool)
        if writes:
            self._make_room(given, rows, offsets)
        y = layer.step_rows(self.pool, rows, given, offsets, None if writes else 0 * rows, longest)
        return y if given is tokens else y.to(tokens.v.dtype)

"""A gated delta net in place of attention: the kind that configs call "linear_attention"."""

from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from ...attention.growing import writable
from ...common.fusing import fusable
from ...delta.layer import GatedDeltaNet, Projected
from ...delta.state import DeltaState
from ..architecture import Architecture
from ..batch import Batch, Requests
from ..carry import Carry
from ..linear import apply_linear
from .kind import Room
from .recurrent import RecurrentState, by_request


class LinearAttentionState(Protocol):
    """The states of the running requests. vLLM keeps them in a class of its own."""

    def advance(self, layer: "LinearAttention", tokens: Projected, batch: Batch) -> Tensor:
        """Runs the convolution and the rule on the tokens."""


@fusable
class LinearAttention(GatedDeltaNet):
    attribute: ClassVar[str] = "linear_attn"
    takes_carry: ClassVar[bool] = True

    def __init__(self, architecture: Architecture) -> None:
        sizes = architecture.delta_sizes()
        super().__init__(architecture.hidden_size, *sizes, architecture.rms_norm_eps)

    @staticmethod
    def claims(architecture: Architecture, index: int) -> bool:
        return index in architecture.linear_layers()

    def follow(self, architecture: Architecture, index: int) -> None:
        """It reads no field that may be edited later."""

    def new_state(self) -> "Matrices":
        return Matrices()

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        *arguments: Any,
        batch: Batch | None = None,
        state: Any = None,
        norm: nn.RMSNorm | None = None,
        residual: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Without a batch, it takes the arguments of `GatedDeltaNet.forward`."""
        if batch is None:
            options |= {} if state is None else {"state": state}
            return super().forward(x, *arguments, **options)
        if isinstance(state, Carry):
            earlier = [state.continued(part, 0) for part in state.before]
            y, after = super().forward(x, None, DeltaState(*earlier) if earlier else None, True)
            state.keep(*after)
            return y
        if batch.documents is None:
            return self._serve(x, batch, state, norm, residual)
        store = None if state is None else lambda tokens: state.store(self, tokens, batch)
        return super().forward(x, batch.documents.cu_seqlens, on_tokens=store)

    def _serve(
        self, x: Tensor, batch: Batch, state: LinearAttentionState, norm: Any, residual: Any
    ) -> Tensor:
        joined = by_request(batch, apply_linear(self.in_proj, x, norm=norm))
        tokens, gate = self.split_projection(joined, serving=True)
        y = self.norm(state.advance(self, tokens, batch), gate)
        return apply_linear(self.out_proj, by_request(batch, y).flatten(-2), residual=residual)


class Matrices(RecurrentState):
    """A pool with one row for each request."""

    def __init__(self) -> None:
        self.pool: DeltaState | None = None
        self.has_server = False

    def allocate(self, layer: LinearAttention, room: Room) -> None:
        self.pool, self.has_server = layer.new_pool(room.rows), True

    def make_room(self, counts: list[int]) -> bool:
        """A request's state does not grow."""
        return False

    def reset_rows(self, layer: LinearAttention, rows: list[int]) -> None:
        if self.pool is not None:
            layer.reset_rows(self.pool, rows)

    def select_rows(self, indices: Tensor) -> None:
        if self.pool is not None:
            self.pool = DeltaState._make(x[indices.to(x.device)] for x in self.pool)
        super().select_rows(indices)

    def _ready(self, layer: LinearAttention, requests: Requests) -> None:
        if self.pool is None:
            self.pool = layer.new_pool(requests.row_count)
        if not self.has_server:
            self.pool = DeltaState._make(map(writable, self.pool))

    def _step(
        self, layer: LinearAttention, tokens: Projected, rows: Tensor, offsets: Any, longest: int,
        writes: bool,
    ) -> Tensor:  # fmt: skip
        assert self.pool is not None
        return layer.step_rows(
            self.pool, rows, tokens, offsets, None if writes else 0 * rows, longest
        )

"""What a kind of layer provides. A kind is the part of a layer where tokens reach each other."""

from typing import Any, ClassVar, NamedTuple, Protocol

from torch import Tensor, nn

from ..architecture import Architecture
from ..batch import Batch


class Room(NamedTuple):
    """How much a state must hold."""

    rows: int  # for what it keeps of each request
    pages: int  # for what it keeps of each token
    page_size: int
    like: Tensor  # has the device and the dtype of the activations


class State(Protocol):
    """What one layer keeps of the past, for all requests. It is empty until it is allocated.

    A server allocates it ahead. Otherwise the layer does so in its first forward, because an
    offloaded or sharded weight can only be read there. It must be a plain class: wrappers such
    as FSDP pass a layer a copy of any tuple or dataclass.
    """

    takes_drafts: ClassVar[bool]  # whether it is right after a crop: see `Requests.drafts`

    def allocate(self, layer: Any, room: Room) -> None: ...

    def make_room(self, counts: list[int]) -> bool:
        """A server calls this before a step of these requests' new tokens, outside any graph.

        Returns whether a tensor has moved.
        """

    def reset_rows(self, layer: Any, rows: list[int]) -> None:
        """Readies these rows for new requests."""

    def select_rows(self, indices: Tensor) -> None:
        """Keeps these rows, in this order, as beam search asks."""


class Kind(Protocol):
    """An `nn.Module` whose class is marked `@fusable`."""

    attribute: ClassVar[str]  # its name within a layer, and so in checkpoints
    takes_carry: ClassVar[bool]  # whether its training path takes a `Carry` as its state

    def __init__(self, architecture: Architecture) -> None: ...

    @staticmethod
    def claims(architecture: Architecture, index: int) -> bool:
        """Whether the layer of this index is of this kind."""

    def follow(self, architecture: Architecture, index: int) -> None:
        """Takes up the fields that may be edited after the model is built."""

    def new_state(self) -> State: ...

    def forward(
        self,
        x: Tensor,
        *,
        batch: Batch,
        state: Any = None,
        norm: nn.RMSNorm | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        """`residual + f(norm(x))`, on `[B, T, hidden_size]`.

        `norm` and `residual` are given only while serving, so that they can share a kernel launch.
        """

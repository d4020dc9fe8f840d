"""What every layer is told about the tokens of one forward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attention.growing import Resize
from ..common.packing import Packing
from .architecture import Architecture
from .rope import Rotation

Window = int | None  # as `Architecture.window_of` gives it


class Documents(NamedTuple):
    """Whole sequences, each of which starts from nothing. They take the training path."""

    cu_seqlens: Tensor | None  # [N + 1], unless each row of the batch is one document


class Paging(NamedTuple):
    """Where the layers with one window keep what they store for each token."""

    page_table: Tensor  # [N, pages]
    slots: Tensor  # [T]: those of the new tokens, and -1 for padding
    resize: Resize | None = None  # from a cache that grows


class Drafts(NamedTuple):
    """Tokens that a cache may have to take back. A state that cannot undo a write holds them aside.

    It holds them as `[B, columns]`, in the order in which they came.
    """

    accepted: Packing | None  # of the first columns held. They are final, and the rest are dropped.
    new: Packing | None  # of this forward's tokens, unless they are final
    held: Packing | None  # of all that are held after it, the new ones last


class Requests(NamedTuple):
    """N requests that continue from the layers' states. Their T new tokens lie in one row."""

    rows: Tensor  # [N]: each request's row of the states, and -1 for padding
    seq_lens: Tensor  # [N], the new tokens included
    cu_seqlens: Tensor | None  # [N + 1], unless each request has one token
    max_seqlen: int  # the most new tokens of a request
    paging: dict[Window, Paging]
    row_count: int  # of the states
    drafts: Drafts = Drafts(None, None, None)


def _moved(x: Any, device: torch.device) -> Any:
    if hasattr(x, "to"):
        return x.to(device)
    if isinstance(x, dict):
        return {key: _moved(value, device) for key, value in x.items()}
    return type(x)(*(_moved(value, device) for value in x)) if isinstance(x, tuple) else x


class Batch:
    """A layer takes its training path if there are `documents`, and otherwise its serving path.

    With `requests` as well, the training path also leaves the tokens in the layer's state. vLLM
    gives neither, since its states know their requests themselves.

    This is no tuple or dataclass, since FSDP would cast the angles in one to 16 bits.
    """

    def __init__(
        self,
        architecture: Architecture,
        positions: Tensor,
        documents: Documents | None = None,
        requests: Requests | None = None,
    ) -> None:
        self.rotation = Rotation.at(positions, architecture.head_dim, architecture.rope_parameters)
        self.documents, self.requests = documents, requests

    @classmethod
    def of_rows(
        cls, architecture: Architecture, x: Tensor, requests: Requests | None = None
    ) -> "Batch":
        """Each row of `x [B, T, ...]` is one whole document."""
        positions = torch.arange(x.shape[1], device=x.device)
        return cls(architecture, positions[None], Documents(None), requests)

    def to(self, device: torch.device, **_: Any) -> "Batch":
        """accelerate calls this for each layer of a model that spans several devices."""
        moved = object.__new__(Batch)
        vars(moved).update(_moved(vars(self), device))
        return moved

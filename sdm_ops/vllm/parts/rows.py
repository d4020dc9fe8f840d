"""What the recurrent layers share inside vLLM. A request has the same row in them all."""

import abc
import itertools
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from vllm.forward_context import get_forward_context

from ...hybrid.kinds.recurrent import mapped
from ..ledger import Change, PoolSize
from .pieces import Piece, Prompt, cut_prompts, to_device


class KindPool(Protocol):
    """The states of all the layers of one kind. Making it gives each layer its part."""

    nbytes: int

    def __init__(self, layers: list[Any], size: PoolSize, device: torch.device) -> None: ...

    def clear(self) -> None: ...

    def reset(self, rows: list[int]) -> None: ...

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """No target is also a source."""

    def used(self) -> Tensor:
        """`[rows]`: the slots of the shared heap that each holds."""


class SharedRows:
    """The pools, and the description of the present step."""

    def __init__(self, config: Any) -> None:
        self.layers: list[RecurrentLayer] = []
        self.decodes: Piece | None = None  # the requests with a token or a few drafts, which lead
        self.prompts: list[Piece] = []
        self.max_requests = config.scheduler_config.max_num_seqs
        # With drafts, a decode only reads. What was accepted is written after the sampling.
        drafts = config.num_speculative_tokens
        self.draft_tokens = self.max_requests * (1 + drafts) if drafts else 0

    def allocate(self, size: PoolSize, device: torch.device) -> None:
        """Sleep discards all of this, so `clear` must be able to make it again."""
        self.size, self.device = size, device
        kinds = dict.fromkeys(layer.pool_class for layer in self.layers)
        self.pools = [
            kind([layer for layer in self.layers if layer.pool_class is kind], size, device)
            for kind in kinds
        ]
        # `decode_rows` are in the batch's order, and then -1. Full graphs read them where they lie.
        self.decode_rows, self.no_commits, self.draft_slots = (
            torch.empty(count, dtype=torch.int32, device=device)
            for count in (self.max_requests, self.max_requests, self.draft_tokens)
        )
        self._fill_lists()

    def _fill_lists(self) -> None:
        self.listed_rows: list[int] = []  # what `decode_rows` holds
        self.decode_rows.fill_(-1)
        self.no_commits.zero_()
        torch.arange(self.draft_tokens, out=self.draft_slots)

    def clear(self) -> None:
        self._fill_lists()
        for pool in self.pools:
            pool.clear()

    def list_decode_rows(self, rows: list[int]) -> None:
        if rows != self.listed_rows:
            padded = rows + [-1] * (len(self.listed_rows) - len(rows))
            self.decode_rows[: len(padded)] = to_device([padded], self.device)[0]
            self.listed_rows = rows

    def apply(self, changes: list[Change]) -> None:
        for is_reset, run in itertools.groupby(changes, lambda change: change.source is None):
            sources, rows = zip(*run, strict=True)
            for pool in self.pools:
                if is_reset:
                    pool.reset([*rows])
                else:
                    pool.copy([*sources], [*rows])

    def used(self) -> Tensor:
        """`[rows]`, over all the layers."""
        first, *others = (pool.used() for pool in self.pools)
        return sum(others, first)


class RecurrentLayer(nn.Module, abc.ABC):
    """One layer's state. Its tokens are the kind's named tuple of tensors `[1, T, ...]`."""

    pool_class: type[KindPool]
    mixer: Any
    pool: Any

    def __init__(self, config: Any, mixer: Any, shared: SharedRows, name: str) -> None:
        super().__init__()
        self.shared, self.name = shared, name
        self.__dict__["mixer"] = mixer  # and no child, so that its weights have one name
        shared.layers.append(self)
        config.compilation_config.static_forward_context[name] = self

    @abc.abstractmethod
    def hold(self, tokens: Any, piece: Piece) -> None:
        """Keeps the decodes' tokens for `accept`."""

    @abc.abstractmethod
    def accept(self, piece: Piece, commit: Tensor) -> None:
        """Writes the first `commit[i]` tokens of each request that the last forward decoded."""

    def _decode(self, y: Tensor, tokens: Any, piece: Piece) -> None:
        rows, commit = piece.rows, None
        tokens = mapped(lambda x: x[:, piece.tokens], tokens)
        if self.shared.draft_tokens:
            self.hold(tokens, piece)
            commit = self.shared.no_commits[: len(rows)]
        if piece.max_seqlen == 1 and tokens[0].shape[1] == len(rows):  # so it is not ragged
            tokens = mapped(lambda x: x.transpose(0, 1), tokens)
            found = self.mixer.step_rows(self.pool, rows, tokens, None, commit).transpose(0, 1)
        else:
            ragged = piece.cu_seqlens, commit, piece.max_seqlen
            found = self.mixer.step_rows(self.pool, rows, tokens, *ragged)
        y[:, piece.tokens] = found

    def _prefill(self, y: Tensor, tokens: Any, piece: Piece) -> None:
        tokens = mapped(lambda x: x[:, piece.tokens], tokens)
        found = self.mixer.step_rows(
            self.pool, piece.rows, tokens, piece.cu_seqlens, None, piece.max_seqlen
        )
        if isinstance(piece.tokens, slice):
            y[:, piece.tokens] = found
        else:  # The first piece left zeros there. Padding adds zeros, so it may repeat a token.
            y.index_add_(1, piece.tokens, found.to(y.dtype))
        if piece.copies is not None:
            self.mixer.copy_rows(self.pool, *piece.copies)

    def run(self, y: Tensor, tokens: Any) -> None:
        """Tokens past the batch's are padding."""
        decodes, prompts = self.shared.decodes, self.shared.prompts
        if get_forward_context().attn_metadata is None:
            # As padding, so that vLLM measures the working memory.
            count = y.shape[1]
            decodes, prompts = None, cut_prompts([Prompt(-1, 0, count)], count, y.device)
        if decodes is not None:
            self._decode(y, tokens, decodes)
        for piece in prompts:
            self._prefill(y, tokens, piece)

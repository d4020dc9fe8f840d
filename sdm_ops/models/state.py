"""`SDMHybridState`: what a model carries from one training step to the next."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from ..hybrid.carry import Carry
from ..hybrid.decoder import Decoder
from .documents import bad_input


class SDMHybridState:
    """Where each row's document stands after a forward with `return_state=True`.

    Give it to the next forward as `state`, and the rows go on from there. It is detached, so no
    gradient reaches an earlier step. A forward does not change the state that it is given.

    Attributes:
        lengths: `[B]`: the tokens of each row's document so far.

    Example:
        >>> config = SDMHybridConfig(vocab_size=9, hidden_size=128, num_hidden_layers=1)
        >>> state = SDMHybridModel(config)(torch.ones(2, 3).long(), return_state=True).state
        >>> state.restarted([0]).lengths.tolist()
        [0, 3]
    """

    def __init__(self, decoder: Decoder, x: Tensor) -> None:
        """The state before the first tokens, whose embeddings are `x`."""
        self.lengths = x.new_zeros(len(x), dtype=torch.int64)
        self._longest, self._architecture = 0, decoder.architecture
        self._tensors: list[tuple[Tensor, ...]] = [() for _ in decoder.mixers()]

    def restarted(self, rows: Sequence[int] | Tensor) -> "SDMHybridState":
        """A state in which these rows start new documents. `rows` is indices, or a boolean mask."""
        state = copy.copy(self)
        state.lengths = self.lengths.clone()
        state.lengths[rows if isinstance(rows, Tensor) else list(rows)] = 0
        state._longest = int(state.lengths.max())
        return state

    def _carries(self, decoder: Decoder, rows: int) -> list[Carry]:
        if self._architecture is not decoder.architecture and (
            self._architecture != decoder.architecture
        ):
            raise bad_input("state", "from a model with this config", "one from another")
        if len(self.lengths) != rows:
            raise bad_input("state", f"of {rows} rows", len(self.lengths))
        if lacking := [x.attribute for x in decoder.mixers() if not x.takes_carry]:
            raise bad_input("state", "only for kinds of layer that carry one", lacking[0])
        return [Carry(before, self.lengths, self._longest) for before in self._tensors]

    def _advanced(self, carries: list[Carry], tokens: int) -> "SDMHybridState":
        state = object.__new__(SDMHybridState)
        state.lengths, state._longest = self.lengths + tokens, self._longest + tokens
        state._architecture, state._tensors = self._architecture, [x.after for x in carries]
        return state

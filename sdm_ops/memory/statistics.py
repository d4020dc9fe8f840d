"""Statistics of how a layer uses its memory. docs/memory.md says which values are healthy."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .inputs import Tokens


class MemoryStatistics(NamedTuple):
    """Of one call's live tokens. Each is float32 `[H]`, on the layer's device, from 0 to 1."""

    slots_written: Tensor  # the share of the bank's slots
    slots_read: Tensor
    write_entropy: Tensor  # of the choice among all slots, over that of a uniform choice
    read_entropy: Tensor
    reads_of_written: Tensor  # the share of reads whose slot some token of the call writes
    beta: Tensor  # its mean
    decay: Tensor  # the mean of exp(g): the share of a slot that a write keeps


def _slot_counts(slots: Tensor, live: Tensor, S: int) -> Tensor:
    """`[H, S]`, from `slots [B, T, H, count]`. Integers add up the same in any order."""
    H = slots.shape[2]
    by_head = slots.transpose(0, 2).flatten(1).long()
    ones = live[..., None].expand_as(slots).transpose(0, 2).flatten(1).long()
    return ones.new_zeros(H, S).scatter_add(1, by_head, ones).float()


def _entropy(counts: Tensor) -> Tensor:
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    return -(shares * shares.clamp(min=1e-30).log()).sum(1) / math.log(max(counts.shape[1], 2))


@torch.no_grad()
def measure(x: Tokens[Tensor], live: Tensor | None, S: int) -> MemoryStatistics:
    """`live` is `[B, T, 1]`, or None if there is no padding."""
    live = torch.ones_like(x.beta, dtype=torch.bool) if live is None else live.expand_as(x.beta)
    writes, reads = _slot_counts(x.k_idx, live, S), _slot_counts(x.q_idx, live, S)

    def mean(per_token: Tensor) -> Tensor:
        return per_token.float().where(live, 0).sum((0, 1)) / live.sum((0, 1)).clamp(min=1)

    return MemoryStatistics(
        slots_written=(writes > 0).float().mean(1),
        slots_read=(reads > 0).float().mean(1),
        write_entropy=_entropy(writes),
        read_entropy=_entropy(reads),
        reads_of_written=(reads * (writes > 0)).sum(1) / reads.sum(1).clamp(min=1),
        beta=mean(x.beta),
        decay=mean(x.g.exp().mean(-1) if x.g.dim() == 4 else x.g.exp()),
    )

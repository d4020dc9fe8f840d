"""Runs a short prompt that has a step to itself as one CUDA graph.

In vLLM's piecewise graphs, the host launches every attention and recurrent layer, and for a short
prompt that takes longer than the GPU's work. A full graph needs pieces of one fixed form: the
prompt up to its snapshot, a copy, and a tail of at most one block. Any part may be empty.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from vllm.config.compilation import CUDAGraphMode

from .messages import Snapshot
from .pieces import Piece, Prompt, to_device


class LonePrompt:
    """Describes such a prompt in tensors that never move."""

    def __init__(self, tail_tokens: int, device: torch.device) -> None:
        """Without prefix caching there are no snapshots, and `tail_tokens` is 0."""
        self.tail_tokens = tail_tokens
        self.lists = to_device(self._lists(Prompt(-1, 0, 1)), device)

    def fits(self, tokens: int, snapshots: list[Snapshot]) -> bool:
        return len(snapshots) <= 1 and all(tokens - x.tokens <= self.tail_tokens for x in snapshots)

    def _lists(self, prompt: Prompt) -> list[list[int]]:
        (snapshot,) = prompt.snapshots or [Snapshot(prompt.end, -1)]
        tail = [min(snapshot.tokens + i, prompt.end - 1) for i in range(self.tail_tokens)]
        offsets = [0, snapshot.tokens], [0, prompt.end - snapshot.tokens]
        return [[prompt.row], [snapshot.row], tail, *offsets]

    def pieces(self, prompt: Prompt, padded_tokens: int) -> list[Piece]:
        present = to_device(self._lists(prompt), self.lists[0].device)
        for fixed, values in zip(self.lists, present, strict=True):
            fixed.copy_(values)
        rows, targets, tail, head_offsets, tail_offsets = self.lists
        head = Piece(slice(padded_tokens), rows, head_offsets, padded_tokens)
        if not self.tail_tokens:
            return [head]
        head = head._replace(copies=(rows, targets))
        return [head, Piece(tail, rows, tail_offsets, self.tail_tokens)]


def add_full_graphs(manager: Any, fits: Callable[[int], bool]) -> None:
    """Gives each piecewise graph of vLLM's a full twin, for one request whose tokens `fits`."""
    planned, usual_dispatch = manager._capture_descs, manager.dispatch
    twins = {
        piecewise: dataclasses.replace(piecewise, cg_mode=CUDAGraphMode.FULL, num_reqs=1)
        for piecewise in planned.get(CUDAGraphMode.PIECEWISE, ())
        if fits(piecewise.num_tokens)
    }
    if not twins or CUDAGraphMode.FULL not in planned:
        return
    full = [*planned[CUDAGraphMode.FULL], *twins.values()]
    planned[CUDAGraphMode.FULL] = sorted(full, key=lambda x: x.num_tokens, reverse=True)

    def dispatch(num_reqs: int, num_tokens: int, *others: Any, **options: Any) -> Any:
        usual = usual_dispatch(num_reqs, num_tokens, *others, **options)
        return twins.get(usual, usual) if num_reqs == 1 and fits(num_tokens) else usual

    manager.dispatch = dispatch

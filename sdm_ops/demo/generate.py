"""Generation for the demo: one prefill, then a decode step that a GPU replays from a graph."""

import torch
from torch import Tensor

from .model import CONTEXT, Model
from .train import autocast


class Decoder:
    """Samples one request. All of its state stays on the device, at fixed addresses."""

    def __init__(self, model: Model, device: torch.device, temperature: float, captured: bool):
        self.model, self.temperature = model, temperature
        self.pools = [memory.new_pool(1) for memory in model.memories()]
        self.rows = torch.zeros(1, dtype=torch.int32, device=device)
        self.recent = torch.zeros(1, CONTEXT, dtype=torch.int64, device=device)
        self.graph = torch.cuda.CUDAGraph() if captured else None
        if self.graph:
            self._advance(self.recent)  # builds the kernels
            with torch.cuda.graph(self.graph):
                self._advance(self.recent)

    @torch.no_grad()
    def _advance(self, data: Tensor) -> None:
        """Feeds `data` to the memories, and shifts one sampled byte into `recent`."""
        with autocast(data.device):
            logits = self.model(data, self.pools, self.rows)[:, -1]
        gumbel = -torch.empty_like(logits).exponential_().log()
        sampled = (logits + self.temperature * gumbel).argmax(-1, keepdim=True)
        self.recent.copy_(torch.cat([data[:, 1 - CONTEXT :], sampled], 1))

    def start(self, prompt: Tensor) -> None:
        """Begins a request from `prompt`, of at least CONTEXT bytes."""
        for memory, pool in zip(self.model.memories(), self.pools, strict=True):
            memory.reset_rows(pool, self.rows)
        self._advance(prompt[None].long())

    def take(self, count: int) -> bytes:
        """The request's next bytes."""
        out = self.recent.new_empty(count)
        for i in range(count):
            out[i] = self.recent[0, -1]
            if self.graph:
                self.graph.replay()
            else:
                self._advance(self.recent)
        return bytes(out.tolist())

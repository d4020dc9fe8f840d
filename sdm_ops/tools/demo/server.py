"""Continuous batching: requests join and leave between the steps that decode all of them."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

from ...runtime.sizes import ceil_div
from .model import PAGE, Batch, Block, Model

_PADDING = (-1, 0, 0)  # a line of inputs that no request owns


@dataclasses.dataclass
class Request:
    tokens: list[int]  # the prompt, which the server extends
    length: int  # at which it is finished


Sampler = Callable[[Tensor], Tensor]  # from logits [requests, vocabulary] to tokens


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


class Server:
    """Serves a frozen model to `rows` requests at once, of up to `max_length` tokens each.

    A prompt is prefilled eagerly, `chunk` tokens at a time. A decode step is padded to a power of
    two of requests. If `captured`, each such bucket is one graph. `compiled` fuses its small ops.
    """

    def __init__(
        self,
        model: Model,
        rows: int,
        max_length: int,
        captured: bool = False,
        compiled: bool = False,
        chunk: int = 256,
    ) -> None:
        self.model, self.max_length, self.chunk = model, max_length, chunk
        self.device = model.embed.weight.device
        self.running: dict[int, Request] = {}  # by row
        self.free = list(range(rows))

        # Each row owns a ring of pages, and reuses those that have left its window.
        ring = ceil_div(min(model.config.window + chunk, max_length), PAGE)
        pages = torch.arange(ceil_div(max_length, PAGE), device=self.device) % ring
        self.page_table = torch.arange(rows, device=self.device)[:, None] * ring + pages
        self.states = model.new_states(rows, rows * ring)

        self.layer = torch.compile(Block.step, fullgraph=True) if compiled else Block.step
        self.inputs: dict[int, Tensor] = {}  # by bucket, at the addresses that its graph reads
        self.graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        for size in (2**i for i in range((rows - 1).bit_length() + 1)):
            inputs = self.inputs[size] = torch.tensor([_PADDING] * size, device=self.device)
            if captured:
                self._advance(inputs, self.layer)  # builds the kernels; padding changes no state
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    self.graphs[size] = graph, self._advance(inputs, self.layer)

    @torch.no_grad()
    def _advance(self, inputs: Tensor, layer: Callable[..., Tensor]) -> Tensor:
        """The logits after each line of `inputs`: a row, its length so far, and new tokens."""
        rows, tokens = inputs[:, 0].clone(), inputs[:, 2:]
        (B, T), live, table = tokens.shape, rows >= 0, self.page_table[rows]
        positions = inputs[:, 1:2] + torch.arange(T, device=self.device)
        slots = table.gather(1, positions // PAGE) * PAGE + positions % PAGE
        batch = Batch(
            rows=rows,
            page_table=table,
            seq_lens=(positions[:, -1] + 1) * live,
            cu_seqlens=torch.arange(0, (B + 1) * T, T, device=self.device),
            slots=slots.where(live[:, None], -1).flatten(),
            positions=positions,
        )
        return self.model.step(tokens, self.states, batch, layer)

    def join(self, request: Request) -> None:
        """Gives the request a free row, and prefills all but its last token, which `step` takes."""
        if not 0 < len(request.tokens) < request.length <= self.max_length:
            raise ValueError(
                f"expected 0 < prompt < length <= {self.max_length}, "
                f"got a prompt of {len(request.tokens)} and a length of {request.length}"
            )
        if not 0 <= min(request.tokens) <= max(request.tokens) < self.model.config.vocabulary:
            raise ValueError(f"expected tokens from 0 to {self.model.config.vocabulary - 1}")
        if not self.free:
            raise RuntimeError("expected a free row: step until a request has finished")
        row, prompt = self.free[-1], request.tokens[:-1]  # it stays free if the prefill raises
        self.model.reset_row(self.states, row)
        for start in range(0, len(prompt), self.chunk):
            line = [row, start, *prompt[start : start + self.chunk]]
            self._advance(torch.tensor([line], device=self.device), Block.step)
        self.running[self.free.pop()] = request

    def step(self, sample: Sampler = greedy) -> list[Request]:
        """Adds a token to each running request. Returns those that are finished, and have left."""
        lines = [(row, len(r.tokens) - 1, r.tokens[-1]) for row, r in self.running.items()]
        size = min(size for size in self.inputs if size >= len(lines))
        self.inputs[size].copy_(torch.tensor(lines + [_PADDING] * (size - len(lines))))
        if self.graphs:
            graph, logits = self.graphs[size]
            graph.replay()
        else:
            logits = self._advance(self.inputs[size], self.layer)
        tokens = sample(logits[: len(lines)]).tolist()
        for request, token in zip(self.running.values(), tokens, strict=True):
            request.tokens.append(token)
        finished = [row for row, r in self.running.items() if len(r.tokens) == r.length]
        self.free += finished
        return [self.running.pop(row) for row in finished]

    def serve(self, requests: Iterable[Request], sample: Sampler = greedy) -> Iterator[Request]:
        """Yields each request when it is finished. The next one takes its row at once."""
        waiting = collections.deque(requests)
        while waiting or self.running:
            while waiting and self.free:
                self.join(waiting.popleft())
            yield from self.step(sample)

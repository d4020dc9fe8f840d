"""Continuous batching for the demo and the bench: a step mixes decodes and chunks of prompts."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...hybrid.batch import Batch, Paging, Requests
from ...hybrid.decoder import Decoder, HybridLayer
from ...hybrid.kinds.kind import Room
from ...hybrid.language_model import LanguageModel
from ...hybrid.linear import apply_linear
from ...runtime.sizes import ceil_div, next_power_of_two, round_up
from ...runtime.torch_internals import distinct_sizes

_INDUCTOR_OPTIONS: dict[str, Any] = {"triton.enable_pdl": True}  # its kernels start early too
PAGE = 16  # keys in a page of the cache
_BUCKET_STEP = 256  # tokens, past those that are powers of two


@dataclasses.dataclass
class Request:
    tokens: list[int]  # the prompt, which the server extends
    length: int  # at which it is finished
    computed: int = 0  # of its tokens, by the model


Sampler = Callable[[Tensor], Tensor]  # from logits [requests, vocabulary] to tokens


def greedy(logits: Tensor) -> Tensor:
    return logits.argmax(-1)


class _Bucket(NamedTuple):
    """The sizes to which a step is padded, so that few graphs serve for all."""

    requests: int
    tokens: int
    max_seqlen: int

    def line(self, rows: list[int], computed: list[int], new: list[list[int]]) -> list[int]:
        """A step's inputs, side by side: rows, lengths so far, `cu_seqlens` and tokens."""
        absent = self.requests - len(rows)
        offsets = [0, *itertools.accumulate(map(len, new))]
        padding = [0] * (self.tokens - offsets[-1])
        parts = rows, [-1] * absent, computed, [0] * absent, offsets, offsets[-1:] * absent
        return list(itertools.chain(*parts, *new, padding))


class _Step(NamedTuple):
    """One that the GPU has been given."""

    counts: dict[int, int]  # of new tokens, by row
    logits: Tensor


def _unpack(
    decoder: Decoder, page_table: Tensor, inputs: Tensor, N: int, T: int, max_seqlen: int
) -> tuple[Tensor, Batch]:
    """From a bucket's line to the embeddings, and what every layer needs besides."""
    # Copied, since a compiled layer would be specialised to a view's offset.
    parts: Any = torch.ops.aten.split_with_sizes_copy(inputs, [N, N, N + 1, T])
    rows, computed, offsets, tokens = parts
    indices = torch.arange(T, device=inputs.device)
    live = indices < offsets[-1]
    request = (indices[:, None] >= offsets[1:]).sum(1) * live
    positions = (indices + (computed - offsets[:-1])[request]) * live
    table = page_table[rows]
    slots = (table[request, positions // PAGE] * PAGE + positions % PAGE).where(live, -1)
    paging = {window: Paging(table, slots) for window in decoder.architecture.windows()}
    lengths, ragged = computed + offsets.diff(), None if max_seqlen == 1 else offsets
    requests = Requests(rows, lengths, ragged, max_seqlen, paging, len(page_table))
    batch = Batch(decoder.architecture, positions[None], None, requests)
    return decoder.embed_tokens(tokens[None]), batch


class Server:
    """Serves a frozen model to `rows` requests at once, of up to `max_length` tokens each.

    A step takes up to `chunk` tokens of prompts. If `captured`, each bucket's step is one CUDA
    graph, from its first use on. While all requests decode, the next step is then launched before
    this one's tokens have reached the host, as in vLLM's asynchronous scheduling, and a request
    that joins waits for it. `compiled` fuses the small ops of each kind of layer. The memories'
    pools grow as the requests write, and the graphs are then captured again.
    """

    def __init__(
        self,
        model: LanguageModel,
        rows: int,
        max_length: int,
        captured: bool = False,
        compiled: bool = False,
        chunk: int = 2048,
    ) -> None:
        self.model, self.max_length, self.chunk, self.captured = model, max_length, chunk, captured
        self.running: dict[int, Request] = {}  # by row
        self.free = list(range(rows))
        self.sampled: list[Request] = []  # whose logits the sampler is given
        self.ahead: _Step | None = None

        # Each row owns a ring of pages, and reuses those that have left the widest window.
        weight = model.lm_head.weight
        window = max((window or max_length for window in model.architecture.windows()), default=1)
        ring = ceil_div(min(window + chunk, max_length), PAGE)
        pages = torch.arange(ceil_div(max_length, PAGE), device=weight.device) % ring
        self.page_table = torch.arange(rows, device=weight.device)[:, None] * ring + pages
        self.states = model.model.new_states()
        for mixer, state in zip(model.model.mixers(), self.states, strict=True):
            state.allocate(mixer, Room(rows, rows * ring, PAGE, weight))

        self.run_layer: Callable[..., Tensor] | None = None
        self.unpack: Callable[..., Any] = _unpack
        if compiled:
            compile = functools.partial(
                torch.compile, fullgraph=True, dynamic=True, options=_INDUCTOR_OPTIONS
            )
            self.run_layer, self.unpack = compile(HybridLayer.forward), compile(_unpack)
        self.graphs: dict[_Bucket, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}

    @torch.no_grad()
    def _forward(self, bucket: _Bucket, inputs: Tensor) -> Tensor:
        """The logits after each request's last new token."""
        decoder = self.model.model
        with distinct_sizes():
            x, batch = self.unpack(decoder, self.page_table, inputs, *bucket)
            x = decoder.run_layers(x, batch, self.states, self.run_layer)
        offsets = batch.requests.cu_seqlens
        last = x[0] if offsets is None else x[0, offsets[1:] - 1]
        return apply_linear(self.model.lm_head, last, norm=decoder.norm).float()

    def _run(self, bucket: _Bucket, line: list[int], tokens: Tensor | None) -> Tensor:
        """`tokens`, on the device, take the place of those in the line."""
        device = self.page_table.device
        if not self.captured:
            return self._forward(bucket, torch.tensor(line, device=device))
        if bucket not in self.graphs:
            inputs = torch.tensor(bucket.line([], [], []), device=device)
            self._forward(bucket, inputs)  # builds the kernels; padding changes no state
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                logits = self._forward(bucket, inputs)
            self.graphs[bucket] = graph, inputs, logits
        graph, inputs, logits = self.graphs[bucket]
        inputs.copy_(torch.tensor(line, pin_memory=True), non_blocking=True)
        if tokens is not None:
            inputs[-bucket.tokens :][: len(tokens)] = tokens
        graph.replay()
        return logits

    def _launch(self, scheduled: dict[int, list[int]], tokens: Tensor | None = None) -> _Step:
        new, computed = list(scheduled.values()), [self.running[row].computed for row in scheduled]
        counts = [len(x) for x in new]
        if sum(state.make_room(counts) for state in self.states):
            self.graphs.clear()
        bucket = self._bucket(len(new), sum(counts))
        logits = self._run(bucket, bucket.line([*scheduled], computed, new), tokens)
        return _Step(dict(zip(scheduled, counts, strict=True)), logits)

    def _receive(self, chosen: Tensor) -> list[int]:
        """The sampled tokens. If the next step needs nothing else, it is launched meanwhile."""
        all_go_on = len(self.running) == sum(len(r.tokens) + 1 < r.length for r in self.sampled)
        if not (self.captured and chosen.is_cuda and all_go_on):
            return chosen.tolist()
        on_host, arrived = chosen.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record()
        self.ahead = self._launch({row: [0] for row in self.running}, chosen)
        arrived.synchronize()
        return on_host.tolist()

    def join(self, request: Request) -> None:
        """Gives the request a free row. The next steps prefill it."""
        vocabulary = self.model.architecture.vocab_size
        if not 0 < len(request.tokens) < request.length <= self.max_length:
            raise ValueError(
                f"expected 0 < prompt < length <= {self.max_length}, "
                f"got a prompt of {len(request.tokens)} and a length of {request.length}"
            )
        if not 0 <= min(request.tokens) <= max(request.tokens) < vocabulary:
            raise ValueError(f"expected tokens from 0 to {vocabulary - 1}")
        if not self.free:
            raise RuntimeError("expected a free row: step until a request has finished")
        for mixer, state in zip(self.model.model.mixers(), self.states, strict=True):
            state.reset_rows(mixer, self.free[-1:])
        request.computed = 0
        self.running[self.free.pop()] = request

    def _schedule(self) -> dict[int, list[int]]:
        """The new tokens of each row. No decode waits, and the oldest prompts come first."""
        scheduled, budget = {}, self.chunk
        for row, request in self.running.items():
            left = len(request.tokens) - request.computed
            count = 1 if left == 1 else min(left, budget)
            budget -= 0 if left == 1 else count
            if count:
                scheduled[row] = request.tokens[request.computed : request.computed + count]
        return scheduled

    def _bucket(self, requests: int, tokens: int) -> _Bucket:
        padded = min(next_power_of_two(tokens), round_up(tokens, _BUCKET_STEP))
        if tokens == requests:
            return _Bucket(padded, padded, 1)
        return _Bucket(len(self.page_table), padded, padded)

    def step(self, sample: Sampler = greedy) -> list[Request]:
        """Adds a token to each request that is past its prompt. Returns those that have left."""
        (counts, logits), self.ahead = self.ahead or self._launch(self._schedule()), None
        requests = [self.running[row] for row in counts]
        for request, count in zip(requests, counts.values(), strict=True):
            request.computed += count

        ready = [i for i, r in enumerate(requests) if r.computed == len(r.tokens)]
        self.sampled = [requests[i] for i in ready]
        if ready:
            chosen = sample(logits[: len(ready)] if ready[-1] < len(ready) else logits[ready])
            for request, token in zip(self.sampled, self._receive(chosen), strict=True):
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

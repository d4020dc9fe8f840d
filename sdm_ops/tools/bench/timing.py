"""How the benchmark measures time and memory. Every timer gives microseconds for one call."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

from ...runtime.sizes import ceil_div
from ...runtime.torch_internals import spin_gpu

Call = Callable[[], object]
Timer = Callable[[Sequence[Call], bool], float]  # the flag asks for sustained load

COLD_BYTES = 200_000_000  # inputs to rotate through, so that none is still in L2

# An H100 slows its clock after as little as 35 ms of FP8 products.
_BURST_SECONDS = 0.03
_PAUSE_SECONDS = 0.25
_SUSTAINED_SECONDS = 1.0
_MIN_CALLS = 3
_MIN_ROUNDS = 3
_MAX_ROUNDS = 30
_QUEUEING_CYCLES = 200_000  # for which the card is kept busy while a graph is queued

HOST_RUNS = 6
HOST_CALLS = 100


def _round_of(calls: Sequence[Call]) -> tuple[Call, int]:
    calls = list(calls) * ceil_div(_MIN_CALLS, len(calls))

    def run() -> None:
        for call in calls:
            call()

    return run, len(calls)


def _median_round(run: Call, sustained: bool, queueing_cycles: int) -> float:
    """After a pause, or after a second of the same load."""
    run()
    torch.cuda.synchronize()
    if sustained:
        end_of_load = time.perf_counter() + _SUSTAINED_SECONDS
        while time.perf_counter() < end_of_load:
            for _ in range(_MIN_ROUNDS):
                run()
            torch.cuda.synchronize()
    else:
        time.sleep(_PAUSE_SECONDS)
    seconds: list[float] = []
    while len(seconds) < _MIN_ROUNDS or (
        len(seconds) < _MAX_ROUNDS and sum(seconds) < _BURST_SECONDS
    ):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        spin_gpu(queueing_cycles)
        start.record()
        run()
        end.record()
        end.synchronize()
        seconds.append(start.elapsed_time(end) / 1e3)
    return statistics.median(seconds) * 1e6


def in_graph(calls: Sequence[Call], sustained: bool = False) -> float:
    """The GPU's time, from replays of one graph of all the calls."""
    run, count = _round_of(calls)
    calls[0]()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return _median_round(graph.replay, sustained, _QUEUEING_CYCLES) / count


def eagerly(calls: Sequence[Call], sustained: bool = False) -> float:
    """With the host's part, wherever the GPU waits for it."""
    run, count = _round_of(calls)
    calls[0]()
    return _median_round(run, sustained, 0) / count


def on_host(calls: Sequence[Call], sustained: bool = False) -> float:
    """The host's time alone: the best of HOST_RUNS runs, which share out the calls between them."""
    per_run, best = len(calls) // HOST_RUNS, float("inf")
    for first in range(0, len(calls), per_run):
        run = calls[first : first + per_run]
        torch.cuda.synchronize()
        began = time.perf_counter()
        for call in run:
            call()
        best = min(best, time.perf_counter() - began)
    return best / per_run * 1e6


def memory_bytes(call: Call) -> tuple[int, int]:
    """Above what is already allocated: the peak during a call, and what its result holds."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    _result = call()
    return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before

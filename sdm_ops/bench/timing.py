"""How the benchmark measures time and memory."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch

Call = Callable[[], object]

COLD_BYTES = 200_000_000  # inputs to rotate through, so that none is still in L2
# An H100 slows its clock after as little as 35 ms of FP8 products.
_BURST_SECONDS, _PAUSE_SECONDS = 0.03, 0.25


def microseconds(calls: Sequence[Call], captured: bool = True) -> float:
    """The time of one call: the median over rounds of them all, each one graph if `captured`."""
    calls = list(calls) * -(-3 // len(calls))

    def run() -> None:
        for call in calls:
            call()

    calls[0]()
    if captured:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
    replay = graph.replay if captured else run
    replay()
    torch.cuda.synchronize()
    time.sleep(_PAUSE_SECONDS)
    times: list[float] = []
    while len(times) < 3 or (len(times) < 30 and sum(times) < _BURST_SECONDS * 1e3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(200_000 * captured)  # keeps the card busy while the graph is queued
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times) * 1e3 / len(calls)


def memory_bytes(call: Call) -> tuple[int, int]:
    """Above what is already allocated: the peak during a call, and what its result holds."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    _result = call()
    return torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before

"""Fits `gemm.tiles.CostModel` to this Hopper card: `python -m sdm_ops.tools.bench.fit_tiles`.

It times every tile on a range of dense products and weight gradients, and then looks for the
constants under which the tile that is chosen loses least against the quickest.
"""

import itertools
import statistics
from collections.abc import Iterator
from functools import partial

import torch
from tqdm import tqdm

from ...gemm import tiles
from ...gemm.dense import plan_product
from ...gemm.inputs import BLOCK, Mode, Product
from ...gemm.ops import fp8_quantize
from ...runtime.builder import PlanBuilder
from ...runtime.device import Card
from ...runtime.launch import GpuExecutor
from ...runtime.op import to_specs
from ...runtime.sizes import ceil_div
from . import timing
from .case import normal

_ROWS = (1, 32, 64, 128, 512, 4096)
_WEIGHTS = ((2112, 7168), (4096, 7168), (7168, 2048), (24576, 1536), (32768, 512))
_FACTORS = (0.25, 0.5, 0.7, 0.9, 1.1, 1.4, 2, 4)  # by which one constant is tried at a time

Timings = dict[tiles.Workload, dict[tiles.Tile, float]]


def workloads() -> Iterator[tiles.Workload]:
    for M, (N, K) in itertools.product(_ROWS, _WEIGHTS):
        yield tiles.Workload(Mode.DENSE, 1, M, N, K // BLOCK)
    for N, K in _WEIGHTS[:3]:
        yield tiles.Workload(Mode.WGRAD, 1, K, N, 4096 // BLOCK)


def time_tiles(executor: GpuExecutor, work: tiles.Workload) -> dict[tiles.Tile, float]:
    K, wgrad = work.k_blocks * BLOCK, work.mode is Mode.WGRAD
    out = torch.zeros(
        work.rows, work.N, device="cuda", dtype=torch.float32 if wgrad else torch.bfloat16
    )
    a = fp8_quantize(normal(work.rows, K))
    sets = [
        [out, *a, *fp8_quantize(normal(work.N, K), 1 if wgrad else BLOCK)]
        for _ in range(ceil_div(timing.COLD_BYTES, work.N * K))
    ]
    times = {}
    for tile in tiles.candidates(work.mode, tiles.tile_height(work), out.itemsize):
        out_spec, *operands = to_specs(sets[0], [])
        builder = PlanBuilder(executor.card, executor.device, len(sets[0]))
        plan_product(
            builder, out_spec, Product(work.mode, *operands)._replace(accumulate=wgrad), tile
        )
        executor.prepare(plan := builder.finish(None))
        calls = [partial(executor.run, plan, x, [tensor.data_ptr() for tensor in x]) for x in sets]
        times[tile] = timing.in_graph(calls)
    return times


def loss(model: tiles.CostModel, card: Card, timings: Timings) -> float:
    """The mean time of the tiles that `model` chooses, over that of the quickest."""
    return statistics.geometric_mean(
        times[min(times, key=partial(model.estimate, card, work))] / min(times.values())
        for work, times in timings.items()
    )


def fit(model: tiles.CostModel, card: Card, timings: Timings) -> tiles.CostModel:
    """Changes one constant at a time, for as long as that helps."""
    while True:
        changed = (
            model._replace(**{name: value * factor})
            for (name, value), factor in itertools.product(model._asdict().items(), _FACTORS)
        )
        best = min([model, *changed], key=lambda candidate: loss(candidate, card, timings))
        if best is model:
            return model
        model = best


def main() -> None:
    executor = GpuExecutor(torch.cuda.current_device())
    if not executor.card.is_hopper:
        raise SystemExit(f"expected a Hopper GPU, got {executor.card.arch}")
    timings = {work: time_tiles(executor, work) for work in tqdm(list(workloads()))}
    present = tiles.CostModel()
    for title, model in (("present", present), ("fitted", fit(present, executor.card, timings))):
        print(f"{title}: {loss(model, executor.card, timings):.3f} of the quickest tiles' time")
        print(model)


if __name__ == "__main__":
    main()
